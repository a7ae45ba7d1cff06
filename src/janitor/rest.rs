//! Lets replies pile up during a backlog. Waking for each one, with cold caches, costs more than handling it.

use std::{cell::Cell, thread, time::Duration};

const LONGEST: Duration = Duration::from_millis(10);
/// The API server still has the other seven eighths of the window to work on.
const SHARE_OF_LATENCY: u32 = 8;

thread_local! {
    static DUE: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// For when the window of requests is full, and the oldest of them has taken `latency` so far.
pub(super) fn allow(latency: Duration) {
    DUE.set((latency / SHARE_OF_LATENCY).min(LONGEST));
}

/// The runtime calls this when it has nothing left to do.
pub fn take() {
    thread::sleep(DUE.take());
}
