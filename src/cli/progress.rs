//! Shows on a terminal that a slow command is still reading, until it has something to print.

use std::{
    fmt,
    io::{self, Write},
    sync::LazyLock,
    thread,
    time::Duration,
};

use indicatif::{HumanBytes, ProgressBar, ProgressDrawTarget, ProgressState, ProgressStyle};

use crate::cluster::Api;

/// A quicker command leaves no trace of a spinner.
const SHOWN_AFTER: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(100);

static BAR: LazyLock<ProgressBar> = LazyLock::new(ProgressBar::hidden);

/// Dropping it clears the line.
pub struct Spinner;

impl Spinner {
    pub fn start(api: &Api) -> Self {
        let api = api.clone();
        let received = move |_: &ProgressState, out: &mut dyn fmt::Write| {
            let _ = write!(out, "{}", HumanBytes(api.received_bytes()));
        };
        if let Ok(style) = ProgressStyle::with_template("{spinner} Reading the cluster: {received} in {elapsed}") {
            BAR.set_style(style.with_key("received", received));
        }
        // The main thread may be busy for a while.
        thread::spawn(|| {
            thread::sleep(SHOWN_AFTER);
            BAR.set_draw_target(ProgressDrawTarget::stderr());
            while !BAR.is_finished() {
                BAR.tick();
                thread::sleep(TICK);
            }
        });
        Self
    }
}

impl Drop for Spinner {
    fn drop(&mut self) {
        end();
    }
}

/// For just before anything else takes over the terminal.
pub fn end() {
    if !BAR.is_finished() {
        BAR.finish_and_clear();
    }
}

/// Runs `print` with the spinner out of its way.
pub fn aside<T>(print: impl FnOnce() -> T) -> T {
    BAR.suspend(print)
}

/// Standard output, whose first use ends the spinner.
pub struct Stdout;

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        end();
        io::stdout().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}
