//! A scripted stand-in for FlytePropeller: a workflow with one map node, its pods, and its saved state.

pub mod action;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::{
    Client, Cluster, gob, in_parallel, merged,
    pod::{self, Pod},
};

pub const PROPELLER: &str = "system:serviceaccount:flyte:flytepropeller";
pub const FINALIZERS: [&str; 4] =
    ["flyte/array", "flyte/flytek8s", "flyte.org/finalizer-array", "flyte.org/finalizer-k8s"];
pub const STEP: &str = "n2";

pub fn install(cluster: &Cluster) {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    cluster.define(&json!({
        "metadata": {"name": "flyteworkflows.flyte.lyft.com"},
        "spec": {
            "group": "flyte.lyft.com", "scope": "Namespaced", "names": {"kind": "FlyteWorkflow", "plural": "flyteworkflows"},
            "versions": [{"name": "v1alpha1", "served": true, "storage": true, "schema": schema}],
        },
    }));
}

pub fn workflows(namespace: &str) -> String {
    format!("/apis/flyte.lyft.com/v1alpha1/namespaces/{namespace}/flyteworkflows")
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Legacy,
    ArrayNode,
}

/// What propeller has saved about a subtask.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Saved {
    Running,
    Succeeded,
    Failed,
    /// The first attempt failed, and the second runs.
    Retrying,
}

/// A pod spec about the size of a real subtask's.
pub fn task_spec(added_env: &[Value]) -> Value {
    let setting = |number| json!({"name": format!("TASK_SETTING_{number}"), "value": format!("some.python.module.path.value_{number}")});
    let env: Vec<_> = (0..22).map(setting).chain(added_env.iter().cloned()).collect();
    let flags = ["--flag", "s3://bucket/metadata/propeller/project-run/n2/data/inputs.pb"].repeat(7);
    let size = json!({"cpu": "4", "memory": "56Gi"});
    json!({"restartPolicy": "Never", "nodeName": pod::NODE, "containers": [{
        "name": "main", "image": "team/app:0123456789abcdef", "env": env,
        "args": ([vec!["pyflyte-map-execute"], flags].concat()), "resources": {"limits": size, "requests": size},
    }]})
}

/// A map node's status with these results, by index.
pub fn node_status(kind: Kind, subtasks: &[Saved]) -> Value {
    let phase = |saved: &Saved| match (kind, saved) {
        (_, Saved::Running | Saved::Retrying) => 2,
        (Kind::ArrayNode, Saved::Succeeded) => 5,
        (Kind::ArrayNode, Saved::Failed) | (Kind::Legacy, Saved::Succeeded) => 6,
        (Kind::Legacy, Saved::Failed) => 8,
    };
    let phases: Vec<_> = subtasks.iter().map(phase).collect();
    let attempts: Vec<_> = subtasks.iter().map(|saved| u32::from(*saved == Saved::Retrying)).collect();
    let packed = |items: &[u32]| json!({"BitSet": gob::pack(items), "item": 4, "count": items.len()});
    match kind {
        Kind::Legacy => {
            json!({"phase": 2, "TaskNodeStatus": {"phase": 5, "pState": BASE64_STANDARD.encode(gob::state(&phases, &attempts))}})
        }
        Kind::ArrayNode => {
            json!({"phase": 2, "arrayNodeStatus": {"phase": 1, "subphase": packed(&phases), "subattempts": packed(&attempts)}})
        }
    }
}

#[derive(Clone)]
pub struct Run {
    /// Acts as propeller's account.
    pub api: Client,
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub path: String,
    pub kind: Kind,
}

impl Run {
    pub fn start(api: &Client, namespace: &str, name: &str, kind: Kind) -> Self {
        api.namespace(namespace);
        let status = json!({"phase": 1, "nodeStatus": {STEP: {"phase": 2}}});
        let workflow = json!({"apiVersion": "flyte.lyft.com/v1alpha1", "kind": "FlyteWorkflow", "metadata": {"name": name}, "status": status});
        let uid = crate::text(&api.post(&workflows(namespace), &workflow).ok()["metadata"]["uid"]).into();
        Self { uid, ..Self::without_workflow(api, namespace, name, kind) }
    }

    /// A run whose workflow is gone.
    pub fn without_workflow(api: &Client, namespace: &str, name: &str, kind: Kind) -> Self {
        let (uid, path) =
            (format!("00000000-0000-4000-8000-{:012x}", fastrand::u32(..)), format!("{}/{name}", workflows(namespace)));
        Self { api: api.as_user(PROPELLER), namespace: namespace.into(), name: name.into(), uid, path, kind }
    }

    /// A subtask with none of Flyte's finalizers, as propeller makes by default.
    pub fn manifest(&self, index: u32, attempt: u32) -> Value {
        let base = format!("{}-{STEP}-0", self.name);
        let (name, node_id, attempt_number) = match self.kind {
            Kind::Legacy if attempt == 0 => (format!("{base}-{index}"), STEP.into(), 0),
            Kind::Legacy => (format!("{base}-{index}-{attempt}"), STEP.into(), 0),
            Kind::ArrayNode => (format!("{base}-n{index}-{attempt}"), format!("n{index}"), attempt),
        };
        let variable = |(name, value): (&str, u32)| json!({"name": name, "value": value.to_string()});
        let spec =
            task_spec(&[("FLYTE_K8S_ARRAY_INDEX", index), ("FLYTE_ATTEMPT_NUMBER", attempt_number)].map(variable));
        let labels = json!({"execution-id": self.name, "node-id": node_id, "workflow-name": "ingest-wf", "task-name": "ingest-parse"});
        let owner = json!({"apiVersion": "flyte.lyft.com/v1alpha1", "kind": "flyteworkflow", "name": self.name, "uid": self.uid, "controller": true});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": labels, "ownerReferences": [owner]}, "spec": spec})
    }

    #[track_caller]
    pub fn launch(&self, index: u32, changes: &Value) -> Pod {
        Pod::create(&self.api, &self.namespace, &merged(self.manifest(index, 0), changes))
    }

    /// Subtasks 0 to `count`, running, each with these finalizers.
    pub fn launch_all(&self, count: u32, finalizers: &[&str]) -> Vec<Pod> {
        in_parallel(0..count, |index| {
            self.launch(index, &json!({"metadata": {"finalizers": finalizers}})).set_status(&pod::running()).clone()
        })
    }

    #[track_caller]
    pub fn save(&self, subtasks: &[Saved]) {
        self.set_status(&json!({"nodeStatus": {STEP: node_status(self.kind, subtasks)}}));
    }

    #[track_caller]
    pub fn set_status(&self, status: &Value) {
        self.api.brief().merge(&self.path, &json!({"status": status})).ok();
    }

    #[track_caller]
    pub fn abort(&self) {
        self.api.delete(&self.path).ok();
    }
}
