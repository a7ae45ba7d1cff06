//! Causes that only a Warning Event tells, and what becomes of records when Events or Jobs cannot be read.

use serde_json::{Value, json};
use testbed::{
    Bed, Client, NAMESPACE, Server, in_parallel, items, merged,
    pod::{self, Pod},
    values, wait_until,
};

use crate::{
    TEAM, assert_fields, installed,
    jobs::{Job, ending, exited_now, stop_when_deleted},
};

const NO_VOLUME: &str = "MountVolume.SetUp failed for volume \"keys\" : secret \"private-keys\" not found";
const NO_SANDBOX: &str = "Failed to create pod sandbox: no address is left in private-subnet";
const OWN_DISK: &str = "Usage of EmptyDir volume \"private-scratch\" exceeds the limit \"1Mi\".";

fn warning(reason: &str, message: &str) -> Value {
    json!({"reason": reason, "message": message})
}

fn creating(api: &Client, name: &str) -> Pod {
    let pod = Pod::create(api, TEAM, &pod::protected(name, "events"));
    let waiting = json!({"name": "main", "state": {"waiting": {"reason": "ContainerCreating"}}});
    pod.set_status(&json!({"phase": "Pending", "containerStatuses": [waiting]}));
    pod
}

/// A kubelet invents an exit for a container that never started.
fn delete_unstarted(pod: &Pod) {
    let invented = json!({"exitCode": 137, "reason": "ContainerStatusUnknown", "startedAt": null, "finishedAt": null});
    stop_when_deleted(pod.delete_within(30), || pod::terminated(&invented));
}

fn record_of(bed: &Bed, pod: &Pod) -> Value {
    pod.await_released();
    pod.record_in(&bed.api.records(TEAM)).clone()
}

/// Events come in order, so once a new one has reached a record, the server has seen all before it.
fn await_events_seen(bed: &Bed) {
    wait_until("the server has caught up with the Events", || {
        let probe = creating(&bed.api, &format!("probe-{}", fastrand::u32(..)));
        delete_unstarted(probe.warn(&warning("FailedMount", NO_VOLUME)));
        record_of(bed, &probe)["reason"] == "FailedMount"
    });
}

/// Ends a pod in each way that takes an Event to tell, and returns what its record should say. `between` runs after
/// the Events and before the endings.
fn end_pods(api: &Client, prefix: &str, between: impl FnOnce()) -> Vec<(Pod, Value)> {
    let [unmounted, unstarted, recovered, greedy, earlier] =
        ["unmounted", "unstarted", "recovered", "greedy", "reused"]
            .map(|name| creating(api, &format!("{prefix}-{name}")));
    unmounted.warn(&warning("FailedMount", NO_VOLUME));
    unstarted.warn(&warning("FailedCreatePodSandBox", NO_SANDBOX));
    recovered.warn(&warning("FailedMount", NO_VOLUME)).set_status(&pod::running());
    greedy.set_status(&pod::running()).warn(&warning("Evicted", OWN_DISK));
    earlier.warn(&warning("Evicted", OWN_DISK)).edit(&json!({"finalizers": null})).delete().await_gone();
    let reused = creating(api, &earlier.name);
    earlier.warn(&warning("FailedMount", NO_VOLUME));
    between();

    [&unmounted, &unstarted, &reused].into_iter().for_each(delete_unstarted);
    stop_when_deleted(recovered.delete_within(30), || exited_now(137));
    greedy.set_status(&exited_now(0));
    let never_started =
        |reason, message| json!({"outcome": "Aborted", "reason": reason, "message": message, "exitCode": null});
    vec![
        (unmounted, never_started("FailedMount", NO_VOLUME)),
        (unstarted, never_started("FailedCreatePodSandBox", NO_SANDBOX)),
        (recovered, json!({"outcome": "Aborted", "reason": "Deleted", "exitCode": 137})),
        (greedy, json!({"outcome": "Failed", "reason": "StorageLimit", "message": OWN_DISK, "exitCode": 0})),
        (reused, ending("Aborted", "Deleted")),
    ]
}

#[track_caller]
fn assert_records(bed: &Bed, cases: &[(Pod, Value)]) {
    for (pod, expected) in cases {
        assert_fields(&record_of(bed, pod), expected);
    }
}

/// A pod that is stopped because its Job, which no controller runs, has reached its deadline.
fn end_late_job(api: &Client, name: &str) -> Pod {
    let job = Job::create(api, name, &json!({"spec": {"activeDeadlineSeconds": 60}}));
    let pod = Pod::create(api, TEAM, &merged(pod::protected(name, ""), &job.as_owner()));
    pod.set_status(&pod::running());
    let late = json!({"type": "FailureTarget", "status": "True", "reason": "DeadlineExceeded", "message": "private-job is late", "lastTransitionTime": pod::stamp(0)});
    api.merge(
        &format!("{}/status", job.path),
        &json!({"status": {"startTime": pod::stamp(-60), "conditions": [late]}}),
    )
    .ok();
    stop_when_deleted(pod.delete_within(30), || exited_now(137));
    pod
}

/// 48 MiB of Events: half about one tracked pod, and half about as many pods that do not exist.
fn storm(bed: &Bed, server: &Server) {
    let (before, target) = (server.process.peak_mib(), creating(&bed.api, "stormy"));
    in_parallel(0..768, |number| {
        let mut event = warning("FailedMount", &format!("{number:x<65535}"));
        if number % 2 == 0 {
            event["involvedObject"] =
                json!({"name": format!("absent-{number}"), "uid": format!("00000000-0000-4000-8000-{number:012}")});
        }
        target.warn(&event);
    });
    await_events_seen(bed);
    delete_unstarted(&target);
    let record = record_of(bed, &target);
    assert!(record["reason"] == "FailedMount" && record.to_string().len() < 4 << 10, "{record}");
    let growth = server.process.peak_mib() - before;
    assert!(growth < 16.0, "the storm took {growth} MiB");
}

fn forbid_jobs_and_events(bed: &Bed) {
    let path = "/apis/rbac.authorization.k8s.io/v1/clusterroles/podledger";
    let is_kept = |rule: &&Value| !items(&rule["resources"]).iter().any(|it| it == "jobs" || it == "events");
    let role = bed.api.get(path).ok();
    bed.api.merge(path, &json!({"rules": items(&role["rules"]).iter().filter(is_kept).collect::<Vec<_>>()})).ok();
    let us = Client::new(bed.api.url.clone(), bed.token(NAMESPACE, "podledger"));
    wait_until("both are forbidden", || {
        ["/api/v1/events?limit=1", "/apis/batch/v1/jobs"].iter().all(|path| us.get(path).status == 403)
    });
}

#[test]
fn events_explain_endings_and_no_pod_depends_on_them() {
    let bed = installed(&values());
    let api = &bed.api;
    let released = end_pods(api, "released", || {});
    let names: Vec<_> = released.iter().map(|(pod, _)| &*pod.name).collect();
    bed.podledger(&format!("release {} -n team", names.join(" "))).success();
    assert_records(&bed, &released);

    let cold = end_pods(api, "cold", || {});
    let mut server = bed.serve();
    assert_records(&bed, &cold);
    assert_records(&bed, &end_pods(api, "watched", || await_events_seen(&bed)));
    storm(&bed, &server);
    assert_eq!(server.logged_errors(), [] as [Value; 0]);
    server.process.stop();

    // With messages off, the reasons stay and the words go. This server also has to list the storm.
    api.delete("/apis/podledger.io/v1alpha1/namespaces/team/podledgers").ok();
    bed.install(&json!({"ledger": {"messages": false}}));
    let mut silent = end_pods(api, "silent", || {});
    silent.push((end_late_job(api, "silent-job"), ending("Failed", "DeadlineExceeded")));
    for (_, expected) in &mut silent {
        expected["message"] = Value::Null;
    }
    let mut server = bed.serve();
    assert_records(&bed, &silent);
    let ledgers = api.get("/apis/podledger.io/v1alpha1/podledgers").ok().to_string();
    assert!(!ledgers.contains("private-") && !server.process.log().contains("private-"), "{ledgers}");
    assert!(server.process.peak_mib() < 64.0, "listing the storm took {} MiB", server.process.peak_mib());
    server.process.stop();

    forbid_jobs_and_events(&bed);
    let (unmounted, late) = (creating(api, "forbidden"), end_late_job(api, "forbidden-job"));
    delete_unstarted(unmounted.warn(&warning("FailedMount", NO_VOLUME)));
    let _server = bed.serve();
    assert_records(&bed, &[unmounted, late].map(|pod| (pod, ending("Aborted", "Deleted"))));
}
