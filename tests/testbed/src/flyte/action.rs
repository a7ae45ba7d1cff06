//! Flyte 2's TaskActions, and a scripted stand-in for what its executor does with them.

use serde_json::{Value, json};

use crate::{
    Client, Cluster, merged,
    pod::{self, Pod},
    text,
};

pub const ACCOUNT: &str = "flyte-binary";
pub const FINALIZER: &str = "flyte/flytek8s";
pub const TASK: &str = "parse";

pub fn install(cluster: &Cluster) {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    cluster.define(&json!({
        "metadata": {"name": "taskactions.flyte.org"},
        "spec": {
            "group": "flyte.org", "scope": "Namespaced", "names": {"kind": "TaskAction", "plural": "taskactions"},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}}],
        },
    }));
}

pub fn actions(namespace: &str) -> String {
    format!("/apis/flyte.org/v1/namespaces/{namespace}/taskactions")
}

/// The status of a first attempt that has been through these phases, each entered so many seconds from now.
pub fn status(history: &[(&str, i64)]) -> Value {
    let (last, since) = history[history.len() - 1];
    let (phase, condition) = match last {
        "Queued" => ("PhaseQueued", "Progressing"),
        "Executing" => ("PhaseRunning", "Progressing"),
        "Completed" => ("PhaseSuccess", "Succeeded"),
        _ => ("PhasePermanentFailure", "Failed"),
    };
    let history: Vec<_> =
        history.iter().map(|(phase, at)| json!({"phase": phase, "occurredAt": pod::stamp(*at)})).collect();
    let condition =
        json!({"type": condition, "status": "True", "reason": last, "lastTransitionTime": pod::stamp(since)});
    json!({"pluginPhase": phase, "pluginState": "AQID", "pluginStateVersion": 1, "attempts": 1, "conditions": [condition], "phaseHistory": history})
}

#[derive(Clone)]
pub struct Action {
    /// Acts as the executor's account.
    pub api: Client,
    pub namespace: String,
    pub run: String,
    pub name: String,
    pub uid: String,
    pub path: String,
    labels: Value,
}

impl Action {
    /// The action that starts a run. `spec` is added to the fields that every action has.
    pub fn root(api: &Client, namespace: &str, run: &str, spec: &Value) -> Self {
        Self::create(api, namespace, run, "a0", &json!({"spec": spec}))
    }

    #[must_use]
    pub fn child(&self, action: &str, spec: &Value) -> Self {
        let changes = json!({
            "metadata": {"ownerReferences": [self.reference("blockOwnerDeletion")]},
            "spec": merged(json!({"parentActionName": self.labels["flyte.org/action"]}), spec),
        });
        Self::create(&self.api, &self.namespace, &self.run, action, &changes)
    }

    fn create(api: &Client, namespace: &str, run: &str, action: &str, changes: &Value) -> Self {
        let (api, name) = (api.as_user(&format!("system:serviceaccount:flyte:{ACCOUNT}")), format!("{run}-{action}"));
        let labels = json!({
            "flyte.org/project": "project", "flyte.org/domain": "domain", "flyte.org/run": run, "flyte.org/action": action,
            "flyte.org/action-type": "task", "flyte.org/is-root": (action == "a0").to_string(),
        });
        let object = json!({
            "apiVersion": "flyte.org/v1", "kind": "TaskAction", "metadata": {"name": name, "labels": labels},
            "spec": {"runName": run, "project": "project", "domain": "domain", "actionName": action, "taskType": "container"},
        });
        let created = api.brief().post(&actions(namespace), &merged(object, changes)).ok();
        let (uid, path) = (text(&created["metadata"]["uid"]).into(), format!("{}/{name}", actions(namespace)));
        Self { api, namespace: namespace.into(), run: run.into(), name, uid, path, labels }
    }

    fn reference(&self, flag: &str) -> Value {
        json!({"apiVersion": "flyte.org/v1", "kind": "TaskAction", "name": self.name, "uid": self.uid, flag: true})
    }

    /// The running pod of an attempt, counted from 0.
    #[track_caller]
    pub fn launch(&self, attempt: u32, finalizers: &[&str]) -> Pod {
        let labels = json!({"flyte.org/managed": "true", "task-name": TASK, "attempt": (attempt + 1).to_string()});
        let metadata = json!({
            "labels": merged(labels, &self.labels), "annotations": {"primary_container_name": "main"},
            "ownerReferences": [self.reference("controller")], "finalizers": finalizers,
        });
        let manifest = merged(pod::plain(&format!("{}-{attempt}", self.name)), &json!({"metadata": metadata}));
        Pod::create(&self.api, &self.namespace, &manifest).set_status(&pod::running()).clone()
    }

    #[track_caller]
    pub fn set_status(&self, status: &Value) {
        self.api.brief().merge(&format!("{}/status", self.path), &json!({"status": status})).ok();
    }

    /// Whether it has succeeded, once it has ended.
    pub fn result(&self) -> Option<bool> {
        match text(&self.api.get(&self.path).body["status"]["pluginPhase"]) {
            "PhaseSuccess" => Some(true),
            "PhasePermanentFailure" => Some(false),
            _ => None,
        }
    }

    #[track_caller]
    pub fn abort(&self) {
        self.api.delete(&self.path).ok();
    }
}
