//! Recording before releasing, exactly once; paging, pruning, and the stored format.

use std::{collections::HashSet, time::Duration};

use serde_json::{Value, json};
use testbed::{
    Bed, Cluster, in_parallel, items,
    pod::{self, Pod},
    text, values, wait_until,
};

use crate::{TEAM, assert_fields, installed};

pub const LEDGERS: &str = "/apis/podledger.io/v1alpha1/namespaces/team/podledgers";

pub fn start_pods(bed: &Bed, namespace: &str, run: &str, count: usize) -> Vec<Pod> {
    bed.api.namespace(namespace);
    in_parallel(0..count, |index| {
        let mut manifest = pod::opted_in(&format!("{run}-{index}"), run);
        manifest["metadata"]["labels"]["podledger.io/index"] = index.to_string().into();
        Pod::create(&bed.api, namespace, &manifest)
    })
}

pub fn finish_and_delete(pods: &[Pod]) {
    in_parallel(pods, |pod| pod.set_status(&pod::exited(0)).delete());
}

/// Returns what puts the permission back.
pub fn forbid_ledger_writes(bed: &Bed) -> impl FnOnce() + use<> {
    let (api, role) = (bed.api.clone(), "/apis/rbac.authorization.k8s.io/v1/clusterroles/podledger");
    let rules = api.get(role).ok()["rules"].clone();
    let mut reduced = rules.clone();
    reduced.as_array_mut().unwrap().iter_mut().find(|rule| rule["resources"][0] == "podledgers").unwrap()["verbs"] =
        json!(["get", "list"]);
    api.merge(role, &json!({"rules": reduced})).ok();
    move || drop(api.merge(role, &json!({"rules": rules})).ok())
}

#[test]
fn no_pod_is_released_until_the_ledger_is_writable() {
    let bed = installed(&values());
    let server = bed.serve();
    let pods = start_pods(&bed, TEAM, "run", 150);
    let restore = forbid_ledger_writes(&bed);
    finish_and_delete(&pods);
    server.await_metric("podledger_errors_total{operation=\"record\"}", 4);
    server.await_metric("podledger_oldest_blocked_seconds", 1);
    assert_eq!(bed.api.count("/api/v1/namespaces/team/pods"), 150);

    restore();
    bed.api.await_no_pods(TEAM);
    let pages: Vec<_> = bed
        .api
        .list(LEDGERS)
        .iter()
        .map(|page| (page["metadata"]["name"].clone(), items(&page["status"]["records"]).len()))
        .collect();
    assert_eq!(pages, [(json!("run-0"), 64), (json!("run-1"), 64), (json!("run-2"), 22)]);
    let table = bed.run("kubectl", &["get", "podledgers", "-n", TEAM]).success();
    let columns: Vec<Vec<_>> = table.lines().map(|line| line.split_whitespace().collect()).collect();
    assert!(columns[0].contains(&"PREEMPTED") && columns[3][..3] == ["run-2", "run", "22"], "{table}");
}

#[test]
fn being_killed_at_any_point_leaves_one_record_for_each_pod_and_adopts_no_released_pod() {
    let bed = installed(&values());
    let mut server = bed.serve();
    let pods = start_pods(&bed, TEAM, "run", 400);
    server.process.kill();
    let (deleted, kept) = pods.split_at(300);
    finish_and_delete(deleted);
    in_parallel(kept, |pod| pod.set_status(&pod::exited(1)));

    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..15 {
        server.restart(&bed.sandbox);
        // This picks the moment of the next kill; nothing is waited for.
        std::thread::sleep(Duration::from_millis(random.u64(30..300)));
    }
    pods.iter().for_each(Pod::await_released);
    server.restart(&bed.sandbox);
    server.await_pods("done", 100);
    let records = bed.api.records(TEAM);
    assert_eq!(records.len(), 400);
    assert!(pods.iter().all(|pod| pod.record_in(&records)["pod"] == *pod.name));
    assert!(kept.iter().all(|pod| !pod::is_protected(&pod.get())));
}

#[test]
fn runs_are_pruned_whole_by_age_and_by_size_but_not_while_a_pod_waits() {
    let bed =
        installed(&json!({"ledger": {"maxSize": "40Ki", "pruneInterval": "1s", "retention": "1h", "pageRecords": 16}}));
    let server = bed.serve();
    let runs = || bed.api.records("").iter().map(|record| text(&record["run"]).to_owned()).collect::<HashSet<_>>();
    let record = |namespace, run, count| {
        finish_and_delete(&start_pods(&bed, namespace, run, count));
        bed.api.await_no_pods(namespace);
    };
    for (namespace, run) in [("small", "oldest"), (TEAM, "aged"), (TEAM, "busy")] {
        record(namespace, run, 1);
    }
    let waiting = Pod::create(&bed.api, TEAM, &pod::opted_in("waiting", "busy"));
    server.await_pods("running", 1);
    for run in ["busy", "aged"] {
        bed.api
            .merge(
                &format!("{LEDGERS}/{run}-0"),
                &json!({"metadata": {"annotations": {"podledger.io/written": pod::stamp(-7200)}}}),
            )
            .ok();
    }
    wait_until("the aged run is pruned", || !runs().contains("aged"));
    assert!(runs().contains("busy"));
    finish_and_delete(&[waiting]);

    for run in ["first", "second", "third", "fourth"] {
        record(TEAM, run, 70);
    }
    wait_until("the total is under the cap", || {
        !runs().contains("first") && server.count("podledger_ledger_bytes") <= 40 << 10
    });
    assert!(runs().contains("oldest"), "another namespace pushed a small one's records out");
    assert_eq!(bed.api.records(TEAM).iter().filter(|record| record["run"] == "fourth").count(), 70);
}

#[test]
fn a_ledger_of_the_first_format_is_read_whole_and_appended_to() {
    let bed = installed(&values());
    let fixture = Cluster::fixture("ledger-v1alpha1.json");
    bed.api.post(LEDGERS, &fixture["page"]).ok();
    let _server = bed.serve();
    finish_and_delete(&[Pod::create(&bed.api, TEAM, &pod::opted_in("later", "a8m2"))]);
    bed.api.await_no_pods(TEAM);

    assert_eq!(bed.api.count(LEDGERS), 1);
    let records = bed.podledger("outcomes -n team --run a8m2 -o json").json();
    let stored: Vec<&Value> = items(&records).iter().filter(|record| record["pod"] != "later").collect();
    assert_eq!(stored.len(), items(&fixture["records"]).len());
    stored.iter().zip(items(&fixture["records"])).for_each(|(record, expected)| assert_fields(record, expected));
}

#[test]
fn only_what_is_deleted_by_hand_is_lost() {
    let bed = installed(&values());
    let server = bed.serve();
    let pods = start_pods(&bed, TEAM, "run", 40);
    let mut batches = pods.chunks(10);
    let mut next_batch = || {
        let batch = batches.next().unwrap();
        finish_and_delete(batch);
        batch.iter().for_each(Pod::await_gone);
        let records = bed.podledger("outcomes -n team -o json").json();
        assert!(batch.iter().all(|pod| pod.record_in(items(&records))["outcome"] == "Succeeded"));
        items(&records).len()
    };
    assert_eq!(next_batch(), 10);
    let spoil = json!([{"op": "remove", "path": "/status/records/0"}, {"op": "add", "path": "/status/records/0/outcome", "value": "Mangled"}]);
    bed.api.json_patch(&format!("{LEDGERS}/run-0"), &spoil).ok();
    assert_eq!(next_batch(), 18);
    assert!(bed.podledger("outcomes -n team").stderr.contains("left out 1 record"));

    bed.api.delete(LEDGERS).ok();
    assert_eq!(next_batch(), 10);

    let definition = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/podledgers.podledger.io";
    bed.api.delete(definition).ok();
    wait_until("the definition is gone", || bed.api.get(definition).status == 404);
    finish_and_delete(&pods[30..]);
    server.await_metric("podledger_errors_total{operation=\"record\"}", 2);
    assert!(pods[30..].iter().all(Pod::exists));
    bed.install(&values());
    bed.api.await_no_pods(TEAM);
    assert_eq!(bed.api.records(TEAM).len(), 10);
}

#[test]
fn a_namespace_deleted_in_mid_run_goes_away_with_each_record_in_the_log() {
    let bed = installed(&values());
    let (server, _controllers) = (bed.serve(), bed.controllers("namespace", &[]));
    let unscheduled = |index| {
        testbed::merged(pod::opted_in(&format!("pending-{index}"), "run"), &json!({"spec": {"nodeName": null}}))
    };
    let pending = in_parallel(0..50, |index| Pod::create(&bed.api, TEAM, &unscheduled(index)));
    let ended = start_pods(&bed, TEAM, "run", 50);
    in_parallel(&ended, |pod| pod.set_status(&pod::exited(0)));
    bed.api.delete("/api/v1/namespaces/team").ok();
    wait_until("the namespace is gone", || bed.api.get("/api/v1/namespaces/team").status == 404);

    wait_until("every record is logged", || server.logged_records().len() >= 100);
    let logged = server.logged_records();
    assert!(pending.iter().all(|pod| pod.record_in(&logged)["outcome"] == "Aborted"));
    assert!(ended.iter().all(|pod| pod.record_in(&logged)["outcome"] == "Succeeded"));
}
