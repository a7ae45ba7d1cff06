//! What the order of events shows and a pod's last state does not.

use jiff::Timestamp;

use crate::pod::{PodView, node::NodeState, status::Cause};

/// Which came first, where both the end of the work and a request to go may be on the pod by now.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Order {
    #[default]
    Unknown,
    EndedFirst,
    DeletedFirst,
}

#[derive(Debug, Clone, Default)]
pub struct History {
    pub(super) order: Order,
    /// A kubelet clears the waiting reason once the pod is deleted.
    pub(super) obstacle: Option<Box<Cause>>,
    /// The node was being removed while the pod was being deleted.
    pub(super) node_was_draining: bool,
    /// The kubelet's final delete overwrites this on the pod.
    pub deleted_at: Option<Timestamp>,
    /// The pod object is gone, so its last state is all that there will be.
    pub vanished: bool,
}

impl History {
    pub fn observe(&mut self, pod: &PodView) {
        let status = &pod.status;
        let is_over = status.exit.is_some() || status.is_terminal();
        if let Some(deletion) = pod.deletion {
            self.deleted_at.get_or_insert(deletion.requested_at());
        }
        if !is_over && (pod.deletion.is_none() || status.obstacle.is_some()) {
            self.obstacle.clone_from(&status.obstacle);
        }
        if self.order == Order::Unknown {
            let is_undisturbed = status.disruption.is_none() && status.cause.is_none();
            // A disruption with no deletion has sent no signal yet, so it cannot have caused a clean exit.
            let ran_to_success = status.exit.as_ref().is_some_and(|exit| exit.code == 0)
                && status.cause.is_none()
                && !status.is_by_kubelet();
            self.order = match (is_over, pod.deletion) {
                (false, Some(_)) => Order::DeletedFirst,
                (true, None) if is_undisturbed || ran_to_success => Order::EndedFirst,
                _ => Order::Unknown,
            };
        }
    }

    pub fn observe_node(&mut self, node: NodeState) {
        self.node_was_draining |= node == NodeState::Draining && self.deleted_at.is_some();
    }
}
