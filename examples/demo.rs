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
    in_parallel, merged,
    pod::{self, Pod},
    values,
};

const NAMESPACE: &str = "ingest";
const SUBTASKS: u32 = 200;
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

fn run_map_task(bed: &Bed) {
    let run = Run::start(&bed.api, NAMESPACE, "a8m2", Kind::Legacy);
    pod::add_node(&bed.api, "spot-7");
    let pods = in_parallel(0..SUBTASKS, |index| {
        launch(&run, index, if (24..32).contains(&index) { "spot-7" } else { pod::NODE })
    });
    let saved = in_parallel(pods.iter().zip(0_i64..), |(pod, index)| {
        let (exit, saved) = match index {
            17 => (
                json!({"exitCode": 1, "reason": "Error", "message": "ValueError: shard 17 is empty", "finishedAt": pod::stamp(-40)}),
                Saved::Failed,
            ),
            42 => (json!({"exitCode": 137, "reason": "OOMKilled"}), Saved::Failed),
            24..32 | 160.. => return Saved::Running,
            _ => (
                json!({"exitCode": 0, "reason": "Completed", "startedAt": pod::stamp(if index == 99 { -400 } else { -50 - index % 20 })}),
                Saved::Succeeded,
            ),
        };
        pod.set_status(&pod::terminated(&exit));
        saved
    });
    run.save(&saved);
    bed.api.delete("/api/v1/nodes/spot-7").ok();
    in_parallel(&pods[24..32], |pod| pod.delete().await_gone());

    run.abort();
    in_parallel(&pods[160..], |pod| pod.delete_within(30).set_status(&pod::exited(143)));
    in_parallel(pods.iter().filter(|pod| pod.exists()), Pod::delete);
    bed.api.await_no_pods(NAMESPACE);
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

    println!("\nA map task of {SUBTASKS} subtasks: a failure, an OOM kill, a lost spot node, then an abort.");
    run_map_task(&bed);
    for command in ["status a8m2", "outcomes --run a8m2 --outcome failed,preempted", "explain a8m2-n2-0-27"] {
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
