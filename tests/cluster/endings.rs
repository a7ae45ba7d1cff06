//! Real pods' lives, replayed through the API server.

use std::{fs, process::Command, thread};

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use testbed::{
    Bed, Client, Cluster, in_parallel, items, merged, output,
    pod::{self, Pod},
    text, tools, values, wait_until,
};

use crate::{TEAM, assert_fields, furnished, installed, jobs::Job};

fn shift(value: &mut Value, by: SignedDuration) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| shift(item, by)),
        Value::Object(fields) => fields.values_mut().for_each(|field| shift(field, by)),
        _ => *value = text(value).parse::<Timestamp>().map_or(value.take(), |time| format!("{:.0}", time + by).into()),
    }
}

fn time_of(event: &Value) -> Timestamp {
    text(&event["at"]).parse().unwrap()
}

/// One case's objects, which all have its name.
struct Replay<'a> {
    api: &'a Client,
    pod: Pod,
    job: Option<Job>,
}

impl<'a> Replay<'a> {
    fn create(api: &'a Client, name: &str, case: &Value, finalizers: &[&str]) -> Self {
        let job = case.get("job").map(|job| Job::create(api, name, job));
        let mut manifest = merged(
            merged(pod::opted_in(name, "endings"), &case["pod"]),
            &json!({"metadata": {"finalizers": finalizers}}),
        );
        manifest = merged(manifest, &job.as_ref().map_or(json!({}), Job::as_owner));
        manifest["spec"]["nodeName"] =
            items(&case["events"]).iter().any(|event| event["nodeName"].is_string()).then_some(name).into();
        for list in ["containers", "initContainers"] {
            for container in manifest["spec"][list].as_array_mut().into_iter().flatten() {
                *container = merged(json!({"image": "app"}), container);
            }
        }
        pod::add_node(api, name);
        Self { api, pod: Pod::create(api, TEAM, &manifest), job }
    }

    fn change_node(&self, state: &str) {
        let name = &self.pod.name;
        match state {
            "Unreachable" => pod::set_node_ready(self.api, name, "Unknown"),
            "Absent" => drop(self.api.delete(&format!("/api/v1/nodes/{name}")).ok()),
            "Draining" => pod::taint_node(self.api, name, "karpenter.sh/disrupted"),
            _ => panic!("no node is ever {state}"),
        }
    }

    fn change_job(&self, state: &Value) {
        let job = self.job.as_ref().unwrap();
        if state == "Absent" {
            self.api.merge(&job.path, &json!({"metadata": {"finalizers": null}})).ok();
            self.api.delete(&format!("{}?propagationPolicy=Background", job.path));
            return;
        }
        if state["deletionTimestamp"].is_string() {
            job.delete("Foreground");
        }
        if state["suspend"] == true {
            job.suspend();
        }
        self.write_status(&job.path, &state["status"]);
    }

    fn write_status(&self, path: &str, status: &Value) {
        let change = json!([{"op": "replace", "path": "/status", "value": status}]);
        let reply = self.api.brief().json_patch(&format!("{path}/status"), &change);
        assert!(reply.is_ok() || reply.status == 404, "{path}: {reply:?}");
    }
}

/// Each object has a watch of its own, so only time can keep the order of changes to different objects.
fn pause_between(earlier: &Value, later: &Value) -> SignedDuration {
    let is_one_object = ["status", "job", "warning"].iter().any(|key| earlier.get(key).and(later.get(key)).is_some());
    let longest = SignedDuration::from_millis(if is_one_object { 0 } else { 700 });
    time_of(later).duration_since(time_of(earlier)).clamp(SignedDuration::ZERO, longest)
}

fn replay(bed: &Bed, name: &str, case: &Value, is_watched: bool) -> Pod {
    let replay = Replay::create(&bed.api, name, case, if is_watched { &[] } else { &[pod::FINALIZER] });
    let events = items(&case["events"]);
    let pause_before = |at: usize| {
        if is_watched && at > 0 { pause_between(&events[at - 1], &events[at]) } else { SignedDuration::ZERO }
    };

    // The API server stamps a deletion, so all other times are set relative to that: to the first for a watcher, and
    // to the kubelet's final one, which overwrites it, for a cold start.
    let first_with = |grace: fn(i64) -> bool| {
        events.iter().position(|it| it["deletionGracePeriodSeconds"].as_i64().is_some_and(grace))
    };
    let anchor =
        first_with(|grace| grace == 0).filter(|_| !is_watched).or(first_with(|_| true)).unwrap_or(events.len() - 1);
    let mut due = Timestamp::now() + (0..=anchor).map(pause_before).sum::<SignedDuration>();
    if replay.job.is_some() {
        // A Job's conditions are compared with the deletion, so that has to land in the very second.
        due = Timestamp::from_second(due.as_second() + 2).unwrap();
    }
    let offset = SignedDuration::from_secs(due.as_second() - time_of(&events[anchor]).as_second());

    let mut grace = &Value::Null;
    for (at, original) in events.iter().enumerate() {
        let pause = if at == anchor { due.duration_since(Timestamp::now()) } else { SignedDuration::ZERO };
        thread::sleep(pause.max(pause_before(at)).unsigned_abs());
        let mut event = original.clone();
        shift(&mut event, offset);
        if let Some(state) = event["node"].as_str() {
            replay.change_node(state);
        } else if let Some(key) = event["taint"].as_str() {
            pod::taint_node(&bed.api, name, key);
        } else if let Some(state) = event.get("job") {
            replay.change_job(state);
        } else if let Some(warning) = event.get("warning") {
            replay.pod.warn(&merged(json!({"firstTimestamp": event["at"], "lastTimestamp": event["at"]}), warning));
        } else {
            if std::mem::replace(&mut grace, &original["deletionGracePeriodSeconds"]) != grace {
                bed.api.delete(&format!("{}?gracePeriodSeconds={grace}", replay.pod.path));
            }
            replay.write_status(&replay.pod.path, &event["status"]);
        }
    }
    replay.pod
}

fn has_own_restart_policy(case: &Value) -> bool {
    items(&case["pod"]["spec"]["containers"]).iter().any(|container| container["restartPolicy"].is_string())
}

#[test]
fn every_ending_gets_its_record_whether_watched_or_found_after_a_cold_start() {
    // Before 1.34 a container has no restart policy of its own.
    let help = output(Command::new(tools::program("kube-apiserver")).arg("--help")).success();
    let gate = help.contains("ContainerRestartRules").then_some("--feature-gates=ContainerRestartRules=true");
    let bed = furnished(Cluster::start_with(gate.as_slice()));
    bed.install(&values());
    let files =
        fs::read_dir("tests/fixtures/endings").unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    let mut cases: Vec<_> = files
        .filter_map(|file| Some((file.strip_suffix(".json")?.to_owned(), Cluster::fixture(&format!("endings/{file}")))))
        .filter(|(_, case)| gate.is_some() || !has_own_restart_policy(case))
        .collect();
    assert!(cases.len() >= 80);
    // A pod whose end is never reported waits half a minute for its kubelet, so those go first.
    cases.sort_by_key(|(_, case)| items(&case["events"]).iter().any(|event| event["status"]["phase"] == "Failed"));

    let cold = in_parallel(&cases, |(name, case)| replay(&bed, &format!("cold-{name}"), case, false));
    let server = bed.serve();
    bed.api.await_records(TEAM, 1);
    let live = in_parallel(&cases, |(name, case)| replay(&bed, name, case, true));
    bed.api.await_records(TEAM, 2 * cases.len());

    let (records, mut wrong) = (bed.podledger("outcomes -n team -o json").json(), Vec::new());
    for (((name, case), cold), live) in cases.iter().zip(&cold).zip(&live) {
        let [watched, found] = [live, cold].map(|pod| pod.record_in(items(&records)));
        let is_right = |record: &Value| case["expect"].as_object().unwrap().iter().all(|(key, it)| record[key] == *it);
        if !is_right(watched) {
            wrong.push(format!("{name} should be {}: {watched}", case["expect"]));
        }
        // Where the last state leaves no doubt, a cold start loses nothing.
        let outcomes = items(&case["coldOutcomes"]);
        if !outcomes.contains(&found["outcome"]) || (outcomes.len() == 1 && !is_right(found)) {
            wrong.push(format!("{name} should be {} after a cold start: {found}", case["coldOutcomes"]));
        }
        for pod in [cold, live] {
            pod.await_released();
            if items(&case["events"]).iter().any(|event| event["deletionGracePeriodSeconds"] == 0) {
                pod.await_gone();
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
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
