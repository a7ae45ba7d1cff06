//! Talking to the API server: single calls, watches and the Lease.

pub mod api;
pub mod lease;
pub mod protobuf;
pub mod watch;

use std::time::Duration;

pub use self::api::{Api, ApiError, Call};

pub const PODS: &str = "/api/v1/pods";
pub const NODES: &str = "/api/v1/nodes";
pub const WEBHOOK_CONFIGURATIONS: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";

/// The path of a kind of object in one namespace, or in all.
pub fn collection(prefix: &str, namespace: Option<&str>, plural: &str) -> String {
    namespace
        .map_or_else(|| format!("{prefix}/{plural}"), |namespace| format!("{prefix}/namespaces/{namespace}/{plural}"))
}

/// The wait after so many failures in a row: doubling from 100 ms.
pub fn backoff(failures: u32, longest: Duration) -> Duration {
    Duration::from_millis(50 << failures.min(20)).min(longest)
}
