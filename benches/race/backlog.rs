//! Pods finished and were deleted while the controller was down. Timed from its start until all are gone.

use std::thread;

use serde_json::{Value, json};
use testbed::{
    Cluster, Process, in_parallel,
    pod::{FINALIZER, Pod},
    values,
};

use crate::{
    job,
    load::{self, Shape, await_empty, end, timed},
    rounds::{Median, in_turns},
};

const PODS: usize = 5000;

#[derive(Clone, Copy, Default)]
struct Drain {
    rate: f64,
    cpu_ms: f64,
    peak_mib: f64,
    server_ms: f64,
}

fn drain(name: &str, cluster: &Cluster, pods: &[Pod], start: impl FnOnce() -> Process) -> Drain {
    in_parallel(pods, end);
    let (count, writes, server_cpu) = (pods.len() as f64, load::writes(&cluster.api), cluster.apiserver.cpu_seconds());
    let mut controller = None;
    let time = timed(|| {
        controller = Some(start());
        await_empty(&cluster.api);
    });
    let controller = controller.unwrap();
    let it = Drain {
        rate: count / time.as_secs_f64(),
        cpu_ms: 1000.0 * controller.cpu_seconds() / count,
        peak_mib: controller.peak_mib(),
        server_ms: 1000.0 * (cluster.apiserver.cpu_seconds() - server_cpu) / count,
    };
    println!(
        "{name:<44} {:4.0} pods/s, {:.3} ms CPU per pod, {:.0} MiB; API server {:.2} ms and {:.3} writes per pod",
        it.rate,
        it.cpu_ms,
        it.peak_mib,
        it.server_ms,
        (load::writes(&cluster.api) - writes) / count,
    );
    it
}

/// Bare finalizer patches by an administrator, with nothing read or recorded.
fn limit(cluster: &Cluster, pods: &[Pod]) -> Drain {
    in_parallel(pods, end);
    let patch = json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [FINALIZER], "managedFields": [{}]}});
    let api = cluster.api.brief();
    let server_cpu = cluster.apiserver.cpu_seconds();
    let time = timed(|| {
        // It is watched in the same way as the controllers, since that too costs the API server a little.
        thread::scope(|scope| {
            scope.spawn(|| in_parallel(pods, |pod| drop(api.strategic(&pod.path, &patch).ok())));
            await_empty(&api);
        });
    });
    let (rate, server_ms) = (
        pods.len() as f64 / time.as_secs_f64(),
        1000.0 * (cluster.apiserver.cpu_seconds() - server_cpu) / pods.len() as f64,
    );
    println!("{:<44} {rate:4.0} pods/s; API server {server_ms:.2} ms per pod", "the limit");
    Drain { rate, server_ms, ..Drain::default() }
}

fn podledger(name: &str, values: &Value, shape: Shape) -> Drain {
    let (bed, mut server) = load::installed(values);
    let pods = shape.launch(&bed.api);
    server.process.stop();
    let written = load::ledger_bytes_written(&bed.api);
    let it = drain(name, &bed, &pods, || bed.sandbox.spawn("podledger", &mut server.command));
    assert_eq!(bed.api.records("").len(), pods.len());
    let (written, stored) = (*written.lock().unwrap(), load::ledger_bytes_stored(&bed.api));
    println!("{:<44} ledgers: {} bytes written and {} stored per pod", "", written / pods.len(), stored / pods.len());
    it
}

fn job_controller(qps: u32, count: usize) -> Drain {
    let cluster = load::cluster();
    drain(&format!("Job controller, {qps} QPS, {count} pods"), &cluster, &job::launch(&cluster, count), || {
        job::start(&cluster, qps)
    })
}

fn limit_with_chart() -> Drain {
    let (bed, mut server) = load::installed(&values());
    let pods = Shape::of(PODS).launch(&bed.api);
    server.process.stop();
    limit(&bed, &pods)
}

pub fn alone() {
    podledger("podledger", &values(), Shape::of(PODS));
    let bare = json!({"flyte": {"guard": false}, "rbac": {"confine": false}});
    podledger("podledger, no guard, not confined", &bare, Shape::of(PODS));
}

/// It chokes on a QPS that the API server cannot serve. Once it keeps up with one, a lower one can only be slower.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "a rate of hundreds")]
fn best_qps(mut qps: f64) -> u32 {
    let mut best = (0.0, qps);
    loop {
        let rate = job_controller(qps as u32, PODS).rate;
        best = if rate > best.0 { (rate, qps) } else { best };
        if rate > 0.92 * qps {
            return best.1 as u32;
        }
        qps *= 0.87;
    }
}

pub fn race() {
    job_controller(job::DEFAULT_QPS, 600);
    let qps = best_qps(limit_with_chart().rate);
    let rivals: [(_, &dyn Fn() -> Drain); 3] = [
        ("Job controller", &|| job_controller(qps, PODS)),
        ("podledger", &|| podledger("podledger", &values(), Shape::of(PODS))),
        ("the limit", &limit_with_chart),
    ];
    let figures = |rounds: Vec<Drain>| {
        let figures: [fn(&Drain) -> f64; 4] = [|it| it.rate, |it| it.cpu_ms, |it| it.peak_mib, |it| it.server_ms];
        figures.map(|figure| rounds.iter().map(figure).collect::<Vec<_>>())
    };
    let all = in_turns(&rivals, |(_, drain)| drain()).map(figures);
    for ((name, _), figures) in rivals.iter().zip(&all) {
        let [rate, cpu, memory, server] = figures.clone().map(Median::of);
        println!("{name}: {rate:.0} pods/s, {cpu:.3} ms CPU, {memory:.0} MiB; API server {server} ms");
    }
    let [job, ours, limit] = &all;
    println!(
        "podledger: {} of the limit; {} times the Job controller's rate, {:.1} times less CPU, {:.1} times less memory",
        Median::of_ratios(&ours[0], &limit[0]),
        Median::of_ratios(&ours[0], &job[0]),
        Median::of_ratios(&job[1], &ours[1]),
        Median::of_ratios(&job[2], &ours[2]),
    );
}

pub fn shapes() {
    let base = Shape::of(6000);
    podledger("6,000 pods, 2,000 runs", &values(), Shape { runs: 2000, ..base });
    podledger("6,000 pods, 200 runs in 200 namespaces", &values(), Shape { runs: 200, namespaces: 200, ..base });
    podledger("6,000 pods on 200 nodes of 3 types", &values(), Shape { nodes: 200, ..base });
    podledger("2,000 pods of 100 KB", &values(), Shape { padding_bytes: 100_000, ..Shape::of(2000) });
}

pub fn large() {
    podledger("50,000 pods", &values(), Shape::of(50_000));
}
