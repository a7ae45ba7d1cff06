//! Flyte 2, whose executor runs each task as a TaskAction with one pod at a time.

mod action;

use jiff::SignedDuration;

use super::{
    family::Family,
    opted_in::is_orphan_of,
    options::Options,
    seam::{Engine, Identity, OwnerKind, Profile, owner_name},
};
use crate::{names::label, pod::wire, text};

const RUN: &str = "flyte.org/run";
const TASK: &str = "task-name";

static PROFILE: Profile = Profile {
    name: "Flyte 2",
    family: Family::Flyte,
    controller: "Flyte's executor",
    controller_in_short: "the executor",
    finalizers: &["flyte/flytek8s"],
    owner: Some(&OwnerKind {
        group: "flyte.org",
        version: "v1",
        plural: "taskactions",
        kind: "TaskAction",
        read: action::read,
        run: action::run,
        run_suffix: action::ROOT_SUFFIX,
    }),
    reads_results: true,
    reuses_names: true,
    // The action is deleted before its pod is, so this covers only the lag between two watches.
    reason_delay: SignedDuration::from_secs(1),
};

pub struct Flyte2;

impl Engine for Flyte2 {
    fn profile(&self) -> &'static Profile {
        &PROFILE
    }

    fn identify(&self, pod: &wire::Pod) -> Option<Identity> {
        let (meta, owner) = (&pod.metadata, owner(&pod.metadata));
        if owner.is_none() && !(is_orphan_of(Family::Flyte, meta) && meta.label(RUN).is_some()) {
            return None;
        }
        let by_name = || wire::parse(str::from_utf8(&meta.name).ok()?.rsplit('-').next());
        let task = meta.label(TASK).and_then(text::shared);
        Some(Identity {
            run: meta.label(RUN).or(meta.label("run")).and_then(text::shared).or_else(|| text::shared(&owner?.name)),
            attempt: wire::parse(meta.label("attempt")).and_then(|from_1: u32| from_1.checked_sub(1)).or_else(by_name),
            owner_name: owner.and_then(|owner| owner_name(&owner.name)),
            owner_uid: owner.map_or_else(|| text::shared(meta.label(label::OWNER_UID)?), |it| text::shared(&it.uid)),
            owner_is_subtask: true,
            workflow: self.workflow_name(meta).and_then(text::shared),
            step: task.clone(),
            task,
            ..Identity::unknown(&PROFILE)
        })
    }

    fn tracks(&self, pod: &wire::Pod, _options: &Options) -> bool {
        owner(&pod.metadata).is_some()
    }

    fn scope(&self, _options: &Options) -> Option<&'static str> {
        Some("every action's pod")
    }

    /// Goes by the image of Flyte's chart.
    fn is_controller(&self, pod: &wire::Pod) -> bool {
        let runs_executor = |container: &wire::Container| wire::lossy(&container.image).contains("flyte-binary-v2");
        owner(&pod.metadata).is_none() && pod.spec.containers.iter().any(runs_executor)
    }

    /// The root action's task stands for the workflow, and only its own pod names it.
    fn workflow_name<'a>(&self, meta: &'a wire::Meta) -> Option<&'a str> {
        meta.label(TASK).filter(|_| meta.label("flyte.org/is-root") == Some("true"))
    }
}

fn owner(meta: &wire::Meta) -> Option<&wire::Owner> {
    meta.controller()
        .filter(|owner| owner.api_version.starts_with(b"flyte.org/") && owner.kind.eq_ignore_ascii_case(b"taskaction"))
}
