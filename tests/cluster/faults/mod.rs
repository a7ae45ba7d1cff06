//! Pods go through mixed endings while things break, and an observer then checks the API server's own history.

mod breakage;
mod observer;
mod workload;

use std::{
    env, thread,
    time::{Duration, Instant},
};

use serde_json::Value;
use strum::VariantArray;
use testbed::{Cluster, proxy::Fate, values, wait_for};

use self::{
    breakage::{Fault, Rig},
    observer::Observer,
    workload::Workload,
};
use crate::furnished;

/// A node's pods get 30 s past their grace period, and a silent connection is given up after 19 s.
const DRAIN_PATIENCE: Duration = Duration::from_mins(3);

fn rig(seed: u64) -> Rig {
    // The observer replays every revision at the end.
    let bed = furnished(Cluster::start_with(&["--etcd-compaction-interval=0"]));
    bed.install(&values());
    Rig::start(bed, seed)
}

/// Each round starts its faults, ends `pods` pods under them, and repairs them. Returns the rules that were broken.
fn run(mut rig: Rig, rounds: &[Vec<Fault>], pods: usize, seed: u64) -> Vec<String> {
    let observer = Observer::begin(&rig.bed);
    let mut workload = Workload::new(&rig.bed, seed);
    let mut slowest = Duration::ZERO;
    for faults in rounds {
        let round = workload.start_round(pods);
        rig.await_seen(&round);
        for fault in faults {
            rig.begin(*fault);
        }
        thread::scope(|scope| {
            let ending = scope.spawn(|| round.end());
            rig.torment(faults, || ending.is_finished());
        });
        for fault in faults.iter().rev() {
            rig.repair(*fault);
        }
        let (repaired, left) = (Instant::now(), round.unreleased());
        let resumed = wait_for(&format!("work resumes after {faults:?}"), DRAIN_PATIENCE, || {
            (left == 0 || round.unreleased() < left).then(|| repaired.elapsed())
        });
        wait_for(&format!("no pod is stranded after {faults:?}"), DRAIN_PATIENCE, || {
            (round.unreleased() == 0).then_some(())
        });
        println!(
            "{faults:?}: {left} pods waited; resumed after {resumed:.1?}, drained after {:.1?}",
            repaired.elapsed()
        );
        slowest = slowest.max(resumed);
        workload.finish_round(round);
    }
    println!("seed {seed}: {} pods; work resumed within {slowest:.1?}", workload.lives.len());
    observer.check(&mut rig.stop(&workload), &workload.lives)
}

fn seed() -> u64 {
    env::var("FAULT_SEED").map_or(1, |seed| seed.trim().parse().expect("FAULT_SEED is a number"))
}

/// Every fault once, in seeded groups of `size`.
fn groups(size: usize, seed: u64) -> Vec<Vec<Fault>> {
    let mut faults = Fault::VARIANTS.to_vec();
    fastrand::Rng::with_seed(seed).shuffle(&mut faults);
    faults.chunks(size).map(Into::into).collect()
}

#[test]
fn short_run() {
    assert_eq!(run(rig(seed()), &groups(4, seed()), 120, seed()), [""; 0]);
}

#[test]
#[ignore = "takes about ten minutes"]
fn long_run() {
    let rounds = [groups(1, seed()), groups(2, seed() + 1), groups(4, seed() + 2)].concat();
    assert_eq!(run(rig(seed()), &rounds, 20_000_usize.div_ceil(rounds.len()), seed()), [""; 0]);
}

#[test]
fn the_observer_goes_red_when_pods_are_released_before_they_are_recorded() {
    let rig = rig(1);
    let mut is_first = true;
    rig.proxy.set_rule(move |method, path| {
        if method == "POST" && path.contains("/podledgers") && std::mem::take(&mut is_first) {
            Fate::AcknowledgeEarly
        } else {
            Fate::Pass
        }
    });
    let broken = run(rig, &[vec![]], 100, 1);
    assert!(broken.iter().any(|rule| rule.contains("released before it was recorded")), "{broken:?}");
}

fn version(object: &Value) -> u64 {
    testbed::text(&object["metadata"]["resourceVersion"]).parse().unwrap()
}
