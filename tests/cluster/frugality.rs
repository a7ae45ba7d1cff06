//! What is left unread or put off, so that large ledgers and large runs cost little.

use std::time::Duration;

use serde_json::{Value, json};
use testbed::{
    Bed,
    flyte::{Kind, Run, Saved},
    in_parallel, output,
    pod::{self, Pod},
    proxy::{Fate, Proxy},
    text, wait_until,
};

use crate::{TEAM, assert_fields, installed, ledger::LEDGERS};

const DAY: i64 = 86_400;

/// The client's answer, and how many of the pages whose names start so it asked for. A list of all counts as one.
fn ask(bed: &Bed, arguments: &str, start: &str) -> (Value, usize) {
    let proxy = Proxy::start(bed);
    let answer = output(&mut bed.client(&proxy.url, &format!("{arguments} -n team -o json"))).json();
    let is_read = |path: &str| path.contains(&format!("/podledgers/{start}")) || path.contains("/podledgers?limit=50");
    (answer, proxy.arrivals(|_, path| is_read(path)).len())
}

/// A page with one pod that ended so many seconds ago.
fn put_page(bed: &Bed, run: &str, number: u32, pod: &str, age: i64) {
    let (uid, time) = (format!("{:032x}", fastrand::u128(..)), pod::stamp(-age));
    let record = json!({
        "pod": pod, "uid": uid, "run": run, "workflow": format!("of-{run}"), "engine": "generic", "outcome": "Failed", "reason": "Error", "recordedAt": time,
    });
    let metadata = json!({
        "name": format!("{run}-{number}"), "labels": {"podledger.io/run": run}, "annotations": {"podledger.io/written": time},
    });
    let status = json!({"records": [record]});
    let page =
        json!({"apiVersion": "podledger.io/v1alpha1", "kind": "PodLedger", "metadata": metadata, "status": status});
    bed.api.post(LEDGERS, &page).ok();
}

#[test]
fn questions_about_recent_pods_leave_old_pages_unread_and_a_slow_one_shows_progress() {
    let bed = installed(&json!({}));
    in_parallel(0..3, |number| put_page(&bed, "old", number, &format!("early{number}"), 3 * DAY));
    put_page(&bed, "old", 3, "late", 60);
    in_parallel(0..70, |number| put_page(&bed, &format!("run{number}"), 0, &format!("pod{number}"), DAY / 2));
    wait_until("the cache has every page", || bed.api.list(&format!("{LEDGERS}?resourceVersion=0")).len() == 74);

    let (records, reads) = ask(&bed, "outcomes --since 1h", "run");
    assert_eq!((testbed::items(&records).len(), &records[0]["pod"], reads), (1, &json!("late"), 0));
    let (rows, reads) = ask(&bed, "report --since 1d", "old-0");
    assert_eq!((&rows[0]["pods"], reads), (&json!(71), 0));
    // The pages that were left out are neither missing nor the end of history.
    let report = bed.podledger("report --since 1d -n team");
    assert!(report.stderr.is_empty() && !report.success().contains("reach back"));
    assert!(bed.podledger("report --since 5d -n team").success().contains("reach back"));

    let (explanation, reads) = ask(&bed, "explain late", "old-0");
    assert_eq!((&explanation["ending"]["run"], reads), (&json!("old"), 0));
    assert_eq!(ask(&bed, "explain early0", "").0["ending"]["run"], "old");

    // The latest runs are searched first for a workflow's, and then the rest.
    assert_eq!(ask(&bed, "status --workflow of-old --limit 1", "run").0[0]["run"], "old");
    put_page(&bed, "oldest", 0, "first", 4 * DAY);
    wait_until("the oldest run is found", || {
        ask(&bed, "status --workflow of-oldest --limit 1", "").0[0]["run"] == "oldest"
    });

    let proxy = Proxy::start(&bed);
    proxy.inflict(Fate::Delay(Duration::from_secs(2)), |_, path| path.contains("/podledgers?resourceVersion"));
    let mut piped = bed.client(&proxy.url, "outcomes --since 1h -n team");
    let mut terminal = bed.sandbox.command("script");
    terminal.envs(piped.get_envs().filter_map(|(key, value)| Some((key, value?)))).env("TERM", "xterm");
    terminal.args(["-qec", &format!("{} outcomes --since 1h -n team", bed.binary.display()), "/dev/null"]);
    let shown = output(&mut terminal).success();
    assert!(shown.rfind("Reading the cluster").is_some_and(|at| Some(at) < shown.find("late")), "{shown:?}");
    assert_eq!(output(&mut piped).stderr, "");
}

#[test]
fn a_wave_of_releases_yields_to_its_engine_and_the_run_is_then_listed_from_its_summary() {
    const SIZE: u32 = 200;
    let bed = installed(&json!({"ledger": {"pruneInterval": "1s", "pageRecords": 16}}));
    let server = bed.serve();
    let run = Run::start(&bed.api, TEAM, "wave", Kind::ArrayNode);
    let pods = in_parallel(0..SIZE, |index| {
        run.launch(index, &json!({})).set_status(&pod::exited(i32::from(index == 7))).clone()
    });
    server.await_pods("held", SIZE.into());
    let mut saved = vec![Saved::Succeeded; SIZE as usize];
    saved[7] = Saved::Failed;
    run.save(&saved);
    let keep_busy = || run.set_status(&json!({"message": fastrand::u64(..).to_string()}));
    let mut left = Vec::new();
    wait_until("all are recorded, and the releases have paused", || {
        keep_busy();
        left.push(server.count("podledger_pods{state=\"releasing\"}"));
        let has_paused = left.len() > 10 && left.iter().rev().take(10).all(|count| Some(count) == left.last());
        has_paused && left.last() > Some(&0) && bed.api.records(TEAM).len() == pods.len()
    });
    // The release that deletes a pod skips field tracking, and one that leaves the pod must not.
    pods.iter().find(|pod| pod::is_protected(&pod.get())).unwrap().delete().await_gone();
    server.await_pods("releasing", 0);
    let kept = pods.iter().find(|pod| pod.exists()).unwrap().get();
    assert!(!pod::is_protected(&kept) && kept["metadata"]["managedFields"].to_string().contains("kubelet"), "{kept}");

    let records = bed.api.records(TEAM);
    let await_summary = |expected: &Value| {
        wait_until("the list of runs reads no page", || {
            let (lines, reads) = ask(&bed, "status --limit 1", "");
            assert_fields(&lines[0], expected);
            reads == 0
        });
    };
    await_summary(&json!({"run": "wave", "workflow": "ingest-wf", "succeeded": SIZE - 1, "failed": 1, "live": 0}));
    assert_eq!(bed.api.records(TEAM), records);

    // A later attempt takes the place of the failure at once, and then in the summary too.
    Pod::create(&run.api, TEAM, &run.manifest(7, 1)).set_status(&pod::exited(0));
    run.set_status(&json!({"phase": 3}));
    bed.api.await_records(TEAM, pods.len() + 1);
    await_summary(&json!({"result": "Succeeded", "succeeded": SIZE, "failed": 0}));
    let first = &bed.api.list(LEDGERS)[0];
    bed.api.delete(&format!("{LEDGERS}/{}", text(&first["metadata"]["name"]))).ok();
    let remaining = bed.api.records(TEAM).iter().filter(|record| record["outcome"] == "Succeeded").count();
    wait_until("the list counts what is left", || ask(&bed, "status", "").0[0]["succeeded"] == remaining);
    assert!(bed.podledger("status -n team").stderr.contains("partial"));
}
