//! The slim view of a pod: all that is kept of it between two events.

pub mod amount;
mod containers;
pub mod exit;
pub mod node;
pub mod status;
pub mod warning;
pub mod wire;
pub mod work;

use std::fmt;

use compact_str::CompactString;
use jiff::{SignedDuration, Timestamp};
use uuid::Uuid;

use self::status::Status;
use crate::text;

pub type Uid = Uuid;

/// Where a pod is found in the API.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PodRef {
    pub namespace: CompactString,
    pub name: CompactString,
    pub uid: Uid,
}

impl PodRef {
    /// `None` for a pod that is still in admission, which has no UID yet.
    pub fn of(meta: &wire::Meta) -> Option<Self> {
        Some(Self { namespace: text::name(&meta.namespace)?, name: text::name(&meta.name)?, uid: meta.uid()? })
    }

    pub fn path(&self) -> String {
        format!("/api/v1/namespaces/{}/pods/{}", self.namespace, self.name)
    }
}

impl fmt::Display for PodRef {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct PodView {
    pub version: u64,
    pub node: Option<CompactString>,
    pub deletion: Option<Deletion>,
    pub status: Status,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Deletion {
    /// When the grace period ends.
    pub deadline: Timestamp,
    pub grace: SignedDuration,
}

impl Deletion {
    /// The kubelet's final delete overwrites both fields, so with no grace period this is only an upper bound.
    pub fn requested_at(self) -> Timestamp {
        self.deadline.checked_sub(self.grace).unwrap_or(self.deadline)
    }
}

impl PodView {
    pub fn of(pod: &wire::Pod) -> Self {
        let meta = &pod.metadata;
        let grace = SignedDuration::from_secs(meta.deletion_grace_period_seconds.max(0));
        Self {
            version: meta.version(),
            node: text::name(&pod.spec.node_name),
            // An absurd grace period gives a deadline that no clock holds, and the pod is being deleted all the same.
            deletion: meta
                .deletion_timestamp
                .map(|time| Deletion { deadline: wire::timestamp(Some(time)).unwrap_or(Timestamp::MAX), grace }),
            status: Status::of(pod),
        }
    }

    /// No pod has an outcome before this holds.
    pub fn may_have_ended(&self) -> bool {
        self.deletion.is_some() || self.status.is_terminal() || self.status.exit.is_some()
    }
}

/// Adds without overflow: a pod can carry any time at all.
pub fn after(time: Timestamp, wait: SignedDuration) -> Timestamp {
    time.checked_add(wait).unwrap_or(Timestamp::MAX)
}
