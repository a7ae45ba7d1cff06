//! Follows one kind of object through lists and watches, whatever fails on the way.
//!
//! Any failure may hide a restore of etcd, after which a resumed watch can skip changes or stay silent for good. So a
//! broken watch is first resumed for a moment, which keeps the order of the events that were missed, and then
//! everything is listed again.

use std::{
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use bytes::Bytes;
use prost::Message;
use serde::Deserialize;
use tokio::{
    sync::mpsc::Sender,
    time::{Instant, sleep, sleep_until},
};
use tokio_util::codec::{AnyDelimiterCodec, LengthDelimitedCodec};

use super::{
    api::{Api, Call, METADATA_LIST, PROTOBUF},
    error::ApiError,
    list::{Frames, List},
    paths::with_query,
    protobuf::{self, MAX_OBJECT_BYTES, WatchEvent},
    retry::{Backoff, Patience},
};
use crate::{
    metrics::{Metrics, Operation},
    pod::wire::Versioned,
};

/// The server is asked to end each watch this soon, so that a longer silence proves the connection dead.
const WATCH_SECONDS: u64 = 15;
const UNCACHED_WATCH_SECONDS: u64 = 1800;
const CATCH_UP_SECONDS: u64 = 1;
const OVERTIME_SECONDS: u64 = 4;
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);
const SHORTEST_WATCH: Duration = Duration::from_millis(100);

#[derive(Debug, Clone)]
pub enum Change<T> {
    /// Changes are being missed, and etcd may have gone back in time. This holds until the next `Listed`.
    Lost,
    /// Every object that exists follows, then `Listed`.
    Listing,
    Listed,
    Applied(T),
    Deleted(T),
}

impl<T> Change<T> {
    pub fn try_map<U, E>(self, parse: impl FnOnce(T) -> Result<U, E>) -> Result<Change<U>, E> {
        Ok(match self {
            Self::Lost => Change::Lost,
            Self::Listing => Change::Listing,
            Self::Listed => Change::Listed,
            Self::Applied(object) => Change::Applied(parse(object)?),
            Self::Deleted(object) => Change::Deleted(parse(object)?),
        })
    }
}

#[derive(Debug, Clone)]
pub enum Feed {
    /// A built-in kind: all of its objects, then their changes, in protobuf.
    Objects(&'static str),
    /// The same for a kind that the API server does not cache. Each list or new watch of it goes to etcd, so there are
    /// few, and a failure costs no list.
    Uncached(String),
    /// Any kind, which may not be installed: only its changes, each a whole JSON watch event.
    Changes(String),
}

impl Feed {
    fn path(&self) -> &str {
        match self {
            Self::Objects(path) => path,
            Self::Uncached(path) | Self::Changes(path) => path,
        }
    }
}

struct Event {
    kind: String,
    version: String,
    object: Bytes,
}

fn expired() -> ApiError {
    ApiError::refused(410, "the watch has expired")
}

impl Event {
    fn from_protobuf(frame: Bytes) -> Result<Self, ApiError> {
        let event = WatchEvent::decode(frame).map_err(ApiError::unreadable)?;
        let object = protobuf::unwrap(event.object.raw).map_err(ApiError::unreadable)?;
        let version = Versioned::decode(object.clone()).map_err(ApiError::unreadable)?.into_text();
        Ok(Self { kind: event.kind, version, object })
    }

    fn from_json(line: Bytes) -> Result<Self, ApiError> {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Fields {
            r#type: String,
            object: Option<Box<Fields>>,
            metadata: Option<Box<Fields>>,
            resource_version: String,
        }
        let event: Fields = serde_json::from_slice(&line).map_err(ApiError::unreadable)?;
        let metadata = event.object.and_then(|object| object.metadata).unwrap_or_default();
        Ok(Self { kind: event.r#type, version: metadata.resource_version, object: line })
    }
}

struct Follower<T> {
    api: Api,
    feed: Feed,
    changes: Sender<T>,
    wrap: Box<dyn Fn(Change<Bytes>) -> T + Send + Sync>,
    /// Where to resume. `None` calls for a list.
    version: Option<String>,
    has_listed: bool,
    is_lost: bool,
    failures: u32,
}

impl<T> Follower<T> {
    async fn send(&self, change: Change<Bytes>) {
        // The receiver goes only when this task is about to be aborted.
        let _ = self.changes.send((self.wrap)(change)).await;
    }

    /// Lists one object's metadata, which is enough to learn etcd's revision.
    fn probe(&self) -> Call {
        Call::get(with_query(self.feed.path(), "limit=1")).accept(METADATA_LIST)
    }

    async fn list(&mut self) -> Result<String, ApiError> {
        let call = match self.feed {
            // The API server's cache is far cheaper than etcd, but could take us back behind what we have seen.
            Feed::Objects(path) if !self.has_listed => {
                Call::get(with_query(path, "resourceVersion=0")).accept(PROTOBUF)
            }
            Feed::Objects(_) | Feed::Uncached(_) => Call::get(self.feed.path()).accept(PROTOBUF),
            Feed::Changes(_) => self.probe(),
        };
        // A large cluster's list is slow to start, and sending it again would only make it slower.
        let mut list = List::open(&self.api, call.with(Patience::Full)).await?;
        (self.has_listed, self.is_lost) = (true, false);
        self.send(Change::Listing).await;
        while let Some(item) = list.next().await? {
            if !matches!(self.feed, Feed::Changes(_)) {
                self.send(Change::Applied(item)).await;
            }
        }
        self.send(Change::Listed).await;
        Ok(list.version)
    }

    async fn follow_once(&mut self) -> Result<(), ApiError> {
        let version = match self.version.clone() {
            Some(version) => version,
            None => self.list().await?,
        };
        self.version = Some(version.clone());
        if matches!(self.feed, Feed::Uncached(_)) {
            return self.watch(&version, UNCACHED_WATCH_SECONDS).await;
        }
        self.watch(&version, if self.is_lost { CATCH_UP_SECONDS } else { WATCH_SECONDS }).await?;
        if self.is_lost {
            self.version = None;
        } else if self.version.as_ref() == Some(&version) && self.is_ahead_of_etcd(&version).await? {
            return Err(expired());
        }
        Ok(())
    }

    /// etcd can be restored under an API server that keeps running, and then no watch ever fails.
    async fn is_ahead_of_etcd(&self, version: &str) -> Result<bool, ApiError> {
        let mut list = List::open(&self.api, self.probe().with(Patience::after(self.failures))).await?;
        while list.next().await?.is_some() {}
        Ok(matches!((version.parse::<u64>(), list.version.parse::<u64>()), (Ok(ours), Ok(etcds)) if ours > etcds))
    }

    async fn watch(&mut self, version: &str, seconds: u64) -> Result<(), ApiError> {
        let query = format!("watch=1&allowWatchBookmarks=true&timeoutSeconds={seconds}&resourceVersion={version}");
        let call = Call::get(with_query(self.feed.path(), &query));
        let longest_silence = Duration::from_secs(seconds.max(WATCH_SECONDS) + OVERTIME_SECONDS);
        let call =
            call.within(Duration::from_secs(WATCH_SECONDS + OVERTIME_SECONDS)).with(Patience::after(self.failures));
        match self.feed {
            Feed::Objects(_) | Feed::Uncached(_) => {
                let codec = LengthDelimitedCodec::builder().max_frame_length(MAX_OBJECT_BYTES).new_codec();
                let frames = Frames::open(&self.api, call.accept(PROTOBUF), codec, longest_silence).await?;
                self.forward(frames, |frame| Event::from_protobuf(frame.freeze())).await
            }
            Feed::Changes(_) => {
                let codec = AnyDelimiterCodec::new_with_max_length(b"\n".into(), Vec::new(), MAX_OBJECT_BYTES);
                self.forward(Frames::open(&self.api, call, codec, longest_silence).await?, Event::from_json).await
            }
        }
    }

    async fn forward<F>(
        &mut self,
        mut frames: Frames<F>,
        parse: fn(F) -> Result<Event, ApiError>,
    ) -> Result<(), ApiError> {
        while let Some(frame) = frames.next().await? {
            let event = parse(frame)?;
            match event.kind.as_str() {
                "ADDED" | "MODIFIED" => self.send(Change::Applied(event.object)).await,
                "DELETED" => self.send(Change::Deleted(event.object)).await,
                "BOOKMARK" => {}
                "ERROR" => return Err(expired()),
                _ => return Err(ApiError::unreadable("it is not a watch event")),
            }
            self.version = Some(event.version);
        }
        Ok(())
    }

    async fn on_failure(&mut self, error: &ApiError, metrics: &Metrics) {
        let is_not_installed = error.code() == Some(404) && matches!(self.feed, Feed::Changes(_));
        let is_routine = is_not_installed || error.code() == Some(410);
        if !is_routine {
            metrics.error(Operation::Watch, error);
        }
        // A refusal that goes on says nothing new, while each outage may be the one in which etcd is restored.
        if !std::mem::replace(&mut self.is_lost, true) || error.leaves_doubt() {
            self.send(Change::Lost).await;
        }
        if is_routine || matches!(error, ApiError::Unreadable(_)) {
            self.version = None;
        }
    }
}

/// Sends every change until it is aborted.
#[tracing::instrument(name = "watch", skip_all, fields(path = feed.path()))]
pub async fn follow<T>(
    api: Api,
    feed: Feed,
    changes: Sender<T>,
    wrap: impl Fn(Change<Bytes>) -> T + Send + Sync + 'static,
    metrics: Metrics,
) {
    let mut backoff = Backoff::new(RandomState::new().hash_one(feed.path()));
    let wrap = Box::new(wrap);
    let mut follower =
        Follower { api, feed, changes, wrap, version: None, has_listed: false, is_lost: false, failures: 0 };
    loop {
        let began = Instant::now();
        if let Err(error) = follower.follow_once().await {
            follower.on_failure(&error, &metrics).await;
            follower.failures += 1;
            sleep(backoff.wait(follower.failures, LONGEST_BACKOFF)).await;
        } else {
            follower.failures = 0;
            sleep_until(began + SHORTEST_WATCH).await;
        }
    }
}
