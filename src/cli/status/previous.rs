//! Finds the workflow's run before this one. Ledgers are filed by run, so it looks into those that were written nearest
//! to this run's start.

use futures::future;
use jiff::Timestamp;

use super::summary::Brief;
use crate::{
    cli::lookup::Found,
    cluster::{Api, ApiError},
    ledger::{PageHead, Series, prune, read, store},
    runs::{self, Attempt, Run},
};

/// The search ends with the first batch that has an answer.
const BATCH: usize = 32;
const MOST_SERIES: usize = 512;
/// Runs without a stored result are read whole, to learn their times from their pods.
const MOST_READ_WHOLE: usize = 2;

struct Search<'a> {
    api: &'a Api,
    own: &'a Found,
    start: Timestamp,
}

impl Search<'_> {
    fn is_before<T>(&self, run: &Run<T>) -> bool {
        let own = &self.own.run;
        let is_kin = (run.engine, run.workflow()) == (own.engine, own.workflow());
        // A run whose owner has not spoken may still be going.
        let times = run.started_at().zip(run.finished_at()).filter(|_| !run.awaits_owner());
        // Two runs can start within one second.
        is_kin
            && times.is_some_and(|(start, end)| {
                (start, Some(end)) < (self.start, own.finished_at().or(Some(Timestamp::MAX)))
            })
    }

    fn latest<T>(&self, runs: &[Run<T>]) -> Option<Brief> {
        let run = runs.iter().filter(|run| self.is_before(run)).max_by_key(|run| (run.started_at(), run.order()))?;
        Some(Brief::of(run, run.uid.map(|uid| uid.to_string()), self.api.now()))
    }

    /// The runs of a series, as far as its last page tells.
    async fn glance(&self, series: &Series, pages: &[PageHead]) -> Result<Vec<Run<()>>, ApiError> {
        let (Some(last), mut attempts) = (pages.last(), Vec::new()) else { return Ok(Vec::new()) };
        let found = read::sample(self.api, series, *last, |it| attempts.push(Attempt::recorded(it, drop))).await?;
        Ok(runs::group(attempts, &found.results))
    }

    async fn read_whole(&self, series: &Series) -> Result<Vec<Run<()>>, ApiError> {
        let mut attempts = Vec::new();
        let found = read::series(self.api, series, |it| attempts.push(Attempt::recorded(it, drop))).await?;
        Ok(runs::group(attempts, &found.results))
    }

    async fn in_other_series(&self) -> Result<Option<Brief>, ApiError> {
        let own = &self.own.run;
        let own_stem = own.name.as_deref().map(Series::stem_of);
        let mut heads: Vec<_> = store::heads(self.api, Some(&own.namespace), "").await?.into_iter().collect();
        heads.retain(|(series, _)| Some(&series.stem) != own_stem.as_ref());
        heads.sort_by_cached_key(|(_, pages)| prune::last_written(pages).duration_since(self.start).abs());
        for batch in heads[..heads.len().min(MOST_SERIES)].chunks(BATCH) {
            let glances = future::try_join_all(batch.iter().map(|(series, pages)| self.glance(series, pages))).await?;
            let (mut runs, mut unsure) = (Vec::new(), Vec::new());
            for ((series, pages), glanced) in batch.iter().zip(glances) {
                let is_unsure = |run: &Run<()>| run.word.is_none() && run.workflow() == own.workflow();
                if pages.len() > 1 && glanced.iter().any(is_unsure) {
                    unsure.push(series);
                } else {
                    runs.extend(glanced);
                }
            }
            for series in unsure.into_iter().take(MOST_READ_WHOLE) {
                runs.extend(self.read_whole(series).await?);
            }
            if let Some(previous) = self.latest(&runs) {
                return Ok(Some(previous));
            }
        }
        Ok(None)
    }
}

/// It is only a comparison, so a read that fails leaves it out. A run of no workflow is compared with its namesakes.
pub async fn find(api: &Api, own: &Found) -> Option<Brief> {
    let search = Search { api, own, start: own.run.started_at()? };
    let elsewhere = if own.run.workflow().is_some() { search.in_other_series().await.ok()? } else { None };
    [search.latest(&own.others), elsewhere].into_iter().flatten().max_by_key(|brief| brief.started_at)
}
