//! Records and results of runs that are all named `run`, for tests.

#![cfg(test)]

use jiff::Timestamp;

use super::{Attempt, Run, group};
use crate::{
    engine::{Family, RunResult, RunState},
    ledger::Record,
    outcome::Outcome,
    pod::Uid,
};

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

/// It ran for the five seconds before `second`.
pub fn pod(name: &str, outcome: Outcome, second: i64) -> Record {
    Record {
        pod: name.into(),
        run: Some("run".into()),
        outcome,
        rule: Some("rule".into()),
        started_at: Some(at(second - 5)),
        finished_at: Some(at(second)),
        recorded_at: at(second),
        ..Record::default()
    }
}

fn owned_by(owner: u128, record: Record) -> Record {
    Record { owner_uid: Some(Uid::from_u128(owner).to_string()), ..record }
}

pub fn of_job(owner: u128, record: Record) -> Record {
    Record { owner_is_run: Some(true), owner_is_subtask: Some(true), ..owned_by(owner, record) }
}

pub fn of_action(owner: u128, record: Record) -> Record {
    Record { engine: Family::Flyte, owner_is_subtask: Some(true), ..owned_by(owner, record) }
}

pub fn of_map(index: u32, attempt: u32, record: Record) -> Record {
    let (index, attempt) = (Some(index), Some(attempt));
    Record { engine: Family::Flyte, index, attempt, owner_is_run: Some(true), ..owned_by(1, record) }
}

pub fn result(uid: u128, engine: Family, result: RunState, start: i64) -> RunResult {
    let (uid, started_at) = (Uid::from_u128(uid), Some(at(start)));
    RunResult { run: "run".into(), uid, engine, result, started_at, ..RunResult::default() }
}

pub fn runs(records: Vec<Record>, results: &[RunResult]) -> Vec<Run<Record>> {
    let results: Vec<_> = results.iter().map(|result| (String::new(), result.clone())).collect();
    group(records.into_iter().map(|record| Attempt::recorded(record, |it| it)).collect(), &results)
}
