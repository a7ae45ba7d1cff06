//! Makes a pod's record from what is known of it.

use jiff::Timestamp;

use super::tracked::Tracked;
use crate::{ledger::Record, outcome::Ending, pod::exit::Exit};

impl Tracked {
    pub fn record(&self, ending: &Ending, with_message: bool, now: Timestamp) -> Record {
        let (identity, status, machine) = (&self.identity, &self.view.status, self.machine.as_deref());
        let (work, exit) = (&*status.work, ending.exit.as_deref());
        let container = exit.and_then(|exit| exit.container.as_deref()).unwrap_or(&work.first);
        let finished_at = status.finished_at().or(exit.and_then(|exit| exit.finished_at));
        Record {
            namespace: self.reference.namespace.to_string(),
            pod: self.reference.name.to_string(),
            uid: self.reference.uid.to_string(),
            engine: identity.engine.family,
            run: identity.run.as_deref().map(Into::into),
            step: identity.step.as_deref().or(identity.fallback_step.as_deref()).map(Into::into),
            index: identity.index,
            attempt: identity.attempt,
            workflow: identity.workflow.as_deref().map(Into::into),
            task: identity.task.as_deref().map(Into::into),
            outcome: ending.outcome,
            reason: ending.reason.to_string(),
            message: ending.message.as_deref().filter(|_| with_message).map(Into::into),
            phase: status.phase,
            exit_code: exit.map(|exit| exit.code),
            node: self.view.node.as_deref().map(Into::into),
            instance_type: machine.and_then(|machine| machine.instance_type.as_deref()).map(Into::into),
            spot: machine.and_then(|machine| machine.spot),
            started_at: status.started_at.filter(|_| self.history.has_started || exit.is_some()),
            finished_at,
            deleted_at: self.history.deleted_at.filter(|_| finished_at.is_none()),
            recorded_at: Timestamp::from_second(now.as_second()).unwrap_or(now),
            container: (!container.name.is_empty()).then(|| container.name.to_string()),
            restarts: exit.map(|exit| exit.restarts).or(status.restarts),
            image: container.image.as_deref().map(Into::into),
            zone: machine.and_then(|machine| machine.zone.as_deref()).map(Into::into),
            owner_uid: identity.owner_uid.as_deref().map(Into::into),
            cpu: work.cpu,
            gpu: work.gpu,
            memory_request: work.memory_request,
            memory_limit: work.memory_limit,
            oom_limit: container.memory_limit.filter(|_| exit.is_some_and(Exit::is_oom)),
            rule: ending.rule.map(Into::into),
            owner_is_run: identity.owner_is_run.then_some(true),
            owner_is_subtask: identity.owner_is_subtask.then_some(true),
        }
    }
}
