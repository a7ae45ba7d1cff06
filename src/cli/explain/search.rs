//! Finds a pod's records by its name alone, although ledgers are filed by run.

use std::cmp::Reverse;

use crate::{
    cluster::{Api, ApiError},
    ledger::{PageHead, Record, keep_earliest, read, store},
};

/// How many of the newest pages each try reads. They are the likeliest to hold the pod that someone asks about.
const NEWEST_PAGES: [usize; 2] = [64, 512];

/// Oldest first. The search ends with the first try that finds any.
pub async fn records_named(api: &Api, namespace: Option<&str>, name: &str) -> Result<Vec<Record>, ApiError> {
    let listed = store::heads(api, namespace, "").await?;
    let mut newest: Vec<_> = listed.values().flatten().map(PageHead::recency).collect();
    newest.sort_unstable_by_key(|recency| Reverse(*recency));
    // A pod's name nearly always starts with its run's.
    let mut of_its_run = read::tails(&listed, |_| true);
    of_its_run.retain(|(series, _)| name.strip_prefix(&*series.stem).is_some_and(|rest| rest.starts_with('-')));
    let cutoffs = NEWEST_PAGES.into_iter().filter_map(|count| newest.get(count));
    let recent = cutoffs.map(|cutoff| read::tails(&listed, |page| page.recency() > *cutoff));

    let mut records = Vec::new();
    for tails in [of_its_run].into_iter().chain(recent) {
        read::pages(api, &tails, |record| records.extend((record.pod == name).then_some(record))).await?;
        if !records.is_empty() {
            break;
        }
    }
    if records.is_empty() {
        let (tails, keep) =
            (read::tails(&listed, |_| true), |it: Record| records.extend((it.pod == name).then_some(it)));
        read::at_least(api, namespace, &listed, &tails, keep).await?;
    }
    keep_earliest(&mut records, Record::origin);
    records.sort_by_key(|record| record.recorded_at);
    Ok(records)
}
