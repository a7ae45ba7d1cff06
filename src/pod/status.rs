//! What a pod's status says about its work.

use std::sync::Arc;

use compact_str::CompactString;
use internment::ArcIntern;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};

use super::{
    containers::{Containers, Member, Role, Run},
    exit::Exit,
    wire::{self, ContainerStatus},
    work::Work,
};
use crate::text;

pub const EVICTED: &str = "Evicted";
pub const BY_KUBELET: &str = "TerminationByKubelet";
pub const VOLCANO_EVICTION: &str = "Evict";
const DEFAULT_GRACE_SECONDS: i64 = 30;
/// How far a kubelet can overrun a grace period before it reports.
const OVERRUN_SECONDS: i64 = 5;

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
    pub(super) fn of(reason: &[u8], message: &[u8]) -> Option<Self> {
        Some(Self { reason: text::name(reason)?, message: text::message(message) })
    }
}

/// A condition that marks the pod for removal by the infrastructure.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Disruption {
    pub cause: Cause,
    pub at: Option<Timestamp>,
}

/// Failures that did not end the pod.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Setbacks {
    /// A container is down after this one.
    pub current: Option<Arc<Exit>>,
    /// A container was restarted after this one.
    pub earlier: Option<Arc<Exit>>,
}

/// What else ran beside the container that decides the result.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Company {
    Alone,
    /// The others stopped soon enough after it to have been stopped with it, or still run.
    Together,
    /// The others ran on for longer than a grace period.
    Outlived,
}

/// The rare parts are boxed, so that a running pod costs little.
#[derive(Debug, Clone, PartialEq)]
pub struct Status {
    pub phase: Option<Phase>,
    pub work: ArcIntern<Work>,
    pub has_started: bool,
    pub started_at: Option<Timestamp>,
    /// Of the work's first container.
    pub restarts: Option<u32>,
    /// Set once the work is over, which can be before the phase says so.
    pub exit: Option<Arc<Exit>>,
    /// The exit is the result whatever the other containers do, and they may never end.
    pub is_settled: bool,
    pub company: Company,
    pub setbacks: Option<Box<Setbacks>>,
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
        let containers = Containers::of(pod, is_terminal(phase));
        let work = ArcIntern::new(Work::of(&containers.work(), &pod.spec.resources));
        let (run, first) = (containers.deciding_run(), containers.with_role(Role::Work).next());
        let exit_of = |(member, end): Run| {
            Exit::of(end, member.restarts(), member.spec.filter(|spec| spec.name != work.first.name.as_str()))
        };
        let exit = run.map(exit_of);
        let [current, earlier] = containers.setbacks();
        let setbacks = Setbacks {
            current: current.filter(|(_, end)| run.is_none_or(|(_, last)| last != *end)).map(exit_of),
            earlier: earlier.map(exit_of),
        };
        let timed = run.map(|(member, _)| member).filter(|member| member.role != Role::Helper).or(first);
        let has_started = containers.have_started() || matches!(phase, Some(Phase::Running | Phase::Succeeded));
        let disruption = disruption(status).map(Box::new);
        Self {
            phase,
            has_started,
            started_at: timed.and_then(|it| started_at(it.status)).or_else(|| wire::timestamp(status.start_time)),
            restarts: first.map(Member::restarts),
            is_settled: run.is_some_and(|run| containers.is_settled_by(run)),
            company: company(pod, &containers, exit.as_deref(), disruption.as_deref()),
            setbacks: (setbacks != Setbacks::default()).then(|| Box::new(setbacks)),
            cause: Cause::of(&status.reason, &status.message).map(Box::new),
            obstacle: obstacle(status).map(Box::new),
            work,
            exit,
            disruption,
        }
    }

    pub fn is_terminal(&self) -> bool {
        is_terminal(self.phase)
    }

    /// Whether the kubelet stopped or refused the pod on its own, with no deletion.
    pub fn is_by_kubelet(&self) -> bool {
        self.cause.is_some() || self.disruption.as_ref().is_some_and(|it| it.cause.reason == BY_KUBELET)
    }

    pub fn finished_at(&self) -> Option<Timestamp> {
        self.exit.as_ref()?.finished_at
    }
}

fn is_terminal(phase: Option<Phase>) -> bool {
    matches!(phase, Some(Phase::Succeeded | Phase::Failed))
}

fn started_at(ContainerStatus { state, last_state, .. }: &ContainerStatus) -> Option<Timestamp> {
    let starts = [
        state.running.as_ref().map(|running| running.started_at),
        state.terminated.as_ref().map(|end| end.started_at),
        last_state.terminated.as_ref().map(|end| end.started_at),
    ];
    starts.into_iter().flatten().find_map(wire::timestamp)
}

fn company(pod: &wire::Pod, containers: &Containers, exit: Option<&Exit>, mark: Option<&Disruption>) -> Company {
    if !containers.are_several() {
        return Company::Alone;
    }
    let ends =
        containers.members.iter().filter_map(|it| wire::timestamp(it.status.state.terminated.as_ref()?.finished_at));
    let last_stop = ends.chain(mark.and_then(|mark| mark.at)).max();
    let grace = pod.spec.termination_grace_period_seconds.unwrap_or(DEFAULT_GRACE_SECONDS);
    match exit.and_then(|exit| exit.finished_at).zip(last_stop) {
        Some((end, stop)) if stop.duration_since(end).as_secs() - OVERRUN_SECONDS > grace => Company::Outlived,
        _ => Company::Together,
    }
}

fn disruption(status: &wire::PodStatus) -> Option<Disruption> {
    let find = |kind: &str, value: &str| status.conditions.iter().find(|it| it.r#type == kind && it.status == value);
    let by_volcano = || find("Ready", "False").filter(|ready| ready.reason == VOLCANO_EVICTION);
    let condition =
        find("TerminationTarget", "True").or_else(|| find("DisruptionTarget", "True")).or_else(by_volcano)?;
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
