//! Which pods are tracked, and what each one is to the engine that runs it.

pub mod flyte;

use compact_str::{CompactString, ToCompactString};
use enumset::{EnumSet, EnumSetType};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use crate::{
    names::{self, label},
    pod::wire::{self, Meta},
    text::{self, Shared},
};

const JOB_INDEX: &str = "batch.kubernetes.io/job-completion-index";
const JOB_INDEX_FAILURES: &str = "batch.kubernetes.io/job-index-failure-count";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Engine {
    Flyte,
    #[default]
    Generic,
}

/// The only finalizers that podledger can name in a patch: its own, and Flyte's four.
#[derive(Debug, EnumSetType, IntoStaticStr)]
pub enum Finalizer {
    #[strum(serialize = "podledger.io/record")]
    Ours,
    #[strum(serialize = "flyte/array")]
    OldFlyteArray,
    #[strum(serialize = "flyte/flytek8s")]
    OldFlyteTask,
    #[strum(serialize = "flyte.org/finalizer-array")]
    FlyteArray,
    #[strum(serialize = "flyte.org/finalizer-k8s")]
    FlyteTask,
}

pub type Finalizers = EnumSet<Finalizer>;

impl Finalizer {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn on(meta: &Meta) -> Finalizers {
        Finalizers::all().iter().filter(|finalizer| meta.has_finalizer(finalizer.name())).collect()
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Identity {
    pub engine: Engine,
    pub run: Option<Shared>,
    pub step: Option<Shared>,
    pub index: Option<u32>,
    pub attempt: Option<u32>,
    pub owner_uid: Option<Shared>,
    pub workflow: Option<Shared>,
    pub task: Option<Shared>,
    /// How to find the pod in its FlyteWorkflow.
    pub flyte: Option<flyte::Task>,
}

/// The pod's own wish, from `podledger.io/track`.
pub fn opted_in(meta: &Meta) -> Option<bool> {
    meta.label(label::TRACK)?.to_ascii_lowercase().parse().ok()
}

/// Whether a pod that arrives like this is one to track.
pub fn is_wanted(pod: &wire::Pod, plain_flyte_tasks: bool) -> bool {
    opted_in(&pod.metadata).unwrap_or_else(|| flyte::is_task(pod) && (plain_flyte_tasks || flyte::is_subtask(pod)))
}

/// Whether podledger has tracked this pod, whatever has been taken off it since.
pub fn is_marked(meta: &Meta) -> bool {
    meta.has_finalizer(names::FINALIZER) || meta.label(label::ENGINE).is_some()
}

fn owner(meta: &Meta) -> Option<&wire::Owner> {
    meta.controller().or(meta.owner_references.first())
}

pub fn run_of(meta: &Meta) -> Option<CompactString> {
    flyte::lineage(meta)
        .map(|(run, _)| run)
        .or_else(|| text::name(meta.label(label::RUN)?))
        .or_else(|| text::name(&owner(meta)?.name))
}

impl Identity {
    pub fn of(pod: &wire::Pod) -> Self {
        flyte::identify(pod).unwrap_or_else(|| Self::generic(&pod.metadata))
    }

    fn generic(meta: &Meta) -> Self {
        let job_index = || wire::parse(meta.annotation(JOB_INDEX).or(meta.label(JOB_INDEX)));
        Self {
            engine: Engine::Generic,
            run: run_of(meta).and_then(text::shared),
            step: meta.label(label::STEP).and_then(text::shared),
            index: wire::parse(meta.label(label::INDEX)).or_else(job_index),
            attempt: wire::parse(meta.label(label::ATTEMPT).or(meta.annotation(JOB_INDEX_FAILURES))),
            owner_uid: owner(meta).and_then(|owner| text::shared(&owner.uid)),
            workflow: None,
            task: None,
            flyte: None,
        }
    }

    /// The ownership labels, without those that are unknown or would be invalid.
    pub fn labels(&self) -> impl Iterator<Item = (&'static str, CompactString)> {
        [
            (label::ENGINE, Some(CompactString::const_new(self.engine.into()))),
            (label::RUN, self.run.as_deref().map(Into::into)),
            (label::STEP, self.step.as_deref().map(Into::into)),
            (label::INDEX, self.index.map(|index| index.to_compact_string())),
            (label::ATTEMPT, self.attempt.map(|attempt| attempt.to_compact_string())),
            (label::OWNER_UID, self.owner_uid.as_deref().map(Into::into)),
        ]
        .into_iter()
        .filter_map(|(key, value)| Some((key, value.filter(|value| label::is_valid(value))?)))
    }
}
