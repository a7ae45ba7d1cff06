//! Turns the core's reports and state into the server's log lines and metrics.

use std::time::Instant;

use strum::VariantArray;

use super::core::{Core, Report, Subject, Unstored, Written};
use crate::{
    cluster::ApiError,
    ledger::Record,
    lifecycle::Patch,
    metrics::{About, MachineEnding, Metrics, Operation, PodState, Watched},
    outcome::{Loss, Outcome},
    pod::{amount::Cores, exit::OOM_KILLED},
};

pub fn publish(report: Report, metrics: &Metrics) {
    match report {
        Report::Recorded(record, Written::Now) => {
            record.log(None);
            count(&record, metrics);
        }
        Report::Recorded(record, Written::Again) => record.log(Some("stored again")),
        Report::Recorded(record, Written::Earlier) => record.log(Some("stored earlier")),
        Report::Unstored(record, why) => {
            record.log(Some(&format!("not stored: {why}")));
            if matches!(why, Unstored::NamespaceEnding) {
                count(&record, metrics);
            }
        }
        Report::Patched { patch, waited } => {
            if let Some(waited) = waited {
                metrics.release_seconds.observe(waited.as_secs_f64());
            }
            metrics.adopted.inc_by(u64::from(patch == Patch::Adopt));
            metrics.freed_from_engine.inc_by(u64::from(patch.frees_from_engine()));
        }
        Report::Failed(operation, subject, error) => {
            let about = match &subject {
                Subject::Pod(pod) => About { namespace: Some(&pod.namespace), pod: Some(&pod.name), run: None },
                Subject::Run(run) => About { namespace: Some(&run.namespace), pod: None, run: Some(&run.stem) },
                Subject::Cluster => About::default(),
            };
            // Being asked to slow down must not raise the alert for records that cannot be written.
            let operation = if matches!(error, ApiError::Throttled(_)) { Operation::Throttle } else { operation };
            metrics.error_about(operation, about, &error);
        }
        Report::FinalizerLost => drop(metrics.finalizers_lost.inc()),
        Report::HoldExpired => drop(metrics.holds_expired.inc()),
        Report::Measured { bytes, history } => {
            metrics.ledger_bytes.set(bytes.cast_signed());
            metrics.ledger_history_seconds.set(history.as_secs().max(1).cast_signed());
        }
        Report::Pruned { series, limit, is_whole } => {
            metrics.pruned_runs.inc_by(is_whole.into());
            let what = if is_whole { "a run" } else { "a busy run's oldest pages" };
            tracing::info!(namespace = %series.namespace, run = %series.stem, ?limit, "pruned {what}");
        }
        Report::Entered(pod, phase) => {
            tracing::debug!(namespace = &*pod.namespace, pod = &*pod.name, phase, "new phase");
        }
        // The janitor never gives up.
        Report::GaveUp(..) => {}
    }
}

fn count(record: &Record, metrics: &Metrics) {
    metrics.outcome(
        &record.namespace,
        record.engine.into(),
        record.outcome.into(),
        &record.reason,
        record.lost_seconds(),
    );
    let ending = match (record.outcome, record.loss()) {
        (_, Some(Loss::Machine)) => MachineEnding::Preempted,
        (_, Some(Loss::Pressure)) => MachineEnding::Evicted,
        (_, Some(Loss::Scheduler)) => MachineEnding::Displaced,
        (Outcome::Succeeded, _) => MachineEnding::Succeeded,
        (Outcome::Failed, _) if record.reason == OOM_KILLED => MachineEnding::OomKilled,
        (Outcome::Failed, _) => MachineEnding::Failed,
        _ => MachineEnding::Aborted,
    };
    let seconds = record.duration().unwrap_or_default().as_secs_f64();
    let (cpus, gpus) = (record.cpu.map_or(0.0, Cores::count), record.gpu.unwrap_or_default() as f64);
    if record.node.is_some() {
        metrics.machines.count(
            record.instance_type.as_deref(),
            record.zone.as_deref(),
            ending,
            cpus * seconds,
            gpus * seconds,
        );
    }
}

pub fn publish_gauges(core: &Core, metrics: &Metrics, now: Instant) {
    for state in PodState::VARIANTS {
        metrics.pods(*state).set(core.count(*state));
    }
    for watch in Watched::VARIANTS {
        metrics.watch_down_seconds(*watch).set(core.downtime(*watch, now).as_secs_f64());
    }
    metrics.oldest_unread_seconds.set(core.oldest_unread().as_secs_f64());
    metrics.oldest_blocked_seconds.set(core.oldest_blocked(now).as_secs_f64());
}
