//! Full ledgers: what they cost the server, and how fast the client reads them.

use std::{
    fs::{self, File},
    process::Stdio,
};

use serde_json::{Value, json};
use testbed::{
    Bed, in_parallel,
    pod::{self, Pod},
    tools, wait_for,
};

use crate::{
    footprint::cold_start,
    load::{self, LEDGERS, LONG_PATIENCE, timed},
    rounds::{Median, in_turns},
};

const PAGE_RECORDS: usize = 64;
/// The runs end at even steps over these six days.
const HISTORY_SECONDS: usize = 6 * 86_400;

/// Flyte hashes a long name, which then says nothing of the pod's run.
fn pod_name(run: usize, index: usize) -> String {
    format!("f{run:05}x{index:05}-n2-0")
}

/// `run0` is the newest.
fn fill(bed: &Bed, runs: usize, records: usize) {
    let pages = (0..runs).rev().flat_map(|run| (0..records.div_ceil(PAGE_RECORDS)).map(move |number| (run, number)));
    in_parallel(pages, |(run, number)| {
        let (name, end) = (format!("run{run}"), -i64::try_from(600 + run * HISTORY_SECONDS / runs).unwrap());
        let record = |index: usize| {
            let (outcome, machine) = (if index % 97 == 96 { "Failed" } else { "Succeeded" }, fastrand::usize(..500));
            json!({
                "pod": pod_name(run, index), "uid": format!("{:032x}", fastrand::u128(..)), "index": index, "outcome": outcome,
                "node": format!("spot-{machine}"), "instanceType": format!("g5.{}xlarge", 2 << (machine % 3)),
                "startedAt": pod::stamp(end - fastrand::i64(60..900)), "finishedAt": pod::stamp(end - fastrand::i64(0..59)),
            })
        };
        let records: Vec<Value> = (number * PAGE_RECORDS..records).take(PAGE_RECORDS).map(record).collect();
        let shared = json!({
            "engine": "flyte", "run": name, "workflow": format!("flow{}", run % 5), "step": "n2", "task": "parse", "attempt": 0,
            "reason": "Completed", "rule": "exit", "exitCode": 0, "container": "main", "restarts": 0, "image": "team/app:0123456789abcdef",
            "cpu": 4, "memoryRequest": 1_u64 << 35, "memoryLimit": 1_u64 << 35, "zone": "us-west-2a", "recordedAt": pod::stamp(end),
            "ownerUid": format!("00000000-0000-4000-8000-{run:012}"), "ownerIsRun": true,
        });
        let status = json!({"shared": shared, "records": records});
        let annotations = json!({"podledger.io/bytes": status.to_string().len().to_string(), "podledger.io/written": pod::stamp(end)});
        let metadata = json!({"name": format!("{name}-{number}"), "labels": {"podledger.io/run": name}, "annotations": annotations, "managedFields": [{}]});
        let page =
            json!({"apiVersion": "podledger.io/v1alpha1", "kind": "PodLedger", "metadata": metadata, "status": status});
        bed.api.brief().post("/apis/podledger.io/v1alpha1/namespaces/team/podledgers", &page).ok();
    });
}

/// Its seconds and MiB. The peak is read until the process ends, so it can miss the last few milliseconds.
fn time_command(bed: &Bed, line: &str) -> (f64, u64) {
    let (program, arguments) = line.split_once(' ').unwrap();
    let mut command = bed.command(&if program == "podledger" { bed.binary.clone() } else { tools::program(program) });
    command
        .args(arguments.split(' '))
        .stderr(Stdio::null())
        .stdout(File::create(bed.sandbox.directory.join("output")).unwrap());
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
    (time.as_secs_f64(), peak_kib / 1024)
}

fn time_commands(runs: usize, records: usize) {
    let (bed, mut server) = load::installed(&json!({"ledger": {"maxSize": "128Mi"}}));
    bed.api.namespace("team");
    server.process.stop();
    fill(&bed, runs, records);
    cold_start(&format!("{runs} runs of {records} records"), &bed, &mut server, "running", 0);
    let is_write = |it: &str| it.contains("resource=\"podledgers\"") && it.contains("verb=\"PUT\"");
    let large_runs = if records > PAGE_RECORDS { runs } else { 0 };
    let summarized = timed(|| {
        let count = || load::requests(&bed.api, is_write);
        wait_for("each large run has a summary", LONG_PATIENCE, || (count() >= large_runs as f64).then_some(()));
    });
    let (stored, peak) = (server.count("podledger_ledger_bytes") >> 20, server.process.peak_mib());
    println!("{stored} MiB of ledgers, summarized in {summarized:.1?} with {peak:.0} MiB at the peak");
    server.process.stop();

    let recent_pod = pod_name(runs / 500, records - 1);
    let commands = [
        &format!("kubectl get --raw {LEDGERS}"),
        "podledger outcomes",
        "podledger outcomes -o json",
        "podledger outcomes --since 1h",
        "podledger outcomes run7",
        "podledger report",
        "podledger report --since 1d",
        "podledger status",
        "podledger status run7",
        "podledger status flow2",
        &format!("podledger explain {recent_pod}"),
        "podledger release stuck",
        "podledger doctor --only=stuck",
    ];
    let results = in_turns(&commands, |command| {
        if command.contains("release") {
            load::end(&Pod::create(&bed.api, "team", &pod::protected("stuck", "stuck")));
        }
        time_command(&bed, &format!("{command} -n team"))
    });
    for (command, rounds) in commands.iter().zip(results) {
        let peak = rounds.iter().map(|(_, peak)| *peak).max().unwrap();
        println!("{command:<60} {} s, {peak} MiB", Median::of(rounds.iter().map(|(seconds, _)| *seconds)));
    }
}

pub fn large_runs() {
    time_commands(20, 15_000);
}

pub fn small_runs() {
    time_commands(20_000, 3);
}
