//! Flyte 2 beside Flyte 1. The executor's part is scripted, and the expected records are model-labelled.

use serde_json::{Value, json};
use testbed::{
    Bed,
    flyte::{
        Kind, Run, Saved,
        action::{self, Action, status},
    },
    merged,
    pod::{self, FINALIZER, Pod},
    values, wait_until,
};

use crate::{TEAM, assert_fields, installed};

const BOTH: [&str; 2] = [action::FINALIZER, FINALIZER];
const RAN: [(&str, i64); 2] = [("Queued", -60), ("Executing", -50)];

/// An action that runs, and its pod with Flyte's finalizer.
fn start(root: &Action, name: &str) -> (Action, Pod) {
    let action = root.child(name, &json!({}));
    action.set_status(&status(&RAN));
    let pod = action.launch(0, &BOTH[..1]);
    (action, pod)
}

#[track_caller]
fn assert_recorded(bed: &Bed, pod: &Pod, expected: &Value) {
    wait_until(&format!("{} is recorded", pod.name), || {
        bed.api.records(TEAM).iter().any(|record| record["uid"] == *pod.uid)
    });
    assert_fields(pod.record_in(&bed.api.records(TEAM)), expected);
}

/// Deleted successes that the executor has yet to read, in states that look like a system retry.
fn unread_successes(root: &Action) -> [(Action, Pod); 3] {
    let states = [
        ("running", status(&RAN)),
        ("never-seen-running", status(&RAN[..1])),
        ("namesake", status(&[RAN[0], RAN[1], ("Queued", -10)])),
    ];
    states.map(|(name, state)| {
        let action = root.child(name, &json!({}));
        action.set_status(&state);
        let pod = action.launch(0, &BOTH[..1]).set_status(&pod::exited(0)).delete().clone();
        (action, pod)
    })
}

fn a_name_that_is_wanted_again_is_freed(bed: &Bed, root: &Action) {
    let signs = [
        ("state-cleared", json!({"pluginState": null, "pluginStateVersion": null})),
        ("failure-counted", json!({"systemFailures": 1})),
        ("queued-anew", status(&[RAN[0], RAN[1], ("Queued", 2)])),
    ];
    for (name, sign) in signs {
        let (action, killed) = start(root, name);
        killed.set_status(&pod::exited(137)).delete();
        assert_recorded(bed, &killed, &json!({"outcome": "Failed", "exitCode": 137, "attempt": 0}));
        assert_eq!(pod::finalizers(&killed.get()), BOTH, "{name}");
        action.set_status(&sign);
        killed.await_gone();

        let namesake = action.launch(0, &BOTH[..1]);
        namesake.set_status(&pod::exited(0));
        action.set_status(&merged(status(&[("Completed", 0)]), &json!({"systemFailures": 0})));
        assert_recorded(bed, &namesake, &json!({"outcome": "Succeeded", "pod": killed.name, "attempt": 0}));
    }
}

fn a_preempted_pod_is_never_held(bed: &Bed, root: &Action) {
    let (_, evicted) = start(root, "evicted");
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": evicted.name}});
    bed.api.post(&format!("{}/eviction", evicted.path), &eviction).ok();
    let stopped = pod::terminated(&json!({"exitCode": 0, "reason": "Completed", "finishedAt": pod::stamp(1)}));
    evicted.set_status(&merged(stopped, &json!({"conditions": null}))).delete().await_gone();
    assert_recorded(bed, &evicted, &json!({"outcome": "Preempted"}));
}

fn an_exception_is_a_task_error(bed: &Bed, root: &Action) {
    let (action, first) = start(root, "raises");
    first.set_status(&pod::exited(0)).delete();
    action.set_status(&json!({"attempts": 2, "pluginPhase": "PhaseQueued", "pluginState": null}));
    first.await_gone();
    assert_recorded(bed, &first, &json!({"outcome": "Failed", "reason": "TaskError", "attempt": 0, "message": null}));

    let second = action.launch(1, &BOTH[..1]);
    second.set_status(&pod::exited(0));
    let error = json!({"attempts": 2, "errorState": {"code": "ValueError", "kind": "USER", "message": "bad row"}});
    action.set_status(&merged(status(&[("PermanentFailure", 0)]), &error));
    second.await_released();
    assert_recorded(bed, &second, &json!({"reason": "TaskError", "exitCode": 0, "attempt": 1, "message": "bad row"}));
    assert_eq!(pod::finalizers(&second.get()), BOTH[..1], "nobody has deleted it");
}

fn the_write_that_empties_the_finalizers_costs_no_record(bed: &Bed, root: &Action) {
    let (action, aborted) = start(root, "aborted");
    let cached = aborted.get();
    action.abort();
    aborted.delete_within(30);
    let written = action.api.put(&aborted.path, &merged(cached, &json!({"metadata": {"finalizers": []}}))).ok();
    assert_eq!(pod::finalizers(&written), [FINALIZER]);
    aborted.set_status(&pod::terminated(&json!({"exitCode": 143, "finishedAt": pod::stamp(1)}))).delete().await_gone();
    assert_recorded(bed, &aborted, &json!({"outcome": "Aborted", "reason": "RunAborted"}));
}

#[test]
fn actions_are_recorded_held_and_freed_beside_a_workflow_of_the_same_name() {
    let bed = installed(&values());
    action::install(&bed);
    let server = bed.serve();
    let (root, old) =
        (Action::root(&bed.api, TEAM, "run", &json!({})), Run::start(&bed.api, TEAM, "run", Kind::ArrayNode));
    let unread = unread_successes(&root);
    let subtask =
        old.launch(0, &json!({"metadata": {"finalizers": BOTH[..1]}})).set_status(&pod::exited(0)).delete().clone();

    let cases = [
        a_name_that_is_wanted_again_is_freed,
        a_preempted_pod_is_never_held,
        an_exception_is_a_task_error,
        the_write_that_empties_the_finalizers_costs_no_record,
    ];
    testbed::in_parallel(cases, |case: fn(&Bed, &Action)| case(&bed, &root));

    server.await_pods("held", 4);
    for (action, pod) in &unread {
        assert_eq!(pod::finalizers(&pod.get()), BOTH, "{}", pod.name);
        action.set_status(&status(&[("Completed", 0)]));
        pod.await_gone();
        let identity = json!({"engine": "flyte", "run": "run", "step": action::TASK, "index": null, "attempt": 0});
        assert_recorded(&bed, pod, &merged(identity, &json!({"outcome": "Succeeded"})));
    }
    assert_eq!(pod::finalizers(&subtask.get()), BOTH);
    old.save(&[Saved::Succeeded]);
    subtask.await_gone();
    assert_recorded(&bed, &subtask, &json!({"outcome": "Succeeded", "step": "n2", "index": 0}));

    let engines = bed.podledger("doctor --only engines").success();
    assert!(engines.contains("Flyte 1") && engines.contains("Flyte 2"), "{engines}");
    assert_eq!((server.logged_errors(), server.count("podledger_unguarded_pods_total")), (vec![], 0));
}
