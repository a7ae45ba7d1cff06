//! Picks the attempts that say why a run went as it did.

use std::{cmp::Reverse, collections::HashSet};

use crate::{
    ledger::Record,
    outcome::{Outcome, reason},
    runs::{Attempt, State, Subtask},
};

/// The reasons of pods that were stopped because their run had already come to its end.
const AFTERMATH: [&str; 3] = [reason::SIBLING_FAILED, reason::RUN_ABORTED, reason::RUN_ENDED];

type Subtasks<'a> = [Subtask<'a, Record>];

fn earliest<'a>(attempts: impl Iterator<Item = &'a Attempt<Record>>, outcome: Outcome) -> Option<&'a Record> {
    let records = attempts.filter(|it| it.state == State::Ended(outcome)).map(|it| &it.detail);
    records.min_by_key(|it| (it.ended_at(), it.recorded_at, it.index))
}

pub fn first<'a>(subtasks: &Subtasks<'a>) -> Option<&'a Record> {
    earliest(subtasks.iter().flat_map(Subtask::attempts), Outcome::Failed).or_else(|| first_standing(subtasks))
}

/// The first of a subtask that no later attempt has cured.
pub fn first_standing<'a>(subtasks: &Subtasks<'a>) -> Option<&'a Record> {
    let uncured = || subtasks.iter().filter(|it| !it.is_cured()).flat_map(Subtask::attempts);
    earliest(uncured(), Outcome::Failed).or_else(|| earliest(uncured(), Outcome::Preempted))
}

/// The last attempt that made a run fail with this error.
pub fn ending<'a>(subtasks: &Subtasks<'a>, error: Option<&str>) -> Option<&'a Record> {
    let lasts = |outcome| {
        let ended = subtasks.iter().filter(move |it| it.last.state == State::Ended(outcome));
        ended.filter(|it| !AFTERMATH.contains(&it.last.detail.reason.as_str()))
    };
    let is_quoted = |it: &&Attempt<Record>| {
        let last_line = it.detail.message.as_deref().and_then(|message| message.lines().next_back());
        error.zip(last_line).is_some_and(|(error, line)| error.contains(line.trim()))
    };
    [Outcome::Failed, Outcome::Preempted, Outcome::Aborted].into_iter().find_map(|outcome| {
        earliest(lasts(outcome).map(|it| it.last).filter(is_quoted), outcome).or_else(|| {
            // A step may be allowed some failures, and then a later step's is the one that counts.
            let latest = lasts(outcome).min_by_key(|it| Reverse(it.last.detail.ended_at()))?;
            let of_step = lasts(outcome).map(|it| it.last).filter(|it| it.detail.step == latest.last.detail.step);
            // Such pods are replaced until the owner's patience is used up.
            if latest.is_replaceable { Some(&latest.last.detail) } else { earliest(of_step, outcome) }
        })
    })
}

/// A step's path has the attempts of the nodes above it, so their retry does the same work under another path.
fn across_retries(record: &Record) -> (Vec<&str>, Option<&str>, Option<u32>) {
    let mut parts: Vec<_> = record.step.iter().flat_map(|step| step.split('-')).collect();
    parts.iter_mut().rev().skip(1).filter(|part| part.parse::<u32>().is_ok()).for_each(|attempt| *attempt = "");
    (parts, record.task.as_deref(), record.index)
}

/// The last attempts that did not succeed, in a run that did. A pod that was replaced is none of them, but one that
/// exited 0 as it was taken away was counted as done.
pub fn overlooked<'a>(subtasks: &Subtasks<'a>) -> Vec<&'a Record> {
    let unsuccessful = subtasks.iter().filter(|it| it.last.state.is_unsuccessful());
    let cured: HashSet<_> =
        subtasks.iter().filter(|it| it.is_cured()).map(|it| across_retries(&it.last.detail)).collect();
    let is_redone = |record: &Record| {
        let work = across_retries(record);
        work.0.contains(&"") && cured.contains(&work)
    };
    unsuccessful
        .filter(|it| !is_redone(&it.last.detail))
        .filter(|it| !it.is_replaceable || it.last.detail.exit_code == Some(0))
        .map(|it| &it.last.detail)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        outcome::Outcome::{Aborted, Failed, Preempted, Succeeded},
        runs::fixtures::{of_map, pod, runs},
    };

    fn name(record: Option<&Record>) -> &str {
        &record.unwrap().pod
    }

    #[test]
    fn the_first_failure_the_first_that_stands_and_the_one_that_ended_the_run_can_all_differ() {
        let pods =
            [(0, 0, "a", Failed, 10), (0, 1, "b", Succeeded, 15), (1, 0, "c", Failed, 20), (1, 1, "d", Failed, 30)];
        let runs =
            runs(pods.map(|(index, number, name, how, at)| of_map(index, number, pod(name, how, at))).into(), &[]);
        let subtasks = runs[0].subtasks();
        assert_eq!([first(&subtasks), first_standing(&subtasks), ending(&subtasks, None)].map(name), ["a", "c", "d"]);
    }

    #[test]
    fn a_failure_that_a_step_tolerated_did_not_end_the_run_unless_the_error_quotes_it() {
        let of_step = |step: &str, record| Record { step: Some(step.into()), ..of_map(0, 0, record) };
        let tolerated = Record { message: Some("Traceback\nKeyError: 7".into()), ..pod("a", Failed, 10) };
        let pods =
            vec![of_step("n0", tolerated), of_step("n1", pod("b", Failed, 50)), of_step("n2", pod("c", Aborted, 55))];
        let runs = runs(pods, &[]);
        let subtasks = runs[0].subtasks();
        assert_eq!(
            [ending(&subtasks, Some("exit 1")), ending(&subtasks, Some("[0]: KeyError: 7"))].map(name),
            ["b", "a"]
        );
    }

    #[test]
    fn work_that_a_retry_of_its_parent_did_again_is_not_overlooked() {
        let of_step = |step: &str, record| Record { step: Some(step.into()), ..of_map(0, 0, record) };
        let steps = [
            ("n0-0-dn1", Failed),
            ("n0-1-dn1", Succeeded),
            ("n0-1-dn2", Failed),
            ("map-1", Failed),
            ("map-2", Succeeded),
        ];
        let runs = runs(steps.map(|(step, outcome)| of_step(step, pod(step, outcome, 10))).into(), &[]);
        assert_eq!(
            overlooked(&runs[0].subtasks()).into_iter().map(Some).map(name).collect::<Vec<_>>(),
            ["map-1", "n0-1-dn2"]
        );
    }

    #[test]
    fn a_pod_that_was_replaced_is_not_overlooked_work() {
        let evicted = Record { exit_code: Some(0), ..pod("b", Preempted, 20) };
        let runs = runs(vec![pod("a", Failed, 10), evicted, pod("c", Succeeded, 30)], &[]);
        assert_eq!(overlooked(&runs[0].subtasks()).into_iter().map(Some).map(name).collect::<Vec<_>>(), ["b"]);
    }
}
