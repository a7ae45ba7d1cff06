//! Serves HTTP/1 on a port that any pod can reach, with bounds on connections, header size and time.
//!
//! A full port does not turn new connections away, since anyone could then shut out the API server or the kubelet's
//! probes by holding connections open. It closes one that is waiting for its client instead.

mod connections;
mod stream;

use std::{
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{Router, body::HttpBody};
use futures::TryFutureExt;
use hyper::{
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, TcpStream},
    sync::Semaphore,
    time::{MissedTickBehavior, interval, sleep, timeout},
};
use tokio_rustls::TlsAcceptor;

use self::{
    connections::Stage,
    stream::{Entry, Table, Watched},
};

const MAX_CONNECTIONS: u32 = 1024;
const MAX_HEADER_BYTES: usize = 16 << 10;
/// Connections that wait in the kernel to be accepted. One that finds no room there is delayed by a second or more.
const BACKLOG: u32 = 4096;
/// The kernel would otherwise buffer megabytes for each client that does not read, and charge them to our container.
const SEND_BUFFER_BYTES: u32 = 64 << 10;
/// A full port replaces one connection in this time. That leaves a new one long enough to send its request before its
/// own turn comes, and still gets through the backlog in a second.
const REPLACEMENT_PERIOD: Duration = Duration::from_micros(250);
const SWEEP_PERIOD: Duration = Duration::from_secs(1);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(10);
/// The API server has given up on a request by then.
const STOP_PATIENCE: Duration = Duration::from_secs(2);

pub struct Port {
    listener: std::net::TcpListener,
    capacity: u32,
}

/// Each of the two ports may use a quarter of the file descriptors, so that the janitor never runs out of them.
fn capacity() -> u32 {
    // Container runtimes often set a soft limit of 1,024 under a far higher hard one. If it stays, the ports are smaller.
    let hard = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard });
    let share = getrlimit(Resource::Nofile).current.and_then(|limit| u32::try_from(limit / 4).ok());
    share.unwrap_or(u32::MAX).min(MAX_CONNECTIONS)
}

impl Port {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.set_send_buffer_size(SEND_BUFFER_BYTES)?;
        socket.bind(address)?;
        // It is served by another runtime than the one that binds it.
        Ok(Self { listener: socket.listen(BACKLOG)?.into_std()?, capacity: capacity() })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Serves until `stop`, and then lets the requests that have begun finish.
    pub async fn serve(
        self,
        router: Router,
        tls: Option<TlsAcceptor>,
        stop: impl Future<Output = ()>,
    ) -> io::Result<()> {
        let listener = TcpListener::from_std(self.listener)?;
        let (table, places) = (Table::default(), Arc::new(Semaphore::new(self.capacity as usize)));
        tokio::select! {
            () = accept(listener, &table, &places, router, tls) => {}
            () = sweep(&table) => {}
            () = stop => {}
        }
        table.lock().close_unused();
        let _ = timeout(STOP_PATIENCE, places.acquire_many(self.capacity)).await;
        Ok(())
    }
}

async fn sweep(table: &Table) {
    loop {
        sleep(SWEEP_PERIOD).await;
        table.lock().close_overdue(Instant::now());
    }
}

async fn accept(
    listener: TcpListener,
    table: &Table,
    places: &Arc<Semaphore>,
    router: Router,
    tls: Option<TlsAcceptor>,
) {
    let mut replacements = interval(REPLACEMENT_PERIOD);
    replacements.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let Ok((stream, _)) = listener.accept().inspect_err(|error| tracing::debug!(%error, "cannot accept")).await
        else {
            sleep(PAUSE_AFTER_ERROR).await;
            continue;
        };
        if places.available_permits() == 0 {
            replacements.tick().await;
            table.lock().make_room();
        }
        let place = places.clone().acquire_owned().await;
        let (id, closed) = table.lock().add(Instant::now());
        let (entry, router, tls) = (Entry { table: table.clone(), id }, router.clone(), tls.clone());
        tokio::spawn(async move {
            tokio::select! {
                // A request that has already arrived is answered before the connection closes.
                biased;
                _ = open(stream, &entry, router, tls) => {}
                _ = closed => {}
            }
            drop(place);
        });
    }
}

async fn open(stream: TcpStream, entry: &Entry, router: Router, tls: Option<TlsAcceptor>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let Some(tls) = tls else { return answer(stream, entry, router).await };
    stream.readable().await?;
    entry.advance(&[Stage::Opening], Stage::Handshake);
    let stream = tls.accept(stream).await?;
    entry.advance(&[Stage::Handshake], Stage::Idle);
    answer(stream, entry, router).await
}

async fn answer(stream: impl AsyncRead + AsyncWrite + Unpin, entry: &Entry, router: Router) -> io::Result<()> {
    let router = TowerToHyperService::new(router);
    let service = service_fn(|request| {
        router.call(request).inspect_ok(|response| {
            entry.table.lock().start_sending(entry.id, response.body().size_hint().lower(), Instant::now());
        })
    });
    let mut http = http1::Builder::new();
    http.max_buf_size(MAX_HEADER_BYTES).max_header_size(MAX_HEADER_BYTES).header_read_timeout(None);
    http.serve_connection(TokioIo::new(Watched(stream, entry)), service).await.map_err(io::Error::other)
}
