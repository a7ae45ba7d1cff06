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
};

const PODS: usize = 5000;

#[derive(Clone, Copy)]
struct Drain {
    rate: f64,
    cpu_ms: f64,
    peak_mib: f64,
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
    };
    println!(
        "{name:<44} {:4.0} pods/s, {:.3} ms CPU per pod, {:.0} MiB; API server {:.2} ms and {:.3} writes per pod",
        it.rate,
        it.cpu_ms,
        it.peak_mib,
        1000.0 * (cluster.apiserver.cpu_seconds() - server_cpu) / count,
        (load::writes(&cluster.api) - writes) / count,
    );
    it
}

/// Bare finalizer patches by an administrator, with nothing read or recorded.
fn limit(name: &str, cluster: &Cluster, pods: &[Pod], finalizer: &str) -> f64 {
    in_parallel(pods, end);
    let (api, patch) = (cluster.api.brief(), json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [finalizer]}}));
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
    println!("{name:<44} {rate:4.0} pods/s; API server {server_ms:.2} ms per pod");
    rate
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

fn limit_with_chart() -> f64 {
    let (bed, mut server) = load::installed(&values());
    let pods = Shape::of(PODS).launch(&bed.api);
    server.process.stop();
    limit("limit, chart installed", &bed, &pods, FINALIZER)
}

/// A machine's speed drifts, so the two take turns. Returns the round with the median share of the limit.
fn beside_the_limit() -> (f64, Drain) {
    let mut rounds = [(); 3].map(|()| {
        let (limit, ours) = (limit_with_chart(), podledger("podledger", &values(), Shape::of(PODS)));
        (ours.rate / limit, ours)
    });
    println!("shares of the limit: {:.2?}", rounds.map(|(share, _)| share));
    rounds.sort_by(|(one, _), (other, _)| one.total_cmp(other));
    rounds[1]
}

pub fn alone() {
    beside_the_limit();
}

/// It chokes on a QPS that the API server cannot serve. Once it keeps up with one, a lower one can only be slower.
/// Each figure is the best of any try.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "a rate of hundreds")]
fn job_controller_at_its_best(mut qps: f64) -> Drain {
    let mut best = Drain { rate: 0.0, cpu_ms: f64::MAX, peak_mib: f64::MAX };
    loop {
        let Drain { rate, cpu_ms, peak_mib } = job_controller(qps as u32, PODS);
        best =
            Drain { rate: best.rate.max(rate), cpu_ms: best.cpu_ms.min(cpu_ms), peak_mib: best.peak_mib.min(peak_mib) };
        if rate > 0.92 * qps {
            return best;
        }
        qps *= 0.87;
    }
}

pub fn race() {
    let bare_limit = {
        let cluster = load::cluster();
        limit("limit, no chart", &cluster, &job::launch(&cluster, PODS), job::FINALIZER)
    };
    let by_default = job_controller(job::DEFAULT_QPS, 600);
    let best = job_controller_at_its_best(bare_limit);
    let like_for_like = podledger(
        "podledger, no guard, not confined",
        &json!({"flyte": {"guard": false}, "rbac": {"confine": false}}),
        Shape::of(PODS),
    );
    let (share, ours) = beside_the_limit();
    println!(
        "podledger: {share:.2} of the limit, {:.0} times the Job controller's default rate",
        ours.rate / by_default.rate
    );
    println!(
        "against the Job controller at its best: {:.2} times the rate for the same work, {:.1} times less CPU, {:.1} times less memory",
        like_for_like.rate / best.rate,
        best.cpu_ms / ours.cpu_ms,
        best.peak_mib / ours.peak_mib,
    );
}

pub fn shapes() {
    let base = Shape::of(6000);
    podledger("6,000 pods, 2,000 runs", &values(), Shape { runs: 2000, ..base });
    podledger("6,000 pods, 200 runs in 200 namespaces", &values(), Shape { runs: 200, namespaces: 200, ..base });
    podledger("2,000 pods of 100 KB", &values(), Shape { padding_bytes: 100_000, ..Shape::of(2000) });
}

pub fn large() {
    podledger("50,000 pods", &values(), Shape::of(50_000));
}
