//! Which pods are tracked, and what each one is to the engine that runs it. A new engine is a folder here, and its
//! place in `ALL`.

mod family;
mod flyte1;
mod flyte2;
mod generic;
mod job;
mod opted_in;
mod options;
mod owner;
mod run;
mod seam;

pub use self::{
    family::Family,
    opted_in::opted_in,
    options::Options,
    owner::{OwnerRef, owners_path},
    run::{RunResult, RunState},
    seam::{Engine, Identity, Judge, Owner, OwnerKind, Profile},
};
use crate::{
    cluster::{Api, ApiError},
    names::{self, label},
    pod::wire::{self, Meta},
};

/// In the order in which they may claim a pod. What none claims is generic.
pub static ALL: [&dyn Engine; 3] = [&flyte2::Flyte2, &flyte1::Flyte1, &job::Job];

pub fn profiles() -> impl Iterator<Item = &'static Profile> {
    ALL.iter().map(|engine| engine.profile())
}

pub fn owner_kinds() -> impl Iterator<Item = &'static OwnerKind> {
    profiles().filter_map(|engine| engine.owner)
}

pub fn identify(pod: &wire::Pod) -> Identity {
    ALL.iter().find_map(|engine| engine.identify(pod)).unwrap_or_else(|| generic::identify(&pod.metadata))
}

/// Whether a pod that arrives like this is one to track.
pub fn is_wanted(pod: &wire::Pod, options: &Options) -> bool {
    opted_in(&pod.metadata).unwrap_or_else(|| ALL.iter().any(|engine| engine.tracks(pod, options)))
}

pub fn workflow_name(meta: &Meta) -> Option<&str> {
    ALL.iter().find_map(|engine| engine.workflow_name(meta)).or_else(|| generic::workflow_name(meta))
}

/// How a run stands by a live read of its owner. `None` if it has none.
pub async fn read_run(api: &Api, family: Family, namespace: &str, run: &str) -> Result<Option<RunResult>, ApiError> {
    let mut outcome = Ok(None);
    for kind in profiles().filter(|engine| engine.family == family).filter_map(|engine| engine.owner) {
        match owner::read_run(api, kind, namespace, run).await {
            Ok(None) => {}
            Ok(found) => return Ok(found),
            Err(error) => outcome = Err(error),
        }
    }
    outcome
}

/// Whether podledger has tracked this pod, whatever has been taken off it since.
pub fn is_marked(meta: &Meta) -> bool {
    meta.has_finalizer(names::FINALIZER) || meta.label(label::ENGINE).is_some()
}
