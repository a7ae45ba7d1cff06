//! Chooses what to delete so that ledgers stay within their age and size limits.
//!
//! A run goes whole. A busy one loses its oldest pages instead, and keeps its last, where its writers are, and those
//! with pods that are not released.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
};

use jiff::{SignedDuration, Timestamp};

use super::{page::PageHead, series::Series, store::Heads};

/// A run can be between two pods, so a namespace's newest run counts as busy for this long after its last record.
const LULL: SignedDuration = SignedDuration::from_mins(5);

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub retention: SignedDuration,
    pub max_bytes: u64,
    /// A younger page stays. If its name were free again, a slow write that was aimed at that name could land.
    pub youngest: SignedDuration,
}

/// What the janitor still has to do with a run.
#[derive(Debug, Default)]
pub struct Use {
    pub has_running_pods: bool,
    pub pages_with_unreleased_pods: BTreeSet<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Limit {
    Age,
    Size,
}

#[derive(Debug, Clone)]
pub struct Pruning {
    /// Oldest first, so that a run whose pruning is cut short reads as partial.
    pub pages: Vec<PageHead>,
    pub is_whole: bool,
    pub limit: Limit,
}

impl Pruning {
    pub fn last_written(&self) -> Timestamp {
        last_written(&self.pages)
    }
}

pub fn bytes(pages: &[PageHead]) -> u64 {
    pages.iter().map(|page| u64::from(page.bytes)).sum()
}

pub fn last_written(pages: &[PageHead]) -> Timestamp {
    pages.iter().map(|page| page.written_at).max().unwrap_or_default()
}

/// What is spared counts as pruned all the same, so that a namespace cannot push out another's records by keeping its
/// own in use.
pub fn plan(runs: Heads, in_use: &BTreeMap<Series, Use>, limits: Limits, now: Timestamp) -> BTreeMap<Series, Pruning> {
    let age = |pages: &[PageHead]| now.duration_since(last_written(pages));
    let is_old_enough = |page: &PageHead| now.duration_since(page.written_at) >= limits.youngest;
    let mut plan = BTreeMap::new();
    // Returns the bytes that no longer count.
    let mut prune = |series: Series, mut pages: Vec<PageHead>, is_busy: bool, limit, excess: u64| {
        let (all_bytes, mut freed) = (bytes(&pages), 0);
        if is_busy {
            let spared = in_use.get(&series).map(|it| &it.pages_with_unreleased_pods);
            pages.pop();
            pages.retain(|page| {
                let goes = freed < excess && is_old_enough(page) && spared.is_none_or(|it| !it.contains(&page.number));
                freed += if goes { u64::from(page.bytes) } else { 0 };
                goes
            });
        }
        if !pages.is_empty() && pages.iter().all(is_old_enough) {
            plan.insert(series, Pruning { pages, is_whole: !is_busy, limit });
        }
        if freed >= excess { freed } else { all_bytes }
    };

    let mut by_namespace = BTreeMap::<_, Vec<_>>::new();
    for (series, pages) in runs {
        let usage = in_use.get(&series);
        if age(&pages) > limits.retention && usage.is_none_or(|it| !it.has_running_pods) {
            prune(series, pages, usage.is_some(), Limit::Age, u64::MAX);
        } else {
            by_namespace.entry(series.namespace.clone()).or_default().push((series, pages));
        }
    }
    let mut largest: BinaryHeap<(u64, _)> = BinaryHeap::new();
    for (namespace, runs) in &mut by_namespace {
        runs.sort_by_cached_key(|(_, pages)| Reverse(pages.iter().map(PageHead::recency).max()));
        largest.push((runs.iter().map(|(_, pages)| bytes(pages)).sum(), namespace.clone()));
    }
    let mut total: u64 = largest.iter().map(|(bytes, _)| bytes).sum();
    while total > limits.max_bytes
        && let Some((own_bytes, namespace)) = largest.pop()
        && let Some(newest_first) = by_namespace.get_mut(&namespace)
        && let Some((series, pages)) = newest_first.pop()
    {
        let is_busy = in_use.contains_key(&series) || (newest_first.is_empty() && age(&pages) < LULL);
        let freed = prune(series, pages, is_busy, Limit::Size, total - limits.max_bytes);
        total -= freed;
        largest.push((own_bytes - freed, namespace));
    }
    plan
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: i64 = 3600;

    /// Each run is its namespace, its name, its number of 10-byte pages and their age in seconds, in the order of writing.
    fn pruned(runs: &[(&str, &str, u32, i64)], in_use: Vec<(&str, Use)>, max_bytes: u64) -> Vec<String> {
        let now = Timestamp::from_second(1_800_000_000).unwrap();
        let series = |namespace: &str, stem: &str| Series { namespace: namespace.into(), stem: stem.into() };
        let runs = runs.iter().zip(1..).map(|(&(namespace, stem, count, age), version)| {
            let written_at = now - SignedDuration::from_secs(age);
            (
                series(namespace, stem),
                (0..count)
                    .map(|number| PageHead { number, version, bytes: 10, written_at, ..<_>::default() })
                    .collect(),
            )
        });
        let in_use = in_use.into_iter().map(|(stem, usage)| (series("a", stem), usage)).collect();
        let limits =
            Limits { retention: SignedDuration::from_hours(168), max_bytes, youngest: SignedDuration::from_mins(1) };
        let describe = |(series, it): (Series, Pruning)| {
            let pages: Vec<_> = it.pages.iter().map(|page| page.number).collect();
            format!(
                "{} {:?} {}",
                series.stem,
                it.limit,
                if it.is_whole { "whole".into() } else { format!("{pages:?}") }
            )
        };
        plan(runs.collect(), &in_use, limits, now).into_iter().map(describe).collect()
    }

    #[test]
    fn old_runs_go_and_their_size_no_longer_counts() {
        assert_eq!(pruned(&[("a", "old", 9, 169 * HOUR), ("a", "new", 9, 167 * HOUR)], vec![], 100), ["old Age whole"]);
    }

    #[test]
    fn the_largest_namespace_loses_its_oldest_runs_first() {
        let runs = [
            ("b", "oldest", 3, 100 * HOUR),
            ("a", "third", 4, HOUR),
            ("a", "first", 4, 3 * HOUR),
            ("a", "second", 4, 2 * HOUR),
        ];
        assert_eq!(pruned(&runs, vec![], 100), ["first Size whole", "second Size whole"]);
        assert_eq!(pruned(&runs, vec![], 150), [""; 0]);
    }

    #[test]
    fn runs_of_one_second_go_in_the_order_in_which_they_were_written() {
        let runs = [("a", "first", 4, HOUR), ("a", "second", 4, HOUR), ("a", "last", 4, HOUR)];
        assert_eq!(pruned(&runs, vec![], 80), ["first Size whole"]);
    }

    #[test]
    fn a_busy_run_loses_only_the_oldest_pages_that_it_must_and_can() {
        let busy = || vec![("run", Use { pages_with_unreleased_pods: [1].into(), ..Use::default() })];
        let runs = [("a", "run", 6, HOUR), ("b", "bystander", 2, 9 * HOUR)];
        assert_eq!(pruned(&runs, busy(), 60), ["run Size [0, 2]"]);
        assert_eq!(pruned(&runs, busy(), 25), ["run Size [0, 2, 3, 4]"]);
        assert_eq!(pruned(&[("a", "run", 4, 169 * HOUR)], busy(), 100), ["run Age [0, 2]"]);
    }

    #[test]
    fn a_running_pod_keeps_its_run_from_aging_and_not_from_growing_too_large() {
        let running = || vec![("run", Use { has_running_pods: true, ..Use::default() })];
        assert_eq!(pruned(&[("a", "run", 4, 169 * HOUR)], running(), 100), [""; 0]);
        assert_eq!(pruned(&[("a", "run", 4, 169 * HOUR)], running(), 30), ["run Size [0]"]);
    }

    #[test]
    fn a_run_that_was_just_written_to_is_not_taken_for_finished() {
        assert_eq!(pruned(&[("a", "run", 4, 30)], vec![], 20), [""; 0]);
        assert_eq!(pruned(&[("a", "run", 4, 90)], vec![], 20), ["run Size [0, 1]"]);
        assert_eq!(pruned(&[("a", "run", 4, HOUR)], vec![], 20), ["run Size whole"]);
    }
}
