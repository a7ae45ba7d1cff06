//! Which namespaces are tracked, and whether those are the ones that were meant.

use futures::future::join_all;

use super::{
    finding::{Finding, fine, problem},
    helm::Upgrade,
};
use crate::{
    cli::{
        installation::exclusion,
        output::capitalised,
        session::{Session, is_missing},
    },
    settings::Settings,
};

pub async fn check(session: &Session, settings: &Settings, upgrade: &Upgrade) -> Finding {
    let listed = &settings.track_namespaces;
    let scope = if listed.is_empty() {
        format!("podledger tracks every namespace but kube-system and {}.", settings.namespace)
    } else {
        format!("podledger tracks only the namespaces in trackNamespaces: {}.", listed.join(", "))
    };
    let (mut faults, mut corrected) = (Vec::new(), Vec::new());
    let missing = join_all(listed.iter().map(|name| is_missing(&session.api, name))).await;
    for (name, is_missing) in listed.iter().zip(missing) {
        match exclusion(settings, name).or(is_missing.then(|| format!("namespace {name} does not exist"))) {
            Some(fault) => faults.push(fault),
            None => corrected.push(name.as_str()),
        }
    }
    if let Some(name) = session.named_namespace().filter(|name| !listed.iter().any(|it| it == name)) {
        faults.extend(exclusion(settings, name).map(|why| format!("pods in {name} are not tracked: {why}")));
        corrected.extend(settings.can_cover(name).then_some(name));
    }
    if faults.is_empty() {
        return fine(scope);
    }
    let set = |names: &str| upgrade.set(&format!("trackNamespaces={{{names}}}"));
    let fix = if corrected == *listed {
        "Choose another namespace with -n.".into()
    } else if corrected.is_empty() {
        // An empty list would mean every namespace.
        format!("Name the namespaces that you meant in place of NAMESPACE:\n{}", set("NAMESPACE"))
    } else {
        format!(
            "Correct trackNamespaces. If a name was misspelt, add the right one to this:\n{}",
            set(&corrected.join(","))
        )
    };
    problem(format!("{scope} {}.", capitalised(&faults.join("; "))), fix)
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
