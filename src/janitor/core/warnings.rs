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

#[cfg(test)]
mod tests {
    use super::{super::fixtures::*, *};
    use crate::pod::Uid;

    fn event(namespace: &'static str, about: Uid) -> Change<Box<wire::Event>> {
        let mut event = Box::new(wire::Event { reason: "FailedMount".into(), ..<_>::default() });
        (event.metadata.namespace, event.involved_object.uid) = (namespace.into(), about.to_string().into());
        Change::Applied(event)
    }

    #[test]
    fn an_event_that_comes_before_its_pod_is_kept_within_a_bound_and_only_from_its_namespace() {
        let cx = context(&[]);
        for (namespace, storm, reason) in
            [("team", 9, "FailedMount"), ("other", 9, "Deleted"), ("team", 9999, "Deleted")]
        {
            let (mut warnings, mut pods) = (Warnings::new(Policy::Wait), one_pod(&cx));
            warnings.on_change(&event(namespace, UID), &mut Pods::default(), cx.now.instant);
            for other in 2..storm {
                warnings.on_change(&event("team", Uid::from_u128(other)), &mut pods, cx.now.instant);
            }
            warnings.add(pod(&mut pods));
            assert!(warnings.early.len() <= MAX_EARLY);
            assert_eq!(pod(&mut pods).ending_so_far(jiff::Timestamp::MAX).unwrap().reason, reason);
        }
    }
}
