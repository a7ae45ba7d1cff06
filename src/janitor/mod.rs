//! The janitor, which records ended pods and then lets them go.
//!
//! `core` makes every decision and does no I/O. `driver` sends the core's requests and feeds it what comes back.

mod calls;
pub mod core;
pub mod driver;
pub mod reports;

pub use self::calls::read_node;
