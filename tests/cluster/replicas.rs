//! Two replicas: both admit, one runs the janitor.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use testbed::{
    Server,
    balancer::Balancer,
    pod::{self, Pod},
    values, wait_until,
};

use crate::{
    TEAM, installed,
    ledger::{finish_and_delete, start_pods},
};

#[test]
fn a_rolling_upgrade_under_load_misses_no_pod_and_counts_none_twice() {
    let bed = installed(&values());
    let balancer = Balancer::start(bed.webhook);
    let start = || {
        let replica = bed.launch(&bed.api.url, bed.sandbox.address());
        replica.await_ready();
        replica
    };
    let route =
        |replicas: &[Server]| balancer.route_to(&replicas.iter().map(|replica| replica.webhook).collect::<Vec<_>>());
    let mut replicas = vec![start(), start()];
    route(&replicas);
    bed.await_admission();

    let is_done = AtomicBool::new(false);
    let mut logged = 0;
    let pods = thread::scope(|scope| {
        let load = scope.spawn(|| {
            let names =
                (0..2000).take_while(|_| !is_done.load(Ordering::Relaxed)).map(|number| format!("pod-{number}"));
            let live = |name: String| {
                let created = bed.api.post("/api/v1/namespaces/team/pods", &pod::opted_in(&name, "run")).ok();
                assert!(pod::is_protected(&created), "{name} missed the webhook");
                Pod::of(&bed.api, &created).set_status(&pod::exited(0)).delete().clone()
            };
            names.map(live).collect::<Vec<_>>()
        });
        for _ in 0..2 {
            replicas.push(start());
            let mut old = replicas.remove(0);
            route(&replicas);
            assert!(old.process.stop().success());
            logged += old.logged_records().iter().filter(|line| line["note"].is_null()).count();
            wait_until("one replica leads", || {
                replicas.iter().map(|it| it.count("podledger_leader")).sum::<i64>() == 1
            });
        }
        is_done.store(true, Ordering::Relaxed);
        load.join().unwrap()
    });
    bed.api.await_no_pods(TEAM);
    let records = bed.api.records(TEAM);
    assert!(pods.iter().all(|pod| pod.record_in(&records)["outcome"] == "Succeeded"));
    let counted: i64 = replicas.iter().map(|replica| replica.count("podledger_outcomes_total")).sum();
    assert_eq!(logged + usize::try_from(counted).unwrap(), pods.len());

    let leader = replicas.iter().position(|replica| replica.count("podledger_leader") == 1).unwrap();
    drop(replicas.remove(leader));
    route(&replicas);
    finish_and_delete(&start_pods(&bed, TEAM, "after-the-kill", 5));
    replicas[0].await_leader();
    bed.api.await_no_pods(TEAM);

    let lease = "/apis/coordination.k8s.io/v1/namespaces/podledger/leases/podledger";
    bed.api.delete(lease).ok();
    wait_until("a deleted Lease is made again", || bed.api.get(lease).body["spec"]["holderIdentity"].is_string());
}
