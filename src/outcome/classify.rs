//! The rules that turn a pod's last state and its history into an outcome.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::{
    ending::{Ending, Outcome, reason},
    history::{History, Order},
};
use crate::pod::{
    PodView, after,
    node::NodeState,
    status::{Cause, Exit, OOM_KILLED, Phase},
};

/// How long past its grace period a deleted pod's kubelet gets to report.
const KUBELET_PATIENCE: SignedDuration = SignedDuration::from_secs(30);
/// A kubelet that evicts a pod can report the killed container a moment before it says why.
const REASON_PATIENCE: SignedDuration = SignedDuration::from_secs(5);
/// A deletion this long after a kill did not cause it: a kubelet's final delete follows within seconds.
const UNRELATED_AFTER: SignedDuration = SignedDuration::from_secs(60);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Progress {
    Running,
    /// The ending is near, and the kubelet has until then to report it.
    AwaitingKubelet(Timestamp),
    /// The answer depends on the node, whose state is `Unread`.
    NeedsNode,
    Ended(Ending),
}

pub fn classify(pod: &PodView, history: &History, node: NodeState, now: Timestamp) -> Progress {
    let status = &pod.status;
    let exit = status.exit.as_deref();
    let is_deleted = pod.deletion.is_some() || history.vanished;
    let ended_first = ended_first(pod, history);
    let is_reported = status.is_terminal() || exit.is_some_and(|exit| exit.is_primary || (is_deleted && ended_first));

    if is_reported {
        let awaits_reason = exit.filter(|exit| exit.is_signal() && !status.is_terminal() && !is_deleted);
        let deadline = awaits_reason.and_then(|exit| exit.finished_at).map(|at| after(at, REASON_PATIENCE));
        if let Some(deadline) = deadline.filter(|deadline| now < *deadline) {
            return Progress::AwaitingKubelet(deadline);
        }
    } else if !is_deleted {
        return Progress::Running;
    } else if let Some(deletion) = pod.deletion.filter(|_| pod.node.is_some() && !history.vanished) {
        let deadline = after(deletion.deadline, KUBELET_PATIENCE);
        match node {
            _ if now >= deadline => {}
            NodeState::Gone => {}
            NodeState::Unread => return Progress::NeedsNode,
            _ => return Progress::AwaitingKubelet(deadline),
        }
    }

    let ended = |outcome, reason: &str, message: Option<&Arc<str>>| {
        let is_presumed = !is_reported && pod.node.is_some() && !history.vanished;
        Progress::Ended(Ending { outcome, reason: reason.into(), message: message.cloned(), is_presumed })
    };
    let caused = |outcome, cause: &Cause| ended(outcome, &cause.reason, cause.message.as_ref());
    let exit_message = exit.and_then(|exit| exit.message.as_ref());
    let by_itself = || {
        let (outcome, reason) = own_result(status.phase, exit);
        ended(outcome, reason, exit_message)
    };

    if ended_first {
        return by_itself();
    }
    let cause = status.cause.as_deref();
    if let Some(cause) = cause.filter(|_| history.order != Order::DeletedFirst) {
        if cause.reason == "DeadlineExceeded" {
            return caused(Outcome::Failed, cause);
        }
        if is_own_storage_limit(cause) {
            return ended(Outcome::Failed, reason::STORAGE_LIMIT, cause.message.as_ref());
        }
    }
    if let Some(cause) =
        cause.filter(|cause| is_infrastructure(cause)).or(status.disruption.as_ref().map(|it| &it.cause))
    {
        return caused(Outcome::Preempted, cause);
    }
    if !is_deleted {
        return cause
            .filter(|_| status.phase == Some(Phase::Failed))
            .map_or_else(by_itself, |it| caused(Outcome::Failed, it));
    }
    if pod.node.is_some() {
        match node {
            NodeState::Unread if !history.vanished => return Progress::NeedsNode,
            // A kubelet that reported the exit outlived the deletion, whatever became of its node later.
            NodeState::Gone | NodeState::Unreachable if exit.is_none() => {
                return ended(Outcome::Preempted, reason::NODE_LOST, None);
            }
            _ if history.node_was_draining || node == NodeState::Draining => {
                return ended(Outcome::Preempted, reason::NODE_REMOVAL, exit_message);
            }
            _ => {}
        }
    }
    match status.obstacle.as_ref().or(history.obstacle.as_ref()) {
        Some(obstacle) => caused(Outcome::Aborted, obstacle),
        None => ended(Outcome::Aborted, reason::DELETED, exit_message),
    }
}

/// Whether the work ended by itself before anyone asked the pod to go.
fn ended_first(pod: &PodView, history: &History) -> bool {
    let status = &pod.status;
    let by_kubelet = status.is_by_kubelet();
    let Some(exit) = status.exit.as_deref() else {
        let is_plain_success = status.phase == Some(Phase::Succeeded) && !by_kubelet;
        return match history.order {
            Order::EndedFirst => true,
            Order::DeletedFirst => false,
            Order::Unknown => is_plain_success && status.disruption.is_none(),
        };
    };
    let finished_before = |time: Option<Timestamp>| exit.finished_at.zip(time).is_some_and(|(end, time)| end < time);
    match (history.order, &status.disruption, pod.deletion) {
        (Order::EndedFirst, ..) => !(by_kubelet && exit.is_signal()),
        (Order::DeletedFirst, ..) => false,
        // A kubelet stops only pods that still run, which after the work's end takes another container.
        _ if by_kubelet && !exit.has_companions => false,
        (_, Some(disruption), _) => !exit.is_signal() && finished_before(disruption.at),
        _ if by_kubelet => false,
        (_, None, Some(deletion)) if exit.is_signal() => {
            finished_before(deletion.requested_at().checked_sub(UNRELATED_AFTER).ok())
        }
        // Only a pod that has not ended is given a grace period.
        (_, None, Some(deletion)) if deletion.grace.is_positive() => finished_before(Some(deletion.requested_at())),
        _ => true,
    }
}

fn own_result(phase: Option<Phase>, exit: Option<&Exit>) -> (Outcome, &str) {
    match exit {
        // A child process can be OOMKilled while the container exits 0.
        Some(exit) if exit.is_oom() => (Outcome::Failed, OOM_KILLED),
        Some(exit) if exit.code != 0 => (Outcome::Failed, exit.reason.as_deref().unwrap_or(reason::ERROR)),
        Some(exit) if exit.is_primary || exit.has_companions => (Outcome::Succeeded, reason::COMPLETED),
        _ if phase == Some(Phase::Failed) => (Outcome::Failed, reason::ERROR),
        _ => (Outcome::Succeeded, reason::COMPLETED),
    }
}

/// The kubelet calls this an eviction too. Only its message tells it from node pressure on every version.
fn is_own_storage_limit(cause: &Cause) -> bool {
    const PHRASES: [&str; 3] =
        ["exceeds the limit", "exceeds the total limit", "exceeded its local ephemeral storage limit"];
    cause.reason == "Evicted" && cause.message.as_ref().is_some_and(|text| PHRASES.iter().any(|it| text.contains(it)))
}

fn is_infrastructure(cause: &Cause) -> bool {
    const REASONS: [&str; 8] = [
        "Evicted",
        "NodeAffinity",
        "NodeLost",
        "NodeShutdown",
        "Preempting",
        "Shutdown",
        "Terminated",
        "UnexpectedAdmissionError",
    ];
    REASONS.contains(&cause.reason.as_str())
        || cause.reason.starts_with("OutOf")
        || cause.message.as_ref().is_some_and(|text| text.starts_with("Pod was rejected"))
}
