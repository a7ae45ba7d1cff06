//! Which namespaces are being deleted. Their owners wait for their pods, so their pods must not wait for their owners.

use std::{collections::BTreeMap, time::Instant};

use compact_str::CompactString;
use jiff::Timestamp;

use super::{feed::Feed, pods::Pods};
use crate::{cluster::watch::Change, lifecycle::Tracked, pod::wire, text};

pub struct Namespaces {
    pub feed: Feed,
    deleted_at: BTreeMap<CompactString, Timestamp>,
}

impl Namespaces {
    pub fn new(now: Instant) -> Self {
        Self { feed: Feed::new(now), deleted_at: BTreeMap::new() }
    }

    pub fn inform(&self, pod: &mut Tracked) {
        pod.see_namespace(self.deleted_at.get(&pod.reference.namespace).copied());
    }

    pub fn on_change(&mut self, change: &Change<Box<wire::Object>>, pods: &mut Pods, now: Instant) {
        self.feed.note(change, now);
        match change {
            Change::Lost | Change::Listing => self.deleted_at.clear(),
            Change::Listed => {}
            Change::Deleted(namespace) => drop(self.deleted_at.remove(&*wire::lossy(&namespace.metadata.name))),
            Change::Applied(namespace) => {
                let meta = &namespace.metadata;
                let Some((name, at)) = text::name(&meta.name).zip(wire::timestamp(meta.deletion_timestamp)) else {
                    return;
                };
                if self.deleted_at.insert(name.clone(), at) != Some(at) {
                    let inside = pods.iter().map(|entry| &entry.pod.reference).filter(|pod| pod.namespace == name);
                    inside.map(|pod| pod.uid).collect::<Vec<_>>().into_iter().for_each(|uid| pods.touch(uid));
                }
            }
        }
    }
}
