//! Hands Warning Events to their pods. Each pod keeps two at most, so a storm of them costs no memory.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::pods::Pods;
use crate::{
    cluster::watch::Change,
    lifecycle::{Policy, Tracked},
    pod::{
        warning::{PodId, Warning},
        wire,
    },
};

/// The watch of Events can be ahead of the watch of pods, so the last few for unknown pods are kept.
const MAX_EARLY: usize = 256;
/// How long pods wait for the first list of Events, and how long once that has failed.
const PATIENCE: Duration = Duration::from_secs(15);
const PATIENCE_AFTER_FAILURE: Duration = Duration::from_secs(2);

pub struct Warnings {
    is_awaited: bool,
    /// `None` until the pods have been listed, which comes first.
    give_up_at: Option<Instant>,
    early: VecDeque<(PodId, Warning)>,
}

impl Warnings {
    /// Whoever watches nothing has read the Events already.
    pub fn new(policy: Policy) -> Self {
        Self { is_awaited: policy == Policy::Wait, give_up_at: None, early: VecDeque::new() }
    }

    pub fn inform(&self, pod: &mut Tracked) {
        pod.awaits_events = self.is_awaited;
    }

    pub fn add(&self, pod: &mut Tracked) {
        for (about, warning) in &self.early {
            if about.is(&pod.reference) {
                pod.see_warning(warning.clone());
            }
        }
    }

    pub fn on_pods_listed(&mut self, now: Instant) {
        self.wait_at_most(now + PATIENCE);
    }

    fn wait_at_most(&mut self, until: Instant) {
        self.give_up_at = Some(self.give_up_at.map_or(until, |earlier| earlier.min(until)));
    }

    pub fn on_change(&mut self, change: &Change<Box<wire::Event>>, pods: &mut Pods, now: Instant) {
        match change {
            Change::Lost => self.wait_at_most(now + PATIENCE_AFTER_FAILURE),
            Change::Listed => self.wait_at_most(now),
            Change::Listing | Change::Deleted(_) => {}
            Change::Applied(event) => {
                let Some((about, warning)) = Warning::of(event) else { return };
                if pods.get(about.uid).is_none() {
                    self.early.drain(..self.early.len().saturating_sub(MAX_EARLY - 1));
                    return self.early.push_back((about, warning));
                }
                pods.change_if(about.uid, |it| about.is(&it.pod.reference) && it.pod.see_warning(warning));
            }
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.give_up_at.filter(|_| self.is_awaited)
    }

    pub fn fire(&mut self, pods: &mut Pods, now: Instant) {
        if self.next_due().is_some_and(|at| at <= now) {
            self.is_awaited = false;
            pods.change_all(|_| {});
        }
    }
}
