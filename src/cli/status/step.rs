//! What the subtasks of one step add up to. These types are also the JSON output.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Serialize;

use crate::{
    ledger::Record,
    outcome::{Loss, Outcome},
    runs::{Counts, State, Subtask, is_oom_kill},
};

const TOP: usize = 3;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct OomKills {
    /// In bytes. `None` if the container had none, or it was not recorded.
    pub limit: Option<u64>,
    pub pods: usize,
}

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Tally {
    pub name: String,
    pub pods: usize,
}

#[derive(Serialize)]
pub struct Slow {
    pub index: Option<u32>,
    pub pod: String,
    pub seconds: i64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Step {
    #[serde(rename = "step")]
    pub name: Option<String>,
    pub task: Option<String>,
    pub pods: usize,
    pub total: usize,
    pub counts: Counts,
    pub failed_indexes: String,
    pub preempted_indexes: String,
    pub aborted_indexes: String,
    /// These and the losses count every attempt.
    pub causes: Vec<Tally>,
    pub oom_kills: Vec<OomKills>,
    pub lost_by_node: Vec<Tally>,
    pub lost_by_instance_type: Vec<Tally>,
    pub lost_seconds: u64,
    pub median_seconds: Option<i64>,
    pub slowest: Vec<Slow>,
    #[serde(skip)]
    pub states: BTreeMap<u32, State>,
    /// The last attempts that did not succeed and have no index to go by.
    #[serde(skip)]
    pub unsuccessful_pods: Vec<(Outcome, String)>,
}

impl Step {
    pub fn of(subtasks: &[Subtask<Record>]) -> Self {
        let attempts: Vec<_> = subtasks.iter().flat_map(Subtask::attempts).collect();
        let latest: Vec<_> = subtasks.iter().map(|subtask| subtask.last).collect();
        let states: BTreeMap<_, _> = latest.iter().filter_map(|it| Some((it.detail.index?, it.state))).collect();
        let indexes = |outcome| {
            ranges(states.iter().filter(|(_, state)| **state == State::Ended(outcome)).map(|(index, _)| *index))
        };

        let ended = || attempts.iter().filter(|it| it.state.has_ended()).map(|it| &it.detail);
        let lost = || ended().filter(|record| record.outcome == Outcome::Preempted);
        // A full node or a busy queue says nothing of the type of machine.
        let lost_to_machines = lost().filter(|record| record.loss() == Some(Loss::Machine));
        let mut oom_kills = BTreeMap::<_, usize>::new();
        for record in ended().filter(|record| is_oom_kill(record)) {
            *oom_kills.entry(record.oom_limit).or_default() += 1;
        }
        let unindexed = latest.iter().filter(|it| it.state.is_unsuccessful() && it.detail.index.is_none());
        let unsuccessful = ended().filter(|record| record.outcome != Outcome::Succeeded);

        // A pod that was stopped says nothing of how long the work takes. One that still runs may be the straggler.
        let timed = latest.iter().filter(|it| !matches!(it.state, State::Ended(outcome) if !outcome.has_own_result()));
        let mut timed: Vec<_> = timed.filter_map(|it| Some((it.detail.duration()?.as_secs(), it))).collect();
        timed.sort_by_key(|(seconds, _)| Reverse(*seconds));
        let finished: Vec<_> = timed.iter().filter(|(_, it)| it.state != State::Running).collect();
        let median_seconds = finished.get(finished.len() / 2).map(|(seconds, _)| *seconds);
        let slowest =
            timed.iter().take(TOP).filter(|(seconds, _)| median_seconds.is_some_and(|median| *seconds > median));
        Self {
            name: attempts.first().and_then(|it| it.detail.step.clone()),
            task: attempts.iter().find_map(|it| it.detail.task.clone()),
            pods: attempts.len(),
            total: latest.len(),
            counts: Counts::of(subtasks),
            failed_indexes: indexes(Outcome::Failed),
            preempted_indexes: indexes(Outcome::Preempted),
            aborted_indexes: indexes(Outcome::Aborted),
            causes: most_common(unsuccessful.map(|it| format!("{}/{}", it.outcome, it.reason)), usize::MAX),
            oom_kills: oom_kills.into_iter().map(|(limit, pods)| OomKills { limit, pods }).collect(),
            lost_by_node: most_common(lost().filter_map(|it| it.node.clone()), TOP),
            lost_by_instance_type: most_common(lost_to_machines.filter_map(|it| it.instance_type.clone()), TOP),
            lost_seconds: lost().map(Record::lost_seconds).sum(),
            median_seconds,
            slowest: slowest
                .map(|&(seconds, it)| Slow { index: it.detail.index, pod: it.detail.pod.clone(), seconds })
                .collect(),
            states,
            unsuccessful_pods: unindexed.map(|it| (it.detail.outcome, it.detail.pod.clone())).collect(),
        }
    }
}

fn most_common(names: impl Iterator<Item = String>, most: usize) -> Vec<Tally> {
    let mut counts = BTreeMap::<_, usize>::new();
    for name in names {
        *counts.entry(name).or_default() += 1;
    }
    let mut tallies: Vec<_> = counts.into_iter().map(|(name, pods)| Tally { name, pods }).collect();
    tallies.sort_by_key(|tally| Reverse(tally.pods));
    tallies.truncate(most);
    tallies
}

/// Ascending numbers as `3,17-19`.
fn ranges(indexes: impl Iterator<Item = u32>) -> String {
    let indexes: Vec<_> = indexes.collect();
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run.iter().map(u32::to_string).collect(),
    };
    indexes.chunk_by(|before, after| after - before == 1).map(range).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        outcome::Outcome::{Failed, Preempted, Succeeded},
        runs::fixtures::{of_map, pod, runs},
    };

    fn step(pods: &[(u32, u32, Outcome, i64)]) -> Step {
        let records =
            pods.iter().map(|&(index, attempt, outcome, second)| of_map(index, attempt, pod("", outcome, second)));
        Step::of(&runs(records.collect(), &[])[0].subtasks())
    }

    #[test]
    fn neighbours_become_ranges() {
        assert_eq!(ranges([3, 17, 18, 19, u32::MAX].into_iter()), "3,17-19,4294967295");
        assert_eq!(ranges([].into_iter()), "");
    }

    #[test]
    fn an_index_counts_by_its_latest_attempt_and_losses_by_every_attempt() {
        let step = step(&[(0, 1, Succeeded, 10), (0, 0, Preempted, 30), (1, 0, Failed, 20)]);
        assert_eq!((step.counts.ended.succeeded, step.counts.ended.failed, step.counts.ended.preempted), (1, 1, 0));
        assert_eq!((step.failed_indexes.as_str(), step.lost_seconds, step.causes.len()), ("1", 5, 2));
    }

    #[test]
    fn after_a_retry_of_the_whole_map_node_the_newest_pod_counts() {
        let step = step(&[(0, 0, Failed, 10), (0, 1, Failed, 20), (0, 0, Succeeded, 30)]);
        assert_eq!((step.counts.ended.succeeded, step.counts.ended.failed), (1, 0));
    }
}
