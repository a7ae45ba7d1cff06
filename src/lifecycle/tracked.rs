//! Everything that is known about one tracked pod.

use std::sync::Arc;

use jiff::Timestamp;

use crate::{
    engine::{self, Identity, OwnerRef, Verdict},
    ledger::{Record, Series},
    names::{FIELD_MANAGER, FINALIZER, label},
    outcome::{Ending, History, Outcome, Progress, classify, reason},
    pod::{
        PodRef, PodView,
        node::{Machine, NodeState},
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

/// Whose finalizers are on a pod.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Holders {
    pub us: bool,
    pub engine: bool,
    pub others: bool,
}

/// Why an unfinished pod may be left without our finalizer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exemption {
    None,
    /// This janitor has seen it with the finalizer, so whoever took that off meant to.
    Seen,
    /// Its labels say that it was released.
    Marked,
}

/// Whether `view` is the live pod.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Freshness {
    Assumed,
    /// A live read has shown that it is.
    Confirmed,
    /// A conflict or a broken watch has cast doubt on it.
    Stale,
}

#[derive(Debug)]
pub struct Tracked {
    pub reference: PodRef,
    pub view: PodView,
    pub freshness: Freshness,
    pub created_at: Timestamp,
    /// These two are fixed at first sight, so that a pod keeps its run whatever happens to its labels.
    pub identity: Identity,
    pub series: Series,
    pub history: History,
    pub duty: Duty,
    pub(super) holders: Holders,
    pub(super) labelled: Labelled,
    pub(super) exemption: Exemption,
    pub node: NodeState,
    /// Kept here because the node may be gone by the end.
    pub machine: Option<Arc<Machine>>,
    pub is_namespace_ending: bool,
    pub verdict: Verdict,
    /// A live read of the owner that was sent after the hold's cap has been answered.
    pub was_read_past_cap: bool,
    /// Fixed once it is final, so that what happens to the node during a ledger outage cannot change it.
    pub ending: Option<Box<Ending>>,
    pub recorded: Option<Outcome>,
}

impl Tracked {
    /// `None` for a pod that is none of podledger's business.
    pub fn first_seen(pod: &wire::Pod, settings: &Settings) -> Option<Self> {
        let meta = &pod.metadata;
        if !engine::is_marked(meta) && !settings.engines.is_wanted(pod) {
            return None;
        }
        if Duty::of(meta, settings) == Duty::Ignore && !meta.has_finalizer(FINALIZER) {
            return None;
        }
        let (reference, identity) = (PodRef::of(meta)?, settings.engines.identify(pod));
        let created_at = wire::timestamp(meta.creation_timestamp).unwrap_or_default();
        let mut tracked = Self {
            series: Series::of_pod(&reference.namespace, identity.run.as_deref(), created_at),
            view: PodView::of(pod),
            freshness: Freshness::Assumed,
            history: History::default(),
            duty: Duty::Ignore,
            holders: Holders::default(),
            labelled: Labelled::No,
            exemption: Exemption::None,
            node: NodeState::Unread,
            machine: None,
            is_namespace_ending: false,
            verdict: Verdict::Unread,
            was_read_past_cap: false,
            ending: None,
            recorded: None,
            reference,
            created_at,
            identity,
        };
        tracked.begin(meta, settings);
        Some(tracked)
    }

    /// Forgets all but the pod's run, for a pod that has gone back in time.
    pub fn start_over(&mut self, pod: &wire::Pod, settings: &Settings) {
        (self.view, self.freshness, self.history) = (PodView::of(pod), Freshness::Assumed, History::default());
        (self.exemption, self.was_read_past_cap, self.ending) = (Exemption::None, false, None);
        self.begin(&pod.metadata, settings);
    }

    fn begin(&mut self, meta: &wire::Meta, settings: &Settings) {
        self.verdict = if self.owner().is_some() { Verdict::Unread } else { Verdict::Over };
        self.recorded = released_as(meta).filter(|_| self.view.may_have_ended());
        self.labelled = Labelled::No;
        self.observe(meta, settings);
    }

    pub fn update(&mut self, pod: &wire::Pod, settings: &Settings) {
        let view = PodView::of(pod);
        if view.version != self.view.version || self.freshness == Freshness::Stale {
            self.freshness = Freshness::Assumed;
        }
        self.view = view;
        self.observe(&pod.metadata, settings);
    }

    fn observe(&mut self, meta: &wire::Meta, settings: &Settings) {
        self.history.observe(&self.view);
        self.duty = Duty::of(meta, settings);
        self.holders = Holders::default();
        for name in &meta.finalizers {
            *match name {
                _ if name == FINALIZER => &mut self.holders.us,
                _ if self.identity.engine.finalizers.iter().any(|engines| name == engines) => &mut self.holders.engine,
                _ => &mut self.holders.others,
            } = true;
        }
        let has_release_label = released_as(meta).is_some();
        self.labelled = match self.labelled {
            Labelled::Outcome => Labelled::Outcome,
            _ if has_release_label && self.view.may_have_ended() => Labelled::Outcome,
            _ if meta.label(label::ENGINE).is_some() => Labelled::Ownership,
            _ => Labelled::No,
        };
        self.exemption = match self.exemption {
            _ if has_release_label || meta.label(label::RELEASED) == Some("true") => Exemption::Marked,
            _ if self.duty != Duty::Protect => Exemption::None,
            _ if self.holders.us => Exemption::Seen,
            Exemption::Seen => Exemption::Seen,
            Exemption::None | Exemption::Marked => Exemption::None,
        };
    }

    /// Has an unfinished pod protected again, as a janitor that had just started would.
    pub fn forget_protection(&mut self) {
        if self.exemption == Exemption::Seen {
            self.exemption = Exemption::None;
        }
    }

    /// Has the next update say which labels the pod has. Otherwise an outcome label counts even after it is removed.
    pub fn forget_labels(&mut self) {
        self.labelled = Labelled::No;
    }

    /// Whether this state of the pod is from before one that was seen, as after a restore of etcd.
    pub fn is_rewound_in(&self, meta: &wire::Meta) -> bool {
        let is_undeleted = self.view.deletion.is_some() && meta.deletion_timestamp.is_none();
        self.history.vanished || is_undeleted || meta.version() < self.view.version
    }

    pub fn see_node(&mut self, state: NodeState, machine: Option<&Arc<Machine>>) {
        self.node = state;
        self.history.observe_node(state);
        if self.machine.is_none() {
            self.machine = machine.cloned();
        }
    }

    pub fn owner(&self) -> Option<OwnerRef> {
        OwnerRef::of_pod(&self.reference.namespace, &self.identity)
    }

    pub fn is_protected(&self) -> bool {
        self.holders.us
    }

    /// Whether it has our outcome label and not our finalizer.
    pub fn is_released(&self) -> bool {
        self.labelled == Labelled::Outcome && !self.holders.us
    }

    pub fn is_being_deleted(&self) -> bool {
        self.view.deletion.is_some() || self.history.vanished
    }

    pub fn is_kept_by_engine(&self) -> bool {
        self.holders.engine && self.view.deletion.is_some() && !self.history.vanished
    }

    /// Whether the pod vanishes with the write that leaves only `kept` on it.
    pub(super) fn goes_with(&self, kept: Holders) -> bool {
        self.view.deletion.is_some_and(|deletion| deletion.grace.is_zero()) && kept == Holders::default()
    }

    /// The ending as far as it can be told now, for where there will be no waiting.
    pub fn ending_so_far(&self, now: Timestamp) -> Option<Ending> {
        let node = if self.node == NodeState::Unread { NodeState::Unreadable } else { self.node };
        match classify(&self.view, &self.history, node, now) {
            Progress::Ended(ending) => Some(self.with_verdict(ending)),
            _ => None,
        }
    }

    /// A task that raises an exception can leave its engine an error file and exit 0.
    pub(super) fn with_verdict(&self, ending: Ending) -> Ending {
        match (ending.outcome, self.verdict) {
            (Outcome::Succeeded, Verdict::Failed) => {
                Ending { outcome: Outcome::Failed, reason: reason::TASK_ERROR.into(), ..ending }
            }
            _ => ending,
        }
    }

    pub fn record(&self, ending: &Ending, with_message: bool, now: Timestamp) -> Record {
        let (identity, status) = (&self.identity, &self.view.status);
        let finished_at = status.exit.as_ref().and_then(|exit| exit.finished_at);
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
            exit_code: status.exit.as_ref().map(|exit| exit.code),
            node: self.view.node.as_deref().map(Into::into),
            instance_type: self.machine.as_ref().and_then(|machine| machine.instance_type.as_deref()).map(Into::into),
            spot: self.machine.as_ref().and_then(|machine| machine.spot),
            started_at: status.started_at,
            finished_at,
            deleted_at: self.history.deleted_at.filter(|_| finished_at.is_none()),
            recorded_at: Timestamp::from_second(now.as_second()).unwrap_or(now),
            ..Record::default()
        }
    }
}

/// The outcome that a janitor labelled the pod with as it released it. Anyone can set the label, if only by copying a
/// released pod's manifest, so it counts only beside our signature. When in doubt, the ledger decides.
pub fn released_as(meta: &wire::Meta) -> Option<Outcome> {
    let outcome = wire::parse(meta.label(label::OUTCOME))?;
    let is_signed = meta.managed_fields.iter().any(|entry| entry.manager == FIELD_MANAGER);
    (is_signed && !meta.has_finalizer(FINALIZER)).then_some(outcome)
}
