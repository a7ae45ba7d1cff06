//! A map task from its submission to its success, beside Flyte's real controllers. Each pod ends as soon as it is made.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use serde_json::json;
use testbed::{
    flyte::action,
    in_parallel,
    peer::{
        Setup, Stage, Task, executor, isolated,
        propeller::{self, Kind, SUCCEEDED, Workflow},
    },
    wait_for,
};

use crate::{
    load::{BINARY, LONG_PATIENCE, timed},
    rounds::{Median, in_turns},
};

const UNPROTECTED: Setup = Setup { has_podledger: false, has_finalizer: false };
const PEER: Setup = Setup { has_podledger: false, has_finalizer: true };

fn name(setup: Setup) -> &'static str {
    match setup {
        UNPROTECTED => "no protection",
        PEER => "Flyte's finalizer",
        Setup::PLAIN => "podledger in its place",
        Setup::BOTH => "podledger beside it",
    }
}

/// The seconds that `run` takes. Afterwards every pod must get its record.
fn time_run(stage: &Stage, size: usize, run: impl FnOnce()) -> f64 {
    let (is_over, server_cpu) = (AtomicBool::new(false), stage.bed.apiserver.cpu_seconds());
    let time = thread::scope(|scope| {
        scope.spawn(|| {
            let next =
                || Some(stage.kubelet.arrivals()).filter(|new| !new.is_empty() || is_over.load(Ordering::Relaxed));
            while !in_parallel(&wait_for("a pod is made", LONG_PATIENCE, next), Task::succeed).is_empty() {}
        });
        let time = timed(run);
        is_over.store(true, Ordering::Relaxed);
        time
    });
    let server_cpu = stage.bed.apiserver.cpu_seconds() - server_cpu;
    println!("  {:<24} {time:.1?}, API server {server_cpu:.1} s of CPU", name(stage.setup));
    if stage.has_podledger() {
        assert_eq!(stage.bed.api.await_records("", size).len(), size);
    }
    time.as_secs_f64()
}

fn compare<const N: usize>(title: &str, setups: [Setup; N], time: impl Fn(Setup) -> f64) {
    println!("{title}");
    let times = in_turns(&setups, |setup| time(*setup));
    let peer = &times[setups.iter().position(|setup| *setup == PEER).unwrap()];
    for (setup, own) in setups.into_iter().zip(&times) {
        let (seconds, speed) = (Median::of(own.iter().copied()), Median::of_ratios(peer, own));
        println!("{:<24} {seconds:.1} s, {speed} times the speed with Flyte's finalizer", name(setup));
    }
}

fn compare_map<const N: usize>(kind: Kind, size: usize, setups: [Setup; N]) {
    compare(&format!("{kind:?}, {size} subtasks"), setups, |setup| {
        let stage = &propeller::stage(setup, BINARY);
        time_run(stage, size, || {
            let workflow = Workflow::of(stage, "run", &kind.nodes("n0", size, &json!({})));
            assert_eq!(workflow.await_termination(LONG_PATIENCE), SUCCEEDED);
        })
    });
}

pub fn array_node() {
    isolated(&["array-node"], || compare_map(Kind::ArrayNode, 3000, Setup::ALL));
}

pub fn small_map() {
    isolated(&["small-map"], || compare_map(Kind::ArrayNode, 1000, [PEER, Setup::BOTH]));
}

pub fn legacy() {
    isolated(&["legacy"], || compare_map(Kind::Legacy, 3000, [UNPROTECTED, PEER, Setup::PLAIN]));
}

pub fn flyte2() {
    const SIZE: usize = 1000;
    let time = |setup| {
        let stage = &executor::stage(setup, BINARY);
        let unfinished =
            format!("{}?resourceVersion=0&labelSelector=!flyte.org/termination-status", action::actions("team"));
        let await_all = || {
            wait_for("every action has ended", LONG_PATIENCE, || {
                stage.bed.api.brief().list(&unfinished).is_empty().then_some(())
            });
        };
        // The first run shows that the executor has started.
        let _first = executor::submit(stage, "first", 0);
        wait_for("the executor works", LONG_PATIENCE, || stage.kubelet.take("first", 1))[0].succeed();
        await_all();
        time_run(stage, SIZE + 1, || {
            let root = executor::submit(stage, "run", 0);
            in_parallel(1..SIZE, |number| root.child(&format!("a{number}"), &executor::spec("run", 0)));
            await_all();
        })
    };
    isolated(&["flyte2"], || compare("Flyte 2, 1000 actions", Setup::ALL, time));
}
