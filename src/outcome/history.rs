//! What the order of events shows and a pod's last state does not.

use jiff::Timestamp;

use crate::pod::{
    PodView,
    node::Removal,
    status::{Cause, Disruption, Setbacks, VOLCANO_EVICTION},
    warning::Warning,
};

/// Volcano deletes a pod right after marking it, and the kubelet can overwrite the mark in between.
const VOLCANO_SECONDS: i64 = 2;

/// Which came first, where both the end of the work and a request to go may be on the pod by now.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Order {
    #[default]
    Unknown,
    EndedFirst,
    DeletedFirst,
}

/// When the pod's node began to be removed, beside the pod's exit or deletion.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum NodeRemoval {
    #[default]
    Unseen,
    After,
    Before,
}

#[derive(Debug, Clone, Default)]
#[expect(clippy::struct_excessive_bools, reason = "each is a fact of its own")]
pub struct History {
    pub(super) order: Order,
    pub(super) node_removal: NodeRemoval,
    /// The pod's version when it was first seen ended or deleted.
    pub(super) end_version: Option<u64>,
    /// An exit that nobody saw wipes what shows this.
    pub has_started: bool,
    /// It was seen before it had ended or was deleted.
    pub was_seen_alive: bool,
    /// Its node was gone or unreachable while it was being deleted, whatever came back under that name.
    pub was_node_lost: bool,
    /// The kubelet's final delete overwrites this on the pod.
    pub deleted_at: Option<Timestamp>,
    /// The pod object is gone, so its last state is all that there will be.
    pub vanished: bool,
    /// `None` for the many pods that have nothing of the kind.
    troubles: Option<Box<Troubles>>,
}

/// What the pod showed when it was deleted, or shows now if it is not, and what its Events said.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Troubles {
    pub obstacle: Option<Box<Cause>>,
    pub mark: Option<Box<Disruption>>,
    pub was_marked_after_deletion: bool,
    pub setbacks: Option<Box<Setbacks>>,
    pub obstacle_event: Option<Box<Warning>>,
    pub eviction_event: Option<Box<Warning>>,
    pub was_evicted_while_running: bool,
}

static UNTROUBLED: Troubles = Troubles {
    obstacle: None,
    mark: None,
    was_marked_after_deletion: false,
    setbacks: None,
    obstacle_event: None,
    eviction_event: None,
    was_evicted_while_running: false,
};

impl History {
    pub(super) fn troubles(&self) -> &Troubles {
        self.troubles.as_deref().unwrap_or(&UNTROUBLED)
    }

    pub fn observe(&mut self, pod: &PodView) {
        let status = &pod.status;
        let is_over = status.exit.is_some() || status.is_terminal();
        let mut troubles = self.troubles.take().map(|troubles| *troubles).unwrap_or_default();
        troubles.observe(pod, is_over, self.deleted_at.is_some());
        self.troubles = (troubles != UNTROUBLED).then(|| Box::new(troubles));

        self.has_started |= status.has_started;
        self.was_seen_alive |= !pod.may_have_ended();
        self.deleted_at = self.deleted_at.or(pod.deletion.map(crate::pod::Deletion::requested_at));
        self.end_version = self.end_version.or(pod.may_have_ended().then_some(pod.version));
        if self.order == Order::Unknown {
            let is_undisturbed = status.disruption.is_none() && status.cause.is_none();
            // A disruption with no deletion has sent no signal yet, so it cannot have caused a clean exit.
            let ran_to_success = status.exit.as_ref().is_some_and(|exit| exit.code == 0) && !status.is_by_kubelet();
            self.order = match (is_over, pod.deletion) {
                (false, Some(_)) => Order::DeletedFirst,
                (true, None) if is_undisturbed || ran_to_success => Order::EndedFirst,
                _ => Order::Unknown,
            };
        }
    }

    /// Returns whether this is news. Watches of nodes and pods keep no order between them, but versions do.
    pub fn observe_removal(&mut self, removal: Removal, pod: &PodView) -> bool {
        let Some(end_version) = self.end_version.or(self.vanished.then_some(u64::MAX)) else { return false };
        let ended_at = pod.status.finished_at().into_iter().chain(self.deleted_at).min();
        let is_later = removal.version > end_version || removal.at.zip(ended_at).is_some_and(|(at, end)| at > end);
        let seen = self.node_removal.max(if is_later { NodeRemoval::After } else { NodeRemoval::Before });
        std::mem::replace(&mut self.node_removal, seen) != seen && seen == NodeRemoval::Before
    }

    /// Returns whether this is news. Only the latest obstacle and the first eviction are kept.
    pub fn observe_warning(&mut self, warning: Warning, pod: &PodView) -> bool {
        if warning.is_obstacle() && self.has_started {
            return false;
        }
        let troubles = self.troubles.get_or_insert_default();
        if warning.is_obstacle() {
            // A kubelet goes on trying after the deletion, and then complains of what it has forgotten itself.
            let rank = |it: &Warning| {
                let is_forgetful = it.cause.message.as_ref().is_some_and(|text| text.ends_with("not registered"));
                (!is_forgetful, self.deleted_at.is_none() || it.at <= self.deleted_at, it.at)
            };
            let is_better = troubles.obstacle_event.as_deref().is_none_or(|known| rank(known) <= rank(&warning));
            if is_better {
                troubles.obstacle_event = Some(Box::new(warning));
            }
            return is_better;
        }
        let is_first = troubles.eviction_event.is_none();
        if is_first {
            (troubles.eviction_event, troubles.was_evicted_while_running) =
                (Some(Box::new(warning)), !pod.may_have_ended());
        }
        is_first
    }
}

impl Troubles {
    fn observe(&mut self, pod: &PodView, is_over: bool, was_deleted: bool) {
        let (status, deleted_at) = (&pod.status, pod.deletion.map(crate::pod::Deletion::requested_at));
        // A kubelet clears the waiting reason once the pod is deleted.
        if !is_over && (deleted_at.is_none() || status.obstacle.is_some()) {
            self.obstacle.clone_from(&status.obstacle);
        }
        if was_deleted {
            if self.mark.is_none() && status.disruption.is_some() {
                (self.mark, self.was_marked_after_deletion) = (status.disruption.clone(), true);
            }
            return;
        }
        let was_just_overwritten = |mark: &Disruption| {
            let gap = deleted_at.zip(mark.at).map(|(deleted, marked)| deleted.duration_since(marked).as_secs());
            mark.cause.reason == VOLCANO_EVICTION && !is_over && gap.is_none_or(|gap| gap <= VOLCANO_SECONDS)
        };
        self.mark = status.disruption.clone().or_else(|| self.mark.take().filter(|mark| was_just_overwritten(mark)));

        let was_down = self.setbacks.as_ref().is_some_and(|it| it.current.is_some());
        self.setbacks.clone_from(&status.setbacks);
        // A pod that is first seen deleted may be down only because of that.
        if let Some(setbacks) = self.setbacks.as_mut().filter(|_| deleted_at.is_some() && !was_down) {
            setbacks.current.take_if(|exit| exit.is_signal() || exit.finished_at > deleted_at);
        }
    }
}
