//! A Flyte map task on a real control plane, without podledger and then with it.
//!
//! etcd, the API server, Helm and podledger are real. There is no kubelet and no propeller: the pods' statuses and
//! propeller's writes are scripted.

use std::{env, path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use testbed::{
    Bed, Cluster,
    flyte::{self, Kind, Run, Saved},
    in_parallel, items, merged,
    pod::{self, Pod},
    values, wait_until,
};

const NAMESPACE: &str = "ingest";
const SUBTASKS: u32 = 200;
const EXCEPTION: &str = "ValueError: shard 17 is empty";
const FLYTES: &str = "flyte/array";

/// `cargo run --example` builds no binary, so this asks for one in the same profile.
fn build_podledger() -> Result<PathBuf> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .args(["build", "--bin", "podledger", "--example", "demo"])
        .args((!cfg!(debug_assertions)).then_some("--release"));
    // Build scripts would see the variables that cargo set for this program as a change, and run again.
    for (name, _) in
        env::vars().filter(|(name, _)| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        cargo.env_remove(name);
    }
    ensure!(cargo.current_dir(testbed::repository()).status()?.success(), "podledger did not build");
    Ok(env::current_exe()?.ancestors().nth(2).context("the example is not under target/")?.join("podledger"))
}

fn launch(run: &Run, index: u32, node: &str) -> Pod {
    let pod = run.launch(index, &json!({"metadata": {"finalizers": [FLYTES]}, "spec": {"nodeName": node}}));
    pod.set_status(&pod::running()).clone()
}

/// Propeller drops its finalizer by writing back the pod that it has cached.
fn finalize(run: &Run, pod: &Pod, cached: Value) -> u16 {
    run.api.put(&pod.path, &merged(cached, &json!({"metadata": {"finalizers": null}}))).status
}

/// Provokes four faults, and prints what came of each.
fn provoke(bed: &Bed, name: &str, is_protected: bool) -> Result<()> {
    let run = Run::start(&bed.api, name, name, Kind::Legacy);
    let fate = |pod: &Pod| {
        if is_protected {
            pod.await_gone();
        }
        let outcome = || pod.record_in(&bed.api.records(name))["outcome"].as_str().map(str::to_owned);
        if pod.exists() {
            "stuck in Terminating".into()
        } else {
            format!("recorded as {}, and gone", outcome().unwrap_or_default())
        }
    };
    let [edited, collected, aborted] = [0, 1, 2].map(|index| launch(&run, index, pod::NODE));

    let cached = edited.get();
    edited.edit(&json!({"annotations": {"edited": "by another controller"}}));
    let status = finalize(&run, &edited, cached);
    println!(
        "  propeller writes back a stale pod     {}",
        if status == 200 { "200, with the other edit kept".into() } else { format!("{status} conflict") }
    );

    ensure!(finalize(&run, &collected, collected.set_status(&pod::exited(0)).get()) == 200);
    let is_kept = collected.delete().exists();
    println!(
        "  a success is deleted before its save  {}",
        if is_kept { "still readable until it is saved" } else { "lost: ResourceDeletedExternally" }
    );

    let lost = launch(&run, 3, "vanished");
    println!("  a spot node vanishes                  {}", fate(lost.delete()));
    run.abort();
    println!("  the workflow is aborted               {}", fate(aborted.delete().set_status(&pod::exited(137))));
    Ok(())
}

fn add_machine(bed: &Bed, name: &str, instance_type: &str, zone: &str) {
    pod::add_node(&bed.api, name);
    let labels = json!({"node.kubernetes.io/instance-type": instance_type, "topology.kubernetes.io/zone": zone});
    bed.api.merge(&format!("/api/v1/nodes/{name}"), &json!({"metadata": {"labels": labels}})).ok();
}

fn start_run(bed: &Bed, name: &str, minutes_ago: i64) -> Run {
    let run = Run::start(&bed.api, NAMESPACE, name, Kind::ArrayNode);
    let (labels, status) = (json!({"workflow-name": "ingest-wf"}), json!({"startedAt": pod::stamp(-60 * minutes_ago)}));
    bed.api.merge(&run.path, &json!({"metadata": {"labels": labels}, "status": status})).ok();
    run
}

/// A subtask with a GPU, which has run for half an hour.
fn launch_subtask(run: &Run, index: u32) -> Pod {
    let mut manifest = run.manifest(index, 0);
    manifest["metadata"]["finalizers"] = json!(["flyte.org/finalizer-k8s"]);
    manifest["spec"]["nodeName"] = json!(match index {
        24..32 => "spot-7",
        ..64 => "spot-3",
        _ => "spot-4",
    });
    manifest["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] = json!("1");
    let mut status = pod::running();
    status["containerStatuses"][0]["state"]["running"]["startedAt"] = pod::stamp(-1800).into();
    Pod::create(&run.api, NAMESPACE, &manifest).set_status(&status).clone()
}

fn exit(pod: &Pod, code: i32, reason: &str, seconds_ago: i64) {
    let times = json!({"startedAt": pod::stamp(-1800), "finishedAt": pod::stamp(-seconds_ago)});
    let mut status = pod::terminated(&merged(times, &json!({"exitCode": code, "reason": reason})));
    status["containerStatuses"][0]["state"]["running"] = Value::Null;
    pod.set_status(&status);
}

fn run_map_task(bed: &Bed) {
    let [spot_3, spot_4] = [("g5.xlarge", "us-east-1a"), ("g6.xlarge", "us-east-1b")];
    for (name, (instance_type, zone)) in [("spot-3", spot_3), ("spot-7", spot_3), ("spot-4", spot_4)] {
        add_machine(bed, name, instance_type, zone);
    }
    let yesterdays = start_run(bed, "f3k9", 24 * 60);
    yesterdays.set_status(&json!({"phase": 3, "stoppedAt": pod::stamp(-24 * 3600 + 14 * 60)}));

    let run = start_run(bed, "a8m2", 31);
    let pods = in_parallel(0..SUBTASKS, |index| launch_subtask(&run, index));
    let saved = in_parallel(pods.iter().zip(0_i64..), |(pod, index)| {
        // flytekit catches an exception, leaves it in a file for propeller, and exits 0.
        let (code, reason, seconds_ago, saved) = match index {
            17 => (0, "Completed", 1300, Saved::Failed),
            42 => (137, "OOMKilled", 1250, Saved::Failed),
            24..32 | 160.. => return Saved::Running,
            99 => (0, "Completed", 30, Saved::Succeeded),
            _ => (0, "Completed", 1200 - index % 20 * 5, Saved::Succeeded),
        };
        exit(pod, code, reason, seconds_ago);
        saved
    });
    let error = json!({"message": format!("[17]: [1/1] currentAttempt done. Last Error: USER::{EXCEPTION}\n")});
    let node = merged(flyte::node_status(run.kind, &saved), &json!({"arrayNodeStatus": {"executionError": error}}));
    run.set_status(&json!({"nodeStatus": {flyte::STEP: node}}));
    bed.api.delete("/api/v1/nodes/spot-7").ok();
    in_parallel(&pods[24..32], |pod| pod.delete());
    bed.api.await_records(NAMESPACE, 160);

    run.set_status(&json!({"phase": 4}));
    in_parallel(&pods[160..], |pod| exit(pod.delete_within(30), 241, "Error", 0));
    run.set_status(&json!({"phase": 5, "error": error, "stoppedAt": pod::stamp(0)}));
    in_parallel(pods.iter().filter(|pod| pod.exists()), Pod::delete);
    bed.api.await_no_pods(NAMESPACE);
    for run in [yesterdays, run, run_again(bed)] {
        run.abort();
        wait_until("the run's result is stored", || {
            let pages = bed.api.list(&format!("/apis/podledger.io/v1alpha1/namespaces/{NAMESPACE}/podledgers"));
            pages.iter().flat_map(|page| items(&page["status"]["runs"])).any(|result| result["uid"] == run.uid)
        });
    }
}

/// One subtask is evicted, handles SIGTERM and exits 0, which propeller counts as done.
fn run_again(bed: &Bed) -> Run {
    let run = start_run(bed, "c7x1", 1);
    let pods = in_parallel(0..10, |index| launch(&run, index, "spot-3"));
    let eviction = json!({"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI", "lastTransitionTime": pod::stamp(-9)});
    let disrupted = json!({"conditions": [eviction]});
    pods[4].set_status(&disrupted).delete_within(30);
    let stopped = pod::terminated(&json!({"exitCode": 0, "reason": "Completed", "finishedAt": pod::stamp(0)}));
    for (index, pod) in pods.iter().enumerate() {
        pod.set_status(&if index == 4 { merged(stopped.clone(), &disrupted) } else { pod::exited(0) }).delete();
    }
    run.save(&[Saved::Succeeded; 10]);
    run.set_status(&json!({"phase": 3, "stoppedAt": pod::stamp(0)}));
    bed.api.await_no_pods(NAMESPACE);
    run
}

fn main() -> Result<()> {
    let binary = build_podledger()?;
    println!("Starting etcd and kube-apiserver on loopback.");
    let bed = Bed::new(Cluster::start(), binary);
    flyte::install(&bed);
    pod::add_node(&bed.api, pod::NODE);
    println!("\nWithout podledger:");
    provoke(&bed, "before", false)?;

    bed.install(&values());
    let _server = bed.serve();
    println!("\nWith podledger:");
    provoke(&bed, "after", true)?;

    println!(
        "\nA map task of {SUBTASKS} subtasks: an exception that exits 0, an OOM kill and a lost spot node. Then a second run."
    );
    run_map_task(&bed);
    for command in [
        "status",
        "status a8m2",
        "explain a8m2-n2-0-n17-0",
        "outcomes a8m2 --latest --outcome failed",
        "status c7x1",
        "report --by instance-type",
    ] {
        println!(
            "\n$ podledger {command} -n {NAMESPACE}\n{}",
            bed.podledger(&format!("{command} -n {NAMESPACE}")).success().trim_end()
        );
    }
    let (records, left) =
        (bed.api.records(NAMESPACE).len(), bed.api.count(&format!("/api/v1/namespaces/{NAMESPACE}/pods")));
    println!("\n{records} records written, {left} pods left.");
    Ok(())
}
