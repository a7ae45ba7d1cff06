//! Flyte 1: its pods, their names, and what propeller saves about them.

mod errors;
mod gob;
mod naming;
mod packed;
mod saved;
mod task;
mod tree;
mod workflow;

use jiff::SignedDuration;

use self::task::{Kind, Task};
use super::{
    family::Family,
    opted_in::is_orphan_of,
    options::Options,
    seam::{Engine, Identity, OwnerKind, Profile, owner_name},
};
use crate::{
    names::label,
    pod::wire,
    text::{self, Shared},
};

const ARRAY_INDEX: &str = "FLYTE_K8S_ARRAY_INDEX";
const NODE_ID: &str = "node-id";
const ATTEMPT_NUMBER: &str = "FLYTE_ATTEMPT_NUMBER";

static PROFILE: Profile = Profile {
    name: "Flyte 1",
    family: Family::Flyte,
    controller: "FlytePropeller",
    controller_in_short: "propeller",
    finalizers: &["flyte/array", "flyte/flytek8s", "flyte.org/finalizer-array", "flyte.org/finalizer-k8s"],
    owner: Some(&OwnerKind {
        group: "flyte.lyft.com",
        version: "v1alpha1",
        plural: "flyteworkflows",
        kind: "FlyteWorkflow",
        read: workflow::read,
        run: workflow::run,
        run_suffix: "",
    }),
    reads_results: true,
    reuses_names: false,
    // It aborts what runs under a failing node before it saves that node's failure.
    reason_delay: SignedDuration::from_secs(3),
};

pub struct Flyte1;

impl Engine for Flyte1 {
    fn profile(&self) -> &'static Profile {
        &PROFILE
    }

    fn identify(&self, pod: &wire::Pod) -> Option<Identity> {
        let meta = &pod.metadata;
        let (run, owner_uid) = lineage(meta)?;
        let node_id = meta.label(NODE_ID);
        let reading = read_name(pod, &run);
        Some(Identity {
            engine: &PROFILE,
            step: reading.place.and_then(naming::step).or(meta.label(label::STEP)).and_then(text::shared),
            fallback_step: node_id.filter(|_| !matches!(reading.kind, Kind::ArrayNode { .. })).and_then(text::shared),
            index: wire::parse(pod.env(ARRAY_INDEX)).filter(|_| reading.kind != Kind::Plain),
            attempt: reading.attempt,
            workflow: self.workflow_name(meta).and_then(text::shared),
            task: meta.label("task-name").and_then(text::shared),
            place: Some(Box::new(Task {
                kind: reading.kind,
                base: reading.base.into(),
                node_id: node_id.and_then(text::name),
                place: reading.place.and_then(text::shared),
                created_at: wire::timestamp(meta.creation_timestamp),
            })),
            owner_name: owner_name(run.as_bytes()),
            owner_is_run: true,
            owner_is_subtask: false,
            owner_uid,
            run: Some(run.clone()),
        })
    }

    fn tracks(&self, pod: &wire::Pod, options: &Options) -> bool {
        let is_subtask = |owner: &wire::Owner| read_name(pod, &wire::lossy(&owner.name)).kind != Kind::Plain;
        owner(&pod.metadata).is_some_and(|owner| options.plain_tasks || is_subtask(owner))
    }

    fn scope(&self, options: &Options) -> Option<&'static str> {
        Some(if options.plain_tasks {
            "ordinary tasks and map subtasks"
        } else {
            "only map subtasks, since flyte.plainTasks is false"
        })
    }

    fn workflow_name<'a>(&self, meta: &'a wire::Meta) -> Option<&'a str> {
        meta.label(workflow::NAME_LABEL)
    }

    /// Goes by the images of Flyte's charts.
    fn is_controller(&self, pod: &wire::Pod) -> bool {
        let runs_propeller = |container: &wire::Container| {
            let image = wire::lossy(&container.image);
            // The secrets webhook runs from propeller's image, under an account of its own.
            (image.contains("flytepropeller") && container.name != "webhook")
                || (image.contains("flyte-binary") && !image.contains("flyte-binary-v2"))
        };
        owner(&pod.metadata).is_none() && pod.spec.containers.iter().any(runs_propeller)
    }
}

fn owner(meta: &wire::Meta) -> Option<&wire::Owner> {
    meta.controller().filter(|owner| {
        owner.api_version.starts_with(b"flyte.lyft.com/") && owner.kind.eq_ignore_ascii_case(b"flyteworkflow")
    })
}

fn read_name<'a>(pod: &'a wire::Pod, run: &'a str) -> naming::Reading<'a> {
    let (meta, index) = (&pod.metadata, pod.env(ARRAY_INDEX));
    let clues = naming::Clues {
        name: str::from_utf8(&meta.name).unwrap_or_default(),
        run,
        node_id: meta.label(NODE_ID),
        index: wire::parse(index),
        attempt_number: wire::parse(pod.env(ATTEMPT_NUMBER)),
    };
    if index.is_some() { clues.read_indexed() } else { clues.read_plain() }
}

/// The run and its workflow's UID.
fn lineage(meta: &wire::Meta) -> Option<(Shared, Option<Shared>)> {
    if let Some(owner) = owner(meta) {
        return Some((text::shared(&owner.name)?, text::shared(&owner.uid)));
    }
    let (run, uid) =
        meta.label(label::RUN).zip(meta.label(label::OWNER_UID)).filter(|_| is_orphan_of(Family::Flyte, meta))?;
    Some((text::shared(run)?, text::shared(uid)))
}
