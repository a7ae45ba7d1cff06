//! Watches what the kubelet and the controllers write, and turns one pod's share of it into a fixture.

use std::{
    sync::{Arc, Mutex},
    thread,
};

use jiff::Timestamp;
use serde_json::{Map, Value, json};
use testbed::{Client, items, merged, text};

const COLLECTIONS: [&str; 4] = [
    "/api/v1/namespaces/team/pods?",
    "/api/v1/namespaces/team/events?fieldSelector=type%3DWarning&",
    "/apis/batch/v1/namespaces/team/jobs?",
    "/api/v1/nodes?",
];

/// Every watch event so far, each with the time `at` which it came.
pub struct Capture(Arc<Mutex<Vec<Value>>>);

impl Capture {
    pub fn start(api: &Client) -> Self {
        let seen = Arc::<Mutex<Vec<Value>>>::default();
        for collection in COLLECTIONS {
            let (watch, seen) = (api.watch(collection, "0"), seen.clone());
            thread::spawn(move || {
                for change in watch {
                    seen.lock().unwrap().push(merged(change, &json!({"at": format!("{:.3}", Timestamp::now())})));
                }
            });
        }
        Self(seen)
    }

    /// The pod's life so far, with one event to a line.
    pub fn fixture(&self, uid: &str, expect: &Value, cold_outcomes: &[&str]) -> String {
        let mut seen = self.0.lock().unwrap().clone();
        // One etcd numbers the writes of every resource, so this is their true order.
        seen.sort_by_key(|change| text(&change["object"]["metadata"]["resourceVersion"]).parse::<u64>().unwrap());
        let is_about = |change: &Value, uid: &str| change["object"]["metadata"]["uid"] == uid;
        let first = seen.iter().position(|change| is_about(change, uid)).unwrap();
        let pod = &seen[first]["object"];
        let job_uid = text(&pod["metadata"]["ownerReferences"][0]["uid"]);

        let (mut events, mut latest) = (Vec::new(), Map::new());
        for change in &seen[first..] {
            let object = &change["object"];
            let event = match text(&object["kind"]) {
                "Pod" if is_about(change, uid) => cut_state(object),
                "Job" if is_about(change, job_uid) && change["type"] == "DELETED" => json!({"job": "Absent"}),
                "Job" if is_about(change, job_uid) => json!({"job": cut_job_state(object)}),
                "Event" if object["involvedObject"]["uid"] == uid => {
                    json!({"warning": pick(object, &["reason", "message"])})
                }
                "Node" if object["spec"]["taints"].is_array() => {
                    json!({"taint": object["spec"]["taints"][0]["key"]})
                }
                _ => continue,
            };
            if latest.insert(text(&object["kind"]).into(), event.clone()).as_ref() != Some(&event) {
                events.push(format!("  {}", merged(event, &json!({"at": change["at"]}))));
            }
        }

        let version = seen.iter().find_map(|change| change["object"]["status"]["nodeInfo"]["kubeletVersion"].as_str());
        let source = format!("captured from a {} kubelet", version.unwrap().trim_start_matches('v'));
        let job =
            seen.iter().find(|change| is_about(change, job_uid)).map(|change| ("job", cut_job(&change["object"])));
        let head = [
            ("source", json!(source)),
            ("expect", expect.clone()),
            ("coldOutcomes", json!(cold_outcomes)),
            ("pod", cut_pod(pod)),
        ];
        let head: Vec<_> = head.into_iter().chain(job).map(|(key, value)| format!(" \"{key}\": {value},")).collect();
        format!("{{\n{}\n \"events\": [\n{}\n ]\n}}\n", head.join("\n"), events.join(",\n"))
    }
}

/// Those of the fields that hold something.
fn pick(object: &Value, keys: &[&str]) -> Value {
    let is_empty = |value: &Value| value.is_null() || *value == json!({});
    keys.iter().filter(|key| !is_empty(&object[key])).map(|key| (*key, object[key].clone())).collect()
}

/// Null for an empty list, which `merged` then leaves out.
fn each<'a>(list: impl IntoIterator<Item = &'a Value>, cut: impl Fn(&Value) -> Value) -> Value {
    Some(list.into_iter().map(cut).collect::<Vec<_>>()).filter(|all| !all.is_empty()).into()
}

fn cut_pod(pod: &Value) -> Value {
    let container = |it: &Value| pick(it, &["name", "image", "resources", "restartPolicy", "restartPolicyRules"]);
    let spec = &pod["spec"];
    let lists = json!({"initContainers": each(items(&spec["initContainers"]), container), "containers": each(items(&spec["containers"]), container)});
    let spec = merged(pick(spec, &["restartPolicy", "terminationGracePeriodSeconds"]), &lists);
    json!({"metadata": pick(&pod["metadata"], &["annotations"]), "spec": spec})
}

fn cut_state(pod: &Value) -> Value {
    const ROUTINE: [&str; 4] = ["PodScheduled", "Initialized", "PodReadyToStartContainers", "ContainersReady"];
    let is_routine = |it: &Value| it["status"] == "True" && ROUTINE.contains(&text(&it["type"]));
    let container = |it: &Value| {
        let mut cut = pick(it, &["name", "state", "lastState", "restartCount"]);
        for exit in ["/state/terminated", "/lastState/terminated"] {
            cut.pointer_mut(exit).and_then(Value::as_object_mut).map(|exit| exit.remove("containerID"));
        }
        cut
    };
    let status = &pod["status"];
    let lists = json!({
        "conditions": each(items(&status["conditions"]).iter().filter(|it| !is_routine(it)), cut_condition),
        "initContainerStatuses": each(items(&status["initContainerStatuses"]), container),
        "containerStatuses": each(items(&status["containerStatuses"]), container),
    });
    let status = merged(pick(status, &["phase", "reason", "message", "startTime"]), &lists);
    let deletion = pick(&pod["metadata"], &["deletionTimestamp", "deletionGracePeriodSeconds"]);
    merged(deletion, &json!({"nodeName": pod["spec"]["nodeName"], "status": status}))
}

fn cut_condition(condition: &Value) -> Value {
    let keys = ["message", "type", "status", "reason", "lastTransitionTime"];
    let only_lists_containers = text(&condition["reason"]).starts_with("ContainersNot");
    pick(condition, &keys[only_lists_containers.into()..])
}

fn cut_job(job: &Value) -> Value {
    let keys =
        ["activeDeadlineSeconds", "backoffLimit", "completionMode", "completions", "parallelism", "successPolicy"];
    let queue = pick(&job["metadata"]["labels"], &[crate::jobs::QUEUE]);
    json!({"metadata": {"labels": queue}, "spec": pick(&job["spec"], &keys)})
}

fn cut_job_state(job: &Value) -> Value {
    let status = pick(&job["status"], &["startTime", "completionTime", "failed", "succeeded", "completedIndexes"]);
    let status = merged(status, &json!({"conditions": each(items(&job["status"]["conditions"]), cut_condition)}));
    merged(
        pick(&job["metadata"], &["deletionTimestamp"]),
        &json!({"suspend": job["spec"]["suspend"], "status": status}),
    )
}
