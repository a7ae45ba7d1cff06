//! Gives a new tracked pod the finalizer and the ownership labels.

use json_patch::{AddOperation, Patch, PatchOperation, RemoveOperation, jsonptr::PointerBuf};
use serde_json::{Value, json};

use crate::{
    engine::Identity,
    names::{FINALIZER, label},
    pod::wire,
};

fn add<const N: usize>(path: [&str; N], value: Value) -> PatchOperation {
    PatchOperation::Add(AddOperation { path: PointerBuf::from_tokens(path), value })
}

/// A patch that fails to apply gets the pod refused, so each operation suits what the pod has and lacks.
pub fn inject(meta: &wire::Meta, identity: &Identity) -> Option<Patch> {
    let mut operations = Vec::new();
    if meta.finalizers.is_empty() {
        operations.push(add(["metadata", "finalizers"], json!([FINALIZER])));
    } else if !meta.has_finalizer(FINALIZER) {
        operations.push(add(["metadata", "finalizers", "-"], FINALIZER.into()));
    }
    if meta.labels.is_empty() {
        operations.push(add(["metadata", "labels"], json!({})));
    }
    for (key, value) in identity.labels().filter(|(key, value)| meta.label(key) != Some(value)) {
        operations.push(add(["metadata", "labels", key], value.as_str().into()));
    }
    // A copy of a released pod's manifest would otherwise look done from birth.
    for key in [label::OUTCOME, label::RELEASED].into_iter().filter(|key| meta.labels.iter().any(|it| it.name == key)) {
        let path = PointerBuf::from_tokens(["metadata", "labels", key]);
        operations.push(PatchOperation::Remove(RemoveOperation { path }));
    }
    (!operations.is_empty()).then_some(Patch(operations))
}
