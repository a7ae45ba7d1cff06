//! Where things are in the API.

pub const PODS: &str = "/api/v1/pods";
pub const NODES: &str = "/api/v1/nodes";
pub const NAMESPACES: &str = "/api/v1/namespaces";
pub const WEBHOOK_CONFIGURATIONS: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";

/// The path of a kind of object in one namespace, or in all.
pub fn collection(prefix: &str, namespace: Option<&str>, plural: &str) -> String {
    namespace
        .map_or_else(|| format!("{prefix}/{plural}"), |namespace| format!("{prefix}/namespaces/{namespace}/{plural}"))
}

pub fn with_query(path: &str, query: &str) -> String {
    format!("{path}{}{query}", if path.contains('?') { '&' } else { '?' })
}

/// The Events that can tell how a pod ended.
pub fn warnings(namespace: Option<&str>) -> String {
    format!("{}?fieldSelector={}", collection("/api/v1", namespace, "events"), crate::pod::warning::SELECTOR)
}
