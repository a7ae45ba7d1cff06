//! `podledger serve`: wires the parts together.
//!
//! Admission and the probes have threads of their own, so that no backlog delays a pod's creation. Everything that
//! calls the API server shares the main thread, which saves the cost of passing each event between threads.

use std::{
    future::pending,
    net::SocketAddr,
    num::NonZero,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::{Context, Result};
use axum::{Router, http::StatusCode, routing::get};
use futures::FutureExt;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::Mutex,
    task::spawn_blocking,
    time::timeout,
};
use tracing_appender::non_blocking::ErrorCounter;

use super::{logging::Log, session::Target};
use crate::{
    admission::server::Webhook,
    cluster::lease::{self, Candidate},
    janitor::driver,
    metrics::{Metrics, Operation},
    port::Port,
    settings::Settings,
    tls::{Keeper, Served},
};

const MAX_ADMISSION_THREADS: usize = 2;
const RESIGN_PATIENCE: Duration = Duration::from_secs(2);

fn listen(address: SocketAddr, flag: &str) -> Result<Port> {
    Port::bind(address).with_context(|| format!("cannot listen on {address} ({flag})"))
}

fn probes(metrics: Metrics, served: Arc<Served>, dropped_log_lines: ErrorCounter) -> Router {
    const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let ready = move || async move {
        if served.is_ready() {
            (StatusCode::OK, "ok\n")
        } else {
            (StatusCode::SERVICE_UNAVAILABLE, "no trusted certificate yet\n")
        }
    };
    // A page costs far more to render than to ask for, so a flood of scrapes gets one thread, and not admission's.
    let turn = Arc::new(Mutex::new(()));
    let scrape = move || async move {
        let turn = turn.lock_owned().await;
        metrics.dropped_log_lines.inner().fetch_max(dropped_log_lines.dropped_lines() as u64, Ordering::Relaxed);
        let page = spawn_blocking(move || (metrics.render(), turn).0).await;
        page.map(|page| ([("content-type", OPENMETRICS)], page)).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    };
    Router::new().route("/metrics", get(scrape)).route("/healthz", get(async || "ok\n")).route("/readyz", get(ready))
}

pub async fn run(settings: Settings, target: &Target) -> Result<()> {
    let log = Log::start(settings.log_level)?;
    let result = serve(settings, target, log.dropped_lines.clone()).await;
    log.finish();
    result
}

async fn serve(settings: Settings, target: &Target, dropped_log_lines: ErrorCounter) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    };
    let stop = stop.shared();

    let (settings, metrics, served) = (Arc::new(settings), Metrics::default(), Arc::new(Served::default()));
    let webhook_port = listen(settings.webhook_addr, "--webhook-addr")?;
    let probe_port = listen(settings.metrics_addr, "--metrics-addr")?;
    let api = target.connect(None).await?;
    // A restarted process has its predecessor's identity, and so takes over its Lease at once.
    let identity = format!("{}_{}", gethostname::gethostname().to_string_lossy(), webhook_port.address()?);
    tracing::info!(version = env!("CARGO_PKG_VERSION"), identity, mode = ?settings.mode, "starting");

    let threads = std::thread::available_parallelism().map_or(1, NonZero::get).min(MAX_ADMISSION_THREADS);
    let servers = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .thread_name("admission")
        .enable_all()
        .build()?;
    let webhook = Webhook::new(settings.clone(), metrics.clone());
    let admission = servers.spawn(webhook.clone().serve(webhook_port, served.clone().server_config()?));
    let probes = probes(metrics.clone(), served.clone(), dropped_log_lines);
    servers.spawn(probe_port.serve(probes, None, pending()));
    tokio::spawn(Keeper::new(api.clone(), settings.clone(), metrics.clone(), served).run());

    let candidate = Candidate { api, path: lease::path(&settings.namespace, &settings.name), identity, metrics };
    let until = stop.clone();
    // A task of its own is woken without all of the rest being polled too.
    let janitor = tokio::spawn(async move {
        lead(&candidate, &settings, until).await;
        if let Ok(Err(error)) = timeout(RESIGN_PATIENCE, candidate.resign()).await {
            candidate.metrics.error(Operation::Lease, &error);
        }
    });
    let janitor = async { janitor.await.context("the janitor stopped") };
    let drain = async {
        stop.clone().await;
        webhook.drain().await;
        anyhow::Ok(())
    };
    let result = tokio::try_join!(janitor, drain, async { admission.await?.context("admission stopped") });
    servers.shutdown_background();
    tracing::info!("stopped");
    result.map(drop)
}

/// Runs the janitor whenever we hold the Lease.
async fn lead(candidate: &Candidate, settings: &Arc<Settings>, stop: impl Future<Output = ()> + Clone) {
    loop {
        tokio::select! {
            biased;
            () = stop.clone() => return,
            () = candidate.win() => tracing::info!("took the Lease: running the janitor"),
        }
        let until = async {
            tokio::select! { () = stop.clone() => {}, () = candidate.keep() => tracing::info!("lost the Lease") }
        };
        driver::run(candidate.api.clone(), settings.clone(), candidate.metrics.clone(), until).await;
    }
}
