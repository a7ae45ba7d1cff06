//! A real etcd and kube-apiserver on loopback, with podledger installed by Helm and run as the chart's account.
//!
//! It shares no code with podledger, so that a fault cannot hide by being on both sides.

#![expect(clippy::unwrap_used, clippy::panic, reason = "whatever fails here fails the test that called it")]

pub mod balancer;
mod client;
mod cluster;
pub mod flyte;
mod gob;
mod install;
pub mod peer;
pub mod pod;
mod process;
pub mod proxy;
mod server;
pub mod tools;

use std::{
    path::{Path, PathBuf},
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use serde_json::Value;

pub use self::{
    client::{Client, Reply, agent, records_of},
    cluster::Cluster,
    install::{Bed, NAMESPACE, values},
    process::{Output, Process, Sandbox, Signal, output},
    server::Server,
};

/// Generous, so that a busy machine fails no test. Speed is the benchmark's business.
pub const PATIENCE: Duration = Duration::from_mins(1);

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().into()
}

/// The first value that `probe` gives.
#[track_caller]
pub fn wait_for<T>(what: &str, patience: Duration, mut probe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(began.elapsed() < patience, "gave up after {patience:?} waiting until {what}");
        thread::sleep((began.elapsed() / 20).clamp(Duration::from_millis(10), Duration::from_millis(200)));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, PATIENCE, || holds().then_some(()));
}

/// Keeps the API server busy, and the results in order.
pub fn in_parallel<T: Send, R: Send>(
    items: impl IntoIterator<Item = T, IntoIter: Send>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    const WORKERS: usize = 24;
    let items = Mutex::new(items.into_iter().enumerate());
    let worker =
        || std::iter::from_fn(|| items.lock().unwrap().next()).map(|(at, item)| (at, work(item))).collect::<Vec<_>>();
    let mut results: Vec<_> = thread::scope(|scope| {
        let workers: Vec<_> = (0..WORKERS).map(|_| scope.spawn(worker)).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    results.sort_by_key(|(at, _)| *at);
    results.into_iter().map(|(_, result)| result).collect()
}

/// `base` with a JSON merge patch applied.
pub fn merged(mut base: Value, patch: &Value) -> Value {
    json_patch::merge(&mut base, patch);
    base
}

/// A string, or nothing for any other value.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// An array's items, or none for any other value.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
