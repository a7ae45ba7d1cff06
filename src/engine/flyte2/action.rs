//! What a TaskAction says about its pods, and what a root action says about its run.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use compact_str::CompactString;
use prost::Message;
use serde::Deserialize;

use crate::{
    engine::{
        family::Family,
        run::{RunResult, RunState},
        seam::{Condition, Identity, Owner, WithJudge, lenient},
    },
    outcome::{NameWanted, Verdict, Word},
    text,
};

pub const ROOT_SUFFIX: &str = "-a0";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    run_name: String,
    parent_action_name: String,
    short_name: Option<String>,
    /// A `TaskTemplate` in protobuf, in base64.
    task_template: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    plugin_phase: CompactString,
    plugin_state: String,
    /// From 1.
    attempts: u32,
    system_failures: u32,
    error_state: Error,
    conditions: Vec<Condition>,
    phase_history: Vec<Transition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Error {
    code: CompactString,
    message: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Transition {
    phase: CompactString,
}

/// The note on a pod whose action has been seen past its queue.
struct LeftQueue;

impl Status {
    fn end(&self) -> Option<&Condition> {
        self.conditions.iter().find(|it| it.status == "True" && matches!(it.r#type.as_str(), "Succeeded" | "Failed"))
    }

    fn state(&self) -> RunState {
        match (self.plugin_phase.as_str(), self.end().map(|end| (end.r#type.as_str(), end.reason.as_str()))) {
            ("PhaseSuccess", _) | (_, Some(("Succeeded", _))) => RunState::Succeeded,
            ("PhaseAborted", _) | (_, Some((_, "Aborted"))) => RunState::Aborted,
            ("PhasePermanentFailure", _) | (_, Some(_)) => RunState::Failed,
            _ => RunState::Running,
        }
    }

    fn error(&self) -> Option<std::sync::Arc<str>> {
        text::message(self.error_state.message.as_bytes()).or_else(|| text::message(self.end()?.message.as_bytes()))
    }

    /// A system retry deletes the pod, clears the plugin's state and counts a failure. It then takes the old pod for
    /// the new one, which queues the action again and resets the count.
    fn name_wanted(&self, pod: &mut Identity) -> NameWanted {
        let is_queued = self.plugin_phase == "PhaseQueued";
        if pod.place.is_none() && matches!(self.plugin_phase.as_str(), "PhaseInitializing" | "PhaseRunning") {
            pod.place = Some(Box::new(LeftQueue));
        }
        let had_left_queue = pod.place.is_some() || self.phase_history.iter().any(|it| it.phase != "Queued");
        // An action's first status is written only after its pod is made.
        if self.plugin_state.is_empty() && (self.system_failures > 0 || !self.plugin_phase.is_empty()) {
            NameWanted::Surely
        } else if self.system_failures > 0 || (is_queued && had_left_queue) {
            NameWanted::Likely
        } else {
            NameWanted::No
        }
    }

    fn word(&self, pod: &mut Identity) -> Word {
        let saved_attempt = self.attempts.saturating_sub(1);
        let attempt = pod.attempt.unwrap_or(saved_attempt);
        match self.state() {
            // Only a failure makes the executor start another attempt, and it saves no error for that.
            _ if attempt < saved_attempt => Verdict::Failed.into(),
            RunState::Succeeded => Verdict::Succeeded.into(),
            RunState::Failed if self.error_state.code != "MaxSystemFailuresExceeded" => {
                Word { error: self.error(), ..Verdict::Failed.into() }
            }
            RunState::Failed | RunState::Aborted => Verdict::Over.into(),
            RunState::Running if attempt > saved_attempt => Verdict::Pending.into(),
            RunState::Running => Word { name_wanted: self.name_wanted(pod), ..Verdict::Pending.into() },
        }
    }
}

pub fn read(action: &Owner, with_judge: WithJudge) {
    let (status, abort) = (lenient::<Status>(action.status), action.metadata.abort());
    with_judge(&|pod| match status.word(pod) {
        word if abort.is_some() && word.verdict < Verdict::Failed => {
            Word { stop: abort.clone(), ..Verdict::Over.into() }
        }
        word => word,
    });
}

fn task_name(template: &str) -> Option<String> {
    #[derive(Message)]
    struct Template {
        #[prost(message, required, tag = "1")]
        id: Identifier,
    }
    #[derive(Message)]
    struct Identifier {
        #[prost(string, tag = "4")]
        name: String,
    }
    text::name(Template::decode(&*BASE64_STANDARD.decode(template).ok()?).ok()?.id.name).map(Into::into)
}

pub fn run(action: &Owner) -> Option<RunResult> {
    let meta = &action.metadata;
    let run = meta.name.strip_suffix(ROOT_SUFFIX)?;
    let (spec, status) = (lenient::<Spec>(action.spec), lenient::<Status>(action.status));
    if !spec.parent_action_name.is_empty() || !(spec.run_name.is_empty() || spec.run_name == run) {
        return None;
    }
    let result = match status.state() {
        RunState::Running if meta.deletion_timestamp.is_some() => RunState::Aborted,
        state => state,
    };
    Some(RunResult {
        run: run.into(),
        uid: meta.uid,
        engine: Family::Flyte,
        workflow: task_name(&spec.task_template).or_else(|| text::name(spec.short_name?).map(Into::into)),
        result,
        error: status.error().filter(|_| result == RunState::Failed).as_deref().map(Into::into),
        started_at: meta.creation_timestamp,
        finished_at: status.end().and_then(|end| end.last_transition_time).or(meta.deletion_timestamp),
    })
}
