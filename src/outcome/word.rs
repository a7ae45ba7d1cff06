//! What an owner says about one of its pods.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

/// Whether an owner is done with a pod. Later variants know more, so `max` merges what several reads have shown.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// No read of the owner has covered this pod yet.
    #[default]
    Unread,
    /// Reads of the owner have been failing.
    Unreadable,
    /// The owner has saved no result for the pod, or what is saved makes no sense.
    Pending,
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
        self >= Self::Pending
    }
}

/// Why an owner deletes a pod whose work has not ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StopCause {
    TimedOut,
    /// At this resource version the owner gave the attempt up, and did not say why. If the pod was still running
    /// undisturbed, that can only have been a time limit.
    GivenUp {
        version: u64,
    },
    /// Too many failures, to which this pod's restarts count. Only deletions from `siblings_from` on were caused by
    /// that. An earlier one may itself have been the failure.
    BackoffLimit {
        siblings_from: Option<Timestamp>,
    },
    SiblingFailed,
    RunAborted,
    /// The run has succeeded without this pod.
    RunEnded,
    Suspended,
    /// A queue has suspended the run to make room.
    Requeued,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stop {
    pub cause: StopCause,
    /// A pod that was deleted before this was deleted by someone else.
    pub from: Option<Timestamp>,
    pub message: Option<Arc<str>>,
}

impl Stop {
    /// An owner's times and those of its pods' deletions come from different clocks, and from either side of the
    /// deletion. So `from` may be set this much early.
    pub const LEEWAY: SignedDuration = SignedDuration::from_secs(5);

    pub fn new(cause: StopCause, from: Option<Timestamp>, message: &str) -> Box<Self> {
        Box::new(Self { cause, from, message: crate::text::message(message.as_bytes()) })
    }

    pub fn explains(&self, deleted_at: Timestamp) -> bool {
        self.from.is_none_or(|from| from <= deleted_at)
    }
}

/// Whether the engine has deleted the pod to make another of the same name, which waits for this one to go.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum NameWanted {
    #[default]
    No,
    /// The signs could be left over from an earlier pod, so a success is not given up for them.
    Likely,
    Surely,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Word {
    pub verdict: Verdict,
    /// The text of the attempt's exception.
    pub error: Option<Arc<str>>,
    /// The engine is about to save that text.
    pub is_error_coming: bool,
    pub stop: Option<Box<Stop>>,
    pub name_wanted: NameWanted,
}

impl Word {
    /// For a pod whose owner is gone, which may be why the pod was deleted.
    pub fn of_lost_owner(may_have_taken_pod: bool) -> Self {
        Self { stop: may_have_taken_pod.then(|| Stop::new(StopCause::RunAborted, None, "")), ..Verdict::Over.into() }
    }
}

impl From<Verdict> for Word {
    fn from(verdict: Verdict) -> Self {
        Self { verdict, ..Self::default() }
    }
}
