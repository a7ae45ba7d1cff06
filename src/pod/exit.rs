//! How one container ended, and what its exit code means.

use std::sync::Arc;

use compact_str::CompactString;
use jiff::Timestamp;

use super::{wire, work::Container};
use crate::text;

pub const OOM_KILLED: &str = "OOMKilled";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Exit {
    pub code: i32,
    /// Empty if the runtime gave none.
    pub reason: CompactString,
    pub message: Option<Arc<str>>,
    pub finished_at: Option<Timestamp>,
    pub restarts: u32,
    /// `None` for the work's first container, which `Work` describes.
    pub container: Option<Box<Container>>,
}

impl Exit {
    pub(super) fn of(end: &wire::Terminated, restarts: u32, other: Option<&wire::Container>) -> Arc<Self> {
        Arc::new(Self {
            code: end.exit_code,
            reason: text::name(&end.reason).unwrap_or_default(),
            message: text::message(&end.message),
            finished_at: wire::timestamp(end.finished_at),
            restarts,
            container: other.map(|spec| Box::new(Container::of(spec))),
        })
    }

    pub fn is_oom(&self) -> bool {
        is_oom(self.reason.as_bytes())
    }

    pub fn is_failure(&self) -> bool {
        is_failure(self.code, self.reason.as_bytes())
    }

    pub fn is_signal(&self) -> bool {
        is_signal(self.code, self.reason.as_bytes())
    }

    pub fn is_unseen(&self) -> bool {
        is_unseen(self.reason.as_bytes())
    }
}

pub(super) fn is_oom(reason: &[u8]) -> bool {
    reason == OOM_KILLED.as_bytes()
}

/// A child process can be OOM-killed while the container exits 0.
pub(super) fn is_failure(code: i32, reason: &[u8]) -> bool {
    code != 0 || is_oom(reason)
}

/// SIGKILL or SIGTERM, which is how a container is stopped. A shell adds 128 to the signal's number, and a Python
/// wrapper that passes on its child's return code subtracts it from 256.
pub(super) fn is_signal(code: i32, reason: &[u8]) -> bool {
    matches!(code, 137 | 143 | 247 | 241) && !is_oom(reason)
}

/// Nobody saw the exit, so containerd, the kubelet or a virtual kubelet made one up.
pub(super) fn is_unseen(reason: &[u8]) -> bool {
    matches!(reason, b"Unknown" | b"ContainerStatusUnknown" | b"NotFound")
}
