//! Endings that the recorded lives in `fixtures/endings` do not cover.

use jiff::Timestamp;
use podledger::{
    outcome::{Progress, RULES},
    pod::{
        node::{
            NodeState::{self, Draining, Gone, Present, Unreachable, Unread},
            NodeView, Removal,
        },
        wire,
    },
};
use serde_json::{Value, json};
use testbed::{
    merged,
    pod::{exited, running, stamp, terminated},
};

use crate::{first_seen, flyte_pod, parsed, settings};

/// Each change is merged into the pod and seen in turn.
fn verdict(changes: &[Value], node: NodeState) -> String {
    let mut object = merged(flyte_pod("r-n0-0-1", "n0", Some(1), 0), &changes[0]);
    let mut pod = first_seen(&object);
    for change in &changes[1..] {
        object = merged(object, change);
        pod.update(&parsed(&object), settings());
    }
    let removal = (node == Draining).then_some(Removal { version: 0, at: None });
    pod.see_node(node, Some(&NodeView { removal, ..NodeView::of(&wire::Node::default()) }));
    match pod.progress(Timestamp::now()) {
        Progress::Ended(ending) => format!("{} {}", ending.outcome, ending.reason),
        Progress::AwaitingKubelet(_) => "AwaitingKubelet".into(),
        other => format!("{other:?}"),
    }
}

fn status(status: impl Into<Value>) -> Value {
    json!({"status": status.into()})
}

fn deleted(seconds_ago: i64, grace: i64) -> Value {
    json!({"metadata": {"deletionTimestamp": stamp(grace - seconds_ago), "deletionGracePeriodSeconds": grace}})
}

fn marked(kind: &str, reason: &str) -> Value {
    status(
        json!({"conditions": [{"type": kind, "status": "True", "reason": reason, "lastTransitionTime": stamp(-20)}]}),
    )
}

fn refused(reason: &str, message: &str) -> Value {
    status(json!({"phase": "Failed", "reason": reason, "message": message}))
}

#[test]
fn a_deleted_pod_waits_for_its_kubelet_unless_none_will_speak() {
    for (deletion, node, expected) in [
        (deleted(10, 30), Present, "AwaitingKubelet"),
        (deleted(55, 30), Present, "AwaitingKubelet"),
        (deleted(65, 30), Present, "Aborted Deleted"),
        (deleted(10, 30), Unread, "NeedsNode"),
        (deleted(10, 30), Gone, "Preempted NodeLost"),
        (deleted(10, 30), Unreachable, "AwaitingKubelet"),
        (deleted(65, 30), Unreachable, "Preempted NodeLost"),
        (deleted(65, 30), Draining, "Preempted NodeRemoval"),
        (merged(deleted(0, 0), &json!({"spec": {"nodeName": ""}})), Unread, "Aborted Deleted"),
    ] {
        assert_eq!(verdict(&[status(running()), deletion.clone()], node), expected, "{deletion} on {node:?}");
    }
}

#[test]
fn nothing_about_a_node_or_a_condition_ends_a_pod_that_is_not_deleted() {
    for node in [Unread, Unreachable, Draining, Gone] {
        let changes = [status(running()), marked("DisruptionTarget", "DeletionByTaintManager")];
        assert_eq!(verdict(&changes, node), "Running", "{node:?}");
    }
}

#[test]
fn the_first_cause_decides() {
    let killed = || json!({"status": {"phase": "Failed", "containerStatuses": exited(137)["containerStatuses"]}});
    for (changes, expected) in [
        (vec![status(exited(0)), marked("DisruptionTarget", "DeletionByPodGC"), deleted(0, 0)], "Succeeded Completed"),
        (vec![status(exited(2)), deleted(0, 0)], "Failed Error"),
        (vec![status(running()), deleted(9, 30), status(exited(0)), deleted(0, 0)], "Aborted Deleted"),
        (vec![marked("TerminationTarget", "StoppedByKueue"), deleted(9, 30), killed()], "Preempted StoppedByKueue"),
        (vec![marked("DisruptionTarget", "NewInSomeCloud"), deleted(9, 30), killed()], "Preempted NewInSomeCloud"),
        (vec![status(terminated(&json!({"exitCode": 128, "reason": "StartError"})))], "Failed StartError"),
        (vec![refused("OutOfnvidia.com/gpu", "")], "Preempted OutOfnvidia.com/gpu"),
        (vec![refused("TopologyAffinityError", "Pod was rejected: no")], "Preempted TopologyAffinityError"),
        (vec![refused("Evicted", "The node was low on resource: memory.")], "Preempted Evicted"),
        (vec![refused("Evicted", "Usage of EmptyDir volume \"v\" exceeds the limit \"1Mi\".")], "Failed StorageLimit"),
        (vec![refused("DeadlineExceeded", ""), killed()], "Failed DeadlineExceeded"),
    ] {
        assert_eq!(verdict(&changes, Present), expected, "{changes:?}");
    }
}

#[test]
fn a_container_that_will_restart_has_not_ended() {
    let crashed = status(merged(exited(1), &json!({"phase": "Running"})));
    let primary = json!({"metadata": {"annotations": {"primary_container_name": "main"}}});
    for (policy, expected) in [("Never", "Failed Error"), ("OnFailure", "Running"), ("Always", "Running")] {
        let pod = merged(primary.clone(), &json!({"spec": {"restartPolicy": policy}}));
        assert_eq!(verdict(&[pod, crashed.clone()], Present), expected, "{policy}");
    }
}

#[test]
fn the_docs_list_the_rules_in_their_order() {
    let docs = std::fs::read_to_string("docs/records.md").unwrap();
    let places: Vec<_> = RULES.iter().map(|rule| docs.find(&format!("| `{}` | {} |", rule.name, rule.text))).collect();
    assert!(places.is_sorted() && places[0].is_some(), "{places:?}");
}
