//! Pods and nodes with scripted statuses, in place of a kubelet.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::{Client, items, merged, text, wait_until};

pub const FINALIZER: &str = "podledger.io/record";
pub const NODE: &str = "node-1";

/// So many seconds from now.
pub fn stamp(offset: i64) -> String {
    format!("{:.0}", Timestamp::now() + SignedDuration::from_secs(offset))
}

pub fn plain(name: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": name},
        "spec": {"restartPolicy": "Never", "nodeName": NODE, "containers": [{"name": "main", "image": "app"}]},
    })
}

pub fn opted_in(name: &str, run: &str) -> Value {
    merged(plain(name), &json!({"metadata": {"labels": {"podledger.io/track": "true", "podledger.io/run": run}}}))
}

pub fn running() -> Value {
    status("Running", &json!({"running": {"startedAt": stamp(-60)}}))
}

pub fn exited(code: i32) -> Value {
    terminated(&json!({"exitCode": code, "reason": if code == 0 { "Completed" } else { "Error" }}))
}

pub fn terminated(details: &Value) -> Value {
    let state = json!({"terminated": merged(json!({"startedAt": stamp(-60), "finishedAt": stamp(-5)}), details)});
    status(if details["exitCode"] == 0 { "Succeeded" } else { "Failed" }, &state)
}

fn status(phase: &str, state: &Value) -> Value {
    let is_running = phase == "Running";
    let condition = |kind: &str| json!({"type": kind, "status": if is_running || !kind.contains("Ready") { "True" } else { "False" }, "lastTransitionTime": stamp(-5)});
    let image_id = format!("app@sha256:{:064}", 0);
    json!({
        "phase": phase, "startTime": stamp(-61),
        "conditions": (["PodScheduled", "Initialized", "ContainersReady", "Ready"].map(condition)),
        "containerStatuses": [{"name": "main", "image": "app", "imageID": image_id, "ready": is_running, "restartCount": 0, "state": state}],
    })
}

pub fn finalizers(pod: &Value) -> Vec<&str> {
    items(&pod["metadata"]["finalizers"]).iter().map(text).collect()
}

pub fn is_protected(pod: &Value) -> bool {
    finalizers(pod).contains(&FINALIZER)
}

/// With our finalizer from the start, for where no webhook runs.
pub fn protected(name: &str, run: &str) -> Value {
    merged(opted_in(name, run), &json!({"metadata": {"finalizers": [FINALIZER]}}))
}

/// A Ready spot node.
pub fn add_node(api: &Client, name: &str) {
    let labels = json!({"node.kubernetes.io/instance-type": "g5.xlarge", "karpenter.sh/capacity-type": "spot"});
    let node = json!({"metadata": {"name": name, "labels": labels}, "status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    api.post("/api/v1/nodes", &node).ok();
}

pub fn set_node_ready(api: &Client, name: &str, ready: &str) {
    api.merge(
        &format!("/api/v1/nodes/{name}/status"),
        &json!({"status": {"conditions": [{"type": "Ready", "status": ready}]}}),
    )
    .ok();
}

/// Leaves the node with this one taint.
pub fn taint_node(api: &Client, name: &str, key: &str) {
    api.merge(&format!("/api/v1/nodes/{name}"), &json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}}))
        .ok();
}

/// A pod that exists or has existed.
#[derive(Clone)]
pub struct Pod {
    api: Client,
    pub path: String,
    pub name: String,
    pub uid: String,
}

impl Pod {
    #[track_caller]
    pub fn create(api: &Client, namespace: &str, manifest: &Value) -> Self {
        Self::of(api, &api.brief().post(&format!("/api/v1/namespaces/{namespace}/pods"), manifest).ok())
    }

    pub fn of(api: &Client, object: &Value) -> Self {
        let [namespace, name, uid] = ["namespace", "name", "uid"].map(|key| text(&object["metadata"][key]));
        Self {
            api: api.clone(),
            path: format!("/api/v1/namespaces/{namespace}/pods/{name}"),
            name: name.into(),
            uid: uid.into(),
        }
    }

    #[track_caller]
    pub fn get(&self) -> Value {
        self.api.get(&self.path).ok()
    }

    pub fn exists(&self) -> bool {
        let reply = self.api.brief().get(&self.path);
        reply.status != 404 && reply.ok()["metadata"]["uid"] == *self.uid
    }

    #[track_caller]
    pub fn set_status(&self, status: &Value) -> &Self {
        self.api.brief().merge(&format!("{}/status?fieldManager=kubelet", self.path), &json!({"status": status})).ok();
        self
    }

    #[track_caller]
    pub fn edit(&self, metadata: &Value) -> &Self {
        self.api.brief().merge(&self.path, &json!({"metadata": metadata})).ok();
        self
    }

    /// Posts a Warning Event about it, as a kubelet would. `details` has the reason and the message.
    #[track_caller]
    pub fn warn(&self, details: &Value) -> &Self {
        let namespace = self.path.split('/').nth(4).unwrap();
        let event = json!({
            "metadata": {"name": format!("{}.{:x}", self.name, fastrand::u64(..))},
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": self.name, "uid": self.uid},
            "type": "Warning", "source": {"component": "kubelet"}, "count": 1, "firstTimestamp": stamp(0), "lastTimestamp": stamp(0),
        });
        self.api.brief().post(&format!("/api/v1/namespaces/{namespace}/events"), &merged(event, details)).ok();
        self
    }

    /// With no grace period, as for a pod that has ended or is force-deleted.
    #[track_caller]
    pub fn delete(&self) -> &Self {
        self.delete_within(0)
    }

    /// A kubelet's final delete, which a pod with no grace time left may not wait for.
    #[track_caller]
    pub fn delete_if_present(&self) {
        let reply = self.api.brief().delete(&format!("{}?gracePeriodSeconds=0", self.path));
        assert!(reply.is_ok() || reply.status == 404, "{reply:?}");
    }

    #[track_caller]
    pub fn delete_within(&self, grace_seconds: i64) -> &Self {
        self.api.brief().delete(&format!("{}?gracePeriodSeconds={grace_seconds}", self.path)).ok();
        self
    }

    #[track_caller]
    pub fn await_gone(&self) {
        wait_until(&format!("{} is gone", self.name), || !self.exists());
    }

    #[track_caller]
    pub fn await_protected(&self) {
        wait_until(&format!("{} is protected", self.name), || is_protected(&self.get()));
    }

    #[track_caller]
    pub fn await_released(&self) {
        wait_until(&format!("{} is released", self.name), || {
            !self.exists() || !is_protected(&self.api.get(&self.path).body)
        });
    }

    /// Its one record among these.
    #[track_caller]
    pub fn record_in<'a>(&self, records: &'a [Value]) -> &'a Value {
        let own: Vec<_> = records.iter().filter(|record| record["uid"] == *self.uid).collect();
        assert_eq!(own.len(), 1, "{} should have one record: {own:?}", self.name);
        own[0]
    }
}
