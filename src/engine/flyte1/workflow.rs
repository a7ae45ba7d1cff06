//! Judges pods by a FlyteWorkflow's status.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::{naming, saved::Nodes, task::Task, tree::Tree};
use crate::{
    engine::seam::{Owner, Verdict, WithJudge},
    text,
};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status<'a> {
    phase: u32,
    #[serde(borrow, rename = "nodeStatus")]
    nodes: Option<&'a RawValue>,
}

/// Whatever cannot be parsed counts as not saved.
fn lenient<'a, T: Default + Deserialize<'a>>(raw: Option<&'a RawValue>) -> T {
    raw.and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default()
}

pub fn read(workflow: &Owner, with_judge: WithJudge) {
    let status: Status = lenient(workflow.status);
    let nodes: Nodes = lenient(status.nodes);
    let tree = Tree::new(&workflow.metadata.name, &nodes);
    // Once a workflow is being deleted, propeller only aborts it and reads no more results.
    let is_finished = matches!(status.phase, 3 | 5 | 6) || workflow.metadata.deletion_timestamp.is_some();
    with_judge(&|pod| {
        let Some(task) = pod.place.as_mut().and_then(|place| place.downcast_mut::<Task>()) else {
            return Verdict::Over;
        };
        let verdict = tree.judge(task);
        if pod.step.is_none() {
            pod.step = task.place.as_deref().and_then(naming::step).and_then(text::shared);
        }
        verdict.max(if is_finished { Verdict::Over } else { Verdict::Needed })
    });
}
