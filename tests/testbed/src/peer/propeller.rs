//! FlytePropeller, whose binary `FLYTEPROPELLER_BIN` names, and FlyteWorkflows as FlyteAdmin would submit them.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::{Setup, Stage, TEAM};
use crate::{Client, PATIENCE, flyte, merged, text, wait_for, wait_until};

pub const SUCCEEDED: u64 = 3;

pub fn stage(setup: Setup, binary: &str) -> Stage {
    let stage = Stage::new(setup, binary);
    let config = json!({
        "propeller": {
            "kube-config": stage.kubeconfig("flytepropeller"),
            "create-flyteworkflow-crd": true, "enable-admin-launcher": false, "rawoutput-prefix": "file://data/raw", "prof-port": 0,
            "workflow-reeval-duration": "2s", "downstream-eval-duration": "2s", "max-workflow-retries": 30,
            "kube-client-config": {"qps": 100, "burst": 25},
        },
        "event": {"type": "log"}, "catalog-cache": {"type": "noop"},
        "admin": {"endpoint": format!("dns:///{}", stage.bed.sandbox.address()), "insecure": true},
        "tasks": {"task-plugins": {
            "enabled-plugins": ["container", "sidecar", "k8s-array"],
            "default-for-task-types": {"container": "container", "container_array": "k8s-array"},
        }},
    });
    stage.start_controller(stage.command("FLYTEPROPELLER_BIN", config));
    wait_until("propeller has made its resource", || stage.bed.api.get(&flyte::workflows(TEAM)).is_ok());
    stage
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Legacy,
    ArrayNode,
    Ordinary,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Legacy, Self::ArrayNode, Self::Ordinary];

    /// A run's name.
    pub fn run(self, case: &str) -> String {
        format!("{self:?}-{case}").to_lowercase()
    }

    /// Nodes that run so many pods side by side. `settings` go to each node that runs a task.
    pub fn nodes(self, id: &str, size: usize, settings: &Value) -> Vec<Value> {
        let task =
            |id: &str, task: &str| merged(json!({"id": id, "kind": "task", "task": task, "resources": {}}), settings);
        let inputs: Vec<_> = (0..size).map(|number| json!({"scalar": {"primitive": {"integer": number}}})).collect();
        let inputs = json!({"inputBindings": [{"var": "x", "binding": {"collection": {"bindings": inputs}}}]});
        match self {
            Self::Legacy => vec![merged(task(id, "legacy"), &inputs)],
            Self::ArrayNode => {
                let array = json!({"SubNodeSpec": merged(task(id, "task"), &inputs), "parallelism": size});
                vec![merged(json!({"id": id, "kind": "array", "array": array}), &inputs)]
            }
            Self::Ordinary => (0..size).map(|number| task(&format!("n{number}"), "task")).collect(),
        }
    }
}

pub fn attempts(count: u32) -> Value {
    json!({"retry": {"minAttempts": count}})
}

/// A workflow whose nodes all run side by side.
pub fn spec(id: &str, nodes: &[Value]) -> Value {
    let ids: Vec<_> = nodes.iter().map(|node| text(&node["id"])).collect();
    let mut spec = json!({
        "id": id,
        "nodes": {"start-node": {"id": "start-node", "kind": "start"}, "end-node": {"id": "end-node", "kind": "end"}},
        "edges": {"downstream": {"start-node": ids}, "upstream": {"end-node": ids}},
    });
    for (id, node) in ids.into_iter().zip(nodes) {
        spec["nodes"][id] = node.clone();
        spec["edges"]["downstream"][id] = json!(["end-node"]);
        spec["edges"]["upstream"][id] = json!(["start-node"]);
    }
    spec
}

pub struct Workflow {
    api: Client,
    pub name: String,
    pub path: String,
}

impl Workflow {
    pub fn of(stage: &Stage, name: &str, nodes: &[Value]) -> Self {
        Self::submit(stage, name, &json!({"spec": spec("flow", nodes)}))
    }

    pub fn submit(stage: &Stage, name: &str, parts: &Value) -> Self {
        let id =
            json!({"resourceType": "TASK", "project": "project", "domain": "domain", "name": "parse", "version": "1"});
        let container = json!({"image": "app", "args": ["{{.outputPrefix}}"]});
        let task = json!({"id": id, "type": "container", "metadata": {}, "interface": {}, "container": container});
        let legacy = json!({
            "type": "container_array", "taskTypeVersion": 1, "custom": {"minSuccessRatio": 1},
            "container": {"args": ["{{.outputPrefix}}", "legacy"]},
        });
        let legacy = merged(task.clone(), &legacy);
        let output = json!({"interface": {"outputs": {"variables": {"o0": {"type": {"collectionType": {"simple": "INTEGER"}}}}}}});
        let workflow = json!({
            "apiVersion": "flyte.lyft.com/v1alpha1", "kind": "FlyteWorkflow", "metadata": {"name": name, "labels": {"execution-id": name}},
            "executionId": {"project": "project", "domain": "domain", "name": name}, "workflowMeta": {"eventVersion": 2},
            "tasks": {"legacy": legacy, "legacy-with-output": merged(legacy.clone(), &output), "task": task},
        });
        stage.bed.api.post(&flyte::workflows(TEAM), &merged(workflow, parts)).ok();
        Self { api: stage.bed.api.clone(), name: name.into(), path: format!("{}/{name}", flyte::workflows(TEAM)) }
    }

    pub fn status(&self) -> Value {
        self.api.get(&self.path).body["status"].take()
    }

    pub fn final_phase(&self) -> Option<u64> {
        self.status()["phase"].as_u64().filter(|phase| matches!(phase, 3 | 5 | 6))
    }

    #[track_caller]
    pub fn await_end(&self) -> u64 {
        wait_for(&format!("{} has ended", self.name), PATIENCE, || self.final_phase())
    }

    /// Like `await_end`, but it polls only the cached label, since reading a large workflow would load the API server.
    pub fn await_termination(&self, patience: Duration) -> u64 {
        let (api, cached) = (self.api.brief(), format!("{}?resourceVersion=0", self.path));
        let label = || api.get(&cached).body["metadata"]["labels"].get("termination-status").map(drop);
        wait_for(&format!("{} is terminated", self.name), patience, label);
        self.await_end()
    }

    /// Waits until propeller has saved that a node runs, which it does after making that node's pods.
    #[track_caller]
    pub fn await_launch_saved(&self, node: &str) {
        wait_for(&format!("{} has saved its launch", self.name), PATIENCE, || {
            let node = self.status()["nodeStatus"][node].take();
            let (task, array) = (&node["TaskNodeStatus"], &node["arrayNodeStatus"]);
            // A legacy map task is running some rounds before it launches anything.
            let state = BASE64_STANDARD.decode(text(&task["pState"])).unwrap();
            let state = String::from_utf8_lossy(&state);
            let is_launching = state.contains("ArrayStatus") && !state.contains("Task is still running");
            (array["subtphase"]["BitSet"][0].as_u64() > Some(0) || task["phase"] == 5 && !is_launching).then_some(())
        });
    }

    pub fn abort(&self) {
        self.api.delete(&self.path).ok();
    }
}
