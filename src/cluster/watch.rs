//! Lists and watches that hand over one undecoded object at a time, so that memory does not grow with the cluster.

use std::{io, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use http_body_util::BodyExt;
use prost::Message;
use serde::Deserialize;
use tokio::{
    sync::mpsc::Sender,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_util::{
    codec::{AnyDelimiterCodec, Decoder, FramedRead, LengthDelimitedCodec},
    io::StreamReader,
};

use super::{
    Api, ApiError, Call,
    api::{METADATA_LIST, PROTOBUF, status_message, with_query},
    backoff,
    protobuf::{self, ListDecoder, ListPart, MAX_OBJECT_BYTES, Versioned, WatchEvent},
};
use crate::metrics::{Metrics, Operation};

/// The server is asked to end each watch this soon, so that a longer silence proves the connection dead.
const WATCH_SECONDS: u64 = 15;
const LONGEST_SILENCE: Duration = Duration::from_secs(WATCH_SECONDS + 4);
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);

pub enum Change {
    /// Events may have been missed. Every object that still exists follows, then `Listed`.
    Listing,
    Listed,
    Applied(Bytes),
    Deleted(Bytes),
}

#[derive(Clone, Copy)]
pub enum Feed {
    /// A built-in kind: all of its objects, then their changes, in protobuf.
    Objects(&'static str),
    /// A custom kind, which may not be installed: only its changes, each a whole JSON watch event.
    CustomChanges(&'static str),
}

/// The parts of a streamed reply.
struct Frames<T> {
    api: Api,
    began: Instant,
    stream: BoxStream<'static, Result<T, ApiError>>,
}

impl<T> Frames<T> {
    async fn open<D>(api: &Api, call: Call, codec: D) -> Result<Self, ApiError>
    where
        D: Decoder<Item = T, Error: std::error::Error + 'static> + Send + 'static,
    {
        let began = Instant::now();
        let body = StreamReader::new(api.open(call).await?.into_data_stream().map_err(io::Error::other));
        let stream = FramedRead::new(body, codec).map_err(|error| ApiError::unreachable(&error)).boxed();
        Ok(Self { api: api.clone(), began, stream })
    }

    async fn next(&mut self) -> Result<Option<T>, ApiError> {
        if let Ok(frame) = timeout(LONGEST_SILENCE, self.stream.next()).await {
            return frame.transpose();
        }
        self.api.reconnect(self.began).await;
        Err(ApiError::Timeout)
    }
}

struct List {
    parts: Frames<ListPart>,
    version: String,
}

impl List {
    async fn open(api: &Api, call: Call) -> Result<Self, ApiError> {
        Ok(Self { parts: Frames::open(api, call, ListDecoder::default()).await?, version: String::new() })
    }

    async fn next(&mut self) -> Result<Option<Bytes>, ApiError> {
        loop {
            match self.parts.next().await? {
                Some(ListPart::Version(version)) => self.version = version,
                Some(ListPart::Item(item)) => return Ok(Some(item)),
                None => return Ok(None),
            }
        }
    }
}

/// Decodes the items of a protobuf list as they arrive.
pub async fn for_each<T: Message + Default>(api: &Api, list: Call, mut visit: impl FnMut(T)) -> Result<(), ApiError> {
    let mut list = List::open(api, list).await?;
    while let Some(item) = list.next().await? {
        visit(T::decode(item).map_err(ApiError::unreadable)?);
    }
    Ok(())
}

struct Event {
    kind: String,
    version: String,
    object: Bytes,
}

impl Event {
    fn from_protobuf(frame: Bytes) -> Result<Self, ApiError> {
        let event = WatchEvent::decode(frame).map_err(ApiError::unreadable)?;
        if event.kind == "ERROR" {
            return Err(ApiError::refused(410, &status_message(&event.object.raw)));
        }
        let object = protobuf::unwrap(event.object.raw)?;
        let version = Versioned::decode(object.clone()).map_err(ApiError::unreadable)?.metadata.resource_version;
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
        if event.r#type == "ERROR" {
            return Err(ApiError::refused(410, "the watch has expired"));
        }
        let metadata = event.object.and_then(|object| object.metadata).unwrap_or_default();
        Ok(Self { kind: event.r#type, version: metadata.resource_version, object: line })
    }
}

struct Follower {
    api: Api,
    feed: Feed,
    changes: Sender<Change>,
    /// Where to resume. `None` calls for a list.
    version: Option<String>,
    has_listed: bool,
}

impl Follower {
    async fn send(&self, change: Change) {
        // The receiver goes only when this task is about to be aborted.
        let _ = self.changes.send(change).await;
    }

    async fn list(&mut self) -> Result<String, ApiError> {
        let call = match self.feed {
            // The API server's cache is far cheaper than etcd, but could take us back behind what we have seen.
            Feed::Objects(path) if !self.has_listed => {
                Call::get(with_query(path, "resourceVersion=0")).accept(PROTOBUF)
            }
            Feed::Objects(path) => Call::get(path).accept(PROTOBUF),
            Feed::CustomChanges(path) => Call::get(with_query(path, "limit=1")).accept(METADATA_LIST),
        };
        let mut list = List::open(&self.api, call).await?;
        self.has_listed = true;
        self.send(Change::Listing).await;
        while let Some(item) = list.next().await? {
            if matches!(self.feed, Feed::Objects(_)) {
                self.send(Change::Applied(item)).await;
            }
        }
        self.send(Change::Listed).await;
        Ok(list.version)
    }

    async fn watch(&mut self) -> Result<(), ApiError> {
        let version = match self.version.take() {
            Some(version) => version,
            None => self.list().await?,
        };
        let query =
            format!("watch=1&allowWatchBookmarks=true&timeoutSeconds={WATCH_SECONDS}&resourceVersion={version}");
        self.version = Some(version);
        match self.feed {
            Feed::Objects(path) => {
                let codec = LengthDelimitedCodec::builder().max_frame_length(MAX_OBJECT_BYTES).new_codec();
                let frames =
                    Frames::open(&self.api, Call::get(with_query(path, &query)).accept(PROTOBUF), codec).await?;
                self.forward(frames, |frame| Event::from_protobuf(frame.freeze())).await
            }
            Feed::CustomChanges(path) => {
                let codec = AnyDelimiterCodec::new_with_max_length(b"\n".into(), Vec::new(), MAX_OBJECT_BYTES);
                let frames = Frames::open(&self.api, Call::get(with_query(path, &query)), codec).await?;
                self.forward(frames, Event::from_json).await
            }
        }
    }

    async fn forward<T>(
        &mut self,
        mut frames: Frames<T>,
        parse: fn(T) -> Result<Event, ApiError>,
    ) -> Result<(), ApiError> {
        while let Some(frame) = frames.next().await? {
            let event = parse(frame)?;
            match event.kind.as_str() {
                "BOOKMARK" => {}
                "DELETED" => self.send(Change::Deleted(event.object)).await,
                _ => self.send(Change::Applied(event.object)).await,
            }
            self.version = Some(event.version);
        }
        Ok(())
    }
}

/// Sends every change until it is aborted, whatever fails on the way.
pub async fn follow(api: Api, feed: Feed, changes: Sender<Change>, metrics: Metrics) {
    let mut follower = Follower { api, feed, changes, version: None, has_listed: false };
    let mut failures = 0;
    loop {
        let began = Instant::now();
        let Err(error) = follower.watch().await else {
            failures = 0;
            sleep_until(began + backoff(1, LONGEST_BACKOFF)).await;
            continue;
        };
        // An expired watch and a kind that is not installed are both routine.
        let is_routine = matches!(error.code(), Some(404 | 410));
        if is_routine || matches!(error, ApiError::Unreadable(_)) {
            follower.version = None;
        }
        if !is_routine {
            metrics.error(Operation::Watch, &error);
        }
        failures = if began.elapsed() > LONGEST_BACKOFF { 1 } else { failures + 1 };
        sleep(backoff(failures, LONGEST_BACKOFF)).await;
    }
}
