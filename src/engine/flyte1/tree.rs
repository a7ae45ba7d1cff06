//! Finds a pod's node in a workflow's status by computing names forward, which also sees through hashes.

use std::{cell::OnceCell, collections::HashMap};

use jiff::Timestamp;

use super::{
    naming,
    saved::{NodeStatus, Nodes},
    task::{Kind, Task},
};
use crate::{
    outcome::{Stop, Verdict, Word},
    text,
};

/// A dynamic node keeps its children under this extra level, which is no part of their paths.
const DYNAMIC_LEVEL: &str = "dynamic-node";
/// Retries multiply down the tree. These caps keep a hostile status cheap; pods beyond them count as needed.
const MAX_PLACES: usize = 20_000;
const MAX_PAST_ATTEMPTS: u32 = 16;
const MAX_DEPTH: u8 = 32;
const MAX_PATH_BYTES: usize = 253;

/// One attempt of one node.
struct Place<'a> {
    node: &'a NodeStatus,
    attempt: u32,
    parent: Option<usize>,
    /// `<path>-<attempt>` as propeller computes it.
    hashed: String,
    /// The same with every ancestor spelled out.
    spelled: String,
    /// It lies under an earlier attempt of an ancestor, so the node's status is about other pods.
    is_superseded: bool,
    /// Propeller will not run this attempt again.
    is_closed: bool,
}

pub struct Tree<'a> {
    run: &'a str,
    version: u64,
    places: Vec<Place<'a>>,
    by_place: HashMap<String, usize>,
    by_base: OnceCell<HashMap<String, usize>>,
    last_stop: Option<Timestamp>,
}

impl<'a> Tree<'a> {
    pub fn new(run: &'a str, version: u64, nodes: &'a Nodes) -> Self {
        let mut tree = Self {
            run,
            version,
            places: Vec::new(),
            by_place: HashMap::new(),
            by_base: OnceCell::new(),
            last_stop: None,
        };
        tree.add_level(nodes, None, 0);
        tree
    }

    fn add_level(&mut self, nodes: &'a Nodes, parent: Option<usize>, depth: u8) {
        // A branch's child is stored beside it, and names it as its parent.
        let mut branches: Branches = HashMap::new();
        for (id, node) in nodes.iter().filter_map(|(id, node)| Some((id.as_str(), node.as_ref()?))) {
            match (id, &node.children) {
                (DYNAMIC_LEVEL, Some(children)) => self.add_level(children, parent, depth),
                (DYNAMIC_LEVEL, None) => {}
                _ => {
                    let branch =
                        node.parent_node.as_deref().filter(|branch| *branch != id && nodes.contains_key(*branch));
                    branches.entry(branch).or_default().push((id, node));
                }
            }
        }
        self.add_children(&branches, None, parent, depth);
    }

    fn add_children(&mut self, branches: &Branches<'a>, branch: Option<&'a str>, parent: Option<usize>, depth: u8) {
        for &(id, node) in branches.get(&branch).into_iter().flatten() {
            for attempt in (node.attempts.saturating_sub(MAX_PAST_ATTEMPTS)..=node.attempts).rev() {
                if self.places.len() >= MAX_PLACES || depth >= MAX_DEPTH || id.len() > MAX_PATH_BYTES {
                    return;
                }
                let at = self.add_place(id, node, attempt, parent);
                self.add_children(branches, Some(id), Some(at), depth + 1);
                if let Some(children) = &node.children {
                    self.add_level(children, Some(at), depth + 1);
                }
            }
        }
    }

    fn add_place(&mut self, id: &str, node: &'a NodeStatus, attempt: u32, parent_at: Option<usize>) -> usize {
        let parent = parent_at.map(|at| &self.places[at]);
        let hashed = format!("{}-{attempt}", naming::path(parent.map(|parent| parent.hashed.as_str()), id));
        let spelled =
            parent.map_or_else(|| format!("{id}-{attempt}"), |parent| format!("{}-{id}-{attempt}", parent.spelled));
        let place = Place {
            is_superseded: parent.is_some_and(|parent| parent.is_superseded || parent.attempt < parent.node.attempts),
            is_closed: parent.is_some_and(|parent| parent.is_closed) || node.is_terminal() || attempt < node.attempts,
            spelled: if spelled.len() <= MAX_PATH_BYTES {
                naming::as_in_pod_name(&spelled).into()
            } else {
                hashed.clone()
            },
            node,
            attempt,
            parent: parent_at,
            hashed,
        };
        let at = self.places.len();
        self.last_stop = self.last_stop.max(node.stopped_at);
        self.by_place.insert(naming::as_in_pod_name(&place.hashed).into(), at);
        self.by_place.insert(place.spelled.clone(), at);
        self.places.push(place);
        at
    }

    /// Judges the pod, and leaves its place spelled out: a node's end wipes what it takes to resolve a hash.
    pub fn judge(&self, task: &mut Task, index: Option<u32>) -> Word {
        let Some(place) = self.find(task) else {
            let ancestor = self.nearest_ancestor(task);
            let is_wiped = ancestor.map_or_else(|| self.was_wiped(task), |ancestor| ancestor.is_closed);
            let verdict = if is_wiped { Verdict::Over } else { Verdict::Pending };
            return Word { stop: self.stop_from(ancestor), ..verdict.into() };
        };
        if task.place.as_deref() != Some(&place.spelled) {
            task.place = text::shared(&place.spelled);
        }
        let mut word = if place.is_superseded {
            Verdict::Pending.into()
        } else {
            place.node.word(task.kind, index, place.attempt, self.version)
        };
        word.verdict = word.verdict.max(if place.is_closed { Verdict::Over } else { Verdict::Pending });
        if word.verdict < Verdict::Failed && word.stop.is_none() {
            word.stop = self.stop_from(place.parent.map(|at| &self.places[at]));
        }
        word
    }

    /// Why this node or the nearest above it stops its descendants.
    fn stop_from(&self, ancestor: Option<&Place<'a>>) -> Option<Box<Stop>> {
        let ancestors = std::iter::successors(ancestor, |place| self.places.get(place.parent?));
        ancestors.filter(|place| !place.is_superseded).find_map(|place| place.node.stop_of_others(place.attempt, true))
    }

    /// Whether a pod that is named like an ArrayNode's subtask is that of a node of its own.
    pub fn has_node_for(&self, task: &Task) -> bool {
        matches!(task.kind, Kind::ArrayNode { .. })
            && self.find(task).is_none_or(|place| !place.node.is_array())
            && self.by_base().contains_key(task.base.as_str())
    }

    fn by_base(&self) -> &HashMap<String, usize> {
        self.by_base.get_or_init(|| self.places.iter().map(|it| naming::base(self.run, &it.hashed)).zip(0..).collect())
    }

    fn find(&self, task: &Task) -> Option<&Place<'a>> {
        let at = match (&task.place, task.kind) {
            (_, Kind::Unplaced) => None,
            (Some(place), _) => self.by_place.get(&**place).copied(),
            (None, Kind::ArrayNode { index, attempt }) => {
                let id = format!("n{index}");
                self.places
                    .iter()
                    .position(|place| place.node.may_be_array() && self.names_child(place, &id, attempt, task))
            }
            (None, _) => self.by_base().get(task.base.as_str()).copied(),
        };
        self.places.get(at?)
    }

    fn names_child(&self, parent: &Place, id: &str, attempt: u32, task: &Task) -> bool {
        task.base == naming::base(self.run, &format!("{}-{attempt}", naming::path(Some(&parent.hashed), id)))
    }

    fn nearest_ancestor(&self, task: &Task) -> Option<&Place<'a>> {
        let place = task.place.as_deref()?;
        self.places.get(*place.rmatch_indices('-').find_map(|(end, _)| self.by_place.get(&place[..end]))?)
    }

    /// For a pod with no node in the status: was that wiped with an ancestor, or is it just not saved yet?
    fn was_wiped(&self, task: &Task) -> bool {
        let place = task.place.as_deref();
        if task.kind == Kind::Unplaced || place.and_then(naming::step).is_some() {
            return false;
        }
        // Propeller saves a node before it launches a pod for it, so a later save without the node has wiped it.
        let was_saved_since = self.last_stop.zip(task.created_at).is_some_and(|(stop, created)| stop > created);
        let attempt = place.and_then(naming::split_number).map_or(0, |(_, attempt)| attempt);
        let is_child = |parent| task.node_id.as_ref().is_some_and(|id| self.names_child(parent, id, attempt, task));
        was_saved_since || self.places.iter().any(|parent| parent.is_closed && is_child(parent))
    }
}

/// The nodes of one level, by the branch that they belong to.
type Branches<'a> = HashMap<Option<&'a str>, Vec<(&'a str, &'a NodeStatus)>>;
