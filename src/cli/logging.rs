//! The server's log: JSON lines on standard output, written by a thread of their own so that a reader who has stopped
//! holds up nothing else.

use std::{
    fs::File,
    io::{self, BufWriter},
    os::fd::AsFd,
    sync::mpsc,
    thread,
    time::Duration,
};

use tracing::Level;
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use crate::settings::LogLevel;

const BUFFERED_LINES: usize = 4096;
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

pub struct Log {
    writer: WorkerGuard,
    pub dropped_lines: ErrorCounter,
}

impl Log {
    pub fn start(level: LogLevel) -> io::Result<Self> {
        // A descriptor of its own, so that a write that blocks does not hold the lock on standard output.
        let output = BufWriter::with_capacity(64 << 10, File::from(io::stdout().as_fd().try_clone_to_owned()?));
        let (lines, writer) = NonBlockingBuilder::default().buffered_lines_limit(BUFFERED_LINES).finish(output);
        let dropped_lines = lines.error_counter();
        let format =
            tracing_subscriber::fmt::layer().json().flatten_event(true).with_target(false).with_span_list(false);
        let level = if level == LogLevel::Debug { Level::DEBUG } else { Level::INFO };
        // Only podledger's own lines: a library's could quote a pod or a Secret.
        tracing_subscriber::registry()
            .with(format.with_writer(lines))
            .with(Targets::new().with_target("podledger", level))
            .init();
        Ok(Self { writer, dropped_lines })
    }

    /// Writes what is left. With a full buffer the library complains on standard output, which would block for good.
    pub fn finish(self) {
        let (finished, wait) = mpsc::channel::<()>();
        thread::spawn(move || drop((self.writer, finished)));
        let _ = wait.recv_timeout(FLUSH_PATIENCE);
    }
}
