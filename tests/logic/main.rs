//! What can be checked without a cluster: the pure core, the parsers and the rendered chart.

#![cfg(test)]

mod chart;
mod classify;
mod evidence;
mod fuzz;
mod layout;
mod lives;
mod placing;
mod values;

use podledger::{engine::Identity, lifecycle::Tracked, outcome::Verdict, pod::wire, settings::Settings};
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};
use testbed::merged;

const UID: &str = "5f0c1e7a-0000-4000-8000-000000000001";

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn settings() -> &'static Settings {
    static SETTINGS: std::sync::LazyLock<Settings> =
        std::sync::LazyLock::new(|| Settings::parse(["--flyte-hold-cap=10m"]).unwrap());
    &SETTINGS
}

/// A subtask of the run `r`, or with no index a plain task.
fn flyte_pod(name: &str, node_id: &str, index: Option<u32>, attempt_number: u32) -> Value {
    let variable = |name, value: u32| json!({"name": name, "value": value.to_string()});
    let mut env = vec![variable("FLYTE_ATTEMPT_NUMBER", attempt_number)];
    env.extend(index.map(|index| variable("FLYTE_K8S_ARRAY_INDEX", index)));
    let owner = json!({"apiVersion": "flyte.lyft.com/v1alpha1", "kind": "flyteworkflow", "name": "r", "uid": UID, "controller": true});
    let metadata = json!({"namespace": "team", "uid": UID, "labels": {"node-id": node_id}, "ownerReferences": [owner]});
    merged(
        testbed::pod::plain(name),
        &json!({"metadata": metadata, "spec": {"containers": [{"name": "main", "env": env}]}}),
    )
}

fn parsed(pod: &Value) -> wire::Pod {
    serde_json::from_str(&pod.to_string()).unwrap()
}

/// The verdict of the workflow `r` with this status.
fn judged(pod: &mut Identity, status: &Value) -> Verdict {
    let text = json!({"metadata": {"name": "r", "uid": UID}, "status": status}).to_string();
    let (mut verdict, kind) = (Verdict::Unread, pod.engine.owner.unwrap());
    (kind.read)(&serde_json::from_str(&text).unwrap(), &mut |judge| verdict = judge(pod).verdict);
    verdict
}

fn first_seen(pod: &Value) -> Tracked {
    Tracked::first_seen(&parsed(pod), settings()).unwrap()
}
