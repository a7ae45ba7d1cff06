//! All that podledger knows about Flyte: its pods, their names, and what propeller saves about them.

mod gob;
mod naming;
mod packed;
mod saved;
mod tree;
mod workflow;

use compact_str::CompactString;
use jiff::Timestamp;

pub use self::{
    saved::Verdict,
    workflow::{Saved, WORKFLOWS, Workflow, WorkflowRef},
};
use super::{Engine, Identity};
use crate::{
    names::label,
    pod::{Uid, wire},
    text::{self, Shared},
};

const ARRAY_INDEX: &str = "FLYTE_K8S_ARRAY_INDEX";
const ATTEMPT_NUMBER: &str = "FLYTE_ATTEMPT_NUMBER";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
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

/// A pod's place in its workflow.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Task {
    /// `None` if the owner reference holds no UID that a workflow could have.
    pub workflow_uid: Option<Uid>,
    kind: Kind,
    /// The name that propeller derived from the node: the pod's name, less a legacy subtask's suffix.
    base: CompactString,
    /// The pod's `node-id` label.
    node_id: Option<CompactString>,
    /// `<path>-<attempt>` of the task's node, or of the map node for a subtask. `None` while a hash hides it.
    place: Option<Shared>,
    created_at: Option<Timestamp>,
}

impl Task {
    /// The best name for the step where its path cannot be had.
    pub fn fallback_step(&self) -> Option<&str> {
        self.node_id.as_deref().filter(|_| !matches!(self.kind, Kind::ArrayNode { .. }))
    }
}

fn owner(meta: &wire::Meta) -> Option<&wire::Owner> {
    meta.controller().filter(|owner| {
        owner.api_version.starts_with(b"flyte.lyft.com/") && owner.kind.eq_ignore_ascii_case(b"flyteworkflow")
    })
}

pub fn is_task(pod: &wire::Pod) -> bool {
    owner(&pod.metadata).is_some()
}

pub fn is_subtask(pod: &wire::Pod) -> bool {
    pod.env(ARRAY_INDEX).is_some()
}

/// Whether this pod runs propeller, going by the images of Flyte's charts.
pub fn is_propeller(pod: &wire::Pod) -> bool {
    pod.spec.containers.iter().any(|container| {
        let image = wire::lossy(&container.image);
        // The secrets webhook runs from propeller's image, under an account of its own.
        (image.contains("flytepropeller") && container.name != "webhook") || image.contains("flyte-binary")
    })
}

/// The run and its workflow's UID. An orphaned pod has lost its owner reference, but not our labels.
pub(super) fn lineage(meta: &wire::Meta) -> Option<(CompactString, Option<CompactString>)> {
    if let Some(owner) = owner(meta) {
        return Some((text::name(&owner.name)?, text::name(&owner.uid)));
    }
    let is_orphan = meta.label(label::ENGINE) == Some(Engine::Flyte.into()) && meta.controller().is_none();
    let (run, uid) = meta.label(label::RUN).zip(meta.label(label::OWNER_UID)).filter(|_| is_orphan)?;
    Some((run.into(), Some(uid.into())))
}

pub(super) fn identify(pod: &wire::Pod) -> Option<Identity> {
    let meta = &pod.metadata;
    let (run, owner_uid) = lineage(meta)?;
    let node_id = meta.label("node-id");
    let index = wire::parse(pod.env(ARRAY_INDEX));
    let attempt_number = wire::parse(pod.env(ATTEMPT_NUMBER));
    let name = wire::lossy(&meta.name);
    let clues = naming::Clues { name: &name, run: &run, node_id, index, attempt_number };
    let reading = if is_subtask(pod) { clues.read_subtask() } else { clues.read_plain() };
    Some(Identity {
        engine: Engine::Flyte,
        step: reading.place.and_then(naming::step).or(meta.label(label::STEP)).and_then(text::shared),
        index,
        attempt: reading.attempt,
        workflow: meta.label("workflow-name").and_then(text::shared),
        task: meta.label("task-name").and_then(text::shared),
        flyte: Some(Task {
            workflow_uid: wire::parse(owner_uid.as_deref()),
            kind: reading.kind,
            base: reading.base.into(),
            node_id: node_id.and_then(text::name),
            place: reading.place.and_then(text::shared),
            created_at: wire::timestamp(meta.creation_timestamp),
        }),
        owner_uid: owner_uid.and_then(text::shared),
        run: text::shared(&run),
    })
}
