//! Everything that is known about one tracked pod.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use crate::{
    engine::{self, Identity, OwnerRef},
    ledger::Series,
    names::{FIELD_MANAGER, FINALIZER, label},
    outcome::{Ending, Evidence, History, NameWanted, Outcome, Progress, Verdict, Word, classify},
    pod::{
        PodRef, PodView, after,
        node::{Machine, NodeState, NodeView},
        warning::Warning,
        wire,
    },
    settings::{Mode, Settings},
};

/// How long a record waits for an exception's text that its engine is about to save.
const ERROR_PATIENCE: SignedDuration = SignedDuration::from_secs(5);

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
    /// The first list of Events is not in yet.
    pub awaits_events: bool,
    pub word: Word,
    /// When the last live read of the owner that was answered had been sent.
    pub owner_read_at: Timestamp,
    /// Until when an exception's text is waited for, while `word` says that one is coming.
    pub(super) error_due: Timestamp,
    /// Fixed once it is final, so that what happens to the node during a ledger outage cannot change it.
    pub ending: Option<Box<Ending>>,
    pub recorded: Option<Outcome>,
}

impl Tracked {
    /// `None` for a pod that is none of podledger's business.
    pub fn first_seen(pod: &wire::Pod, settings: &Settings) -> Option<Self> {
        let meta = &pod.metadata;
        if !engine::is_marked(meta) && !engine::is_wanted(pod, &settings.engines) {
            return None;
        }
        if Duty::of(meta, settings) == Duty::Ignore && !meta.has_finalizer(FINALIZER) {
            return None;
        }
        let (reference, identity) = (PodRef::of(meta)?, engine::identify(pod));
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
            awaits_events: false,
            word: Word::default(),
            owner_read_at: Timestamp::MIN,
            error_due: Timestamp::MIN,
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
        (self.exemption, self.owner_read_at, self.ending) = (Exemption::None, Timestamp::MIN, None);
        self.begin(&pod.metadata, settings);
    }

    fn begin(&mut self, meta: &wire::Meta, settings: &Settings) {
        self.word = if self.owner().is_some() { Verdict::Unread } else { Verdict::Over }.into();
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

    pub fn see_node(&mut self, state: NodeState, view: Option<&NodeView>) {
        self.node = state;
        self.history.was_node_lost |=
            self.is_being_deleted() && matches!(state, NodeState::Gone | NodeState::Unreachable);
        if self.machine.is_none() {
            self.machine = view.map(|view| view.machine.clone());
        }
        if view.and_then(|view| view.removal).is_some_and(|removal| self.history.observe_removal(removal, &self.view)) {
            self.reconsider();
        }
    }

    /// Returns whether that made a difference.
    pub fn see_warning(&mut self, warning: Warning) -> bool {
        let is_news = self.recorded.is_none() && self.history.observe_warning(warning, &self.view);
        if is_news {
            self.reconsider();
        }
        is_news
    }

    /// Evidence about the past can arrive late, and counts until the record is written.
    fn reconsider(&mut self) {
        self.ending.take_if(|_| self.recorded.is_none());
    }

    /// Whether the engine has yet to save this pod's result.
    pub fn is_needed(&self) -> bool {
        self.identity.engine.reads_results && !self.word.verdict.is_done()
    }

    /// Whether its owner can still tell it anything.
    pub fn listens(&self) -> bool {
        let Word { verdict, stop, is_error_coming, .. } = &self.word;
        let may_learn_more = !verdict.is_done() || *is_error_coming || (*verdict == Verdict::Over && stop.is_none());
        self.is_needed() || (self.recorded.is_none() && may_learn_more)
    }

    /// Takes in its owner's word, and returns whether that made a difference.
    pub fn hear(&mut self, mut word: Word, now: Timestamp) -> bool {
        let known = &self.word;
        if known.verdict.is_done() {
            word.verdict = known.verdict;
            word.error = known.error.clone().or(word.error);
            word.stop.take_if(|_| known.verdict != Verdict::Over);
        } else if word.is_error_coming {
            self.error_due = after(now, ERROR_PATIENCE);
        }
        // An engine that saves results wipes them as it moves on. Any other owner's word can be taken back.
        let deleted_at = self.history.deleted_at;
        let is_lasting = self.identity.engine.reads_results;
        let standing = known.stop.as_ref().filter(|stop| is_lasting || deleted_at.is_some_and(|at| stop.explains(at)));
        word.stop = standing.cloned().or(word.stop);
        // The signs of a wanted name come and go while the engine waits for it.
        word.name_wanted = word.name_wanted.max(if deleted_at.is_some() { known.name_wanted } else { NameWanted::No });
        if word == *known {
            return false;
        }
        if word.stop != known.stop || word.error != known.error {
            self.reconsider();
        }
        self.word = word;
        true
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

    pub fn progress(&self, now: Timestamp) -> Progress {
        classify(&self.evidence(now))
    }

    fn evidence(&self, now: Timestamp) -> Evidence<'_> {
        Evidence { pod: &self.view, history: &self.history, node: self.node, owner: &self.word, now }
    }

    /// The ending as far as it can be told now, for where there will be no waiting.
    pub fn ending_so_far(&self, now: Timestamp) -> Option<Ending> {
        let node = if self.node == NodeState::Unread { NodeState::Unreadable } else { self.node };
        match classify(&Evidence { node, ..self.evidence(now) }) {
            Progress::Ended(ending) => Some(ending),
            _ => None,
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
