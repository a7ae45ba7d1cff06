//! Runs the janitor's core against a model of a cluster that breaks in every way that we know of, and checks the
//! guarantees at each step. A seed fixes a whole world, so it replays any failure.

#![cfg(test)]
#![expect(clippy::unchecked_time_subtraction, reason = "a time that runs backwards is a fault in the model")]

mod cluster;
mod objects;
mod process;
mod rules;
mod server;
mod weather;
mod workload;
mod world;

use std::{
    env,
    num::NonZero,
    panic,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
    thread,
};

use self::{rules::Tally, world::World};

fn setting(name: &str) -> Option<u64> {
    env::var(name)
        .ok()
        .map(|text| text.trim().replace([',', '_'], "").parse().unwrap_or_else(|_| panic!("{name} is a number")))
}

#[test]
fn the_guarantees_hold_for_a_million_pods() {
    if let Some(seed) = setting("SIMULATION_SEED") {
        return println!("{:?}", World::new(seed, true).run());
    }
    let lives = setting("SIMULATION_LIVES").unwrap_or(1_000_000);
    let (next_seed, total, failed) = (AtomicU64::new(0), Mutex::new(Tally::default()), Mutex::new(Vec::new()));
    let work = || {
        while total.lock().unwrap().count("lives") < lives && failed.lock().unwrap().is_empty() {
            let seed = next_seed.fetch_add(1, Ordering::Relaxed);
            match panic::catch_unwind(|| World::new(seed, false).run()) {
                Ok(tally) => total.lock().unwrap().add(&tally),
                Err(_) => failed.lock().unwrap().push(seed),
            }
        }
    };
    thread::scope(|scope| {
        (0..thread::available_parallelism().map_or(1, NonZero::get)).for_each(|_| drop(scope.spawn(work)));
    });
    if let Some(seed) = failed.into_inner().unwrap().into_iter().min() {
        panic!("a rule was broken. Replay it with: SIMULATION_SEED={seed} cargo test --test simulation million");
    }
    let total = total.into_inner().unwrap();
    println!("{} worlds: {total:#?}", next_seed.into_inner());
    // A simulator that never gets somewhere proves nothing about it.
    for event in [
        "adoptions",
        "conflicts",
        "engine finalizers removed",
        "pages pruned",
        "pods printed",
        "records written again",
        "restores",
        "results stored",
        "searches for results",
    ] {
        assert!(total.count(event) > 0, "no {event}");
    }
}

#[test]
fn a_seed_gives_the_same_history_every_time() {
    let histories = || (0..20).map(|seed| World::new(seed, false).run().count("digest")).collect::<Vec<_>>();
    let first = histories();
    assert_eq!(first, histories());
    assert_ne!(first[0], first[1]);
}
