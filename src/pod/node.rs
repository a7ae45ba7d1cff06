//! The slim view of a pod's node.

use std::sync::Arc;

use compact_str::CompactString;
use jiff::Timestamp;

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

/// These only advise moving work away, and their node may live on.
const ADVISORY_TAINTS: [&str; 1] = ["aws-node-termination-handler/rebalance-recommendation"];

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
    /// It is alive, and cordoned or being removed.
    Draining,
    Unreachable,
    Gone,
}

/// What a record says about the node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Machine {
    pub instance_type: Option<CompactString>,
    pub zone: Option<CompactString>,
    pub spot: Option<bool>,
}

/// An autoscaler or the cloud is taking the node away.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Removal {
    /// The resource version at which that began, or 0 if nobody saw it begin.
    pub version: u64,
    /// Few taints say when.
    pub at: Option<Timestamp>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeView {
    pub state: NodeState,
    pub removal: Option<Removal>,
    pub machine: Arc<Machine>,
}

impl NodeView {
    pub fn of(node: &wire::Node) -> Self {
        let meta = &node.metadata;
        let is_unreachable = node.status.conditions.iter().any(|it| it.r#type == "Ready" && it.status == "Unknown");
        let deletion = meta.deletion_timestamp.map(|time| wire::timestamp(Some(time)));
        // An unknown time is the least, since it may be the earliest.
        let began = node.spec.taints.iter().filter(|taint| is_removal(taint)).map(added_at).chain(deletion).min();
        let state = if is_unreachable {
            NodeState::Unreachable
        } else if began.is_some() || node.spec.unschedulable {
            NodeState::Draining
        } else {
            NodeState::Present
        };
        let capacity =
            CAPACITY_LABELS.iter().filter_map(|(key, spot)| Some(meta.label(key)?.eq_ignore_ascii_case(spot)));
        let [instance_type, zone] = ["node.kubernetes.io/instance-type", "topology.kubernetes.io/zone"]
            .map(|key| meta.label(key).and_then(text::name));
        let machine = Arc::new(Machine { instance_type, zone, spot: capacity.max() });
        Self { state, removal: began.map(|at| Removal { version: 0, at }), machine }
    }
}

fn is_removal(taint: &wire::Taint) -> bool {
    let is_among = |keys: &[&str]| keys.iter().any(|key| taint.key.starts_with(key.as_bytes()));
    is_among(&REMOVAL_TAINTS) && !is_among(&ADVISORY_TAINTS)
}

/// cluster-autoscaler puts the time into its taint's value.
fn added_at(taint: &wire::Taint) -> Option<Timestamp> {
    let by_value = || Some(wire::Time { seconds: wire::parse(str::from_utf8(&taint.value).ok())? });
    wire::timestamp(taint.time_added.or_else(by_value))
}
