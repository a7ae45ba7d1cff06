//! The tracked pods. Whoever changes one through `change` has its phase decided again, so no part can forget to.

use std::{
    collections::HashMap,
    hash::{BuildHasherDefault, DefaultHasher},
    time::Instant,
};

use crate::{
    lifecycle::{Patch, Tracked},
    metrics::PodState,
    pod::Uid,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// Old finished pods, and retries.
    Background,
    Normal,
    /// The pod is being deleted, so someone may be waiting.
    Deleting,
}

/// A request about the pod that has not been answered. The pod's phase stands until then.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flight {
    Record,
    Read,
    Patch(SentPatch),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SentPatch {
    pub patch: Patch,
    pub with_labels: bool,
    pub had_our_finalizer: bool,
}

/// The backoff applies only to this patch, or with none to the read. A different request is sent at once.
pub struct Retry {
    pub patch: Option<Patch>,
    pub failures: u32,
    pub at: Instant,
}

/// How this janitor came to know a pod, and what it has done about the pod's record.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    Unrecorded,
    /// It had ended unprotected before podledger first saw it, so nothing waits for its record.
    Backfill,
    /// Its record has been reported, and must not be counted again.
    Reported,
}

pub struct Entry {
    pub pod: Tracked,
    pub standing: Standing,
    /// The number of the last list that showed it.
    pub listed_in: u32,
    /// The page that holds its record.
    pub page: Option<u32>,
    pub flight: Option<Flight>,
    /// Our last patch and the version that it made, until the watch has shown that.
    pub patched: Option<(SentPatch, u64)>,
    pub retry: Option<Box<Retry>>,
    /// Queues hold only UIDs. These say whether the pod is in one, so that it is not added over and over.
    pub in_window: Option<Urgency>,
    pub in_batch: Option<Urgency>,
    /// `None` until its first phase has been decided.
    pub state: Option<PodState>,
    pub blocked_since: Option<Instant>,
    pub wakes_at: Option<Instant>,
    is_touched: bool,
}

impl Entry {
    pub fn new(pod: Tracked) -> Self {
        let is_old = pod.view.status.is_terminal() && !pod.is_protected();
        Self {
            pod,
            standing: if is_old { Standing::Backfill } else { Standing::Unrecorded },
            listed_in: 0,
            page: None,
            flight: None,
            patched: None,
            retry: None,
            in_window: None,
            in_batch: None,
            state: None,
            blocked_since: None,
            wakes_at: None,
            is_touched: false,
        }
    }

    pub fn urgency(&self) -> Urgency {
        if self.pod.is_being_deleted() {
            Urgency::Deleting
        } else if self.standing == Standing::Unrecorded || self.pod.is_protected() {
            Urgency::Normal
        } else {
            Urgency::Background
        }
    }

    /// Whether the pod's next event is likely to be that of our own patch.
    pub fn awaits_echo(&self) -> bool {
        self.patched.is_some() || matches!(self.flight, Some(Flight::Patch(_)))
    }

    /// Whether the watch has shown the pod released. A restore of etcd that undid its record would undo that too.
    pub fn is_settled(&self) -> bool {
        self.pod.recorded.is_some() && self.pod.is_released() && self.patched.is_none()
    }

    /// Whether podledger has more to write for this pod.
    pub fn is_open(&self) -> bool {
        !matches!(self.state, Some(PodState::Done | PodState::LeftToEngine))
    }
}

#[derive(Default)]
pub struct Pods {
    /// The hasher has no random key, so the order is the same in every run. The API server chooses the UIDs.
    entries: HashMap<Uid, Box<Entry>, BuildHasherDefault<DefaultHasher>>,
    touched: Vec<Uid>,
}

impl Pods {
    pub fn get(&self, uid: Uid) -> Option<&Entry> {
        self.entries.get(&uid).map(|entry| &**entry)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values().map(|entry| &**entry)
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn insert(&mut self, entry: Entry) {
        let uid = entry.pod.reference.uid;
        self.entries.insert(uid, Box::new(entry));
        self.touch(uid);
    }

    pub fn remove(&mut self, uid: Uid) -> Option<Box<Entry>> {
        self.entries.remove(&uid)
    }

    pub fn change(&mut self, uid: Uid) -> Option<&mut Entry> {
        let entry = self.entries.get_mut(&uid)?;
        mark(entry, &mut self.touched);
        Some(entry)
    }

    pub fn touch(&mut self, uid: Uid) {
        self.change(uid);
    }

    /// For changes that most pods are indifferent to: `change` says whether this one is not.
    pub fn change_if(&mut self, uid: Uid, change: impl FnOnce(&mut Entry) -> bool) {
        if let Some(entry) = self.entries.get_mut(&uid)
            && change(entry)
        {
            mark(entry, &mut self.touched);
        }
    }

    pub fn change_all(&mut self, mut change: impl FnMut(&mut Entry)) {
        for entry in self.entries.values_mut() {
            change(entry);
            mark(entry, &mut self.touched);
        }
    }

    pub fn has_touched(&self) -> bool {
        !self.touched.is_empty()
    }

    /// The pods that have changed since this was last called. Each must then be passed to `settle`.
    pub fn take_touched(&mut self) -> Vec<Uid> {
        std::mem::take(&mut self.touched)
    }

    /// The pod, for deciding its phase.
    pub fn settle(&mut self, uid: Uid) -> Option<&mut Entry> {
        let entry = self.entries.get_mut(&uid)?;
        entry.is_touched = false;
        Some(entry)
    }
}

fn mark(entry: &mut Entry, touched: &mut Vec<Uid>) {
    if !std::mem::replace(&mut entry.is_touched, true) {
        touched.push(entry.pod.reference.uid);
    }
}
