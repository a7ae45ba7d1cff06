//! What etcd holds. A snapshot is a copy of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Duration,
};

use podledger::{
    ledger::{Item, Series},
    outcome::Outcome,
};

/// A pod's number, which is also its UID.
pub type Id = usize;

pub const NAMESPACES: [&str; 3] = ["team", "other", "doomed"];
pub const DOOMED: usize = 2;

#[derive(Clone, Default)]
pub struct Cluster {
    pub revision: u64,
    pub pods: BTreeMap<Id, Pod>,
    pub nodes: BTreeSet<usize>,
    pub workflows: BTreeMap<usize, Workflow>,
    pub pages: BTreeMap<Series, BTreeMap<u32, Page>>,
    /// When the doomed namespace was deleted, in the cluster's seconds.
    pub doomed_at: Option<i64>,
    /// Every record that this history has stored, also those that were pruned since.
    pub recorded: BTreeMap<Id, Outcome>,
    /// The same for the workflows whose results were stored.
    pub results: BTreeSet<usize>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Pod {
    pub version: u64,
    pub created_at: i64,
    /// How many steps of its script have been played.
    pub progress: usize,
    /// The exit code, and when.
    pub exit: Option<(i32, i64)>,
    pub disrupted_at: Option<i64>,
    /// When an Event said that it was evicted for its own disk.
    pub evicted_at: Option<i64>,
    /// When it was first deleted, and the deadline and grace period that it has now.
    pub deletion: Option<(i64, i64, i64)>,
    pub finalizers: Finalizers,
    pub labels: Labels,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Finalizers {
    pub ours: bool,
    pub engine: bool,
    pub foreign: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Labels {
    pub ownership: bool,
    pub is_relabelled: bool,
    pub released: bool,
    pub outcome: Option<Outcome>,
}

#[derive(Debug, Clone, Default)]
pub struct Workflow {
    /// For each subtask that has been saved, whether it succeeded.
    pub saved: BTreeMap<u32, bool>,
    pub is_finished: bool,
}

#[derive(Clone)]
pub struct Page {
    pub version: u64,
    pub created: Duration,
    pub written_at: i64,
    pub items: Vec<Rc<Item>>,
}

impl Page {
    pub fn bytes(&self) -> u32 {
        900 + 200 * u32::try_from(self.items.len()).unwrap()
    }
}

impl Pod {
    pub fn may_have_ended(&self) -> bool {
        self.exit.is_some() || self.deletion.is_some()
    }

    pub fn is_due_to_vanish(&self) -> bool {
        self.deletion.is_some_and(|(.., grace)| grace == 0) && self.finalizers == Finalizers::default()
    }
}

impl Cluster {
    pub fn next_revision(&mut self) -> u64 {
        self.revision += 1;
        self.revision
    }
}
