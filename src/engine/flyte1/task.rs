//! A pod's place in its workflow.

use compact_str::CompactString;
use jiff::Timestamp;

use crate::text::Shared;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A subtask of the `k8s-array` plugin. Its position skips cache hits, so it can be below its index.
    Legacy {
        position: u32,
        retry: u32,
    },
    ArrayNode {
        index: u32,
        attempt: u32,
    },
    Plain,
    /// A subtask whose name follows no known pattern. Only its workflow's end says that it is done with.
    Unplaced,
}

pub struct Task {
    pub kind: Kind,
    /// The name that propeller derived from the node: the pod's name, less a legacy subtask's suffix.
    pub base: CompactString,
    /// The pod's `node-id` label.
    pub node_id: Option<CompactString>,
    /// `<path>-<attempt>` of the task's node, or of the map node for a subtask. `None` while a hash hides it.
    pub place: Option<Shared>,
    pub created_at: Option<Timestamp>,
}
