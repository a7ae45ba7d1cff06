//! The questions that an engine answers. The rest of podledger knows engines only through these.

use std::{any::Any, fmt::Debug};

use compact_str::{CompactString, ToCompactString};
use jiff::SignedDuration;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use strum::IntoStaticStr;

use crate::{names::label, pod::wire, text::Shared};

/// An engine with its settings. The defaults suit one that leaves its pods to themselves.
pub trait Engine {
    fn profile(&self) -> &'static Profile;

    /// `None` if the pod is not this engine's.
    fn identify(&self, pod: &wire::Pod) -> Option<Identity>;

    /// Whether this pod is tracked without having opted in.
    fn tracks(&self, _pod: &wire::Pod) -> bool {
        false
    }

    /// How long a deleted pod may wait for the engine to save its result.
    fn hold_cap(&self) -> SignedDuration {
        SignedDuration::ZERO
    }

    /// `None` if the engine's writes to pods are not guarded.
    fn guard(&self) -> Option<&dyn Guard> {
        None
    }

    /// The workflow that a pod belongs to, going by its metadata alone.
    fn workflow_name<'a>(&self, _meta: &'a wire::Meta) -> Option<&'a str> {
        None
    }
}

/// Which writes are the engine's own, and so are rebased onto the live pod.
pub trait Guard {
    fn covers(&self, username: &str) -> bool;

    /// Whether this pod runs the engine's controller.
    fn is_controller(&self, pod: &wire::Pod) -> bool;

    /// The chart value that lists the controller's accounts.
    fn accounts_value(&self) -> &'static str;
}

/// What holds for an engine under any settings.
#[derive(Debug, PartialEq, Eq)]
pub struct Profile {
    pub family: Family,
    /// The program that runs the pods, as messages name it in full and in short.
    pub controller: &'static str,
    pub controller_in_short: &'static str,
    /// The engine's own finalizers, which podledger may remove once the engine is done with a pod.
    pub finalizers: &'static [&'static str],
    pub owner: Option<&'static OwnerKind>,
}

/// A record's `engine`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Family {
    Flyte,
    #[default]
    Generic,
}

impl Family {
    /// As a sentence has it.
    pub fn title(self) -> &'static str {
        match self {
            Self::Flyte => "Flyte",
            Self::Generic => "Kubernetes",
        }
    }
}

/// The custom resource in which an engine saves its pods' results.
#[derive(Debug)]
pub struct OwnerKind {
    pub group: &'static str,
    pub version: &'static str,
    pub plural: &'static str,
    pub kind: &'static str,
    /// Parses an owner once, and lends out a judge for any number of its pods.
    pub read: fn(&Owner, WithJudge),
}

pub type WithJudge<'a> = &'a mut dyn FnMut(Judge);

/// Says whether the owner still needs a pod, and fills in what the pod's own name and labels did not tell.
pub type Judge<'a> = &'a dyn Fn(&mut Identity) -> Verdict;

/// An owner as it passes by. Its status is left unparsed, since most owners have no tracked pod.
#[derive(Deserialize)]
pub struct Owner<'a> {
    pub metadata: OwnerMeta,
    #[serde(borrow, default)]
    pub status: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OwnerMeta {
    pub namespace: CompactString,
    pub name: CompactString,
    pub uid: crate::pod::Uid,
    pub deletion_timestamp: Option<serde::de::IgnoredAny>,
}

impl PartialEq for OwnerKind {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for OwnerKind {}

impl PartialOrd for OwnerKind {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for OwnerKind {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        (self.group, self.plural).cmp(&(other.group, other.plural))
    }
}

/// Whether an owner still needs a pod. Later variants know more, so `max` merges what several reads have shown.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// No read of the owner has covered this pod yet.
    #[default]
    Unread,
    /// Reads of the owner have been failing for some seconds.
    Unreadable,
    /// The result is not saved, or what is saved makes no sense.
    Needed,
    /// The engine has moved on, and no longer says how this attempt went.
    Over,
    /// The engine counts the attempt as failed, whatever the exit code.
    Failed,
    Succeeded,
}

impl Verdict {
    pub fn is_done(self) -> bool {
        self >= Self::Over
    }

    pub fn is_known(self) -> bool {
        self >= Self::Needed
    }
}

/// What a pod is to its engine.
#[derive(Debug)]
pub struct Identity {
    pub engine: &'static Profile,
    pub run: Option<Shared>,
    pub step: Option<Shared>,
    /// The best name for the step if its owner never tells.
    pub fallback_step: Option<Shared>,
    pub index: Option<u32>,
    pub attempt: Option<u32>,
    /// The owner whose word is waited for. `None` if the pod names none that could exist.
    pub owner_name: Option<Shared>,
    pub owner_uid: Option<Shared>,
    pub workflow: Option<Shared>,
    pub task: Option<Shared>,
    /// The engine's own note of where to find the pod in its owner.
    pub place: Option<Box<dyn Any + Send + Sync>>,
}

impl Identity {
    pub fn unknown(engine: &'static Profile) -> Self {
        Self {
            engine,
            run: None,
            step: None,
            fallback_step: None,
            index: None,
            attempt: None,
            owner_name: None,
            owner_uid: None,
            workflow: None,
            task: None,
            place: None,
        }
    }

    /// The ownership labels, without those that are unknown or would be invalid.
    pub fn labels(&self) -> impl Iterator<Item = (&'static str, CompactString)> {
        [
            (label::ENGINE, Some(CompactString::const_new(self.engine.family.into()))),
            (label::RUN, self.run.as_deref().map(Into::into)),
            (label::STEP, self.step.as_deref().map(Into::into)),
            (label::INDEX, self.index.map(|index| index.to_compact_string())),
            (label::ATTEMPT, self.attempt.map(|attempt| attempt.to_compact_string())),
            (label::OWNER_UID, self.owner_uid.as_deref().map(Into::into)),
        ]
        .into_iter()
        .filter_map(|(key, value)| Some((key, value.filter(|value| label::is_valid(value))?)))
    }
}
