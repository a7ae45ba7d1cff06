//! The rules that turn evidence into an outcome. The first that fits decides. `explain` quotes them, and a test keeps
//! their list in `docs/records.md` the same.

use std::sync::Arc;

use super::{
    ending::{
        Basis, Ending,
        Outcome::{self, Aborted, Failed, Preempted, Succeeded},
        reason,
    },
    evidence::Evidence,
    history::{NodeRemoval, Order},
    word::{StopCause, Verdict},
};
use crate::pod::{
    exit::{Exit, OOM_KILLED},
    node::NodeState,
    status::{BY_KUBELET, Cause, Company, EVICTED, Phase},
};

pub struct Rule {
    pub name: &'static str,
    pub text: &'static str,
    basis: Basis,
    judge: fn(&Evidence) -> Option<Ending>,
}

pub static RULES: [Rule; 17] = [
    Rule {
        name: "OwnLimit",
        text: "The kubelet stopped it for passing its own time or storage limit.",
        basis: Basis::Pod,
        judge: own_limit,
    },
    Rule {
        name: "OwnSpec",
        text: "The kubelet refused it for something in its spec that any node would refuse.",
        basis: Basis::Pod,
        judge: own_spec,
    },
    Rule {
        name: "Withdrawn",
        text: "Kueue stopped it because its Workload was deleted, was deactivated or ran out of time.",
        basis: Basis::Pod,
        judge: withdrawn,
    },
    Rule {
        name: "Disrupted",
        text: "A kubelet, a scheduler, a queue or an eviction stopped it before its work had ended.",
        basis: Basis::Pod,
        judge: disrupted,
    },
    Rule {
        name: "UnseenExit",
        text: "Its container disappeared without reporting an exit, as after a reboot or a restart of the runtime.",
        basis: Basis::Pod,
        judge: unseen_exit,
    },
    Rule {
        name: "KilledWithNode",
        text: "A signal killed its work on a node that was already being removed.",
        basis: Basis::Pod,
        judge: killed_with_node,
    },
    Rule {
        name: "Exception",
        text: "It exited 0, but its engine marked the attempt as failed, which happens when a task raises an exception.",
        basis: Basis::Pod,
        judge: exception,
    },
    Rule {
        name: "OwnResult",
        text: "Its work ended by itself before anyone deleted or evicted the pod.",
        basis: Basis::Pod,
        judge: own_result,
    },
    Rule { name: "Timeout", text: "Its owner stopped it at a time limit.", basis: Basis::Pod, judge: timeout },
    Rule {
        name: "NodeLost",
        text: "Its node was gone or unreachable, and no kubelet reported an exit.",
        basis: Basis::Deletion,
        judge: node_lost,
    },
    Rule {
        name: "NodeRemoval",
        text: "It was deleted on a node that was already being removed.",
        basis: Basis::Deletion,
        judge: node_removal,
    },
    Rule { name: "Requeued", text: "Kueue suspended its Job.", basis: Basis::Deletion, judge: requeued },
    Rule {
        name: "DownAfterFailure",
        text: "It was deleted after one of its work's containers had failed, and before that container ran again.",
        basis: Basis::UnexplainedDeletion,
        judge: down_after_failure,
    },
    Rule {
        name: "BackoffLimit",
        text: "It had failed and restarted, and its Job deleted it at the backoff limit.",
        basis: Basis::Deletion,
        judge: backoff_limit,
    },
    Rule {
        name: "CouldNotRun",
        text: "It was deleted while something kept it from running.",
        basis: Basis::UnexplainedDeletion,
        judge: could_not_run,
    },
    Rule {
        name: "StoppedByOwner",
        text: "Its owner stopped it because the run was aborted, suspended or over, or because another pod had failed.",
        basis: Basis::Deletion,
        judge: stopped_by_owner,
    },
    Rule {
        name: "Deleted",
        text: "Someone deleted it before its work had ended.",
        basis: Basis::UnexplainedDeletion,
        judge: |it| Some(by_exit(it, Aborted, reason::DELETED)),
    },
];

impl Rule {
    pub fn named(name: &str) -> Option<&'static Self> {
        RULES.iter().find(|rule| rule.name == name)
    }

    pub(super) fn apply(&self, it: &Evidence) -> Option<Ending> {
        let ending = (self.judge)(it)?;
        // The exit that a kubelet makes up for a pod that never started says nothing.
        let own_exit = || it.pod.status.exit.clone().filter(|exit| it.history.has_started || !exit.is_unseen());
        Some(Ending { rule: Some(self.name), basis: self.basis, exit: ending.exit.or_else(own_exit), ..ending })
    }
}

fn ending(outcome: Outcome, reason: &str, message: Option<&Arc<str>>) -> Ending {
    Ending { outcome, reason: reason.into(), message: message.cloned(), ..Ending::default() }
}

fn by_cause(outcome: Outcome, cause: &Cause) -> Ending {
    ending(outcome, &cause.reason, cause.message.as_ref())
}

fn by_exit(it: &Evidence, outcome: Outcome, reason: &str) -> Ending {
    ending(outcome, reason, it.exit().and_then(|exit| exit.message.as_ref()))
}

fn by_failure(exit: &Arc<Exit>) -> Ending {
    let reason = match exit.reason.as_str() {
        _ if exit.is_oom() => OOM_KILLED,
        "" => reason::ERROR,
        reason => reason,
    };
    Ending { exit: Some(exit.clone()), ..ending(Failed, reason, exit.message.as_ref()) }
}

fn says(cause: &Cause, phrases: &[&str]) -> bool {
    cause.message.as_ref().is_some_and(|text| phrases.iter().any(|phrase| text.contains(phrase)))
}

fn own_limit(it: &Evidence) -> Option<Ending> {
    // The kubelet calls this an eviction too. Only its message tells it from node pressure on every version.
    const STORAGE: [&str; 3] =
        ["exceeds the limit", "exceeds the total limit", "exceeded its local ephemeral storage limit"];
    let cause = it
        .cause()
        .filter(|_| it.history.order != Order::DeletedFirst || it.history.troubles().was_evicted_while_running)?;
    match cause.reason.as_str() {
        reason::DEADLINE_EXCEEDED => Some(by_cause(Failed, cause)),
        EVICTED if says(cause, &STORAGE) => Some(ending(Failed, reason::STORAGE_LIMIT, cause.message.as_ref())),
        _ => None,
    }
}

fn own_spec(it: &Evidence) -> Option<Ending> {
    const REASONS: [&str; 11] = [
        "AppArmor",
        "InitContainerRestartPolicyForbidden",
        "NoNewPrivs",
        "PodFeatureUnsupported",
        "PodLevelResourcesNotSupported",
        "PodOSNotSupported",
        "PodOSSelectorNodeLabelDoesNotMatch",
        "ProcMount",
        "SMTAlignmentError",
        "SupplementalGroupsPolicyNotSupported",
        "SysctlForbidden",
    ];
    it.cause().filter(|cause| REASONS.contains(&cause.reason.as_str())).map(|cause| by_cause(Failed, cause))
}

fn withdrawn(it: &Evidence) -> Option<Ending> {
    let mark = it.mark()?;
    let is_deactivation = mark.reason.starts_with("WorkloadEvictedDueToDeactivated");
    if mark.reason.ends_with("MaximumExecutionTimeExceeded")
        || (is_deactivation && says(mark, &["maximum execution time"]))
    {
        return Some(ending(Failed, reason::DEADLINE_EXCEEDED, mark.message.as_ref()));
    }
    // Kueue says "due to" where it has deactivated a Workload itself.
    let is_by_a_person = match mark.reason.as_str() {
        "WorkloadDeleted" | "WorkloadEvictedDueToInactiveWorkload" => true,
        "WorkloadEvictedDueToDeactivated" => !says(mark, &["due to"]),
        "StoppedByKueue" => says(mark, &["Workload is deleted"]),
        _ => false,
    };
    is_by_a_person.then(|| by_cause(Aborted, mark))
}

fn disrupted(it: &Evidence) -> Option<Ending> {
    const REASONS: [&str; 9] = [
        "Evict",
        "Evicted",
        "NodeAffinity",
        "NodeLost",
        "NodeShutdown",
        "Preempting",
        "Shutdown",
        "Terminated",
        "UnexpectedAdmissionError",
    ];
    let is_by_cluster = |cause: &&Cause| {
        REASONS.contains(&cause.reason.as_str())
            || cause.reason.starts_with("OutOf")
            || says(cause, &["Pod was rejected"])
    };
    let cause = it.cause().filter(is_by_cluster).or_else(|| it.mark())?;
    // A pod that exits 0 loses its own reason, and reports tell node pressure from a shutdown by it.
    let is_pressure = cause.reason == BY_KUBELET && says(cause, &["low on resource", "node had condition"]);
    Some(ending(Preempted, if is_pressure { EVICTED } else { &cause.reason }, cause.message.as_ref()))
}

fn unseen_exit(it: &Evidence) -> Option<Ending> {
    it.exit().filter(|exit| exit.is_unseen())?;
    // With no start to be seen any more, only a janitor that watched can tell that there was none.
    let never_started = !it.history.has_started && (it.is_deleted() || it.history.was_seen_alive);
    let is_unprovoked = it.ended_first() || !it.is_deleted();
    let lost = || Ending { exit: it.pod.status.exit.clone(), ..by_exit(it, Preempted, reason::CONTAINER_LOST) };
    (is_unprovoked && !never_started && it.cause().is_none()).then(lost)
}

fn killed_with_node(it: &Evidence) -> Option<Ending> {
    let is_killed = it.exit().is_some_and(Exit::is_signal) && (it.ended_first() || !it.is_deleted());
    (is_killed && it.history.node_removal == NodeRemoval::Before).then(|| by_exit(it, Preempted, reason::NODE_REMOVAL))
}

fn exception(it: &Evidence) -> Option<Ending> {
    let own = own_result(it).filter(|own| own.outcome == Succeeded && it.owner.verdict == Verdict::Failed)?;
    // The engine may have given up a moment before the work finished.
    let is_timeout = it.owner.stop.as_ref().is_some_and(|stop| stop.cause == StopCause::TimedOut);
    let reason = if is_timeout { reason::DEADLINE_EXCEEDED } else { reason::TASK_ERROR };
    Some(ending(Failed, reason, it.owner.error.as_ref().or(own.message.as_ref())))
}

fn own_result(it: &Evidence) -> Option<Ending> {
    let status = &it.pod.status;
    if it.is_deleted() && !it.ended_first() {
        return None;
    }
    let has_failed = status.phase == Some(Phase::Failed);
    Some(match (it.cause(), &status.exit) {
        (Some(cause), _) if has_failed => by_cause(Failed, cause),
        (_, Some(exit)) if exit.is_failure() => by_failure(exit),
        // A sidecar's death fails the pod, and not the work.
        (_, exit) if has_failed && (exit.is_none() || (status.company == Company::Alone && !status.is_settled)) => {
            by_exit(it, Failed, reason::ERROR)
        }
        _ => by_exit(it, Succeeded, reason::COMPLETED),
    })
}

fn timeout(it: &Evidence) -> Option<Ending> {
    it.timeout().map(|stop| ending(Failed, reason::DEADLINE_EXCEEDED, stop.message.as_ref()))
}

fn node_lost(it: &Evidence) -> Option<Ending> {
    // A kubelet that reported the exit outlived the deletion, and so did a node whose removal began only later.
    let is_silent = it.exit().is_none_or(|exit| exit.is_unseen() && it.history.has_started);
    let is_lost =
        it.history.was_node_lost && it.exit().is_some() || matches!(it.node, NodeState::Gone | NodeState::Unreachable);
    let fits = it.pod.node.is_some() && is_lost && is_silent && it.history.node_removal != NodeRemoval::After;
    fits.then(|| ending(Preempted, reason::NODE_LOST, None))
}

fn node_removal(it: &Evidence) -> Option<Ending> {
    (it.history.node_removal == NodeRemoval::Before).then(|| by_exit(it, Preempted, reason::NODE_REMOVAL))
}

fn requeued(it: &Evidence) -> Option<Ending> {
    it.stop().filter(|stop| stop.cause == StopCause::Requeued).map(|_| by_exit(it, Preempted, reason::REQUEUED))
}

fn down_after_failure(it: &Evidence) -> Option<Ending> {
    it.history.troubles().setbacks.as_ref()?.current.as_ref().map(by_failure)
}

fn backoff_limit(it: &Evidence) -> Option<Ending> {
    it.stop().filter(|stop| matches!(stop.cause, StopCause::BackoffLimit { .. }))?;
    it.history.troubles().setbacks.as_ref()?.earlier.as_ref().map(by_failure)
}

fn could_not_run(it: &Evidence) -> Option<Ending> {
    it.obstacle().map(|obstacle| by_cause(Aborted, obstacle))
}

fn stopped_by_owner(it: &Evidence) -> Option<Ending> {
    let reason = match it.stop()?.cause {
        StopCause::BackoffLimit { siblings_from } if it.was_deleted_since(siblings_from) => reason::SIBLING_FAILED,
        StopCause::SiblingFailed => reason::SIBLING_FAILED,
        StopCause::RunAborted => reason::RUN_ABORTED,
        StopCause::RunEnded => reason::RUN_ENDED,
        StopCause::Suspended => reason::SUSPENDED,
        _ => return None,
    };
    Some(by_exit(it, Aborted, reason))
}
