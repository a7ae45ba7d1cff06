//! The janitor's decisions: events and the time go in, effects come out. There is no I/O, clock or randomness here, so
//! the same events always give the same effects.
//!
//! `protocol` lists what goes in and out, and `machine` wires the parts together.

mod batches;
mod census;
mod context;
mod courtesy;
mod feed;
mod fixtures;
mod intake;
mod machine;
mod namespaces;
mod nodes;
mod owners;
mod patcher;
mod pods;
mod protocol;
mod pruner;
mod queue;
mod reads;
mod recorder;
mod refusals;
mod runs;
mod summaries;
mod timers;
mod warnings;
mod window;
mod writer;

pub use self::{
    machine::Core,
    protocol::{Effect, Event, LedgerReply, Now, Reply, Report, Request, Subject, Unstored, Written},
};
