//! Which pods are tracked, and what each one is to the engine that runs it. A new engine is a folder here, and its
//! line in `Engines`.

mod flyte1;
mod generic;
mod owner;
mod run;
mod seam;

use clap::Args;

pub use self::{
    owner::{OwnerRef, owners_path},
    run::{RunResult, RunState},
    seam::{Engine, Family, Guard, Identity, Judge, Owner, OwnerKind, Profile, Verdict},
};
use crate::{
    names::{self, label},
    pod::wire::{self, Meta},
};

#[derive(Debug, Clone, Args)]
pub struct Engines {
    #[command(flatten)]
    flyte1: flyte1::Flyte1,
}

impl Engines {
    /// In the order in which they may claim a pod.
    pub fn all(&self) -> [&dyn Engine; 2] {
        [&self.flyte1, &generic::Generic]
    }

    pub fn of(&self, pod: &Identity) -> &dyn Engine {
        self.all().into_iter().find(|engine| std::ptr::eq(engine.profile(), pod.engine)).unwrap_or(&generic::Generic)
    }

    /// The first engine of this family, for words about a record.
    pub fn profile_of(&self, family: Family) -> &'static Profile {
        self.all().into_iter().find(|engine| engine.profile().family == family).unwrap_or(&generic::Generic).profile()
    }

    pub fn owner_kinds(&self) -> impl Iterator<Item = &'static OwnerKind> {
        self.all().into_iter().filter_map(|engine| engine.profile().owner)
    }

    pub fn identify(&self, pod: &wire::Pod) -> Identity {
        self.all().iter().find_map(|engine| engine.identify(pod)).unwrap_or_else(|| generic::identify(&pod.metadata))
    }

    /// Whether a pod that arrives like this is one to track.
    pub fn is_wanted(&self, pod: &wire::Pod) -> bool {
        opted_in(&pod.metadata).unwrap_or_else(|| self.all().iter().any(|engine| engine.tracks(pod)))
    }
}

/// The pod's own wish, from `podledger.io/track`.
pub fn opted_in(meta: &Meta) -> Option<bool> {
    meta.label(label::TRACK)?.to_ascii_lowercase().parse().ok()
}

/// Whether podledger has tracked this pod, whatever has been taken off it since.
pub fn is_marked(meta: &Meta) -> bool {
    meta.has_finalizer(names::FINALIZER) || meta.label(label::ENGINE).is_some()
}
