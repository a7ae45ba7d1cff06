//! Calls to the API server. Each has a deadline, and every reply sets the clock.

use std::{
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicI64, AtomicU64, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{Method, Response, header};
use http_body_util::BodyExt;
use jiff::{SignedDuration, Timestamp, fmt::rfc2822::DateTimeParser};
use kube::{Client, client::Body};
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep, timeout_at};

use super::{error::ApiError, kubeconfig::Source, paths::with_query, protobuf, retry::Patience};
use crate::{names::FIELD_MANAGER, pod::after};

/// A little over the default timeout of other people's webhooks, so that one which fails open lets a write through.
const DEADLINE: Duration = Duration::from_secs(12);
/// The API server gives up on any request but a watch after a minute.
const FULL_DEADLINE: Duration = Duration::from_secs(65);
const JSON: &str = "application/json";
pub const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
pub const METADATA: &str = "application/vnd.kubernetes.protobuf;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
pub const METADATA_LIST: &str = "application/vnd.kubernetes.protobuf;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

pub struct Call {
    method: Method,
    path: String,
    accept: &'static str,
    content_type: &'static str,
    body: Bytes,
    deadline: Option<Duration>,
    as_user: Option<String>,
}

impl Call {
    pub fn get(path: impl Into<String>) -> Self {
        Self {
            method: Method::GET,
            path: path.into(),
            accept: JSON,
            content_type: JSON,
            body: Bytes::new(),
            deadline: None,
            as_user: None,
        }
    }

    fn write(method: Method, path: &str, content_type: &'static str, body: &impl Serialize) -> Self {
        let path = with_query(path, &format!("fieldManager={FIELD_MANAGER}"));
        // Serialising fails only for maps whose keys are not text, and none is sent.
        Self { method, content_type, body: serde_json::to_vec(body).unwrap_or_default().into(), ..Self::get(path) }
    }

    pub fn create(path: &str, object: &impl Serialize) -> Self {
        Self::write(Method::POST, path, JSON, object)
    }

    pub fn replace(path: &str, object: &impl Serialize) -> Self {
        Self::write(Method::PUT, path, JSON, object)
    }

    pub fn patch(path: &str, changes: &impl Serialize) -> Self {
        Self::write(Method::PATCH, path, "application/strategic-merge-patch+json", changes)
    }

    /// Unlike a POST, this creates an object under an RBAC rule that names it.
    pub fn create_empty(path: &str, api_version: &str, kind: &str) -> Self {
        let object =
            serde_json::json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": path.rsplit('/').next()}});
        Self::write(Method::PATCH, path, "application/apply-patch+yaml", &object)
    }

    pub fn delete(path: &str, options: &impl Serialize) -> Self {
        Self::write(Method::DELETE, path, JSON, options)
    }

    pub fn body(&self) -> Bytes {
        self.body.clone()
    }

    #[must_use]
    pub fn accept(self, accept: &'static str) -> Self {
        Self { accept, ..self }
    }

    #[must_use]
    pub fn within(self, deadline: Duration) -> Self {
        Self { deadline: Some(deadline), ..self }
    }

    #[must_use]
    pub fn with(self, patience: Patience) -> Self {
        if patience == Patience::Full { self.within(FULL_DEADLINE) } else { self }
    }

    #[must_use]
    pub fn as_user(self, user: String) -> Self {
        Self { as_user: Some(user), ..self }
    }

    #[must_use]
    pub fn dry_run(self) -> Self {
        Self { path: with_query(&self.path, "dryRun=All"), ..self }
    }
}

#[derive(Clone)]
pub struct Api {
    shared: Arc<Shared>,
    /// For calls that set no deadline of their own.
    deadline: Duration,
    waits_out_throttling: bool,
}

struct Shared {
    source: Source,
    server: String,
    /// With the time when it was made.
    client: Mutex<(Client, Instant)>,
    clock_offset_seconds: AtomicI64,
    received_bytes: AtomicU64,
}

impl Api {
    pub async fn connect(source: Source, deadline: Option<Duration>) -> anyhow::Result<Self> {
        let (client, server) = source.connect().await?;
        let client = Mutex::new((client, Instant::now()));
        let shared =
            Arc::new(Shared { source, server, client, clock_offset_seconds: 0.into(), received_bytes: 0.into() });
        Ok(Self { shared, deadline: deadline.unwrap_or(DEADLINE), waits_out_throttling: true })
    }

    /// The same connection for a caller that does its own retrying, and so is told of a 429 at once.
    #[must_use]
    pub fn for_one_try(&self, patience: Patience) -> Self {
        let deadline = if patience == Patience::Full { FULL_DEADLINE } else { self.deadline };
        Self { shared: self.shared.clone(), deadline, waits_out_throttling: false }
    }

    pub(super) fn deadline(&self, call: &Call) -> Duration {
        call.deadline.unwrap_or(self.deadline)
    }

    fn client(&self) -> MutexGuard<'_, (Client, Instant)> {
        self.shared.client.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn server(&self) -> &str {
        &self.shared.server
    }

    /// The size of the objects that have been read so far.
    pub fn received_bytes(&self) -> u64 {
        self.shared.received_bytes.load(Ordering::Relaxed)
    }

    pub(super) fn count_received(&self, object: &Bytes) {
        self.shared.received_bytes.fetch_add(object.len() as u64, Ordering::Relaxed);
    }

    pub fn default_namespace(&self) -> String {
        self.client().0.default_namespace().to_owned()
    }

    /// The API server's time. It stamped the deletions that we time, and our own clock may be off.
    pub fn now(&self) -> Timestamp {
        after(Timestamp::now(), SignedDuration::from_secs(self.shared.clock_offset_seconds.load(Ordering::Relaxed)))
    }

    fn set_clock(&self, reply: &Response<Body>) {
        let date = reply.headers().get(header::DATE).and_then(|date| DateTimeParser::new().parse_timestamp(date).ok());
        // The header is rounded down and comes late, so a small difference means nothing.
        if let Some(date) = date.filter(|date| date.duration_since(self.now()).as_secs().abs() > 2) {
            self.shared.clock_offset_seconds.store(date.duration_since(Timestamp::now()).as_secs(), Ordering::Relaxed);
        }
    }

    /// Drops every pooled connection, since a silent one has siblings, and reads the credentials again.
    pub(super) async fn reconnect(&self, failed_call_began: Instant) {
        {
            let made_at = &mut self.client().1;
            if *made_at > failed_call_began || made_at.elapsed() < Duration::from_secs(1) {
                return;
            }
            *made_at = Instant::now();
        }
        match self.shared.source.connect().await {
            Ok((client, _)) => self.client().0 = client,
            Err(error) => tracing::warn!(%error, "cannot reload the credentials"),
        }
    }

    async fn by_deadline<T>(
        &self,
        call: &Call,
        work: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, ApiError> {
        let began = Instant::now();
        let result = timeout_at(began + self.deadline(call), work).await.unwrap_or(Err(ApiError::Timeout));
        if result.as_ref().is_err_and(|error| matches!(error, ApiError::Timeout) || error.code() == Some(401)) {
            Box::pin(self.reconnect(began)).await;
        }
        result
    }

    async fn send(&self, call: &Call) -> Result<Body, ApiError> {
        loop {
            let request = call
                .as_user
                .iter()
                .fold(http::Request::builder(), |request, user| request.header("impersonate-user", user))
                .method(&call.method)
                .uri(&call.path)
                .header(header::ACCEPT, call.accept)
                .header(header::CONTENT_TYPE, call.content_type)
                .header(header::USER_AGENT, concat!("podledger/", env!("CARGO_PKG_VERSION")))
                .body(Body::from(call.body.clone()))
                .map_err(|error| ApiError::refused(400, &format!("{}: {error}", call.path)))?;
            let client = self.client().0.clone();
            let reply = client.send(request).await.map_err(|error| ApiError::unreachable(&error))?;
            self.set_clock(&reply);
            let status = reply.status();
            if status.is_success() {
                return Ok(reply.into_body());
            }
            let pause =
                reply.headers().get(header::RETRY_AFTER).and_then(|seconds| seconds.to_str().ok()?.parse().ok());
            let body = collect(reply.into_body()).await?;
            match ApiError::of_reply(&call.path, status.as_u16(), pause, &body) {
                ApiError::Throttled(pause) if self.waits_out_throttling => sleep(pause).await,
                error => return Err(error),
            }
        }
    }

    /// The reply's body as a stream. The deadline covers only the wait for its head.
    pub(super) async fn open(&self, call: Call) -> Result<Body, ApiError> {
        self.by_deadline(&call, self.send(&call)).await
    }

    pub async fn bytes(&self, call: Call) -> Result<Bytes, ApiError> {
        let body = self.by_deadline(&call, async { collect(self.send(&call).await?).await }).await;
        body.inspect(|body| self.count_received(body))
    }

    pub async fn json<T: DeserializeOwned>(&self, call: Call) -> Result<T, ApiError> {
        serde_json::from_slice(&self.bytes(call).await?).map_err(ApiError::unreadable)
    }

    pub async fn protobuf<T: prost::Message + Default>(&self, call: Call) -> Result<T, ApiError> {
        let call = if call.accept == JSON { call.accept(PROTOBUF) } else { call };
        T::decode(protobuf::unwrap(self.bytes(call).await?).map_err(ApiError::unreadable)?)
            .map_err(ApiError::unreadable)
    }
}

async fn collect(body: Body) -> Result<Bytes, ApiError> {
    Ok(body.collect().await.map_err(|error| ApiError::unreachable(&error))?.to_bytes())
}
