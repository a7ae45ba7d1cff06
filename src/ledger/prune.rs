//! Keeps ledgers within their age and size limits, a whole run at a time.

use std::collections::{BTreeMap, BinaryHeap, HashMap};

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::{
    Series,
    page::{BYTES_ANNOTATION, written_at},
    read,
};
use crate::{
    cluster::{Api, ApiError, Call, api::found},
    pod::wire,
};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Run {
    pub series: Series,
    pub bytes: u64,
    pub last_written: Timestamp,
    /// Each page's number and resource version.
    pages: Vec<(u32, u64)>,
}

/// Measures every run from its pages' metadata.
pub async fn survey(api: &Api, namespace: Option<&str>) -> Result<Vec<Run>, ApiError> {
    let mut runs = BTreeMap::<Series, (u64, Timestamp, Vec<(u32, u64)>)>::new();
    let now = api.now();
    read::metadata(api, namespace, "", |meta| {
        let Some((series, number)) = Series::of_page(meta) else { return };
        let (bytes, last_written, pages) = runs.entry(series).or_default();

        *bytes += u64::from(wire::parse::<u32>(meta.annotation(BYTES_ANNOTATION)).unwrap_or_default());
        *last_written = written_at(meta, now).max(*last_written);
        pages.push((number, meta.version()));
    })
    .await?;
    Ok(runs
        .into_iter()
        .map(|(series, (bytes, last_written, pages))| Run { series, bytes, last_written, pages })
        .collect())
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Limit {
    Age,
    Size,
}

/// The runs that are past a limit. The caller spares those that are in use; they count as pruned all the same, so
/// that a namespace cannot push out another's records by keeping its own in use.
pub fn overdue(runs: Vec<Run>, retention: SignedDuration, max_bytes: u64, now: Timestamp) -> Vec<(Run, Limit)> {
    let (old, mut kept): (Vec<_>, Vec<_>) =
        runs.into_iter().partition(|run| now.duration_since(run.last_written) > retention);
    let mut overdue: Vec<_> = old.into_iter().map(|run| (run, Limit::Age)).collect();
    let mut total: u64 = kept.iter().map(|run| run.bytes).sum();

    kept.sort_by_key(|run| std::cmp::Reverse(run.last_written));
    let mut newest_first = HashMap::<_, Vec<Run>>::new();
    for run in kept {
        newest_first.entry(run.series.namespace.clone()).or_default().push(run);
    }
    let mut largest: BinaryHeap<(u64, _)> = newest_first
        .iter()
        .map(|(namespace, runs)| (runs.iter().map(|run| run.bytes).sum(), namespace.clone()))
        .collect();
    while total > max_bytes
        && let Some((bytes, namespace)) = largest.pop()
        && let Some(run) = newest_first.get_mut(&namespace).and_then(Vec::pop)
    {
        total -= run.bytes;
        largest.push((bytes - run.bytes, namespace));
        overdue.push((run, Limit::Size));
    }
    overdue
}

/// Returns false, and stops, if the run was written to after the survey. The last page goes first to find that out.
pub async fn delete(api: &Api, mut run: Run) -> Result<bool, ApiError> {
    run.pages.sort_unstable();
    for (number, version) in run.pages.into_iter().rev() {
        let options = json!({"preconditions": {"resourceVersion": version.to_string()}});
        match found(api.bytes(Call::delete(&run.series.page_path(number), &options)).await) {
            Err(error) if error.is_conflict() => return Ok(false),
            result => result?,
        };
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pruned(runs: &[(&str, &str, u64, i64)], max_bytes: u64) -> Vec<(String, Limit)> {
        let now = Timestamp::from_second(1_800_000_000).unwrap();
        let runs = runs.iter().map(|&(namespace, stem, bytes, hours_old)| Run {
            series: Series { namespace: namespace.into(), stem: stem.into() },
            last_written: now - SignedDuration::from_hours(hours_old),
            pages: Vec::new(),
            bytes,
        });
        let overdue = overdue(runs.collect(), SignedDuration::from_hours(168), max_bytes, now);
        overdue.into_iter().map(|(run, limit)| (run.series.stem.into(), limit)).collect()
    }

    #[test]
    fn old_runs_go_and_their_size_no_longer_counts() {
        assert_eq!(pruned(&[("a", "old", 90, 169), ("a", "new", 90, 167)], 100), [("old".into(), Limit::Age)]);
    }

    #[test]
    fn the_largest_namespace_loses_its_oldest_runs_first() {
        let runs =
            [("small", "oldest", 30, 100), ("big", "third", 40, 1), ("big", "first", 40, 3), ("big", "second", 40, 2)];
        assert_eq!(pruned(&runs, 100), [("first".into(), Limit::Size), ("second".into(), Limit::Size)]);
        assert_eq!(pruned(&runs, 150), []);
    }
}
