//! Prunes ledgers now and then, sparing the runs that the janitor still works on.

use std::collections::HashMap;

use tokio::time::Instant;

use super::Janitor;
use crate::{
    cluster::ApiError,
    ledger::prune::{self, Limit, Run},
    metrics::{Operation, PodState},
};

#[derive(Default)]
pub struct Pruner {
    last_began: Option<Instant>,
    is_running: bool,
}

impl Janitor {
    pub(super) fn prune_when_due(&mut self) {
        let interval = self.settings.ledger_prune_interval.unsigned_abs();
        if self.listing.is_complete
            && !self.pruner.is_running
            && self.pruner.last_began.is_none_or(|at| at.elapsed() >= interval)
        {
            self.pruner = Pruner { last_began: Some(Instant::now()), is_running: true };
            let api = self.api.clone();
            self.request(async move { prune::survey(&api, None).await }, |janitor, survey| match survey {
                Ok(runs) => janitor.prune(runs),
                Err(error) => janitor.on_pruned(Err(error)),
            });
        }
    }

    fn prune(&mut self, runs: Vec<Run>) {
        let (now, retention) = (self.api.now(), self.settings.ledger_retention);
        self.metrics.ledger_bytes.set(runs.iter().map(|run| run.bytes.cast_signed()).sum());
        let mut overdue: HashMap<_, _> = prune::overdue(runs, retention, self.settings.ledger_max_size.0, now)
            .into_iter()
            .map(|(run, limit)| (run.series.clone(), (run, limit)))
            .collect();
        if !overdue.is_empty() {
            for entry in self.pods.values() {
                let is_spared = |(_, limit): &(Run, Limit)| match entry.state() {
                    Some(PodState::Done | PodState::LeftToFlyte) => false,
                    // One pod that runs for ever must not let its run grow without bound.
                    Some(PodState::Running) => *limit == Limit::Age,
                    _ => true,
                };
                if overdue.get(&entry.pod.series).is_some_and(is_spared) {
                    overdue.remove(&entry.pod.series);
                }
            }
        }
        let ages = overdue.values().map(|(run, _)| now.duration_since(run.last_written));
        self.metrics.ledger_history_seconds.set(ages.fold(retention, Ord::min).as_secs().max(1));

        let (api, metrics) = (self.api.clone(), self.metrics.clone());
        let delete = async move {
            let mut result = Ok(());
            for (series, (run, limit)) in overdue {
                match prune::delete(&api, run).await {
                    Ok(true) => {
                        metrics.pruned_runs.inc();
                        tracing::info!(namespace = %series.namespace, run = %series.stem, ?limit, "pruned a run");
                    }
                    Ok(false) => {}
                    // A refusal in one namespace must not stop the pruning of the others.
                    Err(error) if error.code().is_some() => result = Err(error),
                    Err(error) => return Err(error),
                }
            }
            result
        };
        self.request(delete, Self::on_pruned);
    }

    fn on_pruned(&mut self, result: Result<(), ApiError>) {
        self.pruner.is_running = false;
        if let Err(error) = result {
            self.metrics.error(Operation::Prune, &error);
        }
    }
}
