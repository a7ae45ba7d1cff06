//! Real pods' lives, replayed through the API server.

use std::fs;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use testbed::{
    Bed, Cluster, in_parallel, items, merged,
    pod::{self, Pod},
    text, values, wait_until,
};

use crate::{TEAM, assert_fields, installed};

fn shift(value: &mut Value, by: SignedDuration) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| shift(item, by)),
        Value::Object(fields) => fields.values_mut().for_each(|field| shift(field, by)),
        _ => *value = text(value).parse::<Timestamp>().map_or(value.take(), |time| format!("{:.0}", time + by).into()),
    }
}

/// Each case gets a node of its own name.
fn replay(bed: &Bed, name: &str, case: &Value, finalizers: &[&str]) -> Pod {
    let (api, mut events) = (&bed.api, case["events"].clone());
    let mut manifest =
        merged(merged(pod::opted_in(name, "endings"), &case["pod"]), &json!({"metadata": {"finalizers": finalizers}}));
    manifest["spec"]["nodeName"] =
        items(&events).iter().any(|event| event["nodeName"].is_string()).then_some(name).into();
    for list in ["containers", "initContainers"] {
        manifest["spec"][list]
            .as_array_mut()
            .into_iter()
            .flatten()
            .for_each(|container| container["image"] = "app".into());
    }
    pod::add_node(api, name);
    let (pod, node) = (Pod::create(api, TEAM, &manifest), format!("/api/v1/nodes/{name}"));

    // The API server stamps the deletion, so all other times are set relative to that.
    let anchor =
        items(&events).iter().find(|event| event["deletionTimestamp"].is_string()).or(items(&events).last()).unwrap();
    let offset = Timestamp::now().as_second() - text(&anchor["at"]).parse::<Timestamp>().unwrap().as_second();
    shift(&mut events, SignedDuration::from_secs(offset));
    let mut grace = &Value::Null;
    for event in items(&events) {
        match event["node"].as_str() {
            Some("Unreachable") => pod::set_node_ready(api, name, "Unknown"),
            Some("Absent") => drop(api.delete(&node).ok()),
            Some(_) => drop(
                api.merge(
                    &node,
                    &json!({"spec": {"taints": [{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]}}),
                )
                .ok(),
            ),
            None => {
                if std::mem::replace(&mut grace, &event["deletionGracePeriodSeconds"]) != grace {
                    api.delete(&format!("{}?gracePeriodSeconds={grace}", pod.path));
                }
                let reply = api.json_patch(
                    &format!("{}/status", pod.path),
                    &json!([{"op": "replace", "path": "/status", "value": event["status"]}]),
                );
                assert!(reply.is_ok() || reply.status == 404, "{name}: {reply:?}");
            }
        }
    }
    pod
}

#[test]
fn every_ending_gets_its_record_whether_watched_or_found_after_a_cold_start() {
    let bed = installed(&values());
    let files =
        fs::read_dir("tests/fixtures/endings").unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    let cases: Vec<_> = files
        .filter_map(|file| Some((file.strip_suffix(".json")?.to_owned(), Cluster::fixture(&format!("endings/{file}")))))
        .collect();
    assert!(cases.len() >= 27);

    let cold = in_parallel(&cases, |(name, case)| replay(&bed, &format!("cold-{name}"), case, &[pod::FINALIZER]));
    let server = bed.serve();
    bed.api.await_records(TEAM, 1);
    let live = in_parallel(&cases, |(name, case)| replay(&bed, name, case, &[]));
    bed.api.await_records(TEAM, 2 * cases.len());

    let records = bed.podledger("outcomes -n team -o json").json();
    for (((name, case), cold), live) in cases.iter().zip(&cold).zip(&live) {
        assert_fields(live.record_in(items(&records)), &case["expect"]);
        let outcome = &cold.record_in(items(&records))["outcome"];
        assert!(items(&case["coldOutcomes"]).contains(outcome), "{name} is {outcome} after a cold start");
        for pod in [cold, live] {
            pod.await_released();
            if items(&case["events"]).last().unwrap()["deletionGracePeriodSeconds"] == 0 {
                pod.await_gone();
            }
        }
    }
    assert_eq!(server.logged_errors(), [] as [Value; 0]);
    assert_eq!(server.logged_records().len(), 2 * cases.len());
}

#[test]
fn an_indexed_job_run_by_the_job_controller_gets_one_record_for_each_index() {
    let bed = installed(&values());
    let (_server, _controllers) = (bed.serve(), bed.controllers("job", &[]));
    let template = json!({"metadata": {"labels": {"podledger.io/track": "true"}}, "spec": pod::plain("")["spec"]});
    let spec = json!({"completionMode": "Indexed", "completions": 12, "parallelism": 12, "template": template});
    let jobs = "/apis/batch/v1/namespaces/team/jobs";
    bed.api.post(jobs, &json!({"metadata": {"name": "shards"}, "spec": spec})).ok();
    wait_until("the Job has its pods", || bed.api.count("/api/v1/namespaces/team/pods") == 12);
    for object in bed.api.list("/api/v1/namespaces/team/pods") {
        Pod::of(&bed.api, &object).set_status(&pod::exited(0)).delete();
    }
    bed.api.await_no_pods(TEAM);

    let records = bed.podledger("outcomes -n team -o json").json();
    assert_eq!(items(&records).len(), 12);
    for (record, index) in items(&records).iter().zip(0..) {
        assert_fields(
            record,
            &json!({"engine": "generic", "run": "shards", "index": index, "outcome": "Succeeded", "instanceType": "g5.xlarge", "spot": true}),
        );
    }
    wait_until("the Job has counted its pods", || {
        bed.api.get(&format!("{jobs}/shards")).ok()["status"]["succeeded"] == 12
    });
}
