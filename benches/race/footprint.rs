//! Memory and CPU with much to keep track of.

use std::{thread, time::Duration};

use serde_json::json;
use testbed::{
    Bed, Server,
    flyte::{
        Kind, Run, Saved,
        action::{self, Action},
    },
    in_parallel, pod, values, wait_for,
};

use crate::load::{self, LONG_PATIENCE, Shape, await_empty, end, timed};

/// Starts the server anew, and reports until it knows all of its pods.
pub fn cold_start(name: &str, bed: &Bed, server: &mut Server, state: &str, count: usize) {
    server.process.stop();
    let mut ready = Duration::ZERO;
    let listed = timed(|| {
        server.restart(&bed.sandbox);
        ready = timed(|| server.await_ready());
        let metric = format!("podledger_pods{{state=\"{state}\"}}");
        wait_for("every pod is known", LONG_PATIENCE, || (server.metric(&metric) >= count as f64).then_some(()));
    });
    // Its first survey of the ledgers belongs to the start.
    server.await_metric("podledger_ledger_history_seconds", 1);
    println!(
        "{name}: ready after {ready:.2?}, all pods known after {listed:.2?}, {:.1} MiB at the peak",
        server.process.peak_mib()
    );
}

pub fn live_pods() {
    const IDLE: Duration = Duration::from_mins(1);
    let (bed, mut server) = load::installed(&values());
    cold_start("no pods", &bed, &mut server, "running", 0);
    bed.await_admission();
    in_parallel(Shape { runs: 10, ..Shape::of(50_000) }.launch(&bed.api), |pod| {
        drop(pod.set_status(&pod::running()).clone());
    });
    println!("50,000 live pods, watched as they came: {:.1} MiB at the peak", server.process.peak_mib());
    cold_start("50,000 live pods", &bed, &mut server, "running", 50_000);
    let cpu = server.process.cpu_seconds();
    thread::sleep(IDLE);
    println!("idle: {:.3}% of a core", 100.0 * (server.process.cpu_seconds() - cpu) / IDLE.as_secs_f64());
}

pub fn workflows() {
    let (bed, mut server) = load::installed(&values());
    // Half of the bulk is in the status, which podledger has to parse.
    let nodes: serde_json::Map<_, _> =
        (0..2000).map(|number| (format!("other-{number}"), json!({"phase": 5, "message": "m".repeat(220)}))).collect();
    let bulk = json!({"spec": {"tasks": "t".repeat(500_000)}, "status": {"nodeStatus": nodes}});
    let runs = in_parallel(0..500, |number| {
        let run = Run::start(&bed.api, "team", &format!("run-{number}"), Kind::Legacy);
        end(&run.launch(0, &json!({})));
        bed.api.brief().merge(&run.path, &bulk).ok();
        run
    });
    cold_start("500 workflows of 1 MB, each with a held pod", &bed, &mut server, "held", 500);
    let cpu = server.process.cpu_seconds();
    in_parallel(&runs, |run| run.save(&[Saved::Succeeded]));
    await_empty(&bed.api);
    let each = 1000.0 * (server.process.cpu_seconds() - cpu) / 500.0;
    println!("after a change to each: {:.1} MiB at the peak, {each:.1} ms CPU per change", server.process.peak_mib());
}

/// One Flyte 2 run whose every action has a finished pod that the executor has yet to read.
pub fn actions() {
    const ACTIONS: usize = 20_000;
    let (bed, mut server) = load::installed(&values());
    action::install(&bed);
    bed.api.namespace("team");
    cold_start("no actions", &bed, &mut server, "held", 0);
    bed.await_admission();
    let root = Action::root(&bed.api, "team", "rl7kq2x9fv4mz8bn5tcw", &json!({}));
    in_parallel(0..ACTIONS, |number| {
        let action = root.child(&format!("{number:025}"), &json!({}));
        action.launch(0, &[]).set_status(&pod::exited(0));
    });
    server.await_pods("held", ACTIONS.try_into().unwrap());
    let reads =
        || load::requests(&bed.api, |it| it.contains("resource=\"taskactions\"") && it.contains("verb=\"GET\""));
    let watched = reads();
    println!("20,000 actions, watched as they came: {:.1} MiB at the peak, {watched} reads", server.process.peak_mib());
    cold_start("20,000 actions, each with a held pod", &bed, &mut server, "held", ACTIONS);
    println!("that start read {} of the {} actions, which include the root", reads() - watched, ACTIONS + 1);
}
