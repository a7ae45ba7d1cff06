//! Which namespaces are being deleted. Their owners wait for their pods, so their pods must not wait for their owners.

use std::{collections::BTreeSet, time::Instant};

use compact_str::CompactString;

use super::{feed::Feed, pods::Pods};
use crate::{cluster::watch::Change, lifecycle::Tracked, pod::wire, text};

pub struct Namespaces {
    pub feed: Feed,
    ending: BTreeSet<CompactString>,
}

impl Namespaces {
    pub fn new(now: Instant) -> Self {
        Self { feed: Feed::new(now), ending: BTreeSet::new() }
    }

    pub fn inform(&self, pod: &mut Tracked) {
        pod.is_namespace_ending = self.ending.contains(&pod.reference.namespace);
    }

    pub fn on_change(&mut self, change: &Change<Box<wire::Object>>, pods: &mut Pods, now: Instant) {
        self.feed.note(change, now);
        match change {
            Change::Lost | Change::Listing => self.ending.clear(),
            Change::Listed => {}
            Change::Deleted(namespace) => {
                self.ending.remove(&*wire::lossy(&namespace.metadata.name));
            }
            Change::Applied(namespace) => {
                let name =
                    text::name(&namespace.metadata.name).filter(|_| namespace.metadata.deletion_timestamp.is_some());
                if let Some(name) = name.filter(|name| self.ending.insert(name.clone())) {
                    let inside = pods.iter().map(|entry| &entry.pod.reference).filter(|pod| pod.namespace == name);
                    for uid in inside.map(|pod| pod.uid).collect::<Vec<_>>() {
                        pods.touch(uid);
                    }
                }
            }
        }
    }
}
