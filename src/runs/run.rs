//! Sorts attempts and results into runs. A name can be used again, so a run is its owner's UID wherever it has one.

use std::{cmp::Reverse, collections::BTreeMap};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{
    attempt::{Attempt, Tie},
    subtask::{Counts, Subtask, subtasks},
};
use crate::{
    engine::{Family, RunResult, RunState},
    ledger::keep_earliest,
    pod::Uid,
};

#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Run<T> {
    pub namespace: String,
    pub name: Option<String>,
    pub engine: Family,
    pub uid: Option<Uid>,
    /// What its owner says, or said last.
    pub word: Option<RunResult>,
    pods: Outline,
    /// None if the run comes from a summary.
    #[serde(skip)]
    pub attempts: Vec<Attempt<T>>,
}

/// What a run's attempts add up to, apart from their counts.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Outline {
    workflow: Option<String>,
    first_began_at: Option<Timestamp>,
    last_ended_at: Option<Timestamp>,
    last_noted_at: Option<Timestamp>,
    has_owner: bool,
    #[serde(skip)]
    has_unfinished: bool,
    #[serde(skip)]
    last_sequence: usize,
}

impl<T> Run<T> {
    fn add(&mut self, attempt: Attempt<T>) {
        let pods = &mut self.pods;
        pods.workflow = pods.workflow.take().or_else(|| attempt.workflow.as_deref().map(Into::into));
        pods.first_began_at = pods.first_began_at.into_iter().chain([attempt.began_at]).min();
        pods.last_ended_at = pods.last_ended_at.max(Some(attempt.ended_at));
        pods.last_noted_at = pods.last_noted_at.max(Some(attempt.noted_at));
        pods.has_owner |= attempt.tie == Tie::Owner || (attempt.engine != Family::Generic && attempt.owner.is_some());
        pods.has_unfinished |= !attempt.state.has_ended();
        pods.last_sequence = pods.last_sequence.max(attempt.sequence);
        self.attempts.push(attempt);
    }

    pub fn workflow(&self) -> Option<&str> {
        self.word.as_ref().and_then(|word| word.workflow.as_deref()).or(self.pods.workflow.as_deref())
    }

    pub fn subtasks(&self) -> Vec<Subtask<'_, T>> {
        subtasks(&self.attempts)
    }

    pub fn counts(&self) -> Counts {
        Counts::of(&self.subtasks())
    }

    pub fn has_unfinished_pods(&self) -> bool {
        self.pods.has_unfinished
    }

    /// Whether an owner may yet give it a result.
    pub fn awaits_owner(&self) -> bool {
        self.word.is_none() && self.pods.has_owner
    }

    pub fn result(&self) -> Option<RunState> {
        self.word.as_ref().map(|word| word.result).or_else(|| self.has_unfinished_pods().then_some(RunState::Running))
    }

    /// Without an owner's word, the counts of its subtasks tell.
    pub fn has_failed(&self, Counts { ended, .. }: &Counts) -> bool {
        match self.result() {
            Some(result) => matches!(result, RunState::Failed | RunState::Aborted),
            None => ended.failed + ended.preempted + ended.aborted > 0,
        }
    }

    pub fn started_at(&self) -> Option<Timestamp> {
        self.word.as_ref().and_then(|word| word.started_at).or(self.pods.first_began_at)
    }

    /// `None` while it runs, or may.
    pub fn finished_at(&self) -> Option<Timestamp> {
        if self.result() == Some(RunState::Running) {
            return None;
        }
        self.word.as_ref().and_then(|word| word.finished_at).or(self.pods.last_ended_at)
    }

    pub fn duration(&self, now: Timestamp) -> Option<SignedDuration> {
        let end = if self.result() == Some(RunState::Running) { now } else { self.finished_at()? };
        Some(end.duration_since(self.started_at()?).max(SignedDuration::ZERO))
    }

    pub fn last_active_at(&self) -> Timestamp {
        let of_owner = self.word.iter().flat_map(|word| [word.started_at, word.finished_at]);
        of_owner.chain([self.pods.last_noted_at]).flatten().max().unwrap_or_default()
    }

    /// Later runs have a greater one.
    pub fn order(&self) -> impl Ord + use<T> {
        let start = self.started_at().into_iter().chain(self.pods.first_began_at).min();
        (start, self.last_active_at(), self.pods.last_sequence)
    }
}

/// Ordered by namespace and name. Of those with one name, the one that the name stands for comes first.
pub fn group<T>(mut attempts: Vec<Attempt<T>>, results: &[(String, RunResult)]) -> Vec<Run<T>> {
    for (sequence, attempt) in attempts.iter_mut().enumerate() {
        attempt.sequence = sequence;
    }
    keep_earliest(&mut attempts, |attempt| attempt.origin);
    let mut by_name = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
    while let Some(attempt) = attempts.pop() {
        let namespace = attempt.namespace.as_deref().unwrap_or_default().to_owned();
        by_name.entry((namespace, attempt.run.as_deref().map(str::to_lowercase))).or_default().0.push(attempt);
        // A whole ledger's attempts are not held twice.
        if attempts.len() < attempts.capacity() / 4 * 3 {
            attempts.shrink_to_fit();
        }
    }
    for (namespace, result) in results {
        by_name.entry((namespace.clone(), Some(result.run.to_lowercase()))).or_default().1.push(result);
    }
    by_name
        .into_iter()
        .flat_map(|((namespace, _), (attempts, results))| namesakes(&namespace, attempts, &results))
        .collect()
}

fn namesakes<T>(namespace: &str, attempts: Vec<Attempt<T>>, results: &[&RunResult]) -> Vec<Run<T>> {
    let mut runs = Vec::<Run<T>>::new();
    let find = |runs: &mut Vec<Run<T>>, name: Option<&str>, engine, uid| {
        runs.iter().position(|run| (run.engine, run.uid) == (engine, uid)).unwrap_or_else(|| {
            let (namespace, name) = (namespace.into(), name.map(Into::into));
            runs.push(Run { namespace, name, engine, uid, word: None, pods: Outline::default(), attempts: Vec::new() });
            runs.len() - 1
        })
    };
    for &result in results {
        let at = find(&mut runs, Some(&result.run), result.engine, Some(result.uid));
        runs[at].word.get_or_insert_with(|| result.clone());
    }
    let (owned, others): (Vec<_>, Vec<_>) = attempts.into_iter().partition(|it| it.tie == Tie::Owner);
    for attempt in owned {
        let at = find(&mut runs, attempt.run.as_deref(), attempt.engine, attempt.owner);
        runs[at].add(attempt);
    }
    runs.sort_by_cached_key(Run::order);
    let homes: Vec<_> = others.iter().map(|attempt| home_of(attempt, &runs)).collect();
    for (attempt, home) in others.into_iter().zip(homes) {
        let at = home.unwrap_or_else(|| find(&mut runs, attempt.run.as_deref(), attempt.engine, None));
        runs[at].add(attempt);
    }
    // Any pod can opt in under any name, so such pods never hide an engine's run.
    runs.sort_by_cached_key(|run| (run.engine == Family::Generic, Reverse(run.order())));
    runs
}

/// Which of these runs, oldest first, takes a pod whose owner is not known to be its run.
fn home_of<T>(attempt: &Attempt<T>, runs: &[Run<T>]) -> Option<usize> {
    let own_engine = || (0..runs.len()).filter(|at| runs[*at].engine == attempt.engine);
    let had_started =
        |at: &usize, by| runs[*at].word.as_ref().and_then(|word| word.started_at).is_none_or(|it| it <= by);
    match attempt.tie {
        Tie::Unrecorded => own_engine().find(|at| had_started(at, attempt.noted_at)),
        // Its owner is one action of a run, and the run's result comes from the root action.
        Tie::Name if attempt.engine != Family::Generic => {
            let rooted = || own_engine().filter(|at| runs[*at].attempts.is_empty());
            let of_root = rooted().find(|at| runs[*at].uid == attempt.owner);
            of_root.or_else(|| rooted().rfind(|at| had_started(at, attempt.began_at))).or_else(|| rooted().next())
        }
        Tie::Name | Tie::Owner => None,
    }
}

#[cfg(test)]
mod tests {
    use super::{super::fixtures::*, *};
    use crate::outcome::Outcome::{Failed, Preempted, Succeeded};

    /// Each run as the last attempts of its subtasks.
    fn shown(records: Vec<crate::ledger::Record>, results: &[RunResult]) -> Vec<String> {
        let names = |run: &Run<crate::ledger::Record>| {
            let mut pods: Vec<_> = run.subtasks().iter().map(|it| it.last.detail.pod.clone()).collect();
            pods.sort();
            pods.concat()
        };
        runs(records, results).iter().map(names).collect()
    }

    #[test]
    fn a_name_that_is_used_again_makes_two_runs_and_the_newer_comes_first() {
        let pods =
            vec![of_job(1, pod("a", Failed, 10)), of_job(2, pod("b", Failed, 30)), of_job(2, pod("c", Succeeded, 40))];
        assert_eq!(shown(pods, &[]), ["c", "a"]);
    }

    #[test]
    fn opted_in_pods_neither_join_nor_hide_an_engines_run() {
        let forged = crate::ledger::Record { engine: Family::Generic, ..of_map(0, 9, pod("b", Succeeded, 50)) };
        assert_eq!(shown(vec![of_map(0, 0, pod("a", Failed, 10)), forged], &[]), ["a", "b"]);
    }

    #[test]
    fn actions_go_to_the_run_of_their_time_and_each_is_a_subtask() {
        let pods = [(7, "a", Preempted, 10), (7, "b", Succeeded, 20), (8, "c", Failed, 15), (9, "d", Failed, 110)];
        let pods = pods.map(|(owner, name, outcome, second)| of_action(owner, pod(name, outcome, second)));
        let results = [(1, 0), (2, 100)].map(|(uid, second)| result(uid, Family::Flyte, RunState::Failed, second));
        assert_eq!(shown(pods.into(), &results), ["d", "bc"]);
    }

    #[test]
    fn a_record_of_the_first_release_joins_no_run_that_started_after_it() {
        let old = |name, second| crate::ledger::Record { rule: None, ..pod(name, Failed, second) };
        let pods = vec![old("a", 10), old("b", 110), of_job(1, pod("c", Succeeded, 120))];
        assert_eq!(shown(pods, &[result(1, Family::Generic, RunState::Succeeded, 100)]), ["bc", "a"]);
    }

    #[test]
    fn a_pod_that_outlasts_its_replacement_is_still_the_earlier_attempt() {
        let slow = crate::ledger::Record { finished_at: Some(at(90)), ..of_job(1, pod("a", Preempted, 10)) };
        assert_eq!(shown(vec![slow, of_job(1, pod("b", Succeeded, 40))], &[]), ["b"]);
    }
}
