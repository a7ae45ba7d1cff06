//! A pod's phase, which says its next step: a pure function of what is known about the pod and the time.

use jiff::Timestamp;
use strum::IntoStaticStr;

use super::{
    patch::Patch,
    tracked::{Duty, Exemption, Freshness, Holders, Labelled, Tracked},
};
use crate::{
    engine::Verdict,
    outcome::{Ending, Outcome, Progress, classify},
    pod::{after, node::NodeState},
    settings::Settings,
};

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
            (Duty::Protect, Some(outcome)) => after_record(pod, outcome),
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
        Some(after(self.history.deleted_at?, settings.engines.of(&self.identity).hold_cap()))
    }
}

fn before_record(pod: &Tracked, settings: &Settings, now: Timestamp) -> Phase {
    if let Some(ending) = &pod.ending {
        return Phase::Recording(Ending::clone(ending));
    }
    let ending = match classify(&pod.view, &pod.history, pod.node, now) {
        Progress::Running if needs_adoption(pod) => return Phase::Adopting,
        Progress::Running => return Phase::Running,
        Progress::AwaitingKubelet(until) => return Phase::Stopping { until },
        Progress::NeedsNode => return Phase::Reading(Lookup::Node),
        Progress::Ended(ending) => ending,
    };
    if let Some(lookup) = missing_evidence(pod, &ending) {
        return Phase::Reading(lookup);
    }
    // A pod that was stopped is never held: its engine would take an exit 0 for a success.
    if ending.outcome.has_own_result() && !pod.verdict.is_done() {
        let until = pod.hold_cap(settings);
        let is_hold_off = pod.history.vanished || pod.is_namespace_ending;
        if !is_hold_off && until.is_none_or(|until| now < until) {
            return if pod.verdict.is_known() { Phase::Held { until } } else { Phase::Reading(Lookup::Owner) };
        }
        // An exit 0 may hide an exception, so only a read that succeeded lets it be recorded.
        let has_last_word = pod.verdict.is_known() && (is_hold_off || pod.was_read_past_cap);
        if ending.outcome == Outcome::Succeeded && !has_last_word {
            return Phase::Reading(Lookup::Owner);
        }
    }
    Phase::Recording(pod.with_verdict(ending))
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
    } else if pod.verdict == Verdict::Unread && (ending.outcome.has_own_result() || pod.identity.step.is_none()) {
        Some(Lookup::Owner)
    } else if pod.view.node.is_some() && pod.node == NodeState::Unread && pod.machine.is_none() {
        Some(Lookup::Node)
    } else {
        None
    }
}

fn after_record(pod: &Tracked, outcome: Outcome) -> Phase {
    if pod.history.vanished {
        return Phase::Done;
    }
    let is_kept_by_engine = pod.is_kept_by_engine();
    // A result of its own is worth reading even when the node is gone.
    let node = (!outcome.has_own_result() && pod.view.node.is_some()).then_some(pod.node);
    let is_node_lost = matches!(node, Some(NodeState::Gone | NodeState::Unreachable));
    if is_kept_by_engine && (pod.verdict.is_done() || is_node_lost || pod.is_namespace_ending) {
        // A restore of etcd may have undone the deletion, or the record for which our labels are the only proof.
        if pod.freshness == Freshness::Stale {
            return Phase::Reading(Lookup::Pod);
        }
        return Phase::Releasing(Patch::Release { outcome, frees_from_engine: true });
    }
    // One read first can save a second patch.
    if is_kept_by_engine && pod.verdict == Verdict::Unread {
        return Phase::Reading(Lookup::Owner);
    }
    if !pod.is_released() {
        return Phase::Releasing(Patch::Release { outcome, frees_from_engine: false });
    }
    match node {
        _ if !is_kept_by_engine => Phase::Done,
        Some(NodeState::Unread) => Phase::Reading(Lookup::Node),
        _ if !pod.verdict.is_known() => Phase::Reading(Lookup::Owner),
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
    match classify(&pod.view, &pod.history, pod.node, if is_last_chance { Timestamp::MAX } else { now }) {
        Progress::Running | Progress::AwaitingKubelet(_) => Phase::Releasing(Patch::Abandon { mark }),
        Progress::NeedsNode => Phase::Reading(Lookup::Node),
        Progress::Ended(ending) => {
            missing_evidence(pod, &ending).map_or_else(|| Phase::Recording(pod.with_verdict(ending)), Phase::Reading)
        }
    }
}
