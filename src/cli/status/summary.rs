//! What a run's pods add up to. These types are also the JSON output.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Serialize;

use crate::{
    ledger::Record,
    outcome::{self, Outcome},
};

const TOP: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Running,
    /// It exited 0, and its engine has yet to save whether that was a success.
    Held,
    Ended(Outcome),
}

pub struct Attempt {
    pub state: State,
    /// For a pod that still runs, its outcome and reason mean nothing.
    pub record: Record,
}

#[derive(Debug, Default, Serialize)]
pub struct Counts {
    #[serde(flatten)]
    pub ended: outcome::Counts,
    pub running: usize,
    pub held: usize,
}

impl Counts {
    fn add(&mut self, state: State) {
        match state {
            State::Ended(outcome) => self.ended.add(outcome),
            State::Running => self.running += 1,
            State::Held => self.held += 1,
        }
    }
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
    /// By each index's latest attempt.
    pub counts: Counts,
    pub failed_indexes: String,
    pub preempted_indexes: String,
    pub aborted_indexes: String,
    /// These and the losses count every attempt.
    pub causes: Vec<Tally>,
    pub lost_by_node: Vec<Tally>,
    pub lost_by_instance_type: Vec<Tally>,
    pub lost_seconds: u64,
    pub median_seconds: Option<i64>,
    pub slowest: Vec<Slow>,
    #[serde(skip)]
    pub states: BTreeMap<u32, State>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub namespace: String,
    pub run: Option<String>,
    pub workflow: Option<String>,
    /// Some of the run's older records were pruned, so the rest counts only what is left.
    pub partial: bool,
    pub first_failure: Option<Record>,
    /// The first failure at an index that no later attempt has cured, if that is another one.
    pub first_standing_failure: Option<Record>,
    pub steps: Vec<Step>,
}

impl Summary {
    pub fn of(attempts: &[Attempt]) -> Self {
        let mut by_step = BTreeMap::<_, Vec<_>>::new();
        for attempt in attempts {
            by_step.entry(&attempt.record.step).or_default().push(attempt);
        }
        let steps: Vec<_> = by_step.into_values().map(|attempts| Step::of(&attempts)).collect();
        let is_cured = |record: &Record| {
            let state =
                steps.iter().find(|step| step.name == record.step).and_then(|step| step.states.get(&record.index?));
            matches!(state, Some(State::Held | State::Ended(Outcome::Succeeded)))
        };
        let first = |outcome, must_stand: bool| {
            let records = attempts.iter().filter(|it| it.state == State::Ended(outcome)).map(|it| &it.record);
            records
                .filter(|it| !must_stand || !is_cured(it))
                .min_by_key(|it| (it.ended_at(), it.recorded_at, it.index))
                .cloned()
        };
        let standing = first(Outcome::Failed, true).or_else(|| first(Outcome::Preempted, true));
        let first_failure = first(Outcome::Failed, false).or_else(|| standing.clone());
        let records = || attempts.iter().map(|attempt| &attempt.record);
        Self {
            namespace: records().next().map(|record| record.namespace.clone()).unwrap_or_default(),
            run: records().find_map(|record| record.run.clone()),
            workflow: records().find_map(|record| record.workflow.clone()),
            partial: false,
            first_standing_failure: standing.filter(|standing| Some(standing) != first_failure.as_ref()),
            first_failure,
            steps,
        }
    }
}

/// Attempt numbers repeat where a whole map node was retried, and Jobs often have none. Then time decides.
fn latest<'a>(attempts: &[&'a Attempt]) -> Option<&'a Attempt> {
    let mut numbers: Vec<_> = attempts.iter().map(|it| it.record.attempt).collect();
    numbers.sort_unstable();
    numbers.dedup();
    let by_number = numbers.len() == attempts.len();
    attempts.iter().copied().max_by_key(|it| {
        let record = &it.record;
        (
            record.attempt.filter(|_| by_number),
            it.state == State::Running,
            record.ended_at(),
            record.recorded_at,
            record.attempt,
        )
    })
}

impl Step {
    fn of(attempts: &[&Attempt]) -> Self {
        // A pod without an index stands for itself.
        let mut by_index = BTreeMap::<_, Vec<_>>::new();
        for attempt in attempts {
            by_index.entry(attempt.record.index.ok_or(&attempt.record.uid)).or_default().push(*attempt);
        }
        let latest: Vec<_> = by_index.values().filter_map(|attempts| latest(attempts)).collect();
        let mut counts = Counts::default();
        for attempt in &latest {
            counts.add(attempt.state);
        }
        let states: BTreeMap<_, _> = latest.iter().filter_map(|it| Some((it.record.index?, it.state))).collect();
        let indexes = |outcome| {
            ranges(states.iter().filter(|(_, state)| **state == State::Ended(outcome)).map(|(index, _)| *index))
        };

        let ended = || attempts.iter().filter(|it| matches!(it.state, State::Ended(_))).map(|it| &it.record);
        let lost = || ended().filter(|record| record.outcome == Outcome::Preempted);
        let unsuccessful = ended().filter(|record| record.outcome != Outcome::Succeeded);

        // A pod that was stopped says nothing of how long the work takes. One that still runs may be the straggler.
        let timed = latest.iter().filter(|it| !matches!(it.state, State::Ended(outcome) if !outcome.has_own_result()));
        let mut timed: Vec<_> = timed.filter_map(|it| Some((it.record.duration()?.as_secs(), it))).collect();
        timed.sort_by_key(|(seconds, _)| Reverse(*seconds));
        let finished: Vec<_> = timed.iter().filter(|(_, it)| it.state != State::Running).collect();
        let median_seconds = finished.get(finished.len() / 2).map(|(seconds, _)| *seconds);
        let slowest =
            timed.iter().take(TOP).filter(|(seconds, _)| median_seconds.is_some_and(|median| *seconds > median));
        Self {
            name: attempts.first().and_then(|it| it.record.step.clone()),
            task: attempts.iter().find_map(|it| it.record.task.clone()),
            pods: attempts.len(),
            total: latest.len(),
            counts,
            failed_indexes: indexes(Outcome::Failed),
            preempted_indexes: indexes(Outcome::Preempted),
            aborted_indexes: indexes(Outcome::Aborted),
            causes: most_common(unsuccessful.map(|it| format!("{}/{}", it.outcome, it.reason)), usize::MAX),
            lost_by_node: most_common(lost().filter_map(|it| it.node.clone()), TOP),
            lost_by_instance_type: most_common(lost().filter_map(|it| it.instance_type.clone()), TOP),
            lost_seconds: lost().map(Record::lost_seconds).sum(),
            median_seconds,
            slowest: slowest
                .map(|&(seconds, it)| Slow { index: it.record.index, pod: it.record.pod.clone(), seconds })
                .collect(),
            states,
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
    use jiff::Timestamp;

    use super::*;
    use crate::outcome::Outcome::{Failed, Preempted, Succeeded};

    fn summary(pods: &[(u32, u32, Outcome, i64)]) -> Summary {
        let attempt = |&(index, attempt, outcome, second): &(u32, u32, Outcome, i64)| Attempt {
            state: State::Ended(outcome),
            record: Record {
                index: Some(index),
                attempt: Some(attempt),
                outcome,
                started_at: Some(Timestamp::UNIX_EPOCH),
                finished_at: Timestamp::from_second(second).ok(),
                ..Record::default()
            },
        };
        Summary::of(&pods.iter().map(attempt).collect::<Vec<_>>())
    }

    #[test]
    fn neighbours_become_ranges() {
        assert_eq!(ranges([3, 17, 18, 19, u32::MAX].into_iter()), "3,17-19,4294967295");
        assert_eq!(ranges([].into_iter()), "");
    }

    #[test]
    fn an_index_counts_by_its_latest_attempt_and_losses_by_every_attempt() {
        let step = &summary(&[(0, 1, Succeeded, 10), (0, 0, Preempted, 30), (1, 0, Failed, 20)]).steps[0];
        assert_eq!((step.counts.ended.succeeded, step.counts.ended.failed, step.counts.ended.preempted), (1, 1, 0));
        assert_eq!((step.failed_indexes.as_str(), step.lost_seconds, step.causes.len()), ("1", 30, 2));
    }

    #[test]
    fn after_a_retry_of_the_whole_map_node_the_newest_pod_counts() {
        let step = &summary(&[(0, 0, Failed, 10), (0, 1, Failed, 20), (0, 0, Succeeded, 30)]).steps[0];
        assert_eq!((step.counts.ended.succeeded, step.counts.ended.failed), (1, 0));
    }

    #[test]
    fn a_cured_first_failure_is_followed_by_the_first_that_stands() {
        let summary = summary(&[(0, 0, Failed, 10), (0, 1, Succeeded, 15), (2, 0, Failed, 30), (1, 0, Failed, 20)]);
        assert_eq!(summary.first_failure.unwrap().index, Some(0));
        assert_eq!(summary.first_standing_failure.unwrap().index, Some(1));
    }
}
