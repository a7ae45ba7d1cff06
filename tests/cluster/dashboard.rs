//! The dashboard's panels about machines, on a real Prometheus.

use serde_json::{Value, json};
use testbed::{
    merged,
    pod::{self, Pod},
    values, wait_until,
};

use crate::{TEAM, installed, kubelet::prometheus::Prometheus};

#[test]
fn only_pods_that_were_lost_with_their_machine_count_against_its_type_and_zone() {
    let bed = installed(&values());
    for (node, zone) in [("flaky", "a"), ("steady", "b")] {
        let labels = json!({"node.kubernetes.io/instance-type": node, "topology.kubernetes.io/zone": zone});
        bed.api.post("/api/v1/nodes", &json!({"metadata": {"name": node, "labels": labels}})).ok();
    }
    let server = bed.serve();
    let prometheus = Prometheus::start(&bed, &[server.metrics.to_string()]);
    // Each asks for 4 cores and a GPU, and runs for an hour.
    let end = |name: &str, node: &str, cause: &Value| {
        let container =
            json!({"name": "main", "image": "app", "resources": {"limits": {"cpu": "4", "nvidia.com/gpu": "1"}}});
        let manifest =
            merged(pod::opted_in(name, "run"), &json!({"spec": {"nodeName": node, "containers": [container]}}));
        let (code, now) = (if cause["reason"].is_null() { 0 } else { 137 }, jiff::Timestamp::now());
        let times = [now - jiff::SignedDuration::from_hours(1), now].map(|time| format!("{time:.0}"));
        let exit = pod::terminated(&json!({"exitCode": code, "startedAt": times[0], "finishedAt": times[1]}));
        Pod::create(&bed.api, TEAM, &manifest).set_status(&merged(exit, cause));
    };
    let await_scrape = |pods: &str| {
        wait_until("they are scraped", || {
            prometheus.value("sum(podledger_machine_pods_total)").as_deref() == Some(pods)
        });
    };
    // `increase` counts only what comes after a series' first sample.
    for node in ["flaky", "steady"] {
        end(&format!("first-{node}"), node, &json!({}));
    }
    await_scrape("2");
    end("shut-down", "flaky", &json!({"reason": "Terminated"}));
    end("overdue", "flaky", &json!({"reason": "DeadlineExceeded"}));
    end("greedy", "steady", &json!({"reason": "Evicted", "message": "The node was low on resource: memory."}));
    end("outranked", "steady", &json!({"reason": "Preempting"}));
    await_scrape("6");

    // `increase` also stretches a short series, so each figure is checked within a factor of 3.
    for (title, label, expected) in [
        ("Preemption rate by instance type", "instance_type", [0.5, 0.0]),
        ("Preemption rate by zone", "zone", [0.5, 0.0]),
        ("CPU hours lost by instance type", "instance_type", [4.0, 0.0]),
        ("GPU hours lost by instance type", "instance_type", [1.0, 0.0]),
        ("CPU hours used by instance type", "instance_type", [8.0, 8.0]),
        ("GPU hours used by instance type", "instance_type", [2.0, 2.0]),
    ] {
        let shown = prometheus.panel(title, label);
        let is_near = |(shown, expected): (&f64, f64)| (expected / 2.0..=expected * 3.0).contains(shown);
        assert!(shown.len() == 2 && shown.values().zip(expected).all(is_near), "{title}: {shown:?}");
    }
    for (series, expected) in [("cpu", "86400"), ("gpu", "21600"), ("lost_cpu", "14400"), ("lost_gpu", "3600")] {
        assert_eq!(prometheus.value(&format!("sum(podledger_machine_{series}_seconds_total)")).unwrap(), expected);
    }
    prometheus.assert_every_query_finds_data();
}
