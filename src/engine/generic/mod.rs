//! Any other pod that has opted in. Its labels and its owner's name say what it is, and nothing waits for its result.

use jiff::SignedDuration;

use super::{
    family::Family,
    opted_in,
    seam::{Identity, Profile},
};
use crate::{pod::wire, text};

static PROFILE: Profile = Profile {
    name: "Kubernetes",
    family: Family::Generic,
    controller: "its controller",
    controller_in_short: "its controller",
    finalizers: &[],
    owner: None,
    reads_results: false,
    reuses_names: false,
    reason_delay: SignedDuration::ZERO,
};

pub fn identify(meta: &wire::Meta) -> Identity {
    Identity { workflow: workflow_name(meta).and_then(text::shared), ..opted_in::identify(&PROFILE, meta) }
}

/// A Deployment names each of its ReplicaSets after itself and the template's hash.
pub fn workflow_name(meta: &wire::Meta) -> Option<&str> {
    let owner = meta.controller().filter(|owner| owner.kind == "ReplicaSet")?;
    str::from_utf8(&owner.name).ok()?.strip_suffix(meta.label("pod-template-hash")?)?.strip_suffix('-')
}
