//! The released image and chart on a real kubelet, from `helm install oci://…` to `helm uninstall`.

use std::{thread, time::Duration};

use serde_json::{Value, json};
use testbed::{
    Cluster, output,
    pod::{self, Pod},
    text, wait_until,
};

use super::{
    node::{Node, is_sealed, rerun_sealed},
    prometheus::Prometheus,
    rollout::{await_takeover, helm, servers, tracked, under_load, unscheduled},
};
use crate::{
    TEAM,
    artifacts::release::{Release, build, crane},
    assert_fields,
};

#[test]
#[ignore = "needs root, cgroup v1, containerd, micromamba and rustup"]
fn install_record_upgrade_and_uninstall() {
    if is_sealed() {
        return inside_the_seal();
    }
    build("release/binaries");
    rerun_sealed();
}

/// Runs `work` while tracked pods are being created, and returns those as admission left them.
fn while_creating(cluster: &Cluster, prefix: &str, work: impl FnOnce()) -> Vec<Value> {
    let create = |number| {
        // This sets the rate.
        thread::sleep(Duration::from_millis(50));
        cluster.api.post("/api/v1/namespaces/team/pods", &unscheduled(&format!("{prefix}-{number}"), "real")).ok()
    };
    under_load(1, create, work)
}

fn end_real_containers(cluster: &Cluster) {
    let api = &cluster.api;
    let start = |name, script| Pod::create(api, TEAM, &tracked(name, "real", script));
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
    let (bed, api) = (&node.bed, &node.bed.api);
    let release = Release::publish(&bed.sandbox);
    api.namespace(TEAM);
    api.post(
        "/api/v1/namespaces",
        &json!({"metadata": {"name": "podledger", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}),
    )
    .ok();
    let install = format!("install podledger {} --wait", release.chart());

    helm(bed, &install);
    let digest = output(crane(&bed.sandbox).args(["digest", &release.image()])).success();
    for server in servers(bed) {
        let pulled = &server["status"]["containerStatuses"][0]["imageID"];
        assert_eq!(*pulled, format!("{}@{}", release.repository(), digest.trim()));
    }
    helm(bed, "test podledger");
    let prometheus = Prometheus::start(
        bed,
        &servers(bed).iter().map(|pod| format!("{}:8080", text(&pod["status"]["podIP"]))).collect::<Vec<_>>(),
    );
    end_real_containers(bed);
    wait_until("each record is counted once", || {
        prometheus.value("sum(podledger_outcomes_total{namespace=\"team\"})").as_deref() == Some("4")
    });
    prometheus.assert_every_query_finds_data();
    let client = |arguments: &str| output(bed.command(&release.unpack("amd64")).args(arguments.split(' ')));
    println!("{}", client("doctor").success());
    let counts = json!({"succeeded": 1, "failed": 1, "preempted": 1, "aborted": 1});
    assert_fields(&client("status real -n team -o json").json()["steps"][0]["counts"], &counts);

    output(crane(&bed.sandbox).args(["tag", &release.image(), "own"])).success();
    let created = while_creating(bed, "upgrade", || {
        helm(bed, &format!("upgrade podledger {} --wait --set image.tag=own", release.chart()));
        await_takeover(bed, &format!("{}:own", release.repository()));
    });
    assert!(created.iter().all(pod::is_protected), "a pod missed the webhook during the upgrade");
    let late = while_creating(bed, "uninstall", || helm(bed, "uninstall podledger --wait"));
    println!("{} pods were created during the upgrade and {} during the uninstall", created.len(), late.len());
    assert!(!api.list("/api/v1/pods").iter().any(pod::is_protected));
    assert_eq!(api.records(TEAM).len(), 4);
    let kinds = "all,secrets,leases,sa,roles,rolebindings,clusterroles,clusterrolebindings,priorityclasses,mutatingwebhookconfigurations,validatingadmissionpolicies";
    wait_until("nothing of ours is left", || {
        bed.run("kubectl", &["get", kinds, "-A", "-l", "app.kubernetes.io/name=podledger", "-o", "name"])
            .success()
            .is_empty()
    });

    helm(bed, &install);
    Pod::create(api, TEAM, &tracked("again", "real", "true"));
    api.await_records(TEAM, 5);
}
