//! Flyte 1: its pods, their names, and what propeller saves about them.

mod gob;
mod naming;
mod packed;
mod saved;
mod task;
mod tree;
mod workflow;

use clap::{ArgAction, Args, builder::BoolishValueParser};
use jiff::SignedDuration;

use self::task::{Kind, Task};
use super::seam::{Engine, Family, Guard, Identity, OwnerKind, Profile};
use crate::{
    names::label,
    pod::wire,
    text::{self, Shared},
    values::{Account, duration},
};

const ARRAY_INDEX: &str = "FLYTE_K8S_ARRAY_INDEX";
const ATTEMPT_NUMBER: &str = "FLYTE_ATTEMPT_NUMBER";

static PROFILE: Profile = Profile {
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
    }),
};

#[derive(Debug, Clone, Args)]
pub struct Flyte1 {
    /// Rebase propeller's finalizer writes onto the live pod
    #[arg(long = "flyte-guard", env = "PODLEDGER_FLYTE_GUARD", default_value = "true", action = ArgAction::Set, value_parser = BoolishValueParser::new(), value_name = "BOOL")]
    guard: bool,
    /// Propeller's accounts, as NAME or NAMESPACE:NAME, where * matches anything
    #[arg(
        long = "flyte-service-accounts",
        env = "PODLEDGER_FLYTE_SERVICE_ACCOUNTS",
        value_delimiter = ',',
        default_value = "flytepropeller,*flyte-binary*",
        value_name = "ACCOUNTS"
    )]
    service_accounts: Vec<Account>,
    /// Track ordinary Flyte task pods as well as map subtasks
    #[arg(long = "flyte-plain-tasks", env = "PODLEDGER_FLYTE_PLAIN_TASKS", default_value = "false", num_args = 0..=1, default_missing_value = "true", action = ArgAction::Set, value_parser = BoolishValueParser::new(), value_name = "BOOL")]
    plain_tasks: bool,
    /// How long a deleted pod may wait for propeller to save its result
    #[arg(long = "flyte-hold-cap", env = "PODLEDGER_FLYTE_HOLD_CAP", default_value = "10m", value_parser = duration, value_name = "DURATION")]
    hold_cap: SignedDuration,
}

impl Engine for Flyte1 {
    fn profile(&self) -> &'static Profile {
        &PROFILE
    }

    fn identify(&self, pod: &wire::Pod) -> Option<Identity> {
        let meta = &pod.metadata;
        let (run, owner_uid) = lineage(meta)?;
        let node_id = meta.label("node-id");
        let index = wire::parse(pod.env(ARRAY_INDEX));
        let attempt_number = wire::parse(pod.env(ATTEMPT_NUMBER));
        let name = wire::lossy(&meta.name);
        let clues = naming::Clues { name: &name, run: &run, node_id, index, attempt_number };
        let reading = if is_subtask(pod) { clues.read_subtask() } else { clues.read_plain() };
        // The workflow's name goes into a URL, and the pod's author chose it.
        let is_object_name =
            run.starts_with(|first: char| first.is_ascii_alphanumeric()) && naming::as_in_pod_name(&run) == *run;
        Some(Identity {
            engine: &PROFILE,
            step: reading.place.and_then(naming::step).or(meta.label(label::STEP)).and_then(text::shared),
            fallback_step: node_id.filter(|_| !matches!(reading.kind, Kind::ArrayNode { .. })).and_then(text::shared),
            index,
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
            owner_name: is_object_name.then(|| run.clone()),
            owner_uid,
            run: Some(run),
        })
    }

    fn tracks(&self, pod: &wire::Pod) -> bool {
        owner(&pod.metadata).is_some() && (self.plain_tasks || is_subtask(pod))
    }

    fn hold_cap(&self) -> SignedDuration {
        self.hold_cap
    }

    fn guard(&self) -> Option<&dyn Guard> {
        self.guard.then_some(self)
    }

    fn workflow_name<'a>(&self, meta: &'a wire::Meta) -> Option<&'a str> {
        meta.label("workflow-name")
    }
}

impl Guard for Flyte1 {
    fn covers(&self, username: &str) -> bool {
        self.service_accounts.iter().any(|account| account.matches(username))
    }

    /// Goes by the images of Flyte's charts.
    fn is_controller(&self, pod: &wire::Pod) -> bool {
        let runs_propeller = |container: &wire::Container| {
            let image = wire::lossy(&container.image);
            // The secrets webhook runs from propeller's image, under an account of its own.
            (image.contains("flytepropeller") && container.name != "webhook") || image.contains("flyte-binary")
        };
        owner(&pod.metadata).is_none() && pod.spec.containers.iter().any(runs_propeller)
    }

    fn accounts_value(&self) -> &'static str {
        "flyte.serviceAccounts"
    }
}

fn owner(meta: &wire::Meta) -> Option<&wire::Owner> {
    meta.controller().filter(|owner| {
        owner.api_version.starts_with(b"flyte.lyft.com/") && owner.kind.eq_ignore_ascii_case(b"flyteworkflow")
    })
}

fn is_subtask(pod: &wire::Pod) -> bool {
    pod.env(ARRAY_INDEX).is_some()
}

/// The run and its workflow's UID. An orphaned pod has lost its owner reference, but not our labels.
fn lineage(meta: &wire::Meta) -> Option<(Shared, Option<Shared>)> {
    if let Some(owner) = owner(meta) {
        return Some((text::shared(&owner.name)?, text::shared(&owner.uid)));
    }
    let is_orphan = meta.label(label::ENGINE) == Some(Family::Flyte.into()) && meta.controller().is_none();
    let (run, uid) = meta.label(label::RUN).zip(meta.label(label::OWNER_UID)).filter(|_| is_orphan)?;
    Some((text::shared(run)?, text::shared(uid)))
}
