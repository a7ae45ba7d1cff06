//! The `CustomResourceDefinition`, derived from the Rust types.

use schemars::{Schema, generate::SchemaSettings, transform::RecursiveTransform};
use serde_json::{Value, json};

pub use super::page::GROUP;
use super::page::{KIND, Status, VERSION};

/// Only types are checked. A stricter rule could let one pod's record spoil the batch that it is in.
fn keep_types_only(schema: &mut Schema) {
    for keyword in ["required", "format", "minimum", "default", "title", "nullable", "readOnly"] {
        schema.remove(keyword);
    }
}

pub fn definition() -> Value {
    let generator = SchemaSettings::openapi3()
        .with(|settings| (settings.inline_subschemas, settings.meta_schema) = (true, None))
        .with_transform(RecursiveTransform(keep_types_only))
        .into_generator();
    let column = |name: &str, kind: &str, path: &str, priority: u8| json!({"name": name, "type": kind, "jsonPath": path, "priority": priority});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": format!("podledgers.{GROUP}"),
            // Deleting the definition would delete every record.
            "annotations": {"helm.sh/resource-policy": "keep", "argocd.argoproj.io/sync-options": "Prune=false,Delete=false"},
        },
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "plural": "podledgers", "singular": "podledger"},
            // There is no status subresource, since one would drop the records on create.
            "versions": [{
                "name": VERSION,
                "served": true,
                "storage": true,
                "additionalPrinterColumns": [
                    column("Run", "string", ".status.shared.run", 0),
                    column("Step", "string", ".status.shared.step", 0),
                    column("Succeeded", "integer", ".status.counts.succeeded", 0),
                    column("Failed", "integer", ".status.counts.failed", 0),
                    column("Preempted", "integer", ".status.counts.preempted", 0),
                    column("Aborted", "integer", ".status.counts.aborted", 0),
                    column("Workflow", "string", ".status.shared.workflow", 1),
                    column("Age", "date", ".metadata.creationTimestamp", 0),
                ],
                "schema": {"openAPIV3Schema": {
                    "description": "One page of the records of how a run's pods ended.",
                    "type": "object",
                    "properties": {"status": generator.into_root_schema_for::<Status>()},
                }},
            }],
        },
    })
}
