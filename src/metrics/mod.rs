//! Prometheus metrics. Every label has a fixed set of values, except those whose number is capped.

mod machines;

use std::{
    collections::{HashMap, HashSet},
    fmt::Display,
    ops::Deref,
    sync::{Arc, Mutex, PoisonError, atomic::AtomicU64},
    time::{Duration, Instant},
};

use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::{Metric, Registry},
};
use strum::{IntoStaticStr, VariantArray};

pub use self::machines::MachineEnding;
use self::machines::Machines;

const MAX_NAMESPACES: usize = 1000;
const OTHER: &str = "Other";
/// Reasons are an open set that a pod's author can add to.
const REASONS: &[&str] = &[
    "Completed",
    "ContainerCannotRun",
    "ContainerLost",
    "ContainerStatusUnknown",
    "CrashLoopBackOff",
    "CreateContainerConfigError",
    "DeadlineExceeded",
    "Deleted",
    "DeletionByGCPControllerManager",
    "DeletionByPodGC",
    "DeletionByTaintManager",
    "ErrImagePull",
    "Error",
    "Evict",
    "Evicted",
    "EvictionByEvictionAPI",
    "FailedAttachVolume",
    "FailedCreatePodSandBox",
    "FailedMount",
    "ImagePullBackOff",
    "NodeAffinity",
    "NodeLost",
    "NodeRemoval",
    "NodeShutdown",
    "OOMKilled",
    "OutOfcpu",
    "OutOfmemory",
    "Preempting",
    "PreemptionByScheduler",
    "RunAborted",
    "RunEnded",
    "SiblingFailed",
    "StartError",
    "StorageLimit",
    "Suspended",
    "SuspendedByKueue",
    "SysctlForbidden",
    "TaskError",
    "Terminated",
    "TerminationByKubelet",
    "UnexpectedAdmissionError",
    "Unschedulable",
    "WorkloadDeleted",
    "WorkloadEvictedDueToPreempted",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Operation {
    Admit,
    Adopt,
    Certificate,
    Event,
    Lease,
    Parse,
    Prune,
    Read,
    Record,
    Release,
    Summarize,
    Throttle,
    Watch,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum PodState {
    Running,
    /// Waiting for its kubelet, or for its owner to say why it was stopped.
    Terminating,
    /// Waiting for its engine to save its result.
    Held,
    Recording,
    Releasing,
    /// An old finished pod that nothing waits for.
    Backfill,
    /// Recorded, and kept by its engine's finalizer while the engine needs it.
    #[strum(serialize = "left_to_flyte")]
    LeftToEngine,
    Done,
}

/// The watches that no live read stands in for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Watched {
    Pods,
    Nodes,
    Namespaces,
}

/// What an error is about, for its log line.
#[derive(Debug, Clone, Copy, Default)]
pub struct About<'a> {
    pub namespace: Option<&'a str>,
    pub pod: Option<&'a str>,
    pub run: Option<&'a str>,
}

type Labels<const N: usize> = [(&'static str, &'static str); N];
type WithNamespace = Vec<(&'static str, String)>;
type Seconds = Gauge<f64, AtomicU64>;

#[derive(Clone)]
pub struct Metrics(Arc<Instruments>);

pub struct Instruments {
    registry: Registry,
    outcomes: Family<WithNamespace, Counter>,
    preempted_seconds: Family<WithNamespace, Counter>,
    errors: Family<Labels<1>, Counter>,
    pods: Vec<Gauge>,
    watch_down_seconds: Vec<Seconds>,
    pub release_seconds: Histogram,
    pub oldest_blocked_seconds: Seconds,
    pub oldest_unread_seconds: Seconds,
    pub machines: Machines,
    pub admission_seconds: Histogram,
    pub injected: Counter,
    pub adopted: Counter,
    pub rebased: Counter,
    pub unguarded: Counter,
    pub finalizers_lost: Counter,
    pub freed_from_engine: Counter,
    pub holds_expired: Counter,
    pub is_leader: Gauge,
    pub certificate_expiry: Gauge,
    pub ledger_bytes: Gauge,
    pub ledger_history_seconds: Gauge,
    pub pruned_runs: Counter,
    pub dropped_log_lines: Counter,
    namespaces: Mutex<HashSet<String>>,
    last_logged: Mutex<HashMap<Operation, Instant>>,
}

impl Deref for Metrics {
    type Target = Instruments;

    fn deref(&self) -> &Instruments {
        &self.0
    }
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

fn add_new<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    add(registry, name, help, M::default())
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("podledger");
        let r = &mut registry;
        let pods: Family<Labels<1>, Gauge> = add_new(r, "pods", "Tracked pods by what they wait for");
        let errors: Family<Labels<1>, Counter> = add_new(r, "errors", "Failed operations");
        let watches: Family<Labels<1>, Seconds> =
            add_new(r, "watch_down_seconds", "How long the janitor has been unable to watch");
        // A series that starts at its first error would hide that error from `increase`.
        for operation in Operation::VARIANTS {
            errors.get_or_create_owned(&[("operation", operation.into())]);
        }
        let release_buckets = [0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 1.5, 2.5, 5.0, 15.0, 60.0, 300.0];
        let admission_buckets = [0.0001, 0.00025, 0.0005, 0.001, 0.002, 0.005, 0.025, 0.1, 0.5, 2.0];
        Self(Arc::new(Instruments {
            errors,
            pods: PodState::VARIANTS.iter().map(|state| pods.get_or_create_owned(&[("state", state.into())])).collect(),
            watch_down_seconds: Watched::VARIANTS
                .iter()
                .map(|it| watches.get_or_create_owned(&[("resource", it.into())]))
                .collect(),
            outcomes: add_new(r, "outcomes", "Records written"),
            preempted_seconds: add_new(r, "preempted_seconds", "Running time of the pods that were preempted"),
            release_seconds: add(
                r,
                "release_seconds",
                "Time from a pod's being free to go until its release",
                Histogram::new(release_buckets),
            ),
            oldest_blocked_seconds: add_new(
                r,
                "oldest_blocked_seconds",
                "The longest that a pod has now been waiting for podledger",
            ),
            oldest_unread_seconds: add_new(
                r,
                "oldest_unread_seconds",
                "The longest that a held pod's result has now been waiting for its engine",
            ),
            machines: Machines::new(r),
            admission_seconds: add(
                r,
                "admission_seconds",
                "Time to answer an admission request",
                Histogram::new(admission_buckets),
            ),
            injected: add_new(r, "injected_pods", "Pods given the finalizer by the webhook"),
            adopted: add_new(r, "adopted_pods", "Pods given the finalizer after they missed the webhook"),
            rebased: add_new(r, "guarded_writes", "Writes of Flyte's that were rebased onto the live pod"),
            unguarded: add_new(r, "unguarded_pods", "Flyte pods created by an account that the guard does not cover"),
            finalizers_lost: add_new(r, "lost_finalizers", "Unrecorded pods whose finalizer someone else removed"),
            freed_from_engine: add_new(r, "flyte_freed_pods", "Pods freed from Flyte's finalizers"),
            holds_expired: add_new(r, "expired_holds", "Pods let go at the cap before Flyte had saved their result"),
            is_leader: add_new(r, "leader", "1 on the replica that runs the janitor"),
            certificate_expiry: add_new(
                r,
                "certificate_expiry_timestamp_seconds",
                "When the served certificate expires",
            ),
            ledger_bytes: add_new(r, "ledger_bytes", "The size of all ledgers"),
            ledger_history_seconds: add_new(
                r,
                "ledger_history_seconds",
                "The retention, or the age of the youngest run that the last pass pruned for size",
            ),
            pruned_runs: add_new(r, "pruned_runs", "Runs whose records were pruned"),
            dropped_log_lines: add_new(
                r,
                "dropped_log_lines",
                "Log lines dropped because standard output was not being read",
            ),
            namespaces: Mutex::default(),
            last_logged: Mutex::default(),
            registry,
        }))
    }
}

impl Instruments {
    pub fn pods(&self, state: PodState) -> &Gauge {
        &self.pods[state as usize]
    }

    pub fn watch_down_seconds(&self, watch: Watched) -> &Seconds {
        &self.watch_down_seconds[watch as usize]
    }

    /// Zeroes what only the janitor reports, so that sums over replicas count nothing twice.
    pub fn clear_janitor_gauges(&self) {
        for gauge in self.pods.iter().chain([&self.is_leader, &self.ledger_bytes, &self.ledger_history_seconds]) {
            gauge.set(0);
        }
        for gauge in self.watch_down_seconds.iter().chain([&self.oldest_blocked_seconds, &self.oldest_unread_seconds]) {
            gauge.set(0.0);
        }
    }

    pub fn outcome(&self, namespace: &str, engine: &str, outcome: &str, reason: &str, lost_seconds: u64) {
        let mut namespaces = self.namespaces.lock().unwrap_or_else(PoisonError::into_inner);
        let is_named = namespaces.contains(namespace)
            || (namespaces.len() < MAX_NAMESPACES && namespaces.insert(namespace.into()));
        let mut labels = vec![("namespace", if is_named { namespace } else { OTHER }.to_owned())];
        self.preempted_seconds.get_or_create(&labels).inc_by(lost_seconds);
        let reason = if REASONS.contains(&reason) { reason } else { OTHER };
        labels.extend([("engine", engine.into()), ("outcome", outcome.into()), ("reason", reason.into())]);
        self.outcomes.get_or_create(&labels).inc();
    }

    pub fn error(&self, operation: Operation, error: &dyn Display) {
        self.error_about(operation, About::default(), error);
    }

    /// Counts every failure. One a second for each operation is logged as an error, and the rest at the debug level.
    pub fn error_about(&self, operation: Operation, About { namespace, pod, run }: About, error: &dyn Display) {
        let name: &'static str = operation.into();
        self.errors.get_or_create(&[("operation", name)]).inc();
        let error = || crate::text::inert(&error.to_string()).into_owned();
        let mut last_logged = self.last_logged.lock().unwrap_or_else(PoisonError::into_inner);
        if last_logged.get(&operation).is_none_or(|at| at.elapsed() >= Duration::from_secs(1)) {
            last_logged.insert(operation, Instant::now());
            tracing::error!(operation = name, namespace, pod, run, error = error(), "operation failed");
        } else {
            tracing::debug!(operation = name, namespace, pod, run, error = error(), "operation failed");
        }
    }

    pub fn render(&self) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.registry);
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pods_cannot_grow_the_series_without_bound() {
        let metrics = Metrics::default();
        for n in 0..3000 {
            metrics.outcome(&format!("team-{n}"), "generic", "Failed", &format!("made\"up\n{n}"), 0);
        }
        let text = metrics.render();
        assert_eq!(
            text.lines().filter(|line| line.starts_with("podledger_outcomes_total")).count(),
            MAX_NAMESPACES + 1
        );
        assert!(!text.contains("made"));
    }
}
