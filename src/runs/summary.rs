//! A run's line in the list of runs. For a large run the janitor stores it, so that the list need not read the records.

use serde::{Deserialize, Serialize};

use super::{Attempt, Counts, Run, group};
use crate::{
    cluster::{Api, ApiError},
    engine::RunResult,
    ledger::{Series, read, store, summary},
};

/// A name that very many runs share has no summary.
const MAX_BYTES: usize = 8 << 10;

#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub run: Run<()>,
    pub counts: Counts,
}

impl Summary {
    pub fn of_all(attempts: Vec<Attempt<()>>, results: &[(String, RunResult)]) -> Vec<Self> {
        group(attempts, results).into_iter().map(|run| Self { counts: run.counts(), run }).collect()
    }

    /// `None` means that the records have to be read after all.
    pub fn parse(stored: &str) -> Option<Vec<Self>> {
        serde_json::from_str(stored).ok()
    }
}

/// Reads the series, and stores the summaries of its runs.
pub async fn write(api: &Api, series: &Series) -> Result<(), ApiError> {
    let (pages, mut attempts) = (store::heads_of(api, series).await?, Vec::new());
    if !summary::is_wanted(&pages) {
        return Ok(());
    }
    let mut reading = read::pages(api, &[(series, &pages)], |it| attempts.push(Attempt::recorded(it, drop))).await?;
    reading.results.iter_mut().for_each(|(_, result)| result.error = None);
    let text = serde_json::to_string(&Summary::of_all(attempts, &reading.results)).map_err(ApiError::unreadable)?;
    // Only a reader of the records can warn of those that are spoilt.
    let is_usable = text.len() <= MAX_BYTES && reading.spoilt_count == 0;
    summary::store(api, series, &pages, if is_usable { &text } else { "" }).await
}
