//! Endings whose cause only the workflow knows. The expected records are model-labelled.

use serde_json::{Value, json};
use testbed::{in_parallel, merged};

use super::{
    capture::Capture,
    stage,
    workflow::{Kind, Workflow, attempts},
};
use crate::peer::{Setup, Stage, Task, isolated};

const TRACEBACK: &str =
    "Traceback (most recent call last):\n  File \"wf.py\", line 7\n[2]: no index\nValueError: bad row";
const OTHER: &str = "KeyError: 'id'";

/// The pods of a run, each with the record that it should get.
type Expected = Vec<(Task, Value)>;
type Case = fn(&Stage, Kind, &str) -> Expected;

fn succeeded() -> Value {
    json!({"outcome": "Succeeded", "message": null})
}

fn raised(message: Option<&str>) -> Value {
    json!({"outcome": "Failed", "reason": "TaskError", "exitCode": 0, "message": message})
}

fn timed_out() -> Value {
    json!({"outcome": "Failed", "reason": "DeadlineExceeded"})
}

fn aborted(reason: &str) -> Value {
    json!({"outcome": "Aborted", "reason": reason})
}

fn launch<const N: usize>(stage: &Stage, kind: Kind, run: &str, settings: &Value) -> (Workflow, [Task; N]) {
    let workflow = Workflow::of(stage, run, &kind.nodes("n0", N, settings));
    let tasks = stage.kubelet.run(run);
    workflow.await_launch_saved("n0");
    (workflow, tasks)
}

/// A legacy map task gathers its subtasks' exceptions only if it declares an output.
fn final_attempt(kind: Kind) -> Value {
    merged(attempts(1), &if kind == Kind::Legacy { json!({"task": "legacy-with-output"}) } else { json!({}) })
}

/// One pod raises with no retries left, which fails the run and stops its sibling.
fn raises(stage: &Stage, kind: Kind, run: &str) -> Expected {
    let (workflow, [raising, sibling]) = launch(stage, kind, run, &final_attempt(kind));
    raising.raise(TRACEBACK);
    workflow.await_end();
    vec![(raising, raised(Some(TRACEBACK))), (sibling, aborted("SiblingFailed"))]
}

/// Propeller meets them in one round only if it cannot see any of them earlier.
fn several_raise(stage: &Stage) -> Vec<(String, Expected)> {
    let runs = [Kind::Legacy, Kind::ArrayNode]
        .map(|kind| launch::<5>(stage, kind, &kind.run("several-raise"), &final_attempt(kind)));
    let exceptions = [Some(TRACEBACK), Some(TRACEBACK), Some(OTHER), None, Some(TRACEBACK)];
    stage.during_outage(|| {
        for (task, exception) in runs.iter().flat_map(|(_, tasks)| tasks.iter().zip(exceptions)) {
            assert!(exception.map_or_else(|| task.succeed(), |exception| task.raise(exception)));
        }
    });
    let expected = exceptions.map(|exception| exception.map_or_else(succeeded, |text| raised(Some(text))));
    let end = |(workflow, tasks): (Workflow, [Task; 5])| {
        workflow.await_end();
        (workflow.name, tasks.into_iter().zip(expected.clone()).collect())
    };
    runs.map(end).into()
}

fn raises_and_retries(stage: &Stage, kind: Kind, run: &str) -> Expected {
    let (workflow, [first]) = launch(stage, kind, run, &attempts(2));
    first.raise(OTHER);
    let [second] = stage.kubelet.run(run);
    second.succeed();
    workflow.await_end();
    // A map task saves no text for an attempt that it retries.
    vec![(first, raised((kind == Kind::Ordinary).then_some(OTHER))), (second, succeeded())]
}

/// The first attempt has a retry left, and the second has none.
fn times_out(stage: &Stage, kind: Kind, run: &str) -> Expected {
    let (workflow, [first]) = launch(stage, kind, run, &merged(attempts(2), &json!({"executionDeadline": "10s"})));
    let [second] = stage.kubelet.run(run);
    workflow.await_end();
    vec![(first, timed_out()), (second, timed_out())]
}

/// The node keeps the first attempt's error while the second runs, and that error is not the second's.
fn times_out_then_is_aborted(stage: &Stage, kind: Kind, run: &str) -> Expected {
    let (workflow, [first]) = launch(stage, kind, run, &merged(attempts(2), &json!({"executionDeadline": "10s"})));
    let [second] = stage.kubelet.run(run);
    workflow.await_launch_saved("n0");
    workflow.abort();
    second.await_gone();
    vec![(first, timed_out()), (second, aborted("RunAborted"))]
}

fn is_aborted(stage: &Stage, kind: Kind, run: &str) -> Expected {
    let (workflow, [task]) = launch(stage, kind, run, &attempts(1));
    workflow.abort();
    task.await_gone();
    vec![(task, aborted("RunAborted"))]
}

/// With no retries, a legacy run fails because of the deletion, which must not then be blamed on the failure.
fn is_deleted(stage: &Stage, kind: Kind, run: &str) -> Expected {
    let (workflow, [deleted, sibling]) = launch(stage, kind, run, &attempts(1));
    deleted.delete_within(30);
    let mut expected = vec![(deleted, aborted("Deleted"))];
    if kind == Kind::Legacy {
        expected.push((sibling, aborted("SiblingFailed")));
    } else {
        let [retry] = stage.kubelet.run(run);
        assert!(retry.succeed() && sibling.succeed());
        expected.extend([(retry, succeeded()), (sibling, succeeded())]);
    }
    workflow.await_end();
    expected
}

#[test]
#[ignore = "needs FLYTEPROPELLER_BIN"]
fn exceptions_timeouts_aborts_and_deletions_each_get_their_own_reason() {
    isolated(|| {
        let stage = &stage(Setup::PLAIN);
        let capture = Capture::start(&stage.bed.api);
        let cases: [(&str, Case); 6] = [
            ("raises", raises),
            ("raises-and-retries", raises_and_retries),
            ("times-out", times_out),
            ("times-out-then-aborted", times_out_then_is_aborted),
            ("aborted", is_aborted),
            ("deleted", is_deleted),
        ];
        let cases = Kind::ALL.into_iter().flat_map(|kind| cases.map(|(name, case)| (kind, kind.run(name), case)));
        let mut runs = in_parallel(cases, |(kind, run, case)| (run.clone(), case(stage, kind, &run)));
        runs.extend(several_raise(stage));

        let mut wrong = Vec::new();
        for (run, pods) in &runs {
            for (task, expected) in pods {
                let record = stage.record_of(task);
                if expected.as_object().unwrap().iter().any(|(key, value)| record[key] != *value) {
                    wrong.push(format!("{} should be {expected}: {record}", task.name));
                }
            }
            capture.save(run, &pods.iter().map(|(task, expected)| (task.name.clone(), expected.clone())).collect());
        }
        assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    });
}
