//! One `PodLedger` object. Records stay plain JSON here, so that appending keeps fields that this version lacks.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Record, Series, crd};
use crate::{names::label, outcome::Counts, pod::wire};

/// These two let the pruner work from metadata alone.
pub const BYTES_ANNOTATION: &str = "podledger.io/bytes";
const WRITTEN_ANNOTATION: &str = "podledger.io/written";
/// Marks a page with a record of another run than its own: the pod's labels or owner were changed.
pub const STRAYS_LABEL: &str = "podledger.io/strays";
/// What the API server adds to a page: its UID, times and managed fields.
const OVERHEAD_BYTES: usize = 900;
/// These stay on each record, so that a reader of the raw object can always tell what became of a pod.
const NEVER_SHARED: [&str; 3] = ["pod", "uid", "outcome"];

type Fields = Map<String, Value>;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Page {
    pub metadata: Metadata,
    status: Status,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub namespace: String,
    pub name: String,
    pub resource_version: Option<String>,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
    finalizers: Vec<String>,
}

/// How the pods on this page ended.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub(super) struct Status {
    /// The number of records with each outcome.
    #[serde(skip_deserializing)]
    #[schemars(!skip_deserializing)]
    counts: Counts,
    /// The fields that all of the records have in common, stored once.
    #[schemars(with = "Record")]
    shared: Fields,
    /// One record for each pod, less the shared fields and those that are unknown.
    #[schemars(with = "Vec<Record>")]
    records: Vec<Fields>,
}

impl Page {
    pub fn record_count(&self) -> usize {
        self.status.records.len()
    }

    pub(super) fn uids(&self) -> impl Iterator<Item = &str> {
        self.status.records.iter().filter_map(|record| record.get("uid")?.as_str())
    }

    /// A record that was spoilt by hand is an error of its own, and hides no other.
    pub fn into_records(self) -> impl Iterator<Item = serde_json::Result<Record>> {
        let Self { metadata, status: Status { shared, records, .. } } = self;
        records.into_iter().map(move |own| {
            let fields = shared.iter().filter(|(key, _)| !own.contains_key(*key)).chain(&own);
            let fields = serde::de::value::MapDeserializer::new(fields.map(|(key, value)| (key.as_str(), value)));
            Ok(Record { namespace: metadata.namespace.clone(), ..Record::deserialize(fields)? })
        })
    }

    /// The object to send: this page with `added` at its end.
    pub(super) fn with(self, series: &Series, number: u32, added: &[Record], now: Timestamp) -> Value {
        let Self { mut metadata, status: Status { shared, records, .. } } = self;
        let kept = records.into_iter().map(|own| shared.clone().into_iter().chain(own).collect());
        let status = json!(Status::of(kept.chain(added.iter().map(stored_fields)).collect()));
        let bytes = OVERHEAD_BYTES + serde_json::to_vec(&status).map_or(0, |text| text.len());
        metadata.labels.insert(label::RUN.into(), series.stem.to_string());
        if added.iter().filter_map(|record| record.run.as_deref()).any(|run| Series::stem_of(run) != series.stem) {
            metadata.labels.insert(STRAYS_LABEL.into(), "true".into());
        }
        metadata.annotations.insert(BYTES_ANNOTATION.into(), bytes.to_string());
        metadata.annotations.insert(WRITTEN_ANNOTATION.into(), format!("{now:.0}"));
        let mut object = json!({
            "apiVersion": format!("{}/{}", crd::GROUP, crd::VERSION),
            "kind": crd::KIND,
            "metadata": {
                "name": series.page_name(number),
                "resourceVersion": metadata.resource_version,
                "labels": metadata.labels,
                "annotations": metadata.annotations,
                "finalizers": metadata.finalizers,
                // This turns off field tracking, which the API server would otherwise redo on every append.
                "managedFields": [{}],
            },
        });
        object["status"] = status;
        object
    }
}

/// When a page was last written to. A time in the future was put there by hand.
pub(super) fn written_at(meta: &wire::Meta, now: Timestamp) -> Timestamp {
    let written = wire::parse(meta.annotation(WRITTEN_ANNOTATION)).filter(|written| *written <= now);
    written.or(wire::timestamp(meta.creation_timestamp)).unwrap_or(now)
}

fn stored_fields(record: &Record) -> Fields {
    let Ok(Value::Object(mut fields)) = serde_json::to_value(record) else { return Fields::new() };
    fields.retain(|key, value| !value.is_null() && key != "namespace");
    fields
}

impl Status {
    /// The API server's work follows the number of fields, so those that all records share are stored once.
    fn of(mut records: Vec<Fields>) -> Self {
        let mut shared = records.first().cloned().unwrap_or_default();
        shared.retain(|key, value| {
            !NEVER_SHARED.contains(&key.as_str()) && records.iter().all(|it| it.get(key) == Some(value))
        });
        for record in &mut records {
            record.retain(|key, _| !shared.contains_key(key));
        }
        let counts = records.iter().filter_map(|record| record.get("outcome")?.as_str()?.parse().ok()).collect();
        Self { counts, shared, records }
    }
}
