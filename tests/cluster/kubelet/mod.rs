//! The image and the packaged chart on a real kubelet, from `helm install` to `helm uninstall`.

mod capture;
mod endings;
mod flytekit;
mod node;
pub mod prometheus;
mod stage;

use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use serde_json::{Value, json};
use testbed::{
    Cluster, merged, output,
    pod::{self, Pod},
    text, wait_until,
};

use self::{
    node::{BUSYBOX, Node, is_sealed, load_image, rerun_sealed},
    prometheus::Prometheus,
};
use crate::{BINARY, TEAM, assert_fields};

const TARGET: &str = "x86_64-unknown-linux-musl";

fn static_binary() -> PathBuf {
    Path::new(BINARY).ancestors().nth(2).unwrap().join(TARGET).join("release/podledger")
}

#[test]
#[ignore = "needs root, cgroup v1, containerd and the musl target"]
fn install_record_upgrade_and_uninstall() {
    if is_sealed() {
        return inside_the_seal();
    }
    // Nothing can be downloaded from inside.
    output(Command::new(env!("CARGO")).args([
        "build",
        "--release",
        "--locked",
        "--bin",
        "podledger",
        "--target",
        TARGET,
    ]))
    .success();
    rerun_sealed();
}

fn container(name: &str, script: &str) -> Value {
    let spec = json!({"nodeName": null, "terminationGracePeriodSeconds": 2, "containers": [{"name": "main", "image": BUSYBOX, "command": ["/busybox", "sh", "-c", script], "resources": {"requests": {"cpu": "50m"}}}]});
    merged(pod::opted_in(name, "real"), &json!({"spec": spec}))
}

/// Runs `work` while tracked pods are being created, and returns those as admission left them.
fn under_load(cluster: &Cluster, prefix: &str, work: impl FnOnce()) -> Vec<Value> {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let is_done = AtomicBool::new(false);
    let create = |number| {
        // This sets the rate. No scheduler takes these pods, so they cost the node nothing.
        thread::sleep(std::time::Duration::from_millis(50));
        let manifest =
            merged(container(&format!("{prefix}-{number}"), ""), &json!({"spec": {"schedulerName": "none"}}));
        cluster.api.post("/api/v1/namespaces/team/pods", &manifest).ok()
    };
    thread::scope(|scope| {
        let load = scope.spawn(|| (0..100_000).take_while(|_| !is_done.load(Ordering::Relaxed)).map(create).collect());
        let stop = Stop(&is_done);
        work();
        drop(stop);
        load.join().unwrap()
    })
}

fn end_real_containers(cluster: &Cluster) {
    let api = &cluster.api;
    let start = |name, script| Pod::create(api, TEAM, &container(name, script));
    let (evicted, deleted) =
        (start("evicted", "/busybox sleep 999; true"), start("deleted", "/busybox sleep 999; true"));
    let expected = [
        (start("succeeds", "true"), json!({"outcome": "Succeeded", "exitCode": 0, "node": "sealed"})),
        (
            start("fails", "echo no input >/dev/termination-log; exit 3"),
            json!({"outcome": "Failed", "reason": "Error", "exitCode": 3, "message": "no input"}),
        ),
        (evicted.clone(), json!({"outcome": "Preempted", "reason": "EvictionByEvictionAPI", "exitCode": 137})),
        (deleted.clone(), json!({"outcome": "Aborted", "reason": "Deleted", "exitCode": 137})),
    ];
    wait_until("both run", || [&evicted, &deleted].iter().all(|pod| pod.get()["status"]["phase"] == "Running"));
    api.post(
        &format!("{}/eviction", evicted.path),
        &json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "evicted"}}),
    )
    .ok();
    deleted.delete_within(2).await_gone();
    evicted.await_gone();
    let records = api.await_records(TEAM, 4);
    for (pod, fields) in &expected {
        assert_fields(pod.record_in(&records), fields);
    }
}

fn inside_the_seal() {
    let node = Node::start();
    let cluster: &Cluster = &node.bed;
    let api = &cluster.api;
    assert!(static_binary().metadata().unwrap().len() < 25_000_000);
    for tag in ["1", "2"] {
        load_image(
            cluster,
            &format!("local/podledger:{tag}"),
            &static_binary(),
            &json!({"User": "65532:65532", "Entrypoint": ["/podledger"], "Labels": {"tag": tag}}),
        );
    }
    api.namespace(TEAM);
    api.post(
        "/api/v1/namespaces",
        &json!({"metadata": {"name": "podledger", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}),
    )
    .ok();
    let directory = cluster.sandbox.directory.to_str().unwrap();
    cluster.run("helm", &["package", "charts/podledger", "--destination", directory]).success();
    let helm = |arguments: &str| {
        drop(cluster.run("helm", &format!("{arguments} -n podledger").split(' ').collect::<Vec<_>>()).success());
    };
    let deploy = |tag| {
        helm(&format!(
            "upgrade --install podledger {directory}/podledger-{}.tgz --wait --set image.repository=local/podledger,image.tag={tag}",
            env!("CARGO_PKG_VERSION")
        ));
    };
    let servers = || api.list("/api/v1/namespaces/podledger/pods?labelSelector=app.kubernetes.io/component%3Dserver");

    deploy(1);
    helm("test podledger");
    let prometheus = Prometheus::start(
        cluster,
        &servers().iter().map(|pod| format!("{}:8080", text(&pod["status"]["podIP"]))).collect::<Vec<_>>(),
    );
    end_real_containers(cluster);
    wait_until("each record is counted once", || {
        prometheus.value("sum(podledger_outcomes_total{namespace=\"team\"})").as_deref() == Some("4")
    });
    prometheus.assert_every_query_finds_data();
    println!("{}", output(cluster.command(&static_binary()).arg("doctor")).success());

    let created = under_load(cluster, "upgrade", || {
        deploy(2);
        wait_until("the old replicas are gone", || servers().len() == 2);
    });
    assert!(created.iter().all(pod::is_protected), "a pod missed the webhook during the upgrade");
    let late = under_load(cluster, "uninstall", || helm("uninstall podledger --wait"));
    println!("{} pods were created during the upgrade and {} during the uninstall", created.len(), late.len());
    assert!(!api.list("/api/v1/pods").iter().any(pod::is_protected));
    assert_eq!(api.records(TEAM).len(), 4);
    let kinds = "all,secrets,leases,sa,roles,rolebindings,clusterroles,clusterrolebindings,priorityclasses,mutatingwebhookconfigurations,validatingadmissionpolicies";
    wait_until("nothing of ours is left", || {
        cluster
            .run("kubectl", &["get", kinds, "-A", "-l", "app.kubernetes.io/name=podledger", "-o", "name"])
            .success()
            .is_empty()
    });

    deploy(1);
    Pod::create(api, TEAM, &container("again", "true"));
    api.await_records(TEAM, 5);
}
