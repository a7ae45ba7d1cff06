//! Serves admission over TLS. Any pod in the cluster can reach this port, so the time and memory that bodies take are
//! bounded, for each request and in all. `port` bounds the connections.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use axum::{
    Router,
    body::{Body, HttpBody},
    extract::State,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
    routing::post,
};
use futures::StreamExt;
use tokio::{
    sync::{Notify, Semaphore, SemaphorePermit},
    time::{sleep, timeout},
};

use crate::{
    metrics::{Metrics, Operation},
    port::Port,
    settings::Settings,
};

/// An update carries two copies of a pod, each of up to 3 MiB.
const MAX_BODY_BYTES: usize = 8 << 20;
/// Parsed, an empty element takes many times its two bytes.
const MAX_ELEMENTS: usize = 250_000;
/// Each request may hold this much. What it needs beyond that comes from a budget that all share.
const OWN_BYTES: usize = 64 << 10;
const SHARED_BYTES: usize = 32 << 20;
/// The API server has given up by then.
const BODY_DEADLINE: Duration = Duration::from_secs(2);
const DRAIN_TIME: Duration = Duration::from_millis(500);

pub struct Webhook {
    settings: Arc<Settings>,
    metrics: Metrics,
    shared_bytes: Semaphore,
    is_draining: AtomicBool,
    drained: Notify,
}

#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("the request is over the limit of {} MiB", MAX_BODY_BYTES >> 20)]
    TooLarge,
    #[error("the request has over {MAX_ELEMENTS} JSON elements")]
    TooManyElements,
    #[error("too many large requests are being read at once")]
    Busy,
    #[error("the request's body did not arrive within {BODY_DEADLINE:?}")]
    TooSlow,
    /// Only the place is given, since the parser's own words can quote an environment value.
    #[error("the body is not an AdmissionReview of a pod: {} at line {}, column {}", describe(.0), .0.line(), .0.column())]
    Malformed(#[from] serde_json::Error),
}

fn describe(error: &serde_json::Error) -> String {
    let words = error.to_string();
    match words.split(" at line ").next() {
        Some(words) if !error.is_data() || words.starts_with("missing field") => words.into(),
        _ => "a value of the wrong type".into(),
    }
}

impl Refusal {
    fn status(&self) -> StatusCode {
        match self {
            Self::TooLarge | Self::TooManyElements => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Busy => StatusCode::TOO_MANY_REQUESTS,
            Self::TooSlow => StatusCode::REQUEST_TIMEOUT,
            Self::Malformed(_) => StatusCode::BAD_REQUEST,
        }
    }
}

impl Webhook {
    pub fn new(settings: Arc<Settings>, metrics: Metrics) -> Arc<Self> {
        Arc::new(Self {
            settings,
            metrics,
            shared_bytes: Semaphore::new(SHARED_BYTES),
            is_draining: AtomicBool::new(false),
            drained: Notify::new(),
        })
    }

    pub async fn serve(self: Arc<Self>, port: Port, tls: Arc<rustls::ServerConfig>) -> io::Result<()> {
        let router = Router::new().fallback(post(answer)).with_state(self.clone());
        port.serve(router, Some(tls.into()), self.drained.notified()).await
    }

    /// Asks busy connections to close before it closes the rest, so that no call is cut off.
    pub async fn drain(&self) {
        self.is_draining.store(true, Ordering::Relaxed);
        sleep(DRAIN_TIME).await;
        self.drained.notify_one();
    }

    async fn read(&self, body: Body) -> Result<(Vec<u8>, Vec<SemaphorePermit<'_>>), Refusal> {
        if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
            return Err(Refusal::TooLarge);
        }
        let (mut text, mut permits) = (Vec::new(), Vec::new());
        let mut chunks = body.into_data_stream();
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|_| Refusal::TooSlow)?;
            if text.len() + chunk.len() > MAX_BODY_BYTES {
                return Err(Refusal::TooLarge);
            }
            let capacity = text.capacity().max(OWN_BYTES);
            text.extend_from_slice(&chunk);
            if let Ok(grown @ 1..) = u32::try_from(text.capacity().saturating_sub(capacity)) {
                permits.push(self.shared_bytes.try_acquire_many(grown).map_err(|_| Refusal::Busy)?);
            }
        }
        Ok((text, permits))
    }

    async fn review(&self, body: Body) -> Result<Vec<u8>, Refusal> {
        let (text, _permits) = timeout(BODY_DEADLINE, self.read(body)).await.map_err(|_| Refusal::TooSlow)??;
        if text.len() > MAX_ELEMENTS && text.iter().filter(|byte| matches!(byte, b',' | b'{')).count() > MAX_ELEMENTS {
            return Err(Refusal::TooManyElements);
        }
        Ok(super::review::review(&text, &self.settings, &self.metrics)?)
    }
}

async fn answer(State(webhook): State<Arc<Webhook>>, body: Body) -> Response {
    let began = Instant::now();
    let mut response = match webhook.review(body).await {
        Ok(review) => ([(header::CONTENT_TYPE, "application/json")], review).into_response(),
        Err(refusal) => {
            webhook.metrics.error(Operation::Admit, &refusal);
            (refusal.status(), refusal.to_string()).into_response()
        }
    };
    if webhook.is_draining.load(Ordering::Relaxed) || !response.status().is_success() {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    webhook.metrics.admission_seconds.observe(began.elapsed().as_secs_f64());
    response
}
