//! The four sources that an outcome is judged from, and the facts that take more than one look at them.

use jiff::{SignedDuration, Timestamp};

use super::{
    history::{History, Order},
    word::{Stop, StopCause, Word},
};
use crate::pod::{
    PodView, after,
    exit::Exit,
    node::NodeState,
    status::{Cause, Company, EVICTED, Phase},
};

/// Exits and what caused them are stamped within this of each other: a kubelet's final delete follows within seconds.
const UNRELATED_AFTER: SignedDuration = SignedDuration::from_secs(60);
/// Times are in whole seconds, from different clocks.
const ROUNDING: SignedDuration = SignedDuration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Evidence<'a> {
    pub pod: &'a PodView,
    /// Also holds what the pod's Events said.
    pub history: &'a History,
    pub node: NodeState,
    pub owner: &'a Word,
    pub now: Timestamp,
}

impl<'a> Evidence<'a> {
    pub(super) fn exit(&self) -> Option<&'a Exit> {
        self.pod.status.exit.as_deref()
    }

    pub(super) fn is_deleted(&self) -> bool {
        self.pod.deletion.is_some() || self.history.vanished
    }

    /// A pod that vanished unseen has no time of deletion.
    fn deleted_by(&self) -> Timestamp {
        self.history.deleted_at.unwrap_or(self.now)
    }

    /// Whether the work ended by itself before anyone asked the pod to go.
    pub(super) fn ended_first(&self) -> bool {
        let (status, order) = (&self.pod.status, self.history.order);
        let by_kubelet = status.is_by_kubelet();
        if self.eviction_event().is_some() || order == Order::DeletedFirst {
            return false;
        }
        let Some(exit) = self.exit() else {
            let is_plain_success = status.phase == Some(Phase::Succeeded) && !by_kubelet && status.disruption.is_none();
            return order == Order::EndedFirst || is_plain_success;
        };
        let finished_before =
            |time: Option<Timestamp>| exit.finished_at.zip(time).is_some_and(|(end, time)| end < time);
        let is_kill = exit.is_signal() || exit.is_unseen();
        match (&status.disruption, self.pod.deletion) {
            _ if order == Order::EndedFirst => !(by_kubelet && is_kill),
            // A kubelet stamps its mark once the last container has stopped, so the mark's time says nothing.
            _ if by_kubelet => status.company == Company::Outlived,
            (Some(mark), _) => !is_kill && finished_before(mark.at),
            (None, Some(deletion)) if exit.is_signal() => {
                finished_before(deletion.requested_at().checked_sub(UNRELATED_AFTER).ok())
            }
            // Only a pod that has not ended is given a grace period.
            (None, Some(deletion)) if deletion.grace.is_positive() => finished_before(Some(deletion.requested_at())),
            (None, Some(_)) if self.was_stopped_before(exit) => false,
            (None, Some(_)) => !exit.is_unseen() || exit.finished_at.is_some(),
            (None, None) => true,
        }
    }

    /// Where nobody saw the order, work that outlasted its owner's decision to stop it was stopped.
    fn was_stopped_before(&self, exit: &Exit) -> bool {
        let is_decision = |stop: &&Stop| {
            matches!(
                stop.cause,
                StopCause::TimedOut | StopCause::RunAborted | StopCause::Suspended | StopCause::Requeued
            )
        };
        let decided_by =
            self.stop().filter(is_decision).and_then(|stop| stop.from).map(|from| after(from, Stop::LEEWAY));
        decided_by.zip(exit.finished_at).is_some_and(|(decided_by, end)| decided_by < end)
    }

    /// The Event of an eviction that stopped the work, and not just what was left running after it.
    fn eviction_event(&self) -> Option<&'a Cause> {
        let (troubles, status) = (self.history.troubles(), &self.pod.status);
        let event = troubles.eviction_event.as_ref()?;
        let slack = if status.company == Company::Alone { UNRELATED_AFTER } else { SignedDuration::ZERO };
        let is_in_time = event.at.zip(status.finished_at()).is_none_or(|(at, end)| at <= after(end, slack));
        // Only a kubelet stops a pod without deleting it, and any other eviction leaves finished work finished.
        let could_stop_it =
            event.cause.reason == EVICTED || (self.is_deleted() && self.history.order != Order::EndedFirst);
        (could_stop_it && (troubles.was_evicted_while_running || is_in_time)).then_some(&event.cause)
    }

    /// Why the pod was stopped or refused before its work had ended: its own `status.reason`, or an Event's.
    pub(super) fn cause(&self) -> Option<&'a Cause> {
        self.pod.status.cause.as_deref().or_else(|| self.eviction_event()).filter(|_| !self.ended_first())
    }

    /// The condition that marked the pod for removal before its work had ended.
    pub(super) fn mark(&self) -> Option<&'a Cause> {
        let mark = self.history.troubles().mark.as_deref()?;
        let is_overwritten = self.pod.status.disruption.is_none() && !self.is_deleted();
        // A pod whose exit was never reported was lost, whoever had asked for it before.
        let is_late = self.history.troubles().was_marked_after_deletion
            && self.exit().is_some()
            && mark.at.is_some_and(|at| at > after(self.deleted_by(), ROUNDING));
        (!is_overwritten && !is_late && !self.ended_first()).then_some(&mark.cause)
    }

    /// What the owner did that explains the pod's deletion.
    pub(super) fn stop(&self) -> Option<&'a Stop> {
        self.owner.stop.as_deref().filter(|stop| stop.explains(self.deleted_by()))
    }

    pub(super) fn timeout(&self) -> Option<&'a Stop> {
        let history = self.history;
        let was_running = history.has_started && history.was_seen_alive && history.order == Order::DeletedFirst;
        self.stop().filter(|stop| match stop.cause {
            StopCause::GivenUp { version } => was_running && Some(version) < history.end_version,
            cause => cause == StopCause::TimedOut,
        })
    }

    /// What kept the work from starting.
    pub(super) fn obstacle(&self) -> Option<&'a Cause> {
        let troubles = self.history.troubles();
        let event = || troubles.obstacle_event.as_ref().filter(|_| !self.history.has_started).map(|it| &it.cause);
        self.pod.status.obstacle.as_deref().or(troubles.obstacle.as_deref()).or_else(event)
    }

    pub(super) fn was_deleted_since(&self, time: Option<Timestamp>) -> bool {
        time.is_none_or(|time| time <= self.deleted_by())
    }
}
