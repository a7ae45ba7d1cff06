//! Cuts what a run's workflow and pods went through down to a fixture, which `replay.rs` plays back.

use std::{
    collections::HashMap,
    env, fs,
    sync::{Arc, Mutex},
    thread,
    time::Instant,
};

use serde_json::{Value, json};
use testbed::{Client, flyte, items, text};

use crate::{TEAM, peer::PODS};

/// Where files are, and the like, which no record depends on.
const NOISE: [&str; 9] =
    ["dataDir", "outputDir", "outputRef", "queuedAt", "lastUpdatedAt", "updAt", "start-node", "end-node", "defVersion"];

pub struct Capture(Arc<Mutex<Vec<(Instant, Value)>>>);

fn without_noise(value: &Value) -> Value {
    let Some(fields) = value.as_object() else { return value.clone() };
    let kept = fields.iter().filter(|(key, _)| !NOISE.contains(&key.as_str()));
    Value::Object(kept.map(|(key, value)| (key.clone(), without_noise(value))).collect())
}

/// All that a replay needs of one version of an object.
fn facets(event: &Value) -> Vec<(&'static str, Value)> {
    let (object, metadata) = (&event["object"], &event["object"]["metadata"]);
    if object["kind"] != "Pod" {
        let (is_deleted, is_gone) = (metadata["deletionTimestamp"].is_string(), event["type"] == "DELETED");
        return vec![
            ("workflow", without_noise(&object["status"])),
            ("workflowDeleted", is_deleted.then_some(true).into()),
            ("workflowGone", is_gone.then_some(true).into()),
        ];
    }
    let container = &object["spec"]["containers"][0];
    let is_read = |variable: &&Value| {
        ["INDEX", "INDEX_VAR_NAME", "NUMBER"].iter().any(|end| text(&variable["name"]).ends_with(end))
    };
    let mut labels = metadata["labels"].as_object().unwrap().clone();
    labels.retain(|key, _| ["execution-id", "node-id", "task-name"].contains(&key.as_str()));
    let env: Vec<_> = items(&container["env"]).iter().filter(is_read).collect();
    vec![
        ("create", json!({"labels": labels, "env": env})),
        ("exit", object["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"].clone()),
        ("deleteWithin", metadata["deletionGracePeriodSeconds"].clone()),
    ]
}

impl Capture {
    pub fn start(api: &Client) -> Self {
        let events = Arc::<Mutex<Vec<_>>>::default();
        for path in [PODS.into(), flyte::workflows(TEAM)] {
            let (api, events) = (api.clone(), events.clone());
            let version = api.get(&path).ok()["metadata"]["resourceVersion"].take();
            thread::spawn(move || {
                for event in api.watch(&format!("{path}?"), text(&version)) {
                    events.lock().unwrap().push((Instant::now(), event));
                }
            });
        }
        Self(events)
    }

    /// One step for each change, in etcd's order.
    fn steps(&self, run: &str) -> Vec<Value> {
        let mut events = self.0.lock().unwrap().clone();
        events.retain(|(_, event)| event["object"]["metadata"]["labels"]["execution-id"] == run);
        events.sort_by_key(|(_, event)| text(&event["object"]["metadata"]["resourceVersion"]).parse::<u64>().unwrap());
        let (mut latest, mut steps) = (HashMap::new(), Vec::new());
        for (at, event) in &events {
            let name = text(&event["object"]["metadata"]["name"]);
            for (facet, value) in facets(event).into_iter().filter(|(_, value)| !value.is_null()) {
                if latest.insert((name, facet), value.clone()).as_ref() != Some(&value) {
                    let step = json!({"ms": at.duration_since(events[0].0).as_millis(), facet: value});
                    steps.push(testbed::merged(step, &json!({"pod": (name != run).then_some(name)})));
                }
            }
        }
        steps
    }

    /// Writes the run's fixture if `FLYTE_CAPTURES` names a folder for it.
    pub fn save(&self, run: &str, expected: &Value) {
        let Some(folder) = env::var_os("FLYTE_CAPTURES") else { return };
        let steps: Vec<_> = self.steps(run).iter().map(Value::to_string).collect();
        let content = format!("{{\"expect\": {expected},\n\"steps\": [\n{}\n]}}\n", steps.join(",\n"));
        fs::write(std::path::Path::new(&folder).join(format!("{run}.json")), content).unwrap();
    }
}
