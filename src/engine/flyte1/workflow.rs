//! What a FlyteWorkflow's status says about its pods and about its run.

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    errors::Error,
    naming,
    saved::Nodes,
    task::{Kind, Task},
    tree::Tree,
};
use crate::{
    engine::{
        family::Family,
        run::{RunResult, RunState},
        seam::{Owner, WithJudge, lenient},
    },
    outcome::{Stop, StopCause, Verdict},
    text,
};

pub const NAME_LABEL: &str = "workflow-name";
const SUCCEEDING: u32 = 2;
const SUCCEEDED: u32 = 3;
const FAILING: u32 = 4;
const FAILED: u32 = 5;
const ABORTED: u32 = 6;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Progress<'a> {
    phase: u32,
    #[serde(borrow, rename = "nodeStatus")]
    nodes: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct End {
    phase: u32,
    started_at: Option<Timestamp>,
    stopped_at: Option<Timestamp>,
    message: String,
    error: Option<Error>,
}

pub fn read(workflow: &Owner, with_judge: WithJudge) {
    let (meta, progress) = (&workflow.metadata, lenient::<Progress>(workflow.status));
    let nodes: Nodes = lenient(progress.nodes);
    let tree = Tree::new(&meta.name, meta.resource_version.parse().unwrap_or(u64::MAX), &nodes);
    // Once a workflow is being deleted, propeller only aborts it and reads no more results.
    let is_finished = matches!(progress.phase, SUCCEEDED | FAILED | ABORTED) || meta.deletion_timestamp.is_some();
    let stop = match progress.phase {
        FAILING | FAILED => Some(Stop::new(StopCause::SiblingFailed, None, "")),
        SUCCEEDED => Some(Stop::new(StopCause::RunEnded, None, "")),
        ABORTED => Some(Stop::new(StopCause::RunAborted, None, "")),
        _ => meta.abort(),
    };
    with_judge(&|pod| {
        let Some(task) = pod.place.as_mut().and_then(|place| place.downcast_mut::<Task>()) else {
            return Verdict::Over.into();
        };
        if tree.has_node_for(task) {
            (task.kind, task.place, pod.index, pod.step) = (Kind::Plain, None, None, None);
        }
        let mut word = tree.judge(task, pod.index);
        if pod.step.is_none() {
            pod.step = task.place.as_deref().and_then(naming::step).and_then(text::shared);
        }
        // An attempt with a result of its own was stopped for nobody else's sake.
        if word.verdict < Verdict::Failed && word.stop.is_none() {
            word.stop.clone_from(&stop);
        }
        word.verdict = word.verdict.max(if is_finished { Verdict::Over } else { Verdict::Pending });
        word.is_error_coming &= !is_finished;
        word
    });
}

#[expect(clippy::unnecessary_wraps, reason = "every workflow is a run, which not every owner is")]
pub fn run(workflow: &Owner) -> Option<RunResult> {
    let (meta, end) = (&workflow.metadata, lenient::<End>(workflow.status));
    let result = match (end.phase, meta.deletion_timestamp) {
        (SUCCEEDED, _) | (SUCCEEDING, Some(_)) => RunState::Succeeded,
        (FAILED, _) | (FAILING, Some(_)) => RunState::Failed,
        (ABORTED, _) | (_, Some(_)) => RunState::Aborted,
        _ => RunState::Running,
    };
    let mut texts =
        end.error.iter().map(|error| &error.message).chain((result == RunState::Failed).then_some(&end.message));
    Some(RunResult {
        run: meta.name.to_string(),
        uid: meta.uid,
        engine: Family::Flyte,
        workflow: meta.labels.get(NAME_LABEL).map(ToString::to_string),
        result,
        error: texts.find_map(|text| text::message(text.as_bytes())).as_deref().map(Into::into),
        started_at: end.started_at.or(meta.creation_timestamp),
        finished_at: end.stopped_at.or(meta.deletion_timestamp),
    })
}
