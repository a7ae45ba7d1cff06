//! Everything that is known about one tracked pod.

use std::sync::Arc;

use jiff::Timestamp;

use super::decide::with_verdict;
use crate::{
    engine::{
        self, Finalizer, Finalizers, Identity,
        flyte::{Verdict, WorkflowRef},
    },
    ledger::{Record, Series},
    names::{FIELD_MANAGER, label},
    outcome::{Ending, History, Outcome, Progress, classify},
    pod::{
        PodRef, PodView,
        node::{Machine, NodeState, NodeView},
        wire,
    },
    settings::{Mode, Settings},
};

/// What podledger owes a pod under its settings.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Duty {
    Protect,
    Observe,
    /// It opted out or is out of scope.
    Ignore,
}

impl Duty {
    fn of(meta: &wire::Meta, settings: &Settings) -> Self {
        match settings.mode {
            _ if engine::opted_in(meta) == Some(false) || !settings.covers(&wire::lossy(&meta.namespace)) => {
                Self::Ignore
            }
            Mode::Protect => Self::Protect,
            Mode::Observe => Self::Observe,
        }
    }
}

/// How far our labels have got.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Labelled {
    No,
    Ownership,
    Outcome,
}

#[derive(Debug, Clone)]
pub struct Tracked {
    pub pod: PodRef,
    pub view: PodView,
    pub created_at: Timestamp,
    /// Fixed at first sight, so that a pod that loses its labels keeps its run in the record.
    pub identity: Identity,
    /// Follows the pod's labels and owner, so that two janitors agree on it whenever each first saw the pod.
    pub series: Series,
    /// It may have a record in another series.
    pub may_be_filed_elsewhere: bool,
    pub history: History,
    pub duty: Duty,
    pub finalizers: Finalizers,
    has_other_finalizers: bool,
    pub labelled: Labelled,
    pub node: NodeState,
    /// Kept here because the node may be gone by the end.
    pub machine: Option<Arc<Machine>>,
    pub verdict: Verdict,
    /// A live read has shown that `view` is current.
    pub is_confirmed: bool,
    /// Fixed once it is final, so that what happens to the node during a ledger outage cannot change it.
    pub ending: Option<Box<Ending>>,
    pub recorded: Option<Outcome>,
}

impl Tracked {
    /// `None` for a pod that is none of podledger's business.
    pub fn first_seen(pod: &wire::Pod, settings: &Settings) -> Option<Self> {
        let meta = &pod.metadata;
        if !engine::is_marked(meta) && !engine::is_wanted(pod, settings.flyte_plain_tasks) {
            return None;
        }
        let duty = Duty::of(meta, settings);
        let finalizers = Finalizer::on(meta);
        if duty == Duty::Ignore && !finalizers.contains(Finalizer::Ours) {
            return None;
        }
        let (reference, identity, view) = (PodRef::of(meta)?, Identity::of(pod), PodView::of(pod));
        // Anyone can set the label, if only by copying a released pod's manifest. When in doubt, the ledger decides.
        let was_released =
            !finalizers.contains(Finalizer::Ours) && meta.managed_fields.iter().any(|it| it.manager == FIELD_MANAGER);
        let has_ended = view.may_have_ended();
        // A name cannot be changed, and propeller starts it with the run's.
        let is_run_certain =
            identity.flyte.is_some() && identity.run.as_deref().is_some_and(|run| reference.name.starts_with(run));
        let created_at = wire::timestamp(meta.creation_timestamp).unwrap_or_default();
        let recorded = wire::parse(meta.label(label::OUTCOME)).filter(|_| was_released && has_ended);
        let mut history = History::default();
        history.observe(&view);
        Some(Self {
            series: Series::of_pod(&reference.namespace, identity.run.as_deref(), created_at),
            may_be_filed_elsewhere: has_ended && !is_run_certain,
            created_at,
            verdict: if WorkflowRef::of(&reference.namespace, &identity).is_some() {
                Verdict::Unread
            } else {
                Verdict::Over
            },
            labelled: if recorded.is_some() { Labelled::Outcome } else { ownership(meta) },
            pod: reference,
            node: NodeState::Unread,
            machine: None,
            is_confirmed: false,
            has_other_finalizers: meta.finalizers.len() > finalizers.len(),
            ending: None,
            view,
            identity,
            history,
            duty,
            finalizers,
            recorded,
        })
    }

    pub fn update(&mut self, pod: &wire::Pod, settings: &Settings) {
        let view = PodView::of(pod);
        let series = Series::of_pod(&self.pod.namespace, engine::run_of(&pod.metadata).as_deref(), self.created_at);
        self.may_be_filed_elsewhere |= series != self.series && view.may_have_ended();
        self.series = series;
        self.is_confirmed &= view.version == self.view.version;
        self.view = view;
        self.history.observe(&self.view);
        self.duty = Duty::of(&pod.metadata, settings);
        self.finalizers = Finalizer::on(&pod.metadata);
        self.has_other_finalizers = pod.metadata.finalizers.len() > self.finalizers.len();
        if self.labelled != Labelled::Outcome {
            self.labelled = ownership(&pod.metadata);
        }
    }

    /// `absent` says what it means that there is no view of the node.
    pub fn see_node(&mut self, node: Option<&NodeView>, absent: NodeState) {
        self.node = node.map_or(absent, |node| node.state);
        self.history.observe_node(self.node);
        if let Some(node) = node.filter(|_| self.machine.is_none()) {
            self.machine = Some(node.machine.clone());
        }
    }

    pub fn workflow(&self) -> Option<WorkflowRef> {
        WorkflowRef::of(&self.pod.namespace, &self.identity)
    }

    pub fn is_protected(&self) -> bool {
        self.finalizers.contains(Finalizer::Ours)
    }

    pub fn is_leaving(&self) -> bool {
        self.view.deletion.is_some() || self.history.vanished
    }

    /// Whether the write that takes these finalizers off deletes the pod.
    pub fn goes_without(&self, removed: Finalizers) -> bool {
        self.view.deletion.is_some_and(|deletion| deletion.grace.is_zero())
            && !self.has_other_finalizers
            && removed == self.finalizers
    }

    /// The ending as far as it can be told now, for where there will be no waiting.
    pub fn ending_so_far(&self, now: Timestamp) -> Option<Ending> {
        let node = if self.node == NodeState::Unread { NodeState::Present } else { self.node };
        match classify(&self.view, &self.history, node, now) {
            Progress::Ended(ending) => Some(with_verdict(ending, self.verdict)),
            _ => None,
        }
    }

    /// Leaves a line in the log for an ended pod that goes without a record.
    pub fn log_unstored(&self, why: &'static str, now: Timestamp) {
        if let Some(ending) = self.ending_so_far(now).filter(|_| self.recorded.is_none()) {
            self.record(&ending, false, now).log(Some(why));
        }
    }

    pub fn record(&self, ending: &Ending, with_message: bool, now: Timestamp) -> Record {
        let (identity, status) = (&self.identity, &self.view.status);
        let finished_at = status.exit.as_ref().and_then(|exit| exit.finished_at);
        let step = identity.step.as_deref().or_else(|| identity.flyte.as_ref()?.fallback_step());
        Record {
            namespace: self.pod.namespace.to_string(),
            pod: self.pod.name.to_string(),
            uid: self.pod.uid.to_string(),
            engine: identity.engine,
            run: identity.run.as_deref().map(Into::into),
            step: step.map(Into::into),
            index: identity.index,
            attempt: identity.attempt,
            workflow: identity.workflow.as_deref().map(Into::into),
            task: identity.task.as_deref().map(Into::into),
            outcome: ending.outcome,
            reason: ending.reason.to_string(),
            message: ending.message.as_deref().filter(|_| with_message).map(Into::into),
            phase: status.phase,
            exit_code: status.exit.as_ref().map(|exit| exit.code),
            node: self.view.node.as_deref().map(Into::into),
            instance_type: self.machine.as_ref().and_then(|machine| machine.instance_type.as_deref()).map(Into::into),
            spot: self.machine.as_ref().and_then(|machine| machine.spot),
            started_at: status.started_at,
            finished_at,
            deleted_at: self.history.deleted_at.filter(|_| finished_at.is_none()),
            recorded_at: Timestamp::from_second(now.as_second()).unwrap_or(now),
        }
    }
}

fn ownership(meta: &wire::Meta) -> Labelled {
    if meta.label(label::ENGINE).is_some() { Labelled::Ownership } else { Labelled::No }
}
