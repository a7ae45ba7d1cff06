//! The outcomes, and an ending: an outcome with its reason.

use std::sync::Arc;

use compact_str::CompactString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, IntoStaticStr, VariantArray};

use crate::pod::exit::Exit;

#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
    Display,
    EnumString,
    IntoStaticStr,
    VariantArray,
)]
#[strum(ascii_case_insensitive)]
pub enum Outcome {
    Succeeded,
    Failed,
    Preempted,
    #[default]
    Aborted,
}

impl Outcome {
    /// Whether the work came to a result of its own, which its engine may still want to read.
    pub fn has_own_result(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Counts {
    pub succeeded: usize,
    pub failed: usize,
    pub preempted: usize,
    pub aborted: usize,
}

impl Counts {
    pub fn add(&mut self, outcome: Outcome) {
        *match outcome {
            Outcome::Succeeded => &mut self.succeeded,
            Outcome::Failed => &mut self.failed,
            Outcome::Preempted => &mut self.preempted,
            Outcome::Aborted => &mut self.aborted,
        } += 1;
    }
}

impl FromIterator<Outcome> for Counts {
    fn from_iter<T: IntoIterator<Item = Outcome>>(outcomes: T) -> Self {
        let mut counts = Self::default();
        outcomes.into_iter().for_each(|outcome| counts.add(outcome));
        counts
    }
}

/// Who took a preempted pod. Only the first says anything about its instance type or zone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Loss {
    /// The node was taken away, drained or lost.
    Machine,
    /// The node had no room for the pod, or ran short of memory or disk.
    Pressure,
    /// A scheduler or a queue gave its place to other work.
    Scheduler,
}

impl Loss {
    pub fn of(reason: &str) -> Self {
        match reason {
            "Evicted" | "NodeAffinity" | "TaintToleration" | "TopologyAffinityError" => Self::Pressure,
            _ if reason.starts_with("OutOf") => Self::Pressure,
            "WorkloadEvictedDueToNodeFailures" => Self::Machine,
            "PreemptionByScheduler" | "Preempting" | "Evict" | "NotAdmitted" => Self::Scheduler,
            _ if reason.contains("Workload") || reason.ends_with("ByKueue") => Self::Scheduler,
            _ => Self::Machine,
        }
    }
}

/// The reasons that podledger gives where Kubernetes gives none.
pub mod reason {
    pub const COMPLETED: &str = "Completed";
    pub const ERROR: &str = "Error";
    pub const STORAGE_LIMIT: &str = "StorageLimit";
    pub const TASK_ERROR: &str = "TaskError";
    pub const NODE_LOST: &str = "NodeLost";
    pub const NODE_REMOVAL: &str = "NodeRemoval";
    pub const CONTAINER_LOST: &str = "ContainerLost";
    pub const REQUEUED: &str = "SuspendedByKueue";
    pub const DEADLINE_EXCEEDED: &str = "DeadlineExceeded";
    pub const RUN_ABORTED: &str = "RunAborted";
    pub const RUN_ENDED: &str = "RunEnded";
    pub const SIBLING_FAILED: &str = "SiblingFailed";
    pub const SUSPENDED: &str = "Suspended";
    pub const DELETED: &str = "Deleted";
}

/// What a rule's answer rests on, which tells what may still have to be read before it is believed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Basis {
    #[default]
    Pod,
    /// The pod was deleted, and its node may tell why.
    Deletion,
    /// The same, and its owner may yet give a reason that ranks higher.
    UnexplainedDeletion,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Ending {
    pub outcome: Outcome,
    pub reason: CompactString,
    pub message: Option<Arc<str>>,
    /// The exit that the record shows.
    pub exit: Option<Arc<Exit>>,
    /// The name of the rule that decided.
    pub rule: Option<&'static str>,
    pub basis: Basis,
    /// No kubelet confirmed this ending, so it holds only if the pod as seen is still the live one.
    pub is_presumed: bool,
}
