//! The webhook by itself over TLS, and what it adds to a real create.

use std::thread;

use serde_json::json;
use testbed::{
    Bed, Client,
    flyte::{Kind, PROPELLER, Run},
    in_parallel, merged, values,
};

use crate::load::{self, Spread, paced, timed};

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
