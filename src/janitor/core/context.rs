//! What every part of the core is handed: the settings, the time, and somewhere to put its effects.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::protocol::{Effect, Now, Report, Request, Subject, Unstored};
use crate::{
    cluster::{
        ApiError,
        retry::{Backoff, Patience},
    },
    lifecycle::{Phase, Policy, Tracked},
    metrics::Operation,
    settings::Settings,
};

/// Someone is waiting for `Policy::LetGo`, so it gives up on a request after so many tries.
const MAX_TRIES: u32 = 3;
/// Throttling and conflicts pass by themselves, so they get more.
pub const MAX_TRIES_IN_A_CROWD: u32 = 30;

pub struct Context {
    pub settings: Arc<Settings>,
    pub policy: Policy,
    pub now: Now,
    pub effects: Vec<Effect>,
    backoff: Backoff,
}

impl Context {
    pub fn new(settings: Arc<Settings>, policy: Policy, seed: u64, now: Now) -> Self {
        Self { settings, policy, now, effects: Vec::new(), backoff: Backoff::new(seed) }
    }

    pub fn phase(&self, pod: &Tracked) -> Phase {
        Phase::of(pod, self.policy, &self.settings, self.now.cluster)
    }

    /// `failures` counts the earlier tries of this request.
    pub fn send(&mut self, request: Request, failures: u32) {
        self.effects.push(Effect::Send(request, Patience::after(failures)));
    }

    pub fn report(&mut self, report: Report) {
        self.effects.push(Effect::Report(report));
    }

    pub fn report_failure(&mut self, operation: Operation, pod: Option<&Tracked>, error: &ApiError) {
        let subject = pod.map_or(Subject::Cluster, |pod| Subject::Pod(pod.reference.clone()));
        self.report(Report::Failed(operation, subject, error.clone()));
    }

    /// Leaves a trace of a pod that has ended and goes without a record.
    pub fn report_unstored(&mut self, pod: &Tracked, why: Unstored) {
        let ending = pod.ending.as_deref().cloned().or_else(|| pod.ending_so_far(self.now.cluster));
        if let Some(ending) = ending.filter(|_| pod.recorded.is_none()) {
            self.report(Report::Unstored(Box::new(pod.record(&ending, false, self.now.cluster)), why));
        }
    }

    pub fn retry_at(&mut self, failures: u32, longest: Duration) -> Instant {
        self.now.instant + self.backoff.wait(failures, longest)
    }

    pub fn gives_up(&self, failures: u32, error: &ApiError) -> bool {
        let is_crowded = error.is_conflict() || matches!(error, ApiError::Throttled(_));
        self.policy != Policy::Wait && failures >= if is_crowded { MAX_TRIES_IN_A_CROWD } else { MAX_TRIES }
    }
}
