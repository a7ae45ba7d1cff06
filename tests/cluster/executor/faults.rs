//! Each of the executor's faults alone, without and with podledger, and with Flyte's own finalizer off and on.

use std::time::{Duration, Instant};

use serde_json::json;
use testbed::{
    flyte::action::{self, Action},
    in_parallel, pod, wait_until,
};

use super::{spec, stage, submit};
use crate::{
    TEAM, assert_fields,
    peer::{
        LOST_NODE, Setup, Stage, Task, isolated,
        table::{self, Column},
        within,
    },
};

const AGAIN: &str = "runs again";
const SUCCEEDS: &str = "succeeds";
const HANGS: &str = "hangs";
const EXCEPTION: &str = "Traceback (most recent call last):\nValueError: bad row";
/// Its kubelet stops a pod only when a test says so.
const SLOW_NODE: &str = "slow";

fn launch(stage: &Stage, run: &str, retries: usize, node: &str) -> (Action, Task) {
    let action = submit(stage, run, retries);
    let [task] = stage.kubelet.run_on(node, run);
    wait_until("the action runs", || action.api.get(&action.path).ok()["status"]["pluginPhase"] == "PhaseRunning");
    (action, task)
}

/// What the executor makes of an action whose pod has just ended. It then lets the action finish.
fn sequel(stage: &Stage, (action, task): &(Action, Task), outcome: &str) -> (String, &'static str) {
    let (began, mut retry) = (Instant::now(), None);
    within(stage.patience(), || {
        retry = stage.kubelet.take(&action.run, 1);
        retry.is_some() || action.result().is_some()
    });
    let sequel = match (&retry, action.result()) {
        (Some(_), _) => AGAIN,
        (None, Some(has_succeeded)) => {
            if has_succeeded {
                SUCCEEDS
            } else {
                "fails"
            }
        }
        (None, None) => HANGS,
    };
    for namesake in retry.iter().flatten() {
        namesake.start_on(pod::NODE).succeed();
        assert!(namesake.name == task.name && began.elapsed() < Duration::from_secs(15));
        wait_until("the action has succeeded", || action.result() == Some(true));
    }
    if stage.has_podledger() {
        let identity = json!({"engine": "flyte", "run": action.run, "step": action::TASK, "index": null, "attempt": 0});
        for (task, outcome) in retry.iter().flatten().map(|retry| (retry, "Succeeded")).chain([(task, outcome)]) {
            assert_fields(&stage.record_of(task), &testbed::merged(json!({"outcome": outcome}), &identity));
        }
        task.await_gone();
    }
    (action.run.clone(), sequel)
}

fn outage(stage: &Stage) -> Column {
    let [collected, evicted] = ["collected", "evicted-exits-0"].map(|run| launch(stage, run, 0, pod::NODE));
    stage.during_outage(|| {
        collected.1.succeed();
        collected.1.remove();
        evicted.1.evict(0);
        evicted.1.await_stopped();
    });
    vec![sequel(stage, &collected, "Succeeded"), sequel(stage, &evicted, "Preempted")]
}

/// The three endings that the executor retries under the same name, each with its outcome.
fn disrupt(stage: &Stage) -> [((Action, Task), &'static str); 3] {
    let [lost, evicted, killed] = [("lost", LOST_NODE), ("evicted", pod::NODE), ("killed", pod::NODE)]
        .map(|(run, node)| launch(stage, run, 0, node));
    lost.1.lose();
    evicted.1.evict(143);
    killed.1.exit(137);
    [(lost, "Preempted"), (evicted, "Preempted"), (killed, "Failed")]
}

/// The executor deletes each pod, and at once writes its cached copy back with no finalizers at all.
fn abort(stage: &Stage) -> Column {
    pod::add_node(&stage.bed.api, SLOW_NODE);
    let root = submit(stage, "aborted", 0);
    let mut actions = in_parallel(1..20, |number| root.child(&format!("a{number}"), &spec("aborted", 0)));
    let (tasks, before) = (stage.kubelet.run_on::<20>(SLOW_NODE, "aborted"), stage.conflicts());
    actions.push(root);
    in_parallel(&actions, Action::abort);
    wait_until("the actions are gone", || actions.iter().all(|action| action.api.get(&action.path).status == 404));
    for task in &tasks {
        assert_eq!(pod::finalizers(&task.get()), Vec::from_iter(stage.has_podledger().then_some(pod::FINALIZER)));
        task.stop(143);
    }
    for task in tasks.iter().filter(|_| stage.has_podledger()) {
        assert_fields(&stage.record_of(task), &json!({"outcome": "Aborted", "reason": "RunAborted", "exitCode": 143}));
    }
    in_parallel(&tasks, |task| task.await_gone());
    println!("{:?}: {} 409s in an abort of 20", stage.setup, stage.conflicts() - before);
    vec![("aborted".into(), if stage.conflicts() > before { "409s" } else { "none" })]
}

/// The executor deletes the pod of an attempt that it retries, and never comes back for its finalizer.
fn exceptions(stage: &Stage) -> Column {
    let (action, first) = launch(stage, "raises", 1, pod::NODE);
    first.raise("KeyError: 'id'");
    let [second] = stage.kubelet.run("raises");
    second.raise(EXCEPTION);
    wait_until("the action has failed", || action.result() == Some(false));
    if stage.has_podledger() {
        for (task, attempt, message) in [(&first, 0, None), (&second, 1, Some(EXCEPTION))] {
            let expected = json!({"outcome": "Failed", "reason": "TaskError", "attempt": attempt, "message": message});
            assert_fields(&stage.record_of(task), &expected);
        }
    }
    vec![(action.run, if within(stage.patience(), || !first.exists()) { "pod goes" } else { "pod stays" })]
}

#[test]
#[ignore = "needs FLYTE2_EXECUTOR_BIN"]
fn each_fault_comes_to_what_the_docs_say() {
    let expected = [
        ("collected", [AGAIN, SUCCEEDS, SUCCEEDS, SUCCEEDS]),
        ("evicted-exits-0", [AGAIN, "fails", AGAIN, AGAIN]),
        ("aborted", ["none", "409s", "none", "none"]),
        ("raises", ["pod goes", "pod stays", "pod goes", "pod goes"]),
        ("lost", [AGAIN, HANGS, AGAIN, AGAIN]),
        ("evicted", [AGAIN, HANGS, AGAIN, AGAIN]),
        ("killed", [AGAIN, HANGS, AGAIN, AGAIN]),
    ];
    isolated(|| {
        table::check(&expected, |setup| {
            let stage = &stage(setup);
            let column = [outage(stage), abort(stage), exceptions(stage)].concat();
            [column, in_parallel(disrupt(stage), |(run, outcome)| sequel(stage, &run, outcome))].concat()
        });
    });
}

#[test]
#[ignore = "needs FLYTE2_EXECUTOR_BIN"]
fn actions_that_hung_before_the_install_go_on() {
    isolated(|| {
        let mut stage = stage(Setup { has_podledger: false, has_finalizer: true });
        let mut stuck = disrupt(&stage);
        // Nobody watched the order of its exit and its deletion, so its 137 is put down to the deletion.
        stuck[2].1 = "Aborted";
        for ((action, task), _) in &stuck {
            wait_until("the action is Queued again", || {
                let status = action.api.get(&action.path).ok()["status"].take();
                status["pluginPhase"] == "PhaseQueued" && task.get()["metadata"]["deletionTimestamp"].is_string()
            });
        }
        stage.install_podledger();
        assert_eq!(in_parallel(&stuck, |(run, outcome)| sequel(&stage, run, outcome).1), [AGAIN; 3]);
        assert_eq!(stage.bed.api.records(TEAM).len(), 6);
    });
}
