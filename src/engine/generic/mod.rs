//! Any other pod that has opted in. Its labels and its owner's name say what it is, and nothing waits for its result.

use super::seam::{Engine, Family, Identity, Profile};
use crate::{names::label, pod::wire, text};

const JOB_INDEX: &str = "batch.kubernetes.io/job-completion-index";
const JOB_INDEX_FAILURES: &str = "batch.kubernetes.io/job-index-failure-count";

static PROFILE: Profile = Profile {
    family: Family::Generic,
    controller: "its controller",
    controller_in_short: "its controller",
    finalizers: &[],
    owner: None,
};

pub struct Generic;

impl Engine for Generic {
    fn profile(&self) -> &'static Profile {
        &PROFILE
    }

    fn identify(&self, pod: &wire::Pod) -> Option<Identity> {
        Some(identify(&pod.metadata))
    }
}

pub fn identify(meta: &wire::Meta) -> Identity {
    let owner = meta.controller().or(meta.owner_references.first());
    let job_index = || wire::parse(meta.annotation(JOB_INDEX).or(meta.label(JOB_INDEX)));
    Identity {
        run: meta.label(label::RUN).and_then(text::shared).or_else(|| text::shared(&owner?.name)),
        step: meta.label(label::STEP).and_then(text::shared),
        index: wire::parse(meta.label(label::INDEX)).or_else(job_index),
        attempt: wire::parse(meta.label(label::ATTEMPT).or(meta.annotation(JOB_INDEX_FAILURES))),
        owner_uid: owner.and_then(|owner| text::shared(&owner.uid)),
        ..Identity::unknown(&PROFILE)
    }
}
