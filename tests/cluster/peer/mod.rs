//! What the propeller and executor tiers share.

pub mod table;
pub mod trouble;

use std::thread;

pub use testbed::peer::{LOST_NODE, PODS, Setup, Stage, Task, proto, within};

/// Runs the calling test again in a network namespace of its own.
pub fn isolated(test: impl FnOnce()) {
    testbed::peer::isolated(&["--ignored", "--nocapture", "--exact", thread::current().name().unwrap()], test);
}
