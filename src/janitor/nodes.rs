//! What the janitor knows of nodes, and which deleted pods depend on each.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use compact_str::CompactString;
use prost::Message;
use tokio::time::Instant;

use super::{Alarm, Janitor, entry::Urgency, requests::Request, tracked::Tracked};
use crate::{
    cluster::{Api, ApiError, Call, NODES, api::found, watch::Change},
    metrics::Operation,
    pod::{
        Uid,
        node::{NodeState, NodeView},
        wire,
    },
    text,
};

const RETRY_AFTER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Nodes {
    by_name: HashMap<CompactString, Node>,
    list_number: u32,
    has_listed: bool,
}

#[derive(Default)]
struct Node {
    view: Option<NodeView>,
    /// A live read found no such node. That is forgotten with its last pod, since names come back.
    is_gone: bool,
    is_being_read: bool,
    listed_in: u32,
    leaving_pods: HashSet<Uid>,
}

impl Node {
    fn inform(&self, pod: &mut Tracked) {
        let absent = if self.is_gone { NodeState::Gone } else { NodeState::Unread };
        pod.see_node(self.view.as_ref(), absent);
    }

    fn is_unused(&self) -> bool {
        self.view.is_none() && self.leaving_pods.is_empty()
    }
}

impl Nodes {
    pub fn has_listed(&self) -> bool {
        self.has_listed
    }

    pub fn inform(&mut self, pod: &mut Tracked) {
        let Some(name) = &pod.view.node else { return };
        if pod.is_leaving() {
            self.by_name.entry(name.clone()).or_default().leaving_pods.insert(pod.pod.uid);
        }
        match self.by_name.get(name) {
            Some(node) => node.inform(pod),
            None => pod.see_node(None, NodeState::Unread),
        }
    }

    pub fn forget(&mut self, pod: &Tracked) {
        let Some(name) = &pod.view.node else { return };
        if self.by_name.get_mut(name).is_some_and(|node| node.leaving_pods.remove(&pod.pod.uid) && node.is_unused()) {
            self.by_name.remove(name);
        }
    }
}

/// `None` if there is no such node.
pub async fn read(api: &Api, name: &str) -> Result<Option<NodeView>, ApiError> {
    Ok(found(api.protobuf(Call::get(format!("{NODES}/{name}"))).await)?.as_ref().map(NodeView::of))
}

impl Janitor {
    pub(super) fn on_node(&mut self, change: Change) {
        let (object, exists) = match change {
            Change::Listing => return self.nodes.list_number += 1,
            Change::Listed => {
                self.nodes.has_listed = true;
                let missing = self.nodes.by_name.iter().filter(|(_, node)| node.listed_in != self.nodes.list_number);
                for name in missing.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
                    self.set_node(&name, None, false);
                }
                return;
            }
            Change::Applied(object) => (object, true),
            Change::Deleted(object) => (object, false),
        };
        match wire::Node::decode(object) {
            Ok(node) => self.set_node(
                &text::name(&node.metadata.name).unwrap_or_default(),
                exists.then(|| NodeView::of(&node)),
                false,
            ),
            Err(error) => self.metrics.error(Operation::Parse, &error),
        }
    }

    fn set_node(&mut self, name: &str, view: Option<NodeView>, is_gone: bool) {
        let node = self.nodes.by_name.entry(name.into()).or_default();
        node.listed_in = self.nodes.list_number;
        let is_news = node.view != view || node.is_gone != is_gone;
        if is_news {
            (node.view, node.is_gone) = (view, is_gone);
        }
        if node.is_unused() {
            self.nodes.by_name.remove(name);
        } else if is_news {
            self.advance_pods_on(name);
        }
    }

    fn advance_pods_on(&mut self, name: &str) {
        let Some(node) = self.nodes.by_name.get(name) else { return };
        let uids: Vec<_> = node.leaving_pods.iter().copied().collect();
        for uid in &uids {
            if let Some(entry) = self.pods.get_mut(uid) {
                node.inform(&mut entry.pod);
            }
        }
        for uid in uids {
            self.advance(uid);
        }
    }

    pub(super) fn ask_for_node(&mut self, uid: Uid) {
        let Some((pod, name)) = self.pods.get(&uid).and_then(|entry| Some((&entry.pod, entry.pod.view.node.as_ref()?)))
        else {
            return;
        };
        if self.nodes.by_name.get_mut(name).is_some_and(|node| !std::mem::replace(&mut node.is_being_read, true)) {
            self.requests.push(&pod.series, Urgency::Leaving, Request::Node(Box::new(name.clone())));
        }
    }

    pub(super) fn on_node_read(&mut self, name: CompactString, result: Result<Option<NodeView>, ApiError>) {
        let Some(node) = self.nodes.by_name.get_mut(&name) else { return };
        match result {
            Ok(view) => {
                node.is_being_read = false;
                // The watch may have brought the node meanwhile, and will bring whatever follows.
                if node.view.is_none() {
                    let is_gone = view.is_none();
                    self.set_node(&name, view, is_gone);
                }
            }
            Err(error) => {
                self.metrics.error(Operation::Read, &error);
                self.set_alarm(Instant::now() + RETRY_AFTER, Alarm::Node(Box::new(name)));
            }
        }
    }

    pub(super) fn retry_node(&mut self, name: &str) {
        if let Some(node) = self.nodes.by_name.get_mut(name) {
            node.is_being_read = false;
            self.advance_pods_on(name);
        }
    }
}
