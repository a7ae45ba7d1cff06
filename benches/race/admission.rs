//! The webhook by itself over TLS, and what it adds to a real create.

use std::thread;

use serde_json::json;
use testbed::{
    Bed, Client,
    flyte::{Kind, PROPELLER, Run, task_spec},
    in_parallel, merged,
    pod::{self, Pod},
    values,
};

use crate::{
    load::{self, Spread, paced, timed},
    rounds::{Median, in_turns},
};

const REQUESTS: usize = 100_000;

pub fn run() {
    let (bed, server) = load::installed(&values());
    let run = Run::start(&bed.api, "team", "run", Kind::Legacy);
    let mut pod = run.manifest(27, 0);
    while pod.to_string().len() < 10_000 {
        let env = pod["spec"]["containers"][0]["env"].as_array_mut().unwrap();
        env.push(json!({"name": format!("MORE_SETTINGS_{}", env.len()), "value": "some.python.module.path.value"}));
    }
    let review = json!({"request": {"uid": "1", "operation": "CREATE", "namespace": "team", "userInfo": {"username": PROPELLER}, "object": pod}}).to_string();
    let (agent, url) = (testbed::agent(), format!("https://{}/", server.webhook));
    let call =
        || assert!(agent.post(&url).send(&review).unwrap().body_mut().read_to_string().unwrap().contains("JSONPatch"));

    let cpu = server.process.cpu_seconds();
    let time = timed(|| in_parallel(0..REQUESTS, |_| call()));
    let per_core = REQUESTS as f64 / (server.process.cpu_seconds() - cpu);
    println!(
        "10 KB pod: {per_core:.0} requests per CPU second; {:.0}/s beside the load generator",
        REQUESTS as f64 / time.as_secs_f64()
    );
    let times = thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| paced(0..2500, 250, |_| timed(call)))).map(|caller| caller.join().unwrap())
    });
    println!("at 1,000/s: {}", Spread::of(times.concat()));

    let without = Bed::new(load::cluster(), &bed.binary);
    without.api.namespace("team");
    let create = |api: &Client, index, is_tracked: bool| {
        let manifest = merged(
            run.manifest(index, 0),
            &if is_tracked { json!({}) } else { json!({"metadata": {"ownerReferences": null}}) },
        );
        timed(|| api.brief().post("/api/v1/namespaces/team/pods", &manifest).ok())
    };
    // Taken in turns, so that drift touches all three alike.
    let times: Vec<_> = (0..1000)
        .map(|index| {
            [create(&without.api, index, true), create(&bed.api, 1000 + index, false), create(&bed.api, index, true)]
        })
        .collect();
    for (at, name) in ["without podledger", "untracked", "tracked"].into_iter().enumerate() {
        println!("pod create, {name}: {}", Spread::of(times.iter().map(|row| row[at])));
    }
}

/// What the chart adds to the API server's work on a pod that is none of ours.
pub fn updates() {
    const PODS: usize = 500;
    const PASSES: usize = 4;
    let ((with, _server), without) = (load::installed(&values()), load::cluster());
    let clusters = [&with.cluster, &without].map(|cluster| {
        let manifest = |number| merged(pod::plain(&format!("other-{number}")), &json!({"spec": task_spec(&[])}));
        let pods = in_parallel(0..PODS, |number| {
            Pod::create(&cluster.api, "default", &manifest(number)).set_status(&pod::running()).clone()
        });
        (cluster, pods)
    });
    let edit: fn(&Pod) -> &Pod = |pod| pod.edit(&json!({"annotations": {"note": fastrand::u64(..).to_string()}}));
    let report: fn(&Pod) -> &Pod = |pod| pod.set_status(&json!({"message": fastrand::u64(..).to_string()}));
    for (name, update) in [("an edit", edit), ("a kubelet's status", report)] {
        let [with, without] = in_turns(&clusters, |(cluster, pods)| {
            let cpu = cluster.apiserver.cpu_seconds();
            in_parallel(pods.iter().cycle().take(PODS * PASSES), update);
            1000.0 * (cluster.apiserver.cpu_seconds() - cpu) / (PODS * PASSES) as f64
        });
        let ratio = Median::of_ratios(&with, &without);
        println!("{name}: {} ms with the chart, {} without, {ratio} times", Median::of(with), Median::of(without));
    }
}
