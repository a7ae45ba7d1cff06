//! Which namespaces are tracked, and whether those are the ones that were meant.

use futures::future::join_all;

use super::finding::{Finding, fine, problem};
use crate::{
    cli::{
        installation::exclusion,
        output::capitalised,
        session::{Session, is_missing},
    },
    settings::Settings,
};

pub const FIX: &str = "Correct trackNamespaces in the chart's values, or choose a tracked namespace with -n.";

pub async fn check(session: &Session, settings: &Settings) -> Finding {
    let listed = &settings.track_namespaces;
    let scope = if listed.is_empty() {
        format!("It tracks every namespace but kube-system and {}.", settings.namespace)
    } else {
        format!("It tracks only the namespaces in trackNamespaces: {}.", listed.join(", "))
    };
    let fault_of = async |name: &String| {
        let missing = || format!("namespace {name} does not exist");
        exclusion(settings, name).or(is_missing(&session.api, name).await.then(missing))
    };
    let mut faults: Vec<_> = join_all(listed.iter().map(fault_of)).await.into_iter().flatten().collect();
    if let Some(name) = session.named_namespace().filter(|name| !listed.iter().any(|it| it == name)) {
        faults.extend(exclusion(settings, name).map(|why| format!("pods in {name} are not tracked: {why}")));
    }
    if faults.is_empty() { fine(scope) } else { problem(format!("{scope} {}.", capitalised(&faults.join("; "))), FIX) }
}

/// A namespace that was named is probed or nothing is, since another one's answer would pass for its own.
pub async fn namespace_to_probe<'a>(session: &'a Session, settings: &'a Settings) -> Option<&'a str> {
    if let Some(named) = session.named_namespace() {
        return settings.covers(named).then_some(named);
    }
    let listed = settings.track_namespaces.iter().map(String::as_str);
    for candidate in session.namespace().into_iter().chain(listed).chain(["default", "kube-public"]) {
        if settings.covers(candidate) && !is_missing(&session.api, candidate).await {
            return Some(candidate);
        }
    }
    None
}
