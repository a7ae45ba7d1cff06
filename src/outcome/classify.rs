//! Says whether a pod has ended, and has the first rule that fits say how.

use jiff::{SignedDuration, Timestamp};

use super::{
    ending::{Basis, Ending},
    evidence::Evidence,
    rules::RULES,
};
use crate::pod::{after, node::NodeState};

/// How long past its grace period a deleted pod's kubelet gets to report.
const KUBELET_PATIENCE: SignedDuration = SignedDuration::from_secs(30);
/// A kubelet that evicts a pod can report the killed container a moment before it says why.
const REASON_PATIENCE: SignedDuration = SignedDuration::from_secs(5);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Progress {
    Running,
    /// The ending is near, and the kubelet has until then to report it.
    AwaitingKubelet(Timestamp),
    /// The answer depends on the node, whose state is `Unread`.
    NeedsNode,
    Ended(Ending),
}

pub fn classify(it: &Evidence) -> Progress {
    let Evidence { pod, history, node, now, .. } = *it;
    let (status, is_on_node) = (&pod.status, pod.node.is_some() && !history.vanished);
    let is_reported =
        status.is_terminal() || status.is_settled || (it.exit().is_some() && it.is_deleted() && it.ended_first());
    let deadline = match pod.deletion {
        None if is_reported => {
            let may_get_reason = it.exit().filter(|exit| exit.is_signal() && !status.is_terminal() && !it.is_deleted());
            may_get_reason.and_then(|exit| exit.finished_at).map(|at| after(at, REASON_PATIENCE))
        }
        None if !history.vanished => return Progress::Running,
        Some(deletion) if !is_reported && is_on_node && node != NodeState::Gone => {
            Some(after(deletion.deadline, KUBELET_PATIENCE))
        }
        _ => None,
    };
    let is_node_unread = is_on_node && node == NodeState::Unread;
    if let Some(deadline) = deadline.filter(|deadline| now < *deadline) {
        return if is_node_unread && !is_reported { Progress::NeedsNode } else { Progress::AwaitingKubelet(deadline) };
    }
    match RULES.iter().find_map(|rule| rule.apply(it)) {
        Some(ending) if is_node_unread && ending.basis >= Basis::Deletion => Progress::NeedsNode,
        Some(ending) => Progress::Ended(Ending { is_presumed: !is_reported && is_on_node, ..ending }),
        None => Progress::Running,
    }
}
