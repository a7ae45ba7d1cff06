//! Rebases an engine's finalizer writes onto the live pod.
//!
//! The engine writes back a cached pod to drop its finalizer. Mutating admission runs before the resource version is
//! checked, so turning that write into "the live pod, less the engine's finalizers that it omits" makes it land.

use serde::Serialize;
use serde_json::value::RawValue;

use super::request::Sections;
use crate::{engine, pod::wire};

/// A JSON Patch `add`, which also replaces. Its value is passed through as text, however large.
#[derive(Serialize)]
#[serde(tag = "op", rename = "add")]
pub struct Set {
    path: &'static str,
    value: Box<RawValue>,
}

pub fn guard(written: Sections, live: Sections, engine_finalizers: &[&str]) -> serde_json::Result<Option<Vec<Set>>> {
    let (written_meta, live_meta) = (written.metadata()?, live.metadata()?);
    let (written_by_engine, dropped): (Vec<_>, Vec<_>) =
        engine_finalizers.iter().partition(|name| written_meta.has_finalizer(name));
    let is_stale =
        !written_meta.resource_version.is_empty() && written_meta.resource_version != live_meta.resource_version;
    let is_finalizing = written_meta.finalizers != live_meta.finalizers || (is_stale && written_by_engine.is_empty());
    let is_same_pod = written_meta.uid.is_empty() || written_meta.uid == live_meta.uid;
    if !is_finalizing || !is_same_pod || !engine::is_marked(&live_meta) {
        return Ok(None);
    }
    let kept = live_meta.finalizers.iter().filter(|name| !dropped.iter().any(|finalizer: &&str| name == finalizer));
    let kept: Vec<_> = kept.map(|name| wire::lossy(name)).collect();
    let mut patch = vec![
        Set { path: "/metadata", value: live.metadata.to_owned() },
        Set { path: "/metadata/finalizers", value: serde_json::value::to_raw_value(&kept)? },
    ];
    if written.spec.get() != live.spec.get() {
        patch.push(Set { path: "/spec", value: live.spec.to_owned() });
    }
    Ok(Some(patch))
}
