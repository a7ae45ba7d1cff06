//! Takes in the pod watch. It shows all pods, since a label selector would hide one whose labels were stripped.

use std::collections::hash_map;

use bytes::Bytes;
use prost::Message;

use super::{
    Janitor,
    entry::Entry,
    tracked::{Duty, Tracked},
};
use crate::{
    cluster::watch::Change,
    metrics::Operation,
    names::label,
    pod::{Uid, wire},
    settings::Settings,
};

#[derive(Default)]
pub struct Listing {
    number: u32,
    pub is_complete: bool,
}

impl Janitor {
    pub(super) fn on_pod(&mut self, change: Change) {
        match change {
            Change::Listing => self.listing = Listing { number: self.listing.number + 1, is_complete: false },
            Change::Applied(object) => self.see_pod(object, false),
            Change::Deleted(object) => self.see_pod(object, true),
            Change::Listed => {
                self.listing.is_complete = true;
                let missing = self.pods.iter_mut().filter(|(_, entry)| entry.listed_in != self.listing.number);
                let missing = missing.map(|(uid, entry)| {
                    // It may have changed its run, and been recorded under that, in the events that were missed.
                    entry.pod.may_be_filed_elsewhere |= !entry.pod.history.vanished;
                    entry.pod.history.vanished = true;
                    *uid
                });
                for uid in missing.collect::<Vec<_>>() {
                    self.advance(uid);
                }
            }
        }
    }

    fn see_pod(&mut self, object: Bytes, is_gone: bool) {
        let pod = match wire::Pod::decode(object) {
            Ok(pod) => pod,
            Err(error) => return self.metrics.error(Operation::Parse, &error),
        };
        let Ok(uid) = Uid::try_parse_ascii(&pod.metadata.uid) else { return };
        let entry = match self.pods.entry(uid) {
            hash_map::Entry::Occupied(known) => {
                let entry = known.into_mut();
                let was_protected = entry.pod.is_protected();
                entry.pod.update(&pod, &self.settings);
                if let Some((patch, _)) = entry.patched.filter(|(_, version)| entry.pod.view.version < *version) {
                    patch.apply(&mut entry.pod);
                }
                // With the outcome label it was another janitor, which records first.
                let is_unrecorded = entry.pod.recorded.is_none() && pod.metadata.label(label::OUTCOME).is_none();
                if was_protected
                    && (is_gone || !entry.pod.is_protected())
                    && is_unrecorded
                    && entry.pod.duty == Duty::Protect
                {
                    self.metrics.finalizers_lost.inc();
                }
                entry
            }
            hash_map::Entry::Vacant(slot) => {
                let Some(mut tracked) = Tracked::first_seen(&pod, &self.settings) else { return };
                if is_past_retention(&tracked, &self.settings, self.api.now()) {
                    return;
                }
                self.workflows.add(&mut tracked);
                slot.insert(Box::new(Entry::new(tracked)))
            }
        };
        entry.listed_in = self.listing.number;
        entry.pod.history.vanished = is_gone;
        self.nodes.inform(&mut entry.pod);
        self.advance(uid);
    }
}

/// An observed pod carries no mark of its record, so it would be recorded again after each pruning.
fn is_past_retention(pod: &Tracked, settings: &Settings, now: jiff::Timestamp) -> bool {
    let finished_at = pod.view.status.exit.as_ref().and_then(|exit| exit.finished_at);
    pod.duty == Duty::Observe
        && !pod.is_protected()
        && finished_at.is_some_and(|at| now.duration_since(at) > settings.ledger_retention)
}
