//! The next step for a pod: a pure function of what is known about it and the time.

use jiff::{SignedDuration, Timestamp};

use super::{
    patch::Patch,
    tracked::{Duty, Labelled, Tracked},
};
use crate::{
    engine::{Finalizer, flyte::Verdict},
    outcome::{Ending, Outcome, Progress, classify, reason},
    pod::{after, node::NodeState},
};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Step {
    /// The work goes on.
    Run,
    AwaitKubelet(Timestamp),
    /// Propeller has not saved the result. A deleted pod waits only until the given time.
    Hold(Option<Timestamp>),
    Read(Lookup),
    Record(Ending),
    Patch(Patch),
    /// Recorded and released, but propeller still needs the pod that its own finalizer keeps.
    LeaveToFlyte,
    Done,
}

/// A live read, for where a cache that is behind could lead to a wrong record.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lookup {
    Node,
    Workflow,
    Pod,
}

pub fn decide(pod: &Tracked, hold_cap: SignedDuration, now: Timestamp) -> Step {
    match (pod.duty, pod.recorded) {
        (Duty::Observe | Duty::Ignore, _) if pod.is_protected() && !pod.history.vanished => {
            Step::Patch(Patch::Remove(Finalizer::Ours.into()))
        }
        (Duty::Ignore, _) | (Duty::Observe, Some(_)) => Step::Done,
        (Duty::Protect, Some(outcome)) => after_record(pod, outcome),
        (_, None) => before_record(pod, hold_cap, now),
    }
}

fn before_record(pod: &Tracked, hold_cap: SignedDuration, now: Timestamp) -> Step {
    if let Some(ending) = &pod.ending {
        return Step::Record(Ending::clone(ending));
    }
    let ending = match classify(&pod.view, &pod.history, pod.node, now) {
        Progress::Running if pod.duty == Duty::Protect && pod.labelled == Labelled::No => {
            return Step::Patch(Patch::Adopt);
        }
        Progress::Running => return Step::Run,
        Progress::AwaitingKubelet(deadline) => return Step::AwaitKubelet(deadline),
        Progress::NeedsNode => return Step::Read(Lookup::Node),
        Progress::Ended(ending) => ending,
    };
    if ending.is_presumed && !pod.is_confirmed {
        return Step::Read(Lookup::Pod);
    }
    if pod.verdict == Verdict::Unread && (ending.outcome.is_own() || pod.identity.step.is_none()) {
        return Step::Read(Lookup::Workflow);
    }
    // A pod that was stopped never waits: propeller would take its exit 0 for a success.
    if ending.outcome.is_own() && !pod.verdict.is_done() && !pod.history.vanished {
        let until = pod.history.deleted_at.map(|deleted_at| after(deleted_at, hold_cap));
        if until.is_none_or(|until| now < until) {
            return Step::Hold(until);
        }
    }
    Step::Record(with_verdict(ending, pod.verdict))
}

/// A Flyte task that raises an exception writes an error file and exits 0.
pub fn with_verdict(ending: Ending, verdict: Verdict) -> Ending {
    match (ending.outcome, verdict) {
        (Outcome::Succeeded, Verdict::Failed) => {
            Ending { outcome: Outcome::Failed, reason: reason::TASK_ERROR.into(), ..ending }
        }
        _ => ending,
    }
}

fn after_record(pod: &Tracked, outcome: Outcome) -> Step {
    if pod.history.vanished {
        return Step::Done;
    }
    let is_kept_by_flyte =
        pod.identity.flyte.is_some() && pod.is_leaving() && !(pod.finalizers - Finalizer::Ours).is_empty();
    // A result of its own is worth reading even when the node is gone.
    let node = (!outcome.is_own() && pod.view.node.is_some()).then_some(pod.node);
    if is_kept_by_flyte && (pod.verdict.is_done() || matches!(node, Some(NodeState::Gone | NodeState::Unreachable))) {
        return Step::Patch(Patch::Release { outcome, finalizers: pod.finalizers });
    }
    if is_kept_by_flyte && pod.verdict == Verdict::Unread {
        return Step::Read(Lookup::Workflow);
    }
    if pod.is_protected() || pod.labelled != Labelled::Outcome {
        return Step::Patch(Patch::Release { outcome, finalizers: pod.finalizers & Finalizer::Ours });
    }
    match node {
        _ if !is_kept_by_flyte => Step::Done,
        Some(NodeState::Unread) => Step::Read(Lookup::Node),
        _ => Step::LeaveToFlyte,
    }
}
