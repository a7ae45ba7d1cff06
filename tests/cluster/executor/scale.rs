//! A run of 500 actions with everything going wrong at once, and then an abort.

use std::time::{Duration, Instant};

use testbed::{flyte::action, in_parallel};

use super::{spec, stage, submit};
use crate::{
    TEAM,
    peer::{
        PODS, Setup, isolated,
        trouble::{self, Fate},
    },
};

const SIZE: usize = 500;

/// The root, whose number is 0, is among those that run on.
fn fate(number: usize) -> Fate {
    match number % 25 {
        0 => Fate::RunsUntilAborted,
        7 => Fate::LosesItsNode,
        13 => Fate::IsEvicted,
        19 => Fate::Raises,
        _ => Fate::Succeeds,
    }
}

fn run(setup: Setup) {
    let stage = &stage(setup);
    let (api, _collectors) = (stage.bed.api.brief(), stage.collectors("podgc,garbagecollector"));
    let (began, root) = (Instant::now(), submit(stage, "run", 0));
    in_parallel(1..SIZE, |number| root.child(&format!("a{number}"), &spec("run", 0)));
    let unfinished = format!("{}?labelSelector=!flyte.org/termination-status", action::actions(TEAM));
    let hanging = || api.list(&unfinished).len() - SIZE / 25;
    let tally = trouble::run(stage, fate, || hanging() == 0);
    let (seconds, hung) = (began.elapsed().as_secs(), hanging());

    root.abort();
    stage.is_emptied_within(stage.patience().max(Duration::from_secs(30)));
    let (pods_left, conflicts) = (api.count(PODS), stage.conflicts());
    println!(
        "{setup:?}: {} pods in {seconds} s, {} run twice, {hung} hung, slowest retry {:.1?}, {conflicts} 409s, {pods_left} pods left",
        tally.pod_count(),
        tally.run_twice,
        tally.slowest_retry,
    );
    if setup.has_podledger {
        assert_eq!((tally.run_twice, hung, pods_left, conflicts), (0, 0, 0, 0));
        assert!(tally.slowest_retry < Duration::from_secs(15));
        tally.assert_records(stage);
    } else if setup.has_finalizer {
        assert!(hung > 0, "the fault did not happen without podledger");
    }
}

/// Without podledger or the finalizer, whether a success runs twice depends on when PodGC passes.
#[test]
#[ignore = "needs FLYTE2_EXECUTOR_BIN"]
fn a_run_of_500_goes_through_edits_pod_gc_eviction_node_loss_and_an_abort() {
    isolated(|| Setup::ALL.into_iter().for_each(run));
}
