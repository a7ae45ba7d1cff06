//! What a pod's status says about its work, with the one container that speaks for it picked out.

use std::sync::Arc;

use compact_str::CompactString;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};

use super::wire::{self, ContainerStatus, Terminated};
use crate::text;

const PRIMARY_CONTAINER: &str = "primary_container_name";
pub const OOM_KILLED: &str = "OOMKilled";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema, EnumString, IntoStaticStr)]
pub enum Phase {
    Pending,
    Running,
    Succeeded,
    Failed,
    Unknown,
}

/// A reason with the words that came with it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cause {
    pub reason: CompactString,
    pub message: Option<Arc<str>>,
}

impl Cause {
    fn of(reason: &[u8], message: &[u8]) -> Option<Self> {
        Some(Self { reason: text::name(reason)?, message: text::message(message) })
    }
}

/// A condition that marks the pod for removal by the infrastructure.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Disruption {
    pub cause: Cause,
    pub at: Option<Timestamp>,
}

/// How the container that decides the result ended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Exit {
    pub code: i32,
    pub reason: Option<CompactString>,
    pub message: Option<Arc<str>>,
    pub finished_at: Option<Timestamp>,
    /// It is the primary container, so its exit ends the work whatever the others do.
    pub is_primary: bool,
    /// Other containers may keep the pod running.
    pub has_companions: bool,
}

impl Exit {
    pub fn is_oom(&self) -> bool {
        self.reason.as_deref() == Some(OOM_KILLED)
    }

    /// Ended by SIGKILL or SIGTERM, which is how a kubelet stops a container.
    pub fn is_signal(&self) -> bool {
        matches!(self.code, 137 | 143) && !self.is_oom()
    }
}

/// The rare parts are boxed, so that a running pod costs little.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Status {
    pub phase: Option<Phase>,
    pub started_at: Option<Timestamp>,
    /// Set once the work is over, which can be before the phase says so.
    pub exit: Option<Box<Exit>>,
    /// The pod's own `status.reason`.
    pub cause: Option<Box<Cause>>,
    pub disruption: Option<Box<Disruption>>,
    /// What keeps the work from running.
    pub obstacle: Option<Box<Cause>>,
}

impl Status {
    pub fn of(pod: &wire::Pod) -> Self {
        let status = &pod.status;
        let phase = wire::parse(str::from_utf8(&status.phase).ok());
        let named = pod.metadata.annotation(PRIMARY_CONTAINER);
        let primary = status.container_statuses.iter().find(|container| named.is_some_and(|n| container.name == n));
        let decider = deciding_container(pod, primary, is_terminal(phase));
        let timed = decider.or(primary).or(status.container_statuses.first());
        let exit = decider.and_then(|container| Some((container, container.state.terminated.as_ref()?)));
        Self {
            phase,
            started_at: timed.and_then(started_at).or_else(|| wire::timestamp(status.start_time)),
            exit: exit.map(|(container, end)| {
                Box::new(Exit {
                    code: end.exit_code,
                    reason: text::name(&end.reason),
                    message: text::message(&end.message),
                    finished_at: wire::timestamp(end.finished_at),
                    is_primary: primary.is_some_and(|primary| primary.name == container.name),
                    has_companions: pod.spec.containers.len() > 1 || pod.spec.init_containers.iter().any(is_sidecar),
                })
            }),
            cause: Cause::of(&status.reason, &status.message).map(Box::new),
            disruption: disruption(status).map(Box::new),
            obstacle: obstacle(status).map(Box::new),
        }
    }

    pub fn is_terminal(&self) -> bool {
        is_terminal(self.phase)
    }

    /// Whether the kubelet stopped or refused the pod on its own, with no deletion.
    pub fn is_by_kubelet(&self) -> bool {
        self.cause.is_some() || self.disruption.as_ref().is_some_and(|it| it.cause.reason == "TerminationByKubelet")
    }
}

fn is_terminal(phase: Option<Phase>) -> bool {
    matches!(phase, Some(Phase::Succeeded | Phase::Failed))
}

fn is_sidecar(init_container: &wire::Container) -> bool {
    init_container.restart_policy == "Always"
}

fn started_at(container: &ContainerStatus) -> Option<Timestamp> {
    match (&container.state.terminated, &container.state.running) {
        (Some(terminated), _) => wire::timestamp(terminated.started_at),
        (None, running) => wire::timestamp(running.as_ref()?.started_at),
    }
}

/// The container whose exit is the work's result, or `None` while the work goes on.
fn deciding_container<'a>(
    pod: &'a wire::Pod,
    primary: Option<&'a ContainerStatus>,
    pod_is_terminal: bool,
) -> Option<&'a ContainerStatus> {
    let policy = &pod.spec.restart_policy;
    let will_not_restart =
        |end: &&Terminated| pod_is_terminal || policy == "Never" || (policy == "OnFailure" && end.exit_code == 0);
    let end_of = |container: &'a ContainerStatus| container.state.terminated.as_ref().filter(will_not_restart);

    let failed_init = pod.status.init_container_statuses.iter().find(|container| {
        end_of(container).is_some_and(|end| end.exit_code != 0)
            && !pod.spec.init_containers.iter().any(|spec| spec.name == container.name && is_sidecar(spec))
    });
    if failed_init.is_some() {
        return failed_init;
    }
    if let Some(primary) = primary {
        return end_of(primary).and(Some(primary));
    }
    let containers = &pod.status.container_statuses;
    let ended = || containers.iter().filter_map(|container| Some((container, end_of(container)?)));
    let all_ended = ended().count() >= pod.spec.containers.len();
    // The first failure explains the others; a success lasts until the last container ends.
    let finished = |end: &Terminated| end.finished_at.map_or(i64::MAX, |time| time.seconds);
    let failure = ended()
        .filter(|(_, end)| end.exit_code != 0 || end.reason == OOM_KILLED)
        .min_by_key(|(_, end)| (end.reason != OOM_KILLED, finished(end)))
        .filter(|_| all_ended || pod_is_terminal);
    let success = ended().max_by_key(|(_, end)| finished(end)).filter(|_| all_ended);
    failure.or(success).map(|(container, _)| container)
}

fn disruption(status: &wire::PodStatus) -> Option<Disruption> {
    let condition = status.conditions.iter().find(|condition| {
        (condition.r#type == "DisruptionTarget" || condition.r#type == "TerminationTarget")
            && condition.status == "True"
    })?;
    let reason = if condition.reason.is_empty() { &condition.r#type } else { &condition.reason };
    Some(Disruption {
        cause: Cause::of(reason, &condition.message)?,
        at: wire::timestamp(condition.last_transition_time),
    })
}

fn obstacle(status: &wire::PodStatus) -> Option<Cause> {
    let unscheduled = status.conditions.iter().find(|it| it.r#type == "PodScheduled" && it.status == "False");
    if let Some(condition) = unscheduled {
        return Cause::of(&condition.reason, &condition.message);
    }
    let containers = status.init_container_statuses.iter().chain(&status.container_statuses);
    containers
        .filter_map(|container| container.state.waiting.as_ref())
        .find(|waiting| waiting.reason != "ContainerCreating" && waiting.reason != "PodInitializing")
        .and_then(|waiting| Cause::of(&waiting.reason, &waiting.message))
}
