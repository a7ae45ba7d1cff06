//! What is known of nodes, and which ended pods depend on each.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use compact_str::CompactString;

use super::{context::Context, feed::Feed, pods::Pods, protocol::Request, reads::Reads};
use crate::{
    cluster::{ApiError, watch::Change},
    lifecycle::Tracked,
    metrics::Operation,
    pod::{
        Uid,
        node::{NodeState, NodeView},
        wire,
    },
    text,
};

const PARALLEL_READS: usize = 8;

pub struct Nodes {
    pub feed: Feed,
    by_name: BTreeMap<CompactString, Node>,
    reads: Reads<CompactString>,
}

struct Node {
    state: NodeState,
    view: Option<NodeView>,
    listed_in: u32,
    pods: BTreeSet<Uid>,
}

impl Default for Node {
    fn default() -> Self {
        Self { state: NodeState::Unread, view: None, listed_in: 0, pods: BTreeSet::new() }
    }
}

impl Node {
    fn set_state(&mut self, state: NodeState, pods: &mut Pods) {
        if std::mem::replace(&mut self.state, state) != state {
            self.pods.iter().for_each(|uid| pods.touch(*uid));
        }
    }

    /// That a node is gone is forgotten with its last pod, since names come back.
    fn is_used(&self) -> bool {
        self.view.is_some() || !self.pods.is_empty()
    }
}

impl Nodes {
    pub fn new(now: Instant) -> Self {
        Self { feed: Feed::new(now), by_name: BTreeMap::new(), reads: Reads::new(PARALLEL_READS) }
    }

    /// Tells the pod about its node. One that may have ended is also touched by each later change.
    pub fn inform(&mut self, pod: &mut Tracked) {
        let Some(name) = &pod.view.node else { return };
        let depends_on_node = pod.view.may_have_ended() || pod.history.vanished;
        if depends_on_node && !self.by_name.contains_key(name) {
            self.by_name.insert(name.clone(), Node::default());
        }
        let Some(node) = self.by_name.get_mut(name) else { return pod.see_node(NodeState::Unread, None) };
        if depends_on_node {
            node.pods.insert(pod.reference.uid);
        }
        pod.see_node(node.state, node.view.as_ref());
    }

    pub fn forget(&mut self, pod: &Tracked) {
        let Some(name) = &pod.view.node else { return };
        if self.by_name.get_mut(name).is_some_and(|node| node.pods.remove(&pod.reference.uid) && !node.is_used()) {
            self.by_name.remove(name);
        }
    }

    pub fn ask(&mut self, pod: &Tracked, now: Instant) {
        if let Some(name) = &pod.view.node {
            self.reads.ask(name, now);
        }
    }

    /// Has an unreadable node read afresh, for when the API server is known to answer.
    pub fn ask_again(&mut self, name: &str, pods: &mut Pods) {
        if let Some(node) = self.by_name.get_mut(name).filter(|node| node.state == NodeState::Unreadable) {
            node.set_state(NodeState::Unread, pods);
        }
    }

    pub fn on_change(&mut self, change: &Change<Box<wire::Node>>, pods: &mut Pods, now: Instant) {
        let was_up = self.feed.is_up();
        self.feed.note(change, now);
        match change {
            Change::Lost if was_up => self.refresh(pods),
            Change::Lost | Change::Listing => {}
            Change::Listed => {
                let missing = self.by_name.iter().filter(|(_, node)| node.listed_in != self.feed.list_number);
                for name in missing.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
                    self.set(&name, None, NodeState::Unread, pods);
                }
                // Running pods that came first take note of their machines now, before those can go.
                pods.change_all(|_| {});
            }
            Change::Applied(node) | Change::Deleted(node) => {
                let mut view = matches!(change, Change::Applied(_)).then(|| NodeView::of(node));
                let name = text::name(&node.metadata.name).unwrap_or_default();
                let was_staying =
                    self.by_name.get(&name).and_then(|it| it.view.as_ref()).is_some_and(|it| it.removal.is_none());
                if let Some(removal) =
                    view.as_mut().and_then(|it| it.removal.as_mut()).filter(|_| was_staying && !self.feed.is_listing)
                {
                    removal.version = node.metadata.version();
                }
                // The watch can be behind a node that has come back under its name, so only a read says "gone".
                self.set(&name, view, NodeState::Unread, pods);
            }
        }
    }

    fn set(&mut self, name: &CompactString, mut view: Option<NodeView>, if_absent: NodeState, pods: &mut Pods) {
        self.reads.overtake(name);
        let node = self.by_name.entry(name.clone()).or_default();
        node.set_state(view.as_ref().map_or(if_absent, |view| view.state), pods);
        if let Some((known, removal)) =
            node.view.as_ref().and_then(|it| it.removal).zip(view.as_mut().and_then(|it| it.removal.as_mut()))
        {
            *removal = known;
        }
        // Pods share the machine, so an equal one is not replaced.
        if node.view != view {
            node.view = view;
            node.pods.iter().for_each(|uid| pods.touch(*uid));
        }
        node.listed_in = self.feed.list_number;
        if !node.is_used() {
            self.by_name.remove(name);
        }
    }

    /// Forgets whatever no watch keeps current, so that pods that need it have it read again.
    pub fn refresh(&mut self, pods: &mut Pods) {
        for node in self.by_name.values_mut().filter(|node| !self.feed.is_up() || node.state == NodeState::Unreadable) {
            node.set_state(NodeState::Unread, pods);
        }
    }

    pub fn send(&mut self, cx: &mut Context) {
        let is_wanted = |name: &CompactString| {
            self.by_name.get(name).is_some_and(|node| node.state == NodeState::Unread && !node.pods.is_empty())
        };
        while let Some((name, failures)) = self.reads.next(cx.now.instant, is_wanted) {
            cx.send(Request::ReadNode(name), failures);
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.reads.next_due()
    }

    pub fn on_read(
        &mut self,
        name: &CompactString,
        reply: Result<Option<NodeView>, ApiError>,
        pods: &mut Pods,
        cx: &mut Context,
    ) {
        let waiting = self.by_name.get(name).into_iter().flat_map(|node| &node.pods);
        match reply {
            Ok(view) if self.reads.succeed(name, cx.now.instant) => self.set(name, view, NodeState::Gone, pods),
            // The watch knows better. If it says that the node was deleted, its pods ask again.
            Ok(_) => waiting.for_each(|uid| pods.touch(*uid)),
            Err(error) => {
                let pod = waiting.filter_map(|uid| pods.get(*uid)).map(|entry| &entry.pod).next();
                cx.report_failure(Operation::Read, pod, &error);
                for name in self.reads.fail(name, &error, cx) {
                    self.reads.start_afresh(&name);
                    if let Some(node) = self.by_name.get_mut(&name).filter(|node| node.state == NodeState::Unread) {
                        node.set_state(NodeState::Unreadable, pods);
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::{super::fixtures::*, *};

    struct Bench {
        nodes: Nodes,
        pods: Pods,
        cx: Context,
    }

    impl Bench {
        /// The pod's node is being read.
        fn new() -> Self {
            let cx = context(&[]);
            let mut bench = Self { nodes: Nodes::new(cx.now.instant), pods: one_pod(&cx), cx };
            assert_eq!(bench.state(), NodeState::Unread);
            bench.nodes.ask(pod(&mut bench.pods), bench.cx.now.instant);
            bench.nodes.send(&mut bench.cx);
            bench
        }

        fn state(&mut self) -> NodeState {
            self.nodes.inform(pod(&mut self.pods));
            pod(&mut self.pods).node
        }

        fn answer(&mut self, reply: Result<Option<NodeView>, ApiError>) -> NodeState {
            assert!(matches!(self.cx.take_requests()[..], [Request::ReadNode(_)]));
            self.nodes.on_read(&"n".into(), reply, &mut self.pods, &mut self.cx);
            self.state()
        }

        fn see(&mut self, change: &Change<Box<wire::Node>>) -> NodeState {
            self.nodes.on_change(change, &mut self.pods, self.cx.now.instant);
            self.state()
        }
    }

    fn node() -> Box<wire::Node> {
        Box::new(wire::Node { metadata: wire::Meta { name: "n".into(), ..<_>::default() }, ..<_>::default() })
    }

    #[test]
    fn only_a_read_says_that_a_node_is_gone_and_a_lost_watch_says_nothing() {
        let mut bench = Bench::new();
        assert_eq!(bench.answer(Ok(None)), NodeState::Gone);
        let changes =
            [Change::Applied(node()), Change::Deleted(node()), Change::Applied(node()), Change::Listed, Change::Lost];
        let [present, unread] = [NodeState::Present, NodeState::Unread];
        assert_eq!(changes.map(|change| bench.see(&change)), [present, unread, present, present, unread]);
    }

    #[test]
    fn a_reply_that_the_watch_has_overtaken_does_not_bring_a_node_back() {
        let mut bench = Bench::new();
        bench.see(&Change::Deleted(node()));
        assert_eq!(bench.answer(Ok(Some(NodeView::of(&node())))), NodeState::Unread);
    }

    #[test]
    fn a_node_is_unreadable_only_after_seconds_of_failures_and_is_tried_again_at_the_next_pass() {
        let mut bench = Bench::new();
        assert_eq!(bench.answer(Err(refusal())), NodeState::Unread);
        bench.cx.pass(Duration::from_secs(3));
        bench.nodes.send(&mut bench.cx);
        assert_eq!(bench.answer(Err(refusal())), NodeState::Unreadable);
        bench.nodes.refresh(&mut bench.pods);
        assert_eq!(bench.state(), NodeState::Unread);
    }
}
