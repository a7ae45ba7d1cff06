//! The questions that an engine answers. The rest of podledger knows engines only through these.

use std::{any::Any, collections::BTreeMap, fmt::Debug};

use compact_str::{CompactString, ToCompactString};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{family::Family, options::Options, run::RunResult};
use crate::{
    names::label,
    outcome::{Stop, StopCause, Word},
    pod::{Uid, wire},
    text::{self, Shared},
};

/// An engine's behaviour. The defaults suit one that leaves its pods to themselves.
pub trait Engine: Sync {
    fn profile(&self) -> &'static Profile;

    /// `None` if the pod is not this engine's.
    fn identify(&self, pod: &wire::Pod) -> Option<Identity>;

    /// Whether this pod is tracked without having opted in.
    fn tracks(&self, _pod: &wire::Pod, _options: &Options) -> bool {
        false
    }

    /// The same in words, or `None` if only pods that opt in are.
    fn scope(&self, _options: &Options) -> Option<&'static str> {
        None
    }

    /// Whether this pod runs the engine's controller.
    fn is_controller(&self, _pod: &wire::Pod) -> bool {
        false
    }

    /// The workflow that a pod belongs to, going by its metadata alone.
    fn workflow_name<'a>(&self, _meta: &'a wire::Meta) -> Option<&'a str> {
        None
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Profile {
    pub name: &'static str,
    pub family: Family,
    /// The program that runs the pods, as messages name it in full and in short.
    pub controller: &'static str,
    pub controller_in_short: &'static str,
    /// The engine's own finalizers, which podledger may remove once the engine is done with a pod. Its writes of
    /// them are guarded.
    pub finalizers: &'static [&'static str],
    pub owner: Option<&'static OwnerKind>,
    /// It must read a pod's result, so the pod is held until its owner shows that.
    pub reads_results: bool,
    /// It retries a stopped pod under the same name, which it cannot do while that pod exists.
    pub reuses_names: bool,
    /// How long after deleting a pod it may take to save why.
    pub reason_delay: SignedDuration,
}

/// The object that owns an engine's pods.
#[derive(Debug)]
pub struct OwnerKind {
    pub group: &'static str,
    pub version: &'static str,
    pub plural: &'static str,
    pub kind: &'static str,
    /// Parses an owner once, and lends out a judge for any number of its pods.
    pub read: fn(&Owner, WithJudge),
    /// How the run stands, if this owner is a tracked run.
    pub run: fn(&Owner) -> Option<RunResult>,
    /// What the name of a run's owner has after the run's own.
    pub run_suffix: &'static str,
}

pub type WithJudge<'a> = &'a mut dyn FnMut(Judge);

/// Gives the owner's word on a pod, and fills in what the pod's own name and labels did not tell.
pub type Judge<'a> = &'a dyn Fn(&mut Identity) -> Word;

/// An owner as it passes by. Its larger parts are left unparsed, since most owners have no tracked pod.
#[derive(Deserialize)]
pub struct Owner<'a> {
    pub metadata: OwnerMeta,
    #[serde(borrow, default)]
    pub spec: Option<&'a RawValue>,
    #[serde(borrow, default)]
    pub status: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OwnerMeta {
    pub namespace: CompactString,
    pub name: CompactString,
    pub uid: Uid,
    pub resource_version: CompactString,
    pub creation_timestamp: Option<Timestamp>,
    pub deletion_timestamp: Option<Timestamp>,
    pub labels: BTreeMap<CompactString, CompactString>,
    pub owner_references: Vec<wire::Owner>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    pub r#type: CompactString,
    pub status: CompactString,
    pub reason: CompactString,
    pub message: String,
    pub last_transition_time: Option<Timestamp>,
}

/// Whatever cannot be parsed counts as not there.
pub fn lenient<'a, T: Default + Deserialize<'a>>(raw: Option<&'a RawValue>) -> T {
    raw.and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default()
}

pub fn shortly_before(time: Option<Timestamp>) -> Option<Timestamp> {
    time?.checked_sub(Stop::LEEWAY).ok()
}

impl OwnerMeta {
    /// The deletion of an owner takes its pods along.
    pub fn abort(&self) -> Option<Box<Stop>> {
        self.deletion_timestamp.map(|at| Stop::new(StopCause::RunAborted, shortly_before(Some(at)), ""))
    }
}

/// An owner's name goes into a URL, and the pod's author chose it.
pub fn owner_name(name: &[u8]) -> Option<Shared> {
    let is_plain = |byte: &u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
    let is_valid = name.first().is_some_and(is_plain) && name.iter().all(|byte| is_plain(byte) || b"-.".contains(byte));
    text::shared(name).filter(|_| is_valid)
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
    pub owner_is_run: bool,
    /// The owner's pods are attempts at one piece of work.
    pub owner_is_subtask: bool,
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
            owner_is_run: false,
            owner_is_subtask: false,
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
