//! One `PodLedger` object. Records stay plain JSON here, so that appending keeps fields that this version lacks.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, value::RawValue};

use super::{record::Record, series::Series};
use crate::{engine::RunResult, names::label, outcome::Counts, pod::wire};

pub const GROUP: &str = "podledger.io";
pub const VERSION: &str = "v1alpha1";
pub const KIND: &str = "PodLedger";
/// These two let the pruner work from metadata alone.
const BYTES_ANNOTATION: &str = "podledger.io/bytes";
const WRITTEN_ANNOTATION: &str = "podledger.io/written";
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

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    #[serde(skip_serializing)]
    pub namespace: String,
    pub name: String,
    pub resource_version: String,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
    finalizers: Vec<String>,
    /// One empty entry turns off field tracking, which the API server would otherwise redo on every append.
    #[serde(skip_deserializing)]
    managed_fields: [Fields; 1],
}

/// A page on its way to the API server.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Outgoing {
    api_version: String,
    kind: &'static str,
    metadata: Metadata,
    status: Box<RawValue>,
}

/// What a page's metadata says of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PageHead {
    pub number: u32,
    pub version: u64,
    pub bytes: u32,
    pub written_at: Timestamp,
}

impl PageHead {
    pub(super) fn of(number: u32, meta: &wire::Meta, now: Timestamp) -> Self {
        // A time far in the future was put there by hand. One that is slightly ahead is another replica's clock.
        let is_believable = |written: &Timestamp| written.duration_since(now).as_mins() < 1;
        let written = wire::parse(meta.annotation(WRITTEN_ANNOTATION)).filter(is_believable);
        Self {
            number,
            version: meta.version(),
            bytes: wire::parse(meta.annotation(BYTES_ANNOTATION)).unwrap_or_default(),
            written_at: written.or(wire::timestamp(meta.creation_timestamp)).unwrap_or(now),
        }
    }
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
    /// How runs ended, by their owners' own word.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<RunResult>")]
    runs: Vec<Fields>,
}

impl Page {
    pub fn record_count(&self) -> usize {
        self.status.records.len()
    }

    /// Without those that were spoilt by hand.
    pub fn results(&self) -> impl Iterator<Item = RunResult> {
        self.status.runs.iter().filter_map(|fields| RunResult::deserialize(fields).ok())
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
    pub(super) fn with(
        self,
        series: &Series,
        number: u32,
        added: &[Record],
        now: Timestamp,
    ) -> serde_json::Result<Outgoing> {
        let Self { mut metadata, status: Status { shared, records, .. } } = self;
        let kept = records.into_iter().map(|own| shared.clone().into_iter().chain(own).collect());
        let status =
            serde_json::value::to_raw_value(&Status::of(kept.chain(added.iter().map(stored_fields)).collect()))?;
        metadata.name = series.page_name(number);
        metadata.labels.insert(label::RUN.into(), series.stem.to_string());
        metadata
            .annotations
            .insert(BYTES_ANNOTATION.into(), (OVERHEAD_BYTES + stored_length(status.get())).to_string());
        metadata.annotations.insert(WRITTEN_ANNOTATION.into(), format!("{now:.0}"));
        Ok(Outgoing { api_version: format!("{GROUP}/{VERSION}"), kind: KIND, metadata, status })
    }
}

/// The size of this JSON in etcd. Go's encoder writes a few more characters than ours as six-byte escapes.
fn stored_length(json: &str) -> usize {
    let escaped = json.matches(['<', '>', '&', '\u{2028}', '\u{2029}']);
    json.len() + escaped.map(|character| 6 - character.len()).sum::<usize>()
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
        Self { counts, shared, records, runs: Vec::new() }
    }
}
