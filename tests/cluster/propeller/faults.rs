//! Each of propeller's faults alone, without and with podledger, and with Flyte's own finalizer off and on.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use serde_json::json;
use testbed::{PATIENCE, in_parallel, pod, wait_for, wait_until};

use super::{
    stage,
    workflow::{Kind, SUCCEEDED, Workflow, attempts},
};
use crate::peer::{
    LOST_NODE, PODS, Stage, Task, isolated,
    table::{self, Column},
    within,
};

const AGAIN: &str = "runs again";
const SUCCEEDS: &str = "succeeds";

fn launch(stage: &Stage, kind: Kind, case: &str, node: &str) -> (Workflow, Task) {
    let workflow = Workflow::of(stage, &kind.run(case), &kind.nodes("n0", 1, &attempts(2)));
    let [task] = stage.kubelet.run_on(node, &workflow.name);
    workflow.await_launch_saved("n0");
    (workflow, task)
}

/// What propeller makes of a run whose only pod has ended. It then lets the run finish.
fn sequel(stage: &Stage, workflow: &Workflow) -> &'static str {
    wait_for("propeller has decided", PATIENCE, || {
        if let Some(retry) = stage.kubelet.take(&workflow.name, 1) {
            retry[0].start_on(pod::NODE).succeed();
            assert_eq!(workflow.await_end(), SUCCEEDED);
            return Some(AGAIN);
        }
        workflow.final_phase().map(|phase| if phase == SUCCEEDED { SUCCEEDS } else { "fails" })
    })
}

fn outage(stage: &Stage) -> Column {
    let runs = ["collected", "evicted"].map(|case| in_parallel(Kind::ALL, |kind| launch(stage, kind, case, pod::NODE)));
    stage.during_outage(|| {
        for ((_, collected), (_, evicted)) in runs[0].iter().zip(&runs[1]) {
            collected.succeed();
            collected.remove();
            evicted.evict(0);
            evicted.await_stopped();
        }
    });
    in_parallel(runs.iter().flatten(), |(workflow, _)| (workflow.name.clone(), sequel(stage, workflow)))
}

/// The legacy plugin drops its finalizer first, so a save that fails leaves the result only on an unguarded pod.
fn failed_save(stage: &Stage) -> Column {
    const POLICIES: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies";
    const BINDINGS: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings";
    let (api, (workflow, task)) = (&stage.bed.api, launch(stage, Kind::Legacy, "unsaved", pod::NODE));
    let rule = json!({"apiGroups": ["flyte.lyft.com"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["flyteworkflows"]});
    let policy = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": "false", "reason": "Forbidden"}]});
    api.post(POLICIES, &json!({"metadata": {"name": "no-saves"}, "spec": policy})).ok();
    let binding = json!({"policyName": "no-saves", "validationActions": ["Deny"]});
    api.post(BINDINGS, &json!({"metadata": {"name": "no-saves"}, "spec": binding})).ok();
    wait_until("saves are refused", || api.merge(&format!("{}?dryRun=All", workflow.path), &json!({})).status == 403);

    task.succeed();
    wait_until("Flyte's finalizer is off", || pod::finalizers(&task.get()).iter().all(|name| *name == pod::FINALIZER));
    task.remove();
    api.delete(&format!("{BINDINGS}/no-saves")).ok();
    vec![(workflow.name.clone(), sequel(stage, &workflow))]
}

/// Each pod is edited again and again, from its end until propeller has had time to finalize it.
fn edits(stage: &Stage, kind: Kind) -> (String, &'static str) {
    let workflow = Workflow::of(stage, &kind.run("edited"), &kind.nodes("n0", 12, &attempts(1)));
    let (tasks, before) = (stage.kubelet.run::<12>(&workflow.name), stage.conflicts());
    workflow.await_launch_saved("n0");
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        for task in &tasks {
            scope.spawn(|| {
                task.succeed();
                let began = Instant::now();
                while !is_over.load(Ordering::Relaxed) && began.elapsed() < PATIENCE {
                    task.edit(&json!({"annotations": {"edited": began.elapsed().as_micros().to_string()}}));
                    thread::sleep(Duration::from_millis(10));
                }
            });
        }
        within(PATIENCE, || workflow.final_phase().is_some() || workflow.status()["failedAttempts"].as_u64() > Some(0));
        is_over.store(true, Ordering::Relaxed);
    });
    assert_eq!(workflow.await_end(), SUCCEEDED);
    (workflow.name, if stage.conflicts() > before { "409s" } else { "none" })
}

fn node_loss(stage: &Stage, kind: Kind) -> (String, &'static str) {
    let (workflow, task) = launch(stage, kind, "lost", LOST_NODE);
    task.lose();
    let sequel = sequel(stage, &workflow);
    (workflow.name, if within(stage.patience(), || !task.exists()) { sequel } else { "pod stays" })
}

/// The abort makes propeller's save fail, so it never learns of the pods that it has just made.
fn abort_during_launch(stage: &Stage, kind: Kind) -> (String, &'static str) {
    let workflow = Workflow::of(stage, &kind.run("aborted"), &kind.nodes("n0", 300, &attempts(1)));
    wait_for("the launch has begun", PATIENCE, || stage.kubelet.take(&workflow.name, 10));
    workflow.abort();
    wait_until("the workflow is gone", || stage.bed.api.get(&workflow.path).status == 404);
    let (began, own) = (Instant::now(), format!("{PODS}?labelSelector=execution-id%3D{}", workflow.name));
    let left = || stage.bed.api.brief().list(&own);
    wait_until("every pod is deleted", || left().iter().all(|pod| pod["metadata"]["deletionTimestamp"].is_string()));
    let is_clean = within(stage.patience(), || left().is_empty());
    let made = 10 + stage.kubelet.arrivals().iter().filter(|task| task.run == workflow.name).count();
    println!("{kind:?}, {:?}: {} of {made} pods are left after {:.1?}", stage.setup, left().len(), began.elapsed());
    (workflow.name, if is_clean { "none stays" } else { "pods stay" })
}

#[test]
#[ignore = "needs FLYTEPROPELLER_BIN"]
fn each_fault_comes_to_what_the_docs_say() {
    let rows: [(&str, &[Kind], _); 8] = [
        ("collected", &Kind::ALL, [AGAIN, SUCCEEDS, SUCCEEDS, SUCCEEDS]),
        ("evicted", &Kind::ALL, [AGAIN, SUCCEEDS, AGAIN, SUCCEEDS]),
        ("unsaved", &[Kind::Legacy], [AGAIN, AGAIN, SUCCEEDS, SUCCEEDS]),
        ("edited", &[Kind::Legacy], ["none", "409s", "none", "none"]),
        ("edited", &[Kind::ArrayNode, Kind::Ordinary], ["none"; 4]),
        ("lost", &Kind::ALL, [AGAIN; 4]),
        ("aborted", &[Kind::Legacy], ["none stays", "pods stay", "none stays", "none stays"]),
        ("aborted", &[Kind::ArrayNode], ["none stays"; 4]),
    ];
    let expected: Vec<_> =
        rows.iter().flat_map(|(case, kinds, cells)| kinds.iter().map(|kind| (kind.run(case), *cells))).collect();
    isolated(|| {
        table::check(&expected, |setup| {
            let stage = &stage(setup);
            let _collector = stage.collectors("garbagecollector");
            let mut column = [outage(stage), failed_save(stage)].concat();
            column.extend(Kind::ALL.map(|kind| edits(stage, kind)));
            column.extend(in_parallel(Kind::ALL, |kind| node_loss(stage, kind)));
            column.extend([Kind::Legacy, Kind::ArrayNode].map(|kind| abort_during_launch(stage, kind)));
            column
        });
    });
}
