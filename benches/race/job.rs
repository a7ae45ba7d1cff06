//! The peer: the real Job controller, which also records a finished pod and then removes its finalizer.

use serde_json::json;
use testbed::{Cluster, Process, flyte::task_spec, pod::Pod, wait_for};

use crate::load::{LONG_PATIENCE, PODS};

pub const DEFAULT_QPS: u32 = 20;

pub fn start(cluster: &Cluster, qps: u32) -> Process {
    // A large burst makes it slower, as its requests then queue inside the API server.
    let burst = if qps <= 100 { qps * 3 / 2 } else { 50 };
    cluster.controllers("job", &[&format!("--kube-api-qps={qps}"), &format!("--kube-api-burst={burst}")])
}

pub fn launch(cluster: &Cluster, count: usize) -> Vec<Pod> {
    let _maker = cluster.controllers("job", &["--kube-api-qps=10000", "--kube-api-burst=10000"]);
    let spec = json!({"completionMode": "Indexed", "completions": count, "parallelism": count, "podReplacementPolicy": "Failed", "template": {"spec": task_spec(&[])}});
    cluster
        .api
        .post("/apis/batch/v1/namespaces/default/jobs", &json!({"metadata": {"name": "map"}, "spec": spec}))
        .ok();
    wait_for("the Job has its pods", LONG_PATIENCE, || (cluster.api.count(PODS) >= count as u64).then_some(()));
    cluster.api.brief().list(PODS).iter().map(|object| Pod::of(&cluster.api, object)).collect()
}
