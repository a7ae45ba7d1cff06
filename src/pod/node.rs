//! The slim view of a pod's node.

use std::sync::Arc;

use compact_str::CompactString;

use super::wire;
use crate::text;

/// Taints, or their prefixes, that autoscalers and clouds put on a node that they are taking away.
const REMOVAL_TAINTS: [&str; 7] = [
    "karpenter.sh/disrupt",
    "ToBeDeletedByClusterAutoscaler",
    "aws-node-termination-handler/",
    "cloud.google.com/impending-node-termination",
    "node.cloudprovider.kubernetes.io/shutdown",
    "node.kubernetes.io/out-of-service",
    "autoscaling.cast.ai/draining",
];

/// Labels that say how a node is paid for, each with its value for spot capacity.
const CAPACITY_LABELS: [(&str, &str); 8] = [
    ("karpenter.sh/capacity-type", "spot"),
    ("eks.amazonaws.com/capacityType", "spot"),
    ("cloud.google.com/gke-provisioning", "spot"),
    ("cloud.google.com/gke-spot", "true"),
    ("cloud.google.com/gke-preemptible", "true"),
    ("kubernetes.azure.com/scalesetpriority", "spot"),
    ("kubernetes.azure.com/priority", "spot"),
    ("node.kubernetes.io/lifecycle", "spot"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NodeState {
    /// Not in the cache, which proves nothing: only a live read can say `Gone`.
    Unread,
    /// Reads of it have been failing for some seconds, so pods go on without it.
    Unreadable,
    Present,
    /// An autoscaler or the cloud is removing it.
    Draining,
    Unreachable,
    Gone,
}

/// What a record says about the node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Machine {
    pub instance_type: Option<CompactString>,
    pub spot: Option<bool>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeView {
    pub state: NodeState,
    pub machine: Arc<Machine>,
}

impl NodeView {
    pub fn of(node: &wire::Node) -> Self {
        let meta = &node.metadata;
        let is_unreachable = node.status.conditions.iter().any(|it| it.r#type == "Ready" && it.status == "Unknown");
        let is_removal = |taint: &wire::Taint| REMOVAL_TAINTS.iter().any(|key| taint.key.starts_with(key.as_bytes()));
        let state = if is_unreachable {
            NodeState::Unreachable
        } else if meta.deletion_timestamp.is_some() || node.spec.taints.iter().any(is_removal) {
            NodeState::Draining
        } else {
            NodeState::Present
        };
        let capacity =
            CAPACITY_LABELS.iter().filter_map(|(key, spot)| Some(meta.label(key)?.eq_ignore_ascii_case(spot)));
        let instance_type = meta.label("node.kubernetes.io/instance-type").and_then(text::name);
        Self { state, machine: Arc::new(Machine { instance_type, spot: capacity.max() }) }
    }
}
