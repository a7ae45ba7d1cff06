//! A pod's phase, which says its next step: a pure function of what is known about the pod and the time.

use jiff::{SignedDuration, Timestamp};
use strum::IntoStaticStr;

use super::{
    patch::Patch,
    tracked::{Duty, Exemption, Freshness, Holders, Labelled, Tracked},
};
use crate::{
    outcome::{Basis, Ending, NameWanted, Outcome, Progress, Verdict, reason},
    pod::{after, node::NodeState},
    settings::Settings,
};

/// A drain waits for a held pod, and cluster-autoscaler gives up on a node after about this long.
const HOLD_CAP_IN_A_DRAIN: SignedDuration = SignedDuration::from_mins(10);

#[derive(Debug, Clone, PartialEq, Eq, IntoStaticStr)]
pub enum Phase {
    /// The work goes on, and the pod lacks our finalizer or our labels.
    Adopting,
    Running,
    /// The end is near, and the kubelet has until then to report it.
    Stopping {
        until: Timestamp,
    },
    Reading(Lookup),
    /// The owner has until then to say why the pod was stopped, or what its exception was.
    AwaitingReason {
        until: Timestamp,
    },
    /// The engine has not saved the result. Only a deleted pod's hold has an end.
    Held {
        until: Option<Timestamp>,
    },
    Recording(Ending),
    Releasing(Patch),
    /// Recorded and released, but the engine still needs the pod that its own finalizer keeps.
    LeftToEngine,
    Done,
}

/// A live read, for where a cache that is behind could lead to a wrong record.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lookup {
    Node,
    Owner,
    Pod,
    /// Only their first list is waited for.
    Events,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Policy {
    /// Wait for kubelets and engines, as the janitor does.
    Wait,
    /// Record what has ended and take our finalizer off now. A marked pod is not protected again.
    LetGo { mark: bool },
}

impl Phase {
    pub fn of(pod: &Tracked, policy: Policy, settings: &Settings, now: Timestamp) -> Self {
        if let Policy::LetGo { mark } = policy {
            return letting_go(pod, mark, now);
        }
        match (pod.duty, pod.recorded) {
            (Duty::Observe | Duty::Ignore, _) if pod.is_protected() && !pod.history.vanished => {
                Self::Releasing(Patch::Unprotect)
            }
            (Duty::Ignore, _) | (Duty::Observe, Some(_)) => Self::Done,
            (Duty::Protect, Some(outcome)) => after_record(pod, outcome, settings, now),
            (_, None) => before_record(pod, settings, now),
        }
    }

    /// The patch that moves the pod on, in the phases that have one.
    pub fn patch(&self) -> Option<Patch> {
        match self {
            Self::Adopting => Some(Patch::Adopt),
            Self::Releasing(patch) => Some(*patch),
            _ => None,
        }
    }
}

impl Tracked {
    /// When the hold of a deleted pod ends at the latest.
    pub fn hold_cap(&self, settings: &Settings) -> Option<Timestamp> {
        let cap = settings.engines.hold_cap;
        Some(after(
            self.history.deleted_at?,
            if self.node == NodeState::Draining { cap.min(HOLD_CAP_IN_A_DRAIN) } else { cap },
        ))
    }

    /// Whether the engine cannot go on, or cannot be deleted with its namespace, until the pod has gone.
    fn is_in_the_way(&self, outcome: Outcome) -> bool {
        let enough = if outcome == Outcome::Succeeded { NameWanted::Surely } else { NameWanted::Likely };
        let is_retried =
            self.identity.engine.reuses_names && (self.word.name_wanted >= enough || !outcome.has_own_result());
        self.is_namespace_ending || (self.is_being_deleted() && is_retried)
    }
}

/// The phase of a pod that is kept for its engine to read. A pod that was stopped never is, since its engine would
/// take an exit 0 for a success.
fn hold(pod: &Tracked, outcome: Outcome, settings: &Settings, now: Timestamp) -> Option<Phase> {
    let until = pod.hold_cap(settings);
    let is_over = pod.history.vanished || pod.is_in_the_way(outcome) || until.is_some_and(|until| until <= now);
    if is_over || !outcome.has_own_result() || !pod.is_needed() {
        None
    } else if !pod.word.verdict.is_known() {
        Some(Phase::Reading(Lookup::Owner))
    } else if until.is_some() && pod.view.node.is_some() && pod.node == NodeState::Unread {
        Some(Phase::Reading(Lookup::Node))
    } else {
        Some(Phase::Held { until })
    }
}

fn before_record(pod: &Tracked, settings: &Settings, now: Timestamp) -> Phase {
    if let Some(ending) = &pod.ending {
        return Phase::Recording(Ending::clone(ending));
    }
    if pod.awaits_events && (pod.view.may_have_ended() || pod.history.vanished) {
        return Phase::Reading(Lookup::Events);
    }
    let ending = match pod.progress(now) {
        Progress::Running if needs_adoption(pod) => return Phase::Adopting,
        Progress::Running => return Phase::Running,
        Progress::AwaitingKubelet(until) => return Phase::Stopping { until },
        Progress::NeedsNode => return Phase::Reading(Lookup::Node),
        Progress::Ended(ending) => ending,
    };
    if let Some(lookup) = missing_evidence(pod, &ending) {
        return Phase::Reading(lookup);
    }
    if let Some(until) = reason_due(pod, &ending).filter(|until| now < *until) {
        return Phase::AwaitingReason { until };
    }
    // An exit 0 may hide an exception, so its record waits for the hold's end and for a read that has succeeded.
    if ending.outcome == Outcome::Succeeded && pod.is_needed() {
        if let Some(phase) = hold(pod, ending.outcome, settings, now) {
            return phase;
        }
        let is_read_since = pod.hold_cap(settings).is_none_or(|cap| now < cap || cap <= pod.owner_read_at);
        if !pod.word.verdict.is_known() || !is_read_since {
            return Phase::Reading(Lookup::Owner);
        }
    }
    Phase::Recording(ending)
}

/// Until when the owner may yet say something that changes the record.
fn reason_due(pod: &Tracked, ending: &Ending) -> Option<Timestamp> {
    let word = &pod.word;
    if word.is_error_coming && ending.reason == reason::TASK_ERROR {
        return Some(pod.error_due);
    }
    let deleted_at = pod.history.deleted_at?;
    let is_explained = word.stop.as_ref().is_some_and(|stop| stop.explains(deleted_at));
    let may_speak = ending.basis == Basis::UnexplainedDeletion && word.verdict == Verdict::Pending && !is_explained;
    may_speak.then(|| after(deleted_at, pod.identity.engine.reason_delay))
}

fn needs_adoption(pod: &Tracked) -> bool {
    pod.duty == Duty::Protect
        && match pod.exemption {
            Exemption::None => !pod.is_protected() || pod.labelled == Labelled::No,
            Exemption::Seen => pod.labelled == Labelled::No,
            Exemption::Marked => false,
        }
}

/// What has to be read before this ending can be trusted and its record is whole.
fn missing_evidence(pod: &Tracked, ending: &Ending) -> Option<Lookup> {
    if ending.is_presumed && pod.freshness != Freshness::Confirmed {
        Some(Lookup::Pod)
    } else if pod.word.verdict == Verdict::Unread {
        Some(Lookup::Owner)
    } else if pod.view.node.is_some() && pod.node == NodeState::Unread && pod.machine.is_none() {
        Some(Lookup::Node)
    } else {
        None
    }
}

fn after_record(pod: &Tracked, outcome: Outcome, settings: &Settings, now: Timestamp) -> Phase {
    if pod.history.vanished {
        return Phase::Done;
    }
    if let Some(phase) = hold(pod, outcome, settings, now).filter(|_| pod.is_protected()) {
        return phase;
    }
    let is_kept_by_engine = pod.is_kept_by_engine();
    // A result of its own is worth reading even when the node is gone.
    let node = (!outcome.has_own_result() && pod.view.node.is_some()).then_some(pod.node);
    let is_node_lost = matches!(node, Some(NodeState::Gone | NodeState::Unreachable));
    if is_kept_by_engine && (!pod.is_needed() || is_node_lost || pod.is_in_the_way(outcome)) {
        // A restore of etcd may have undone the deletion, or the record for which our labels are the only proof.
        if pod.freshness == Freshness::Stale {
            return Phase::Reading(Lookup::Pod);
        }
        return Phase::Releasing(Patch::Release { outcome, frees_from_engine: true });
    }
    // One read first can save a second patch.
    if is_kept_by_engine && pod.word.verdict == Verdict::Unread {
        return Phase::Reading(Lookup::Owner);
    }
    if !pod.is_released() {
        return Phase::Releasing(Patch::Release { outcome, frees_from_engine: false });
    }
    match node {
        _ if !is_kept_by_engine => Phase::Done,
        Some(NodeState::Unread) => Phase::Reading(Lookup::Node),
        _ if !pod.word.verdict.is_known() => Phase::Reading(Lookup::Owner),
        _ => Phase::LeftToEngine,
    }
}

fn letting_go(pod: &Tracked, mark: bool, now: Timestamp) -> Phase {
    if !pod.is_protected() || pod.history.vanished {
        return Phase::Done;
    }
    if pod.recorded.is_some() || pod.duty == Duty::Ignore {
        return Phase::Releasing(Patch::Unprotect);
    }
    if pod.freshness == Freshness::Stale {
        return Phase::Reading(Lookup::Pod);
    }
    // Nobody will hear more of a pod that has exited, or that goes with our finalizer, so its time is up.
    let is_last_chance = pod.view.status.exit.is_some() || pod.goes_with(Holders { us: false, ..pod.holders });
    match pod.progress(if is_last_chance { Timestamp::MAX } else { now }) {
        Progress::Running | Progress::AwaitingKubelet(_) => Phase::Releasing(Patch::Abandon { mark }),
        Progress::NeedsNode => Phase::Reading(Lookup::Node),
        Progress::Ended(ending) => missing_evidence(pod, &ending).map_or(Phase::Recording(ending), Phase::Reading),
    }
}
