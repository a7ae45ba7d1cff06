//! Plays back what a real propeller did in `endings.rs`, at its own pace. This needs no propeller.

use std::{collections::HashMap, fs, thread, time::Duration};

use jiff::Timestamp;
use serde_json::{Value, json};
use testbed::{
    Client, Cluster,
    flyte::{Kind, Run},
    in_parallel, items, merged,
    pod::{self, Pod},
    text, values,
};

use crate::{TEAM, assert_fields, installed};

/// Longer pauses are only the wait for a timeout or for propeller's next round.
const LONGEST_PAUSE_MS: u64 = 500;

/// Each captured time becomes the time at which the replay first meets it.
fn move_times(value: &mut Value, moved: &mut HashMap<String, String>) {
    match value {
        Value::Object(fields) => fields.values_mut().for_each(|value| move_times(value, moved)),
        Value::String(time) if time.parse::<Timestamp>().is_ok() => {
            *time = moved.entry(time.clone()).or_insert_with(|| pod::stamp(0)).clone();
        }
        _ => {}
    }
}

fn replay(api: &Client, name: &str, steps: &[Value]) -> HashMap<String, Pod> {
    let run = Run::start(api, TEAM, name, Kind::Legacy);
    api.merge(&run.path, &json!({"metadata": {"finalizers": ["flyte.org/finalizer"]}, "status": null})).ok();
    let (mut pods, mut moved, mut clock) = (HashMap::<String, Pod>::new(), HashMap::new(), 0);
    for step in steps {
        let (name, at) = (text(&step["pod"]), step["ms"].as_u64().unwrap());
        thread::sleep(Duration::from_millis(at.saturating_sub(clock).min(LONGEST_PAUSE_MS)));
        clock = at;
        if let Some(mut status) = step.get("workflow").cloned() {
            move_times(&mut status, &mut moved);
            api.brief().json_patch(&run.path, &json!([{"op": "add", "path": "/status", "value": status}])).ok();
        } else if step["workflowDeleted"] == true {
            run.abort();
        } else if step["workflowGone"] == true {
            api.merge(&run.path, &json!({"metadata": {"finalizers": null}})).ok();
        } else if let Some(created) = step.get("create") {
            let own = json!({
                "metadata": {"name": name, "labels": created["labels"]},
                "spec": {"containers": [{"name": "main", "image": "app", "env": created["env"]}]},
            });
            let pod = Pod::create(&run.api, TEAM, &merged(run.manifest(0, 0), &own));
            pods.insert(name.into(), pod.set_status(&pod::running()).clone());
        } else if let Some(code) = step.get("exit") {
            let reason = if code == 0 { "Completed" } else { "Error" };
            pods[name].set_status(&pod::terminated(
                &json!({"exitCode": code, "reason": reason, "finishedAt": pod::stamp(0)}),
            ));
        } else {
            pods[name].delete_within(step["deleteWithin"].as_i64().unwrap());
        }
    }
    pods
}

#[test]
fn captured_runs_get_the_records_that_they_got_beside_propeller() {
    let bed = installed(&values());
    let _server = bed.serve();
    let files: Vec<_> = fs::read_dir("tests/fixtures/flyte").unwrap().map(|entry| entry.unwrap().path()).collect();
    let runs = in_parallel(files, |file| {
        let name = file.file_stem().unwrap().to_str().unwrap();
        let capture = Cluster::fixture(&format!("flyte/{name}.json"));
        (replay(&bed.api, name, items(&capture["steps"])), capture)
    });
    let records = bed.api.await_records(TEAM, runs.iter().map(|(pods, _)| pods.len()).sum());
    assert!(!records.is_empty());
    for (pods, capture) in &runs {
        for (name, pod) in pods {
            assert_fields(pod.record_in(&records), &capture["expect"][name]);
        }
    }
}
