//! All that goes into the core and comes out of it.

use std::time::{Duration, Instant};

use bytes::Bytes;
use compact_str::CompactString;
use jiff::Timestamp;

use crate::{
    cluster::{ApiError, retry::Patience, watch::Change},
    engine::{OwnerKind, OwnerRef},
    ledger::{
        PageHead, Record, Series,
        prune::Limit,
        store::{Contents, Heads, PageVersion, PageWrite, StoredPage},
    },
    lifecycle::{Patch, PodWrite, Tracked},
    metrics::Operation,
    pod::{PodRef, Uid, node::NodeView, wire},
};

#[derive(Debug, Clone, Copy)]
pub struct Now {
    /// Never steps, so it times our own waits.
    pub instant: Instant,
    /// The API server's clock, which stamped the deletions that are being timed.
    pub cluster: Timestamp,
}

#[derive(Debug)]
pub enum Event {
    Pod(Change<Box<wire::Pod>>),
    /// The deletion of a pod that `has_recorded`. Its last state adds nothing, so it need not be decoded.
    RecordedPodGone(Uid),
    Node(Change<Box<wire::Node>>),
    Namespace(Change<Box<wire::Object>>),
    /// The Warning Events of pods.
    Warning(Change<Box<wire::Event>>),
    /// Each change is a whole JSON watch event.
    Owner(&'static OwnerKind, Change<Bytes>),
    /// A pod to work on, for a caller that watches nothing.
    Chosen(Box<Tracked>),
    Reply(Reply),
    /// The process is about to end, so nothing waits for a fuller batch any more.
    Stopping,
}

#[derive(Debug)]
pub enum Effect {
    /// Each request must be answered with one `Reply`, if only with a timeout.
    Send(Request, Patience),
    Report(Report),
}

#[derive(Debug, Clone, strum::IntoStaticStr)]
pub enum Request {
    ReadPod(PodRef),
    PatchPod(PodRef, PodWrite),
    ReadNode(CompactString),
    ReadOwner(OwnerRef),
    /// Lists the owners of this kind that may be runs, and what the ledgers hold.
    ListRuns(&'static OwnerKind),
    ListPages(Series),
    ReadPages(Series, Vec<u32>),
    WritePage(Series, PageWrite),
    ListAllPages,
    DeletePage(Series, PageHead),
    /// Reads the series, and stores what the list of runs shows of it.
    Summarize(Series),
    /// Puts a Warning Event on the pod.
    Warn {
        pod: PodRef,
        reason: &'static str,
        message: String,
    },
}

/// In each, `None` means that a `Status` said that the object is gone.
#[derive(Debug)]
pub enum Reply {
    Pod(Uid, Result<Option<Box<wire::Pod>>, ApiError>),
    /// The pod's new resource version.
    Patch(Uid, Result<u64, ApiError>),
    Node(CompactString, Result<Option<NodeView>, ApiError>),
    Owner(OwnerRef, Result<Option<Bytes>, ApiError>),
    Runs(&'static OwnerKind, Result<(Vec<OwnerRef>, Contents), ApiError>),
    Ledger(Series, Result<LedgerReply, ApiError>),
    AllPages(Result<Heads, ApiError>),
    Deletion(Series, Result<(), ApiError>),
    Summarized(Series, Result<(), ApiError>),
    Warned(Result<(), ApiError>),
}

#[derive(Debug)]
pub enum LedgerReply {
    Listed(Vec<PageHead>),
    Read(Vec<(u32, Option<StoredPage>)>),
    Written(PageVersion),
}

/// What happened, for logs, metrics and people.
#[derive(Debug)]
pub enum Report {
    Recorded(Box<Record>, Written),
    /// The pod goes without this record, for this reason.
    Unstored(Box<Record>, Unstored),
    /// `waited` is how long the pod had been waiting for podledger alone.
    Patched {
        patch: Patch,
        waited: Option<Duration>,
    },
    /// Only under `Policy::LetGo`, which does not retry for ever.
    GaveUp(PodRef, ApiError),
    Failed(Operation, Subject, ApiError),
    FinalizerLost,
    HoldExpired,
    /// `history` is the retention, or the age of the youngest page that is about to be pruned for size.
    Measured {
        bytes: u64,
        history: Duration,
    },
    Pruned {
        series: Series,
        limit: Limit,
        is_whole: bool,
    },
    /// Only at the debug level.
    Entered(PodRef, &'static str),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Written {
    Now,
    /// It had been stored and counted, and the ledger has lost it since.
    Again,
    /// By another writer, or before a restart.
    Earlier,
}

#[derive(Debug, Clone, thiserror::Error)]
pub enum Unstored {
    #[error("the namespace is being deleted")]
    NamespaceEnding,
    #[error("tracking is turned off")]
    TrackingOff,
    #[error("podledger stopped before it could be stored")]
    Stopped,
    #[error("too many pods that are gone wait for the ledger")]
    Overflow,
    #[error("its {0} cannot be read, so its exit 0 may hide a failure")]
    OwnerUnreadable(&'static str),
    #[error(transparent)]
    Refused(ApiError),
}

/// What a failure was about. A request for several pods names one of them.
#[derive(Debug)]
pub enum Subject {
    Pod(PodRef),
    Run(Series),
    Cluster,
}

impl Reply {
    pub(super) fn error(&self) -> Option<&ApiError> {
        match self {
            Self::Pod(_, result) => result.as_ref().err(),
            Self::Patch(_, result) => result.as_ref().err(),
            Self::Node(_, result) => result.as_ref().err(),
            Self::Owner(_, result) => result.as_ref().err(),
            Self::Runs(_, result) => result.as_ref().err(),
            Self::Ledger(_, result) => result.as_ref().err(),
            Self::AllPages(result) => result.as_ref().err(),
            Self::Deletion(_, result) | Self::Summarized(_, result) | Self::Warned(result) => result.as_ref().err(),
        }
    }
}

impl Request {
    /// The reply to this request if it failed so.
    pub fn failed(self, error: ApiError) -> Reply {
        match self {
            Self::ReadPod(pod) => Reply::Pod(pod.uid, Err(error)),
            Self::PatchPod(pod, _) => Reply::Patch(pod.uid, Err(error)),
            Self::ReadNode(name) => Reply::Node(name, Err(error)),
            Self::ReadOwner(owner) => Reply::Owner(owner, Err(error)),
            Self::ListRuns(kind) => Reply::Runs(kind, Err(error)),
            Self::ListPages(series) | Self::ReadPages(series, _) | Self::WritePage(series, _) => {
                Reply::Ledger(series, Err(error))
            }
            Self::ListAllPages => Reply::AllPages(Err(error)),
            Self::DeletePage(series, _) => Reply::Deletion(series, Err(error)),
            Self::Summarize(series) => Reply::Summarized(series, Err(error)),
            Self::Warn { .. } => Reply::Warned(Err(error)),
        }
    }
}
