//! The `PodLedger` resource: its format, and writing, reading and pruning it.

pub mod crd;
mod page;
pub mod prune;
pub mod read;
mod record;
mod series;
mod write;

pub use self::{
    page::Page,
    record::Record,
    series::Series,
    write::{Receipt, Writer, Written},
};

const API: &str = "/apis/podledger.io/v1alpha1";

pub fn path(namespace: Option<&str>) -> String {
    crate::cluster::collection(API, namespace, "podledgers")
}
