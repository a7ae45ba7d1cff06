//! Full ledgers: what they cost the server, and how fast the client reads them.

use std::fs::{self, File};

use serde_json::{Value, json};
use testbed::{Bed, in_parallel, pod, values};

use crate::{
    footprint::cold_start,
    load::{self, LEDGERS, Shape, timed},
};

const RUNS: usize = 20;
const RECORDS_PER_RUN: usize = 5000;

fn fill(bed: &Bed) {
    bed.api.namespace("team");
    let pages =
        (0..RUNS).flat_map(|run| (0..RECORDS_PER_RUN.div_ceil(64)).map(move |number| (format!("run{run}"), number)));
    in_parallel(pages, |(run, number)| {
        let record = |index: usize| {
            let outcome = if index.is_multiple_of(97) { "Failed" } else { "Succeeded" };
            json!({
                "pod": format!("{run}-n2-0-{index}"), "uid": format!("{:032x}", fastrand::u128(..)), "index": index, "outcome": outcome,
                "node": format!("spot-{}", index % 500), "startedAt": pod::stamp(-fastrand::i64(60..900)), "finishedAt": pod::stamp(-fastrand::i64(0..59)),
                "message": format!("{index} {}", "a line of the log. ".repeat(23)),
            })
        };
        let records: Vec<Value> = (number * 64..RECORDS_PER_RUN.min(number * 64 + 64)).map(record).collect();
        let shared = json!({"engine": "flyte", "run": run, "step": "n2", "attempt": 0, "reason": "Completed", "exitCode": 0, "recordedAt": pod::stamp(0)});
        let status = json!({"shared": shared, "records": records});
        let metadata = json!({"name": format!("{run}-{number}"), "labels": {"podledger.io/run": run}, "annotations": {"podledger.io/bytes": status.to_string().len().to_string()}});
        let page =
            json!({"apiVersion": "podledger.io/v1alpha1", "kind": "PodLedger", "metadata": metadata, "status": status});
        bed.api.brief().post("/apis/podledger.io/v1alpha1/namespaces/team/podledgers", &page).ok();
    });
}

/// The peak is read until the process ends, so it can miss the last few milliseconds.
fn time_command(bed: &Bed, arguments: &str) {
    let mut command = bed.command(&bed.binary);
    command.args(arguments.split(' ')).stdout(File::create(bed.sandbox.directory.join("output")).unwrap());
    let mut peak_kib = 0_u64;
    let time = timed(|| {
        let mut child = command.spawn().unwrap();
        while child.try_wait().unwrap().is_none() {
            let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
            let peak =
                status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok());
            peak_kib = peak.unwrap_or(peak_kib);
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        assert!(child.wait().unwrap().success(), "{arguments}");
    });
    println!("podledger {arguments:<42} {time:>9.2?}, {} MiB", peak_kib / 1024);
}

pub fn run() {
    let (bed, mut server) = load::installed(&values());
    Shape::of(5000).launch(&bed.api);
    (0..3).for_each(|_| cold_start("5,000 pods, no ledgers", &bed, &mut server, "running", 5000));
    fill(&bed);
    (0..3).for_each(|_| cold_start("5,000 pods, full ledgers", &bed, &mut server, "running", 5000));
    println!("{} records in {} MiB", RUNS * RECORDS_PER_RUN, server.count("podledger_ledger_bytes") >> 20);

    let raw = timed(|| bed.run("kubectl", &["get", "--raw", LEDGERS]).success());
    println!("the API server hands them over in {raw:.2?}");
    for command in [
        "outcomes",
        "outcomes -o wide",
        "outcomes -o json",
        "outcomes -o csv",
        "outcomes --run run7",
        "status run7",
        "status",
        "explain run7-n2-0-4000",
    ] {
        time_command(&bed, &format!("{command} -n team"));
    }
    for command in
        ["status a8m2k9x4q7w1z5v00000 -n team-0", "doctor --only=webhook,policy,stuck", "release --all -A --yes"]
    {
        time_command(&bed, command);
    }
}
