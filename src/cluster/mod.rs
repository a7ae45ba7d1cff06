//! Talking to the API server: single calls, watches and the Lease.

pub mod api;
mod error;
pub mod kubeconfig;
pub mod lease;
pub mod list;
pub mod paths;
mod protobuf;
pub mod retry;
pub mod watch;

pub use self::{
    api::{Api, Call},
    error::{ApiError, found, served},
    paths::{NAMESPACES, NODES, PODS, WEBHOOK_CONFIGURATIONS, collection},
};
