//! What the parts share: clusters full of Flyte-shaped pods, and ways to measure them.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use testbed::{
    Bed, Client, Cluster, Server,
    flyte::{self, Kind, Run, Saved},
    in_parallel, items, merged,
    pod::{self, Pod},
    text, wait_for,
};

pub const BINARY: &str = env!("CARGO_BIN_EXE_podledger");
pub const LONG_PATIENCE: Duration = Duration::from_mins(15);
pub const PODS: &str = "/api/v1/pods";
pub const LEDGERS: &str = "/apis/podledger.io/v1alpha1/podledgers";

pub fn cluster() -> Cluster {
    let cluster = Cluster::start();
    pod::add_node(&cluster.api, pod::NODE);
    cluster
}

pub fn installed(values: &Value) -> (Bed, Server) {
    let bed = Bed::new(cluster(), BINARY);
    flyte::install(&bed);
    bed.install(values);
    let server = bed.serve();
    (bed, server)
}

#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub pods: usize,
    pub runs: usize,
    pub namespaces: usize,
    /// With any, each has a long name, and one of three instance types and zones.
    pub nodes: usize,
    pub padding_bytes: usize,
}

impl Shape {
    pub const fn of(pods: usize) -> Self {
        Self { pods, runs: 1, namespaces: 1, nodes: 0, padding_bytes: 0 }
    }

    /// Subtasks whose results propeller has saved, so that nothing but podledger keeps them.
    pub fn launch(self, api: &Client) -> Vec<Pod> {
        let per_run = self.pods / self.runs;
        let runs = in_parallel(0..self.runs, |number| {
            let run = Run::start(
                api,
                &format!("team-{}", number % self.namespaces),
                &format!("a8m2k9x4q7w1z5v{number:05}"),
                Kind::Legacy,
            );
            run.save(&vec![Saved::Succeeded; per_run]);
            run
        });
        let padding = json!({"metadata": {"annotations": (self.padding_bytes > 0).then(|| json!({"padding": "x".repeat(self.padding_bytes)}))}});
        let nodes = in_parallel(0..self.nodes, |number| {
            let name = format!("ip-10-120-{number}-117.us-west-2.compute.internal");
            let (kind, zone) = (["g5.xlarge", "g5.2xlarge", "g6.4xlarge"][number % 3], ["a", "b", "c"][number / 3 % 3]);
            let labels = json!({"node.kubernetes.io/instance-type": kind, "topology.kubernetes.io/zone": format!("us-west-2{zone}")});
            pod::add_node(api, &name);
            api.merge(&format!("/api/v1/nodes/{name}"), &json!({"metadata": {"labels": labels}})).ok();
            name
        });
        in_parallel(0..self.pods, |number| {
            let node = fastrand::choice(&nodes).map_or(pod::NODE, String::as_str);
            let changes = merged(json!({"spec": {"nodeName": node}}), &padding);
            runs[number % self.runs].launch((number / self.runs).try_into().unwrap(), &changes)
        })
    }
}

pub fn end(pod: &Pod) {
    // Times that differ cannot be shared within a page.
    let (start, end) = (pod::stamp(-fastrand::i64(60..900)), pod::stamp(-fastrand::i64(5..60)));
    pod.set_status(&pod::terminated(
        &json!({"exitCode": 0, "reason": "Completed", "startedAt": start, "finishedAt": end}),
    ));
    pod.delete();
}

pub fn await_empty(api: &Client) {
    let brief = api.brief();
    wait_for("no pod is left", LONG_PATIENCE, || {
        items(&brief.get_list(&format!("{PODS}?limit=1")).ok()["items"]).is_empty().then_some(())
    });
}

/// The writes that the API server has answered, leases aside.
pub fn writes(api: &Client) -> f64 {
    requests(api, |labels| {
        !labels.contains("resource=\"leases\"")
            && ["POST", "PUT", "PATCH", "APPLY", "DELETE"]
                .iter()
                .any(|verb| labels.contains(&format!("verb=\"{verb}\"")))
    })
}

/// The requests that it has answered, of those whose metric has labels that are picked.
pub fn requests(api: &Client, is_picked: impl Fn(&str) -> bool) -> f64 {
    text(&api.get("/metrics").ok())
        .lines()
        .filter(|line| line.starts_with("apiserver_request_total") && is_picked(line))
        .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
        .sum()
}

/// Calls `note` in the background with each later event. The API server drops slow watchers, so this resumes.
fn follow(api: Client, path: &'static str, mut note: impl FnMut(&Value) + Send + 'static) {
    let mut version = text(&api.get_list(&format!("{path}?limit=1")).ok()["metadata"]["resourceVersion"]).to_owned();
    thread::spawn(move || {
        while api.get("/livez").is_ok() {
            for event in api.watch(&format!("{path}?"), &version.clone()) {
                version = text(&event["object"]["metadata"]["resourceVersion"]).into();
                note(&event);
            }
        }
    });
}

/// When each pod vanished, by UID.
pub fn departures(api: &Client) -> Arc<Mutex<HashMap<String, Instant>>> {
    let departures = Arc::<Mutex<HashMap<_, _>>>::default();
    let seen = departures.clone();
    follow(api.brief(), PODS, move |event| {
        if event["type"] == "DELETED" {
            seen.lock().unwrap().insert(text(&event["object"]["metadata"]["uid"]).into(), Instant::now());
        }
    });
    departures
}

/// The size of every version of every ledger from now on. etcd stores them as this same JSON.
pub fn ledger_bytes_written(api: &Client) -> Arc<Mutex<usize>> {
    let bytes = Arc::<Mutex<usize>>::default();
    let seen = bytes.clone();
    follow(api.clone(), LEDGERS, move |event| *seen.lock().unwrap() += event["object"].to_string().len());
    bytes
}

pub fn ledger_bytes_stored(api: &Client) -> usize {
    api.list(LEDGERS).iter().map(|page| page.to_string().len()).sum()
}

/// Runs `work` on each item at a fixed rate.
pub fn paced<T, R>(items: impl IntoIterator<Item = T>, per_second: u32, mut work: impl FnMut(T) -> R) -> Vec<R> {
    let began = Instant::now();
    let in_turn = |(item, number)| {
        thread::sleep((began + Duration::from_secs(number) / per_second).saturating_duration_since(Instant::now()));
        work(item)
    };
    items.into_iter().zip(0..).map(in_turn).collect()
}

pub fn timed<T>(work: impl FnOnce() -> T) -> Duration {
    let began = Instant::now();
    work();
    began.elapsed()
}

pub struct Spread(Vec<Duration>);

impl Spread {
    pub fn of(times: impl IntoIterator<Item = Duration>) -> Self {
        let mut times: Vec<_> = times.into_iter().collect();
        times.sort_unstable();
        Self(times)
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let at = |percent: usize| self.0[(self.0.len() * percent / 100).min(self.0.len() - 1)].as_secs_f64() * 1000.0;
        write!(out, "p50 {:.2} ms, p99 {:.2} ms, max {:.2} ms", at(50), at(99), at(100))
    }
}
