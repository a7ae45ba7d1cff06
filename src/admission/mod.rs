//! The mutating webhook. It does no I/O and never denies: its only answers are a patch or no patch.

mod guard;
mod inject;
mod request;
mod review;
pub mod server;

pub use self::review::review;
