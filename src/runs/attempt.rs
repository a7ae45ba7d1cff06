//! One pod, recorded or live, as an attempt at a subtask. It is small, so that those of a whole ledger fit in memory.

use jiff::Timestamp;

use crate::{
    engine::Family,
    ledger::{Origin, Record},
    lifecycle::Tracked,
    outcome::Outcome,
    pod::{Uid, exit::OOM_KILLED},
    text::{self, Shared},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Running,
    /// It exited 0, and its engine has yet to save whether that was a success.
    Held,
    Ended(Outcome),
}

impl State {
    pub const SUCCEEDED: Self = Self::Ended(Outcome::Succeeded);

    pub fn has_ended(self) -> bool {
        matches!(self, Self::Ended(_))
    }

    pub fn is_unsuccessful(self) -> bool {
        self.has_ended() && self != Self::SUCCEEDED
    }
}

/// What says which of the runs of one name a pod belongs to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Tie {
    /// Its owner is the run.
    Owner,
    Name,
    /// The first release recorded no owner.
    Unrecorded,
}

pub struct Attempt<T> {
    pub(super) namespace: Option<Shared>,
    pub(super) run: Option<Shared>,
    pub(super) workflow: Option<Shared>,
    pub(super) step: Option<Shared>,
    pub(super) engine: Family,
    pub(super) owner: Option<Uid>,
    pub(super) tie: Tie,
    pub(super) owner_is_subtask: bool,
    pub(super) index: Option<u32>,
    pub(super) number: Option<u32>,
    pub began_at: Timestamp,
    pub(super) ended_at: Timestamp,
    /// When it was recorded, or created if it is live.
    pub(super) noted_at: Timestamp,
    pub(super) origin: Origin,
    /// Its place in the reading, which tells the order within one second.
    pub(super) sequence: usize,
    pub state: State,
    pub is_recorded: bool,
    /// What the caller keeps of its record. For a pod that still runs, the outcome and reason mean nothing.
    pub detail: T,
}

impl<T> Attempt<T> {
    pub fn recorded(record: Record, keep: impl FnOnce(Record) -> T) -> Self {
        let shared = |name: &Option<String>| name.as_ref().and_then(text::shared);
        let owner = record.owner_uid.as_ref().and_then(|uid| uid.parse().ok());
        Self {
            namespace: text::shared(&record.namespace),
            run: shared(&record.run),
            workflow: shared(&record.workflow),
            step: shared(&record.step),
            engine: record.engine,
            owner,
            tie: match owner {
                Some(_) if record.owner_is_run == Some(true) => Tie::Owner,
                None if record.rule.is_none() => Tie::Unrecorded,
                _ => Tie::Name,
            },
            owner_is_subtask: record.owner_is_subtask == Some(true),
            index: record.index,
            number: record.attempt,
            began_at: record.started_at.unwrap_or(record.ended_at()),
            ended_at: record.ended_at(),
            noted_at: record.recorded_at,
            origin: record.origin(),
            sequence: 0,
            state: State::Ended(record.outcome),
            is_recorded: true,
            detail: keep(record),
        }
    }

    /// `keep` is given the record that the pod would get now.
    pub fn live(pod: &Tracked, now: Timestamp, keep: impl FnOnce(Record) -> T) -> Self {
        let ending = pod.ending_so_far(now);
        let state = match ending.as_ref().map(|ending| ending.outcome) {
            None => State::Running,
            Some(Outcome::Succeeded) if pod.is_needed() && pod.recorded.is_none() => State::Held,
            Some(outcome) => State::Ended(outcome),
        };
        let record = pod.record(&ending.unwrap_or_default(), true, now);
        let began_at = record.started_at.unwrap_or(pod.created_at);
        let mut attempt =
            Self { began_at, noted_at: pod.created_at, state, is_recorded: false, ..Self::recorded(record, keep) };
        if attempt.tie == Tie::Unrecorded {
            attempt.tie = Tie::Name;
        }
        // So that any record of the pod counts as the earlier.
        attempt.origin.recorded_at = Timestamp::MAX;
        attempt
    }
}

pub fn is_oom_kill(record: &Record) -> bool {
    record.reason == OOM_KILLED
}
