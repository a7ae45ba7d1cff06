//! What a run adds up to. These types are also the JSON output.

use jiff::Timestamp;
use serde::Serialize;

use super::{failures, step::Step};
use crate::{
    cli::lookup::Found,
    engine::{Family, RunState},
    ledger::Record,
    pod::Uid,
    runs::Run,
};

/// Another run, in short.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Brief {
    pub run: Option<String>,
    pub uid: Option<String>,
    pub result: Option<RunState>,
    pub started_at: Option<Timestamp>,
    pub duration_seconds: Option<i64>,
    #[serde(skip)]
    pub short_uid: String,
}

impl Brief {
    pub fn of<T>(run: &Run<T>, uid: Option<String>, now: Timestamp) -> Self {
        Self {
            run: run.name.clone(),
            uid,
            result: run.result(),
            started_at: run.started_at(),
            duration_seconds: run.duration(now).map(|duration| duration.as_secs()),
            short_uid: String::new(),
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary<'a> {
    pub namespace: &'a str,
    pub run: Option<&'a str>,
    pub uid: Option<Uid>,
    pub engine: Family,
    pub workflow: Option<&'a str>,
    pub result: Option<RunState>,
    /// Whether it has the kind of owner that gives a result, and none is known.
    #[serde(skip)]
    pub awaits_owner: bool,
    pub error: Option<&'a str>,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    pub duration_seconds: Option<i64>,
    pub previous_run: Option<Brief>,
    /// The other runs of this name.
    pub other_runs: Vec<Brief>,
    /// Some of the run's older records were pruned, so the rest counts only what is left.
    pub partial: bool,
    pub first_failure: Option<&'a Record>,
    /// The first failure of a subtask that no later attempt has cured, if that is another one.
    pub first_standing_failure: Option<&'a Record>,
    /// The first failure that stands, whether or not it is also the very first.
    #[serde(skip)]
    pub standing: Option<&'a Record>,
    /// Of a run that failed.
    pub ending_failure: Option<&'a Record>,
    /// Of a run that succeeded, the last attempts that did not.
    pub overlooked: Vec<&'a Record>,
    pub steps: Vec<Step>,
}

impl<'a> Summary<'a> {
    pub fn of(found: &'a Found, now: Timestamp) -> Self {
        let run = &found.run;
        let (subtasks, result) = (run.subtasks(), run.result());
        let error = run.word.as_ref().and_then(|word| word.error.as_deref());
        let (first_failure, standing) = (failures::first(&subtasks), failures::first_standing(&subtasks));
        let other = |run: &Run<Record>| Brief {
            short_uid: found.short_uid(run),
            ..Brief::of(run, Some(run.handle().to_string()), now)
        };
        Self {
            namespace: &run.namespace,
            run: run.name.as_deref(),
            uid: run.uid,
            engine: run.engine,
            workflow: run.workflow(),
            result,
            awaits_owner: run.awaits_owner(),
            error,
            started_at: run.started_at(),
            finished_at: run.finished_at(),
            duration_seconds: run.duration(now).map(|duration| duration.as_secs()),
            previous_run: None,
            other_runs: found.others.iter().map(other).collect(),
            partial: found.is_partial(),
            first_failure,
            first_standing_failure: standing.filter(|_| standing != first_failure),
            standing,
            ending_failure: failures::ending(&subtasks, error).filter(|_| result == Some(RunState::Failed)),
            overlooked: if result == Some(RunState::Succeeded) { failures::overlooked(&subtasks) } else { Vec::new() },
            steps: subtasks.chunk_by(|a, b| a.last.detail.step == b.last.detail.step).map(Step::of).collect(),
        }
    }
}
