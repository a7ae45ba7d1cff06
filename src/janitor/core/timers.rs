//! Wakes pods at their deadlines.

use std::{collections::BTreeSet, time::Instant};

use super::pods::{Entry, Pods};
use crate::pod::Uid;

#[derive(Default)]
pub struct Timers(BTreeSet<(Instant, Uid)>);

impl Timers {
    /// Replaces the pod's timer.
    pub fn set(&mut self, entry: &mut Entry, at: Option<Instant>) {
        let (uid, previous) = (entry.pod.reference.uid, std::mem::replace(&mut entry.wakes_at, at));
        if previous != at {
            if let Some(previous) = previous {
                self.0.remove(&(previous, uid));
            }
            self.0.extend(at.map(|at| (at, uid)));
        }
    }

    pub fn fire(&mut self, pods: &mut Pods, now: Instant) {
        while self.next_due().is_some_and(|at| at <= now)
            && let Some((_, uid)) = self.0.pop_first()
        {
            if let Some(entry) = pods.change(uid) {
                entry.wakes_at = None;
            }
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.0.first().map(|(at, _)| *at)
    }
}
