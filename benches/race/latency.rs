//! How long pods and people wait.

use std::time::{Duration, Instant};

use serde_json::json;
use testbed::{
    Client,
    flyte::{FINALIZERS, Kind, Run, Saved},
    in_parallel,
    pod::{self, Pod},
    values, wait_for, wait_until,
};

use crate::{
    job,
    load::{self, LONG_PATIENCE, Shape, Spread, await_empty, end, paced, timed},
};

/// From each delete until that pod is gone.
fn at_rate(name: &str, api: &Client, pods: &[Pod], per_second: u32) {
    let (departures, writes) = (load::departures(api), load::writes(api));
    let deleted_at = paced(pods, per_second, |pod| {
        end(pod);
        Instant::now()
    });
    wait_for("all are gone", LONG_PATIENCE, || (departures.lock().unwrap().len() >= pods.len()).then_some(()));
    let departures = departures.lock().unwrap();
    let waits = Spread::of(
        pods.iter().zip(deleted_at).map(|(pod, deleted_at)| departures[&pod.uid].saturating_duration_since(deleted_at)),
    );
    println!(
        "{name}, {per_second} pods/s: {waits}; {:.2} writes per pod",
        (load::writes(api) - writes) / pods.len() as f64 - 2.0
    );
}

fn podledger_at_rate(count: usize, per_second: u32) {
    let (bed, server) = load::installed(&values());
    let pods = Shape::of(count).launch(&bed.api);
    server.await_pods("running", count.try_into().unwrap());
    let written = load::ledger_bytes_written(&bed.api);
    at_rate("podledger", &bed.api, &pods, per_second);
    let stored = load::ledger_bytes_stored(&bed.api);
    println!("  ledgers: {} bytes written and {} stored per pod", *written.lock().unwrap() / count, stored / count);
}

pub fn steady() {
    {
        let cluster = load::cluster();
        let pods = job::launch(&cluster, 601);
        let _controller = job::start(&cluster, 400);
        end(&pods[0]);
        pods[0].await_gone();
        at_rate("Job controller, 400 QPS", &cluster.api, &pods[1..], 50);
    }
    podledger_at_rate(600, 50);
}

pub fn trickle() {
    podledger_at_rate(32, 1);
}

pub fn flyte() {
    let (bed, server) = load::installed(&values());
    let run = Run::start(&bed.api, "team", "aborted", Kind::Legacy);
    in_parallel(run.launch_all(1000, &FINALIZERS[..1]), |pod| end(&pod));
    server.await_pods("held", 1000);
    let time = timed(|| {
        run.abort();
        await_empty(&bed.api);
    });
    println!("1,000 Terminating pods gone after their workflow's deletion: {time:.2?}");

    let run = Run::start(&bed.api, "team", "held", Kind::ArrayNode);
    let pods = run.launch_all(20, &FINALIZERS[..1]);
    let (saved, lost) = pods.split_at(10);
    saved.iter().for_each(end);
    let save = |(pod, count): (&Pod, usize)| {
        run.save(&vec![Saved::Succeeded; count]);
        timed(|| pod.await_gone())
    };
    println!("a held pod gone after its result is saved: {}", Spread::of(saved.iter().zip(1..).map(save)));
    bed.api.delete(&format!("/api/v1/nodes/{}", pod::NODE)).ok();
    println!(
        "a pod on a lost node gone after its deletion: {}",
        Spread::of(lost.iter().map(|pod| timed(|| pod.delete().await_gone())))
    );
}

pub fn handover() {
    let (bed, mut leader) = load::installed(&values());
    for (way, is_clean) in [("a clean stop", true), ("kill -9", false)] {
        let rounds = (0..3).map(|_| {
            let standby = bed.launch(&bed.api.url, bed.sandbox.address());
            standby.await_ready();
            leader.process.signal(if is_clean { testbed::Signal::TERM } else { testbed::Signal::KILL });
            let time = timed(|| standby.await_leader());
            leader = standby;
            time
        });
        println!("handover after {way}: {}", Spread::of(rounds));
    }
}

/// One run's abort against another run's single pods, and against another client of the API server.
pub fn fairness() {
    let (bed, server) = load::installed(&values());
    let run = Run::start(&bed.api, "large", "large", Kind::Legacy);
    in_parallel(0..20_000, |index| end(&run.launch(index, &json!({"metadata": {"finalizers": &FINALIZERS[..1]}}))));
    server.await_pods("held", 20_000);
    let bystander = Pod::create(&bed.api, "default", &pod::plain("bystander"));
    let probe = |number| {
        let single =
            Pod::create(&bed.api, "default", &pod::opted_in(&format!("single-{number}"), &format!("run-{number}")));
        end(&single);
        (timed(|| single.await_gone()), timed(|| bystander.edit(&json!({"labels": {"number": format!("{number}")}}))))
    };
    let report = |when: &str, probes: Vec<(Duration, Duration)>| {
        let (singles, edits): (Vec<_>, Vec<_>) = probes.into_iter().unzip();
        println!("{when}: another run's pod {}; another client's write {}", Spread::of(singles), Spread::of(edits));
    };
    report("at rest", paced(0..20, 10, probe));
    run.abort();
    let is_draining = |_: &u32| server.count("podledger_pods") > 100;
    report("during a 20,000-pod abort", paced((20..).take_while(is_draining), 2, probe));
    wait_until("the abort is over", || bed.api.count(load::PODS) == 1);
}
