//! The pods of a Job that have opted in. The Job needs none of them kept, but it says why it has stopped one.

mod state;

use jiff::SignedDuration;

use super::{
    family::Family,
    opted_in,
    seam::{Engine, Identity, OwnerKind, Profile, owner_name},
};
use crate::pod::wire;

static PROFILE: Profile = Profile {
    name: "Jobs",
    family: Family::Generic,
    controller: "the Job controller",
    controller_in_short: "the Job controller",
    finalizers: &[],
    owner: Some(&OwnerKind {
        group: "batch",
        version: "v1",
        plural: "jobs",
        kind: "Job",
        read: state::read,
        run: state::run,
        run_suffix: "",
    }),
    reads_results: false,
    reuses_names: false,
    // It deletes pods first, and then writes the condition.
    reason_delay: SignedDuration::from_secs(3),
};

pub struct Job;

impl Engine for Job {
    fn profile(&self) -> &'static Profile {
        &PROFILE
    }

    fn identify(&self, pod: &wire::Pod) -> Option<Identity> {
        let meta = &pod.metadata;
        let job = meta.controller().filter(|owner| owner.api_version.starts_with(b"batch/") && owner.kind == "Job")?;
        Some(Identity { owner_name: owner_name(&job.name), ..opted_in::identify(&PROFILE, meta) })
    }
}
