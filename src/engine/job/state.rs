//! What a Job's spec and conditions say about its pods and about itself.

use std::collections::BTreeMap;

use compact_str::CompactString;
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use crate::{
    engine::{
        family::Family,
        opted_in,
        run::{RunResult, RunState},
        seam::{Condition, Owner, OwnerMeta, WithJudge, lenient, shortly_before},
    },
    names::label,
    outcome::{Stop, StopCause, Verdict, Word},
    pod::after,
    text::{self, Shared},
};

const KUEUE_LABELS: [&str; 2] = ["kueue.x-k8s.io/queue-name", "kueue.x-k8s.io/prebuilt-workload-name"];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    suspend: bool,
    completions: Option<u32>,
    parallelism: u32,
    active_deadline_seconds: Option<i64>,
    template: Template,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Template {
    metadata: TemplateMeta,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TemplateMeta {
    labels: BTreeMap<CompactString, CompactString>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    start_time: Option<Timestamp>,
    failed: u32,
    conditions: Vec<Condition>,
}

impl Status {
    /// The first of these that holds.
    fn condition(&self, types: &[&str]) -> Option<&Condition> {
        types.iter().find_map(|kind| self.conditions.iter().find(|it| it.r#type == kind && it.status == "True"))
    }
}

impl Spec {
    fn has_one_pod_at_a_time(&self) -> bool {
        self.parallelism <= 1 || self.completions == Some(1)
    }
}

fn cron_job(meta: &OwnerMeta) -> Option<Shared> {
    text::shared(&meta.owner_references.iter().find(|owner| owner.kind == "CronJob")?.name)
}

fn stop(meta: &OwnerMeta, spec: &Spec, status: &Status) -> Option<Box<Stop>> {
    let limit = spec.active_deadline_seconds.map(SignedDuration::from_secs);
    let deadline = status.start_time.zip(limit).map(|(start, limit)| after(start, limit));
    if let Some(failure) = status.condition(&["FailureTarget", "Failed"]) {
        let (at, about_then) = (failure.last_transition_time, shortly_before(failure.last_transition_time));
        // The first condition is stamped just before the deletions. Kubernetes 1.30 has only the second, which follows.
        let siblings_from = match failure.r#type.as_str() {
            // Whoever deleted its only pod has failed the Job.
            _ if spec.has_one_pod_at_a_time() => Some(Timestamp::MAX),
            "Failed" if status.failed > 1 => about_then,
            _ => at,
        };
        let (cause, from) = match failure.reason.as_str() {
            "DeadlineExceeded" => (StopCause::TimedOut, about_then.min(deadline.or(about_then))),
            "BackoffLimitExceeded" => (StopCause::BackoffLimit { siblings_from }, about_then),
            _ => (StopCause::SiblingFailed, siblings_from),
        };
        return Some(Stop::new(cause, from, &failure.message));
    }
    if let Some(success) = status.condition(&["SuccessCriteriaMet", "Complete"]) {
        return Some(Stop::new(StopCause::RunEnded, shortly_before(success.last_transition_time), ""));
    }
    let suspension = spec.suspend.then(|| {
        let is_queued = KUEUE_LABELS.iter().any(|key| meta.labels.contains_key(*key));
        let from = shortly_before(status.condition(&["Suspended"]).and_then(|it| it.last_transition_time));
        Stop::new(if is_queued { StopCause::Requeued } else { StopCause::Suspended }, from, "")
    });
    // A throttled controller can take a minute to delete a large Job's pods, and writes the condition only then.
    let expiry =
        || deadline.map(|at| Stop::new(StopCause::TimedOut, Some(at), "The Job reached its activeDeadlineSeconds"));
    meta.abort().or(suspension).or_else(expiry)
}

pub fn read(job: &Owner, with_judge: WithJudge) {
    let spec: Spec = lenient(job.spec);
    let (stop, workflow) = (stop(&job.metadata, &spec, &lenient(job.status)), cron_job(&job.metadata));
    with_judge(&|pod| {
        pod.owner_is_subtask = spec.completions.unwrap_or(spec.parallelism) <= 1;
        pod.workflow.clone_from(&workflow);
        Word { stop: stop.clone(), ..Verdict::Pending.into() }
    });
}

pub fn run(job: &Owner) -> Option<RunResult> {
    let (meta, labels) = (&job.metadata, lenient::<Spec>(job.spec).template.metadata.labels);
    let is_own_run = labels.get(label::RUN).is_none_or(|run| run.is_empty() || *run == meta.name);
    if !is_own_run || !opted_in::wish(labels.get(label::TRACK)?)? {
        return None;
    }
    let status: Status = lenient(job.status);
    // The interim conditions decide only for a Job that is deleted before its last pod has stopped.
    let types = ["Complete", "Failed", "SuccessCriteriaMet", "FailureTarget"];
    let end = status.condition(if meta.deletion_timestamp.is_some() { &types } else { &types[..2] });
    let (result, error) = match end {
        Some(end) if end.r#type.starts_with("Fail") => {
            (RunState::Failed, text::message(format!("{}: {}", end.reason, end.message).as_bytes()))
        }
        Some(_) => (RunState::Succeeded, None),
        None if meta.deletion_timestamp.is_some() => (RunState::Aborted, None),
        None => (RunState::Running, None),
    };
    Some(RunResult {
        run: meta.name.to_string(),
        uid: meta.uid,
        engine: Family::Generic,
        workflow: cron_job(meta).as_deref().map(Into::into),
        result,
        error: error.as_deref().map(Into::into),
        started_at: status.start_time.or(meta.creation_timestamp),
        finished_at: end.and_then(|end| end.last_transition_time).or(meta.deletion_timestamp),
    })
}
