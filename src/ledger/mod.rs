//! The `PodLedger` resource: its format, the calls that read and write it, and what to prune. The janitor's core
//! decides when each call is made.

pub mod crd;
mod earliest;
mod item;
mod page;
pub mod prune;
pub mod read;
mod record;
mod series;
pub mod store;
pub mod summary;

pub use self::{
    earliest::{Origin, keep_earliest},
    item::Item,
    page::{Page, PageHead},
    record::Record,
    series::{Series, path},
};
