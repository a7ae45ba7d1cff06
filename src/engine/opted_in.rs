//! What a pod that has opted in says about itself through our labels.

use super::{
    family::Family,
    seam::{Identity, Profile},
};
use crate::{names::label, pod::wire, text};

/// The pod's own wish, from `podledger.io/track`.
pub fn opted_in(meta: &wire::Meta) -> Option<bool> {
    wish(meta.label(label::TRACK)?)
}

pub fn wish(value: &str) -> Option<bool> {
    value.to_ascii_lowercase().parse().ok()
}

/// An orphaned pod has lost its owner reference, but not our labels. One that opts in has only copied them.
pub fn is_orphan_of(family: Family, meta: &wire::Meta) -> bool {
    meta.label(label::ENGINE) == Some(family.into()) && meta.controller().is_none() && opted_in(meta) != Some(true)
}

pub fn identify(engine: &'static Profile, meta: &wire::Meta) -> Identity {
    const JOB_INDEX: &str = "batch.kubernetes.io/job-completion-index";
    const JOB_INDEX_FAILURES: &str = "batch.kubernetes.io/job-index-failure-count";
    let owner = meta.controller().or(meta.owner_references.first());
    let run = meta.label(label::RUN).and_then(text::shared).or_else(|| text::shared(&owner?.name));
    let job_index = || wire::parse(meta.annotation(JOB_INDEX).or(meta.label(JOB_INDEX)));
    Identity {
        step: meta.label(label::STEP).and_then(text::shared),
        index: wire::parse(meta.label(label::INDEX)).or_else(job_index),
        attempt: wire::parse(meta.label(label::ATTEMPT).or(meta.annotation(JOB_INDEX_FAILURES))),
        owner_uid: owner.and_then(|owner| text::shared(&owner.uid)),
        owner_is_run: owner.zip(run.as_deref()).is_some_and(|(owner, run)| owner.name == run),
        run,
        ..Identity::unknown(engine)
    }
}
