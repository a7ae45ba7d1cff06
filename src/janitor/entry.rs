//! A pod's place in the janitor's queues, and moving it on.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::{
    Alarm, Janitor,
    decide::{Lookup, Step, decide},
    patch::Patch,
    requests::Request,
    tracked::Tracked,
};
use crate::{metrics::PodState, pod::Uid};

/// Deadlines are in the cluster's time, which can jump, so none is slept through in one piece.
const LONGEST_SLEEP: Duration = Duration::from_mins(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Urgency {
    /// The pod is being deleted, so someone may be waiting.
    Leaving,
    Normal,
    /// Old finished pods, and retries.
    Background,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Work {
    None,
    QueuedToRecord(Urgency),
    QueuedForRequest(Urgency),
    /// A request about the pod is on its way. Its reply moves the pod on.
    InFlight,
}

pub struct Entry {
    pub pod: Tracked,
    pub work: Work,
    /// The number of the last list that showed it.
    pub listed_in: u32,
    /// It had ended before podledger first saw it.
    pub is_old: bool,
    /// Our last patch and the version that it made. Events from before that are still on their way.
    pub patched: Option<(Patch, u64)>,
    pub retry: Option<Box<Retry>>,
    pub blocked_since: Option<Instant>,
    state: Option<PodState>,
    wakes_at: Option<Instant>,
}

pub struct Retry {
    /// The request that failed. Another need not wait.
    pub patch: Option<Patch>,
    pub failures: u32,
    pub at: Instant,
}

impl Entry {
    pub fn new(pod: Tracked) -> Self {
        let is_old = pod.view.status.is_terminal() && !pod.is_protected();
        Self {
            pod,
            is_old,
            work: Work::None,
            listed_in: 0,
            patched: None,
            retry: None,
            blocked_since: None,
            state: None,
            wakes_at: None,
        }
    }

    fn urgency(&self) -> Urgency {
        match (self.pod.is_leaving(), self.is_old) {
            (true, _) => Urgency::Leaving,
            (false, true) => Urgency::Background,
            (false, false) => Urgency::Normal,
        }
    }

    pub fn state(&self) -> Option<PodState> {
        self.state
    }

    fn state_at(&self, step: &Step) -> PodState {
        match step {
            Step::Run | Step::Patch(Patch::Adopt) => PodState::Running,
            Step::AwaitKubelet(_) => PodState::Terminating,
            Step::LeaveToFlyte => PodState::LeftToFlyte,
            Step::Done => PodState::Done,
            _ if self.urgency() == Urgency::Background => PodState::Backfill,
            Step::Hold(_) => PodState::Held,
            Step::Read(_) | Step::Record(_) if self.pod.recorded.is_none() => PodState::Recording,
            _ => PodState::Releasing,
        }
    }
}

impl Janitor {
    pub(super) fn next_step(&self, pod: &Tracked) -> Step {
        decide(pod, self.settings.flyte_hold_cap, self.api.now())
    }

    /// Puts the pod where its next step will be taken.
    pub(super) fn advance(&mut self, uid: Uid) {
        let Some(entry) = self.pods.get_mut(&uid).filter(|entry| entry.work != Work::InFlight) else { return };
        let step = decide(&entry.pod, self.settings.flyte_hold_cap, self.api.now());
        let urgency = entry.urgency();

        let state = entry.state_at(&step);
        if let Some(previous) = entry.state.replace(state) {
            self.metrics.pods(previous).dec();
        }
        self.metrics.pods(state).inc();
        let keeps_pod = entry.pod.is_protected() || matches!(step, Step::Patch(patch) if !patch.removes().is_empty());
        if keeps_pod && matches!(state, PodState::Recording | PodState::Releasing) {
            self.blocked.insert((*entry.blocked_since.get_or_insert_with(Instant::now), uid));
        } else if let Some(since) = entry.blocked_since.take() {
            self.blocked.remove(&(since, uid));
        }

        match step {
            Step::Done if entry.pod.history.vanished => self.forget(uid),
            Step::Run | Step::Hold(None) | Step::LeaveToFlyte | Step::Done => {}
            Step::AwaitKubelet(deadline) | Step::Hold(Some(deadline)) => self.wake_at_time(uid, deadline),
            Step::Read(Lookup::Node) => self.ask_for_node(uid),
            Step::Read(Lookup::Workflow) => self.ask_for_workflow(uid),
            Step::Read(Lookup::Pod) => self.queue_request(uid, None, urgency),
            Step::Patch(patch) => self.queue_request(uid, Some(patch), urgency),
            Step::Record(ending) => {
                if !ending.is_presumed {
                    entry.pod.ending = Some(Box::new(ending));
                }
                let queued = Work::QueuedToRecord(urgency);
                if entry.pod.may_be_filed_elsewhere {
                    entry.work = Work::InFlight;
                    self.searches.add(&entry.pod.pod.namespace, uid);
                } else if std::mem::replace(&mut entry.work, queued) != queued {
                    let series = entry.pod.series.clone();
                    self.queue_record(series, uid, urgency);
                }
            }
        }
    }

    fn queue_request(&mut self, uid: Uid, patch: Option<Patch>, urgency: Urgency) {
        let Some(entry) = self.pods.get_mut(&uid) else { return };
        entry.retry.take_if(|retry| retry.patch != patch);
        if let Some(at) = entry.retry.as_ref().map(|retry| retry.at).filter(|at| *at > Instant::now()) {
            entry.work = Work::None;
            return self.wake_at(uid, at);
        }
        let urgency = if entry.retry.is_some() { Urgency::Background } else { urgency };
        let queued = Work::QueuedForRequest(urgency);
        if std::mem::replace(&mut entry.work, queued) != queued {
            self.requests.push(&entry.pod.series, urgency, Request::Pod(uid));
        }
    }

    fn wake_at_time(&mut self, uid: Uid, deadline: Timestamp) {
        let wait = Duration::try_from(deadline.duration_since(self.api.now())).unwrap_or_default();
        self.wake_at(uid, Instant::now() + wait.min(LONGEST_SLEEP));
    }

    fn wake_at(&mut self, uid: Uid, at: Instant) {
        if let Some(entry) = self.pods.get_mut(&uid).filter(|entry| entry.wakes_at.is_none_or(|set| at < set)) {
            entry.wakes_at = Some(at);
            self.set_alarm(at, Alarm::Pod(uid));
        }
    }

    pub(super) fn wake(&mut self, uid: Uid, alarm: Instant) {
        if self.pods.get_mut(&uid).is_some_and(|entry| entry.wakes_at.take_if(|set| *set == alarm).is_some()) {
            self.advance(uid);
        }
    }

    fn forget(&mut self, uid: Uid) {
        if let Some(entry) = self.pods.remove(&uid) {
            self.metrics.pods(PodState::Done).dec();
            self.nodes.forget(&entry.pod);
            self.workflows.forget(&entry.pod);
        }
    }
}
