//! One `PodLedger` object. Records stay plain JSON here, so that appending keeps fields that this version lacks.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, value::RawValue};

use super::{item::Item, record::Record, series::Series};
use crate::{
    engine::RunResult,
    names::label,
    outcome::Counts,
    pod::{Uid, wire},
};

pub const GROUP: &str = "podledger.io";
pub const VERSION: &str = "v1alpha1";
pub const KIND: &str = "PodLedger";
/// These two let the pruner work from metadata alone.
const BYTES_ANNOTATION: &str = "podledger.io/bytes";
const WRITTEN_ANNOTATION: &str = "podledger.io/written";
/// The UIDs of the runs whose results are on the page, so that those without one are found from metadata too.
const RESULTS_ANNOTATION: &str = "podledger.io/results";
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

pub(super) fn runs_with_results(meta: &wire::Meta) -> impl Iterator<Item = Uid> {
    meta.annotation(RESULTS_ANNOTATION).unwrap_or_default().split(',').filter_map(|uid| uid.parse().ok())
}

/// How the pods on this page ended.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub(super) struct Status {
    /// The number of records with each outcome.
    #[serde(skip_deserializing)]
    #[schemars(!skip_deserializing)]
    counts: Counts,
    /// The value that most records have for a field, stored once. A record that differs has its own.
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
    pub fn item_count(&self) -> usize {
        self.status.records.len() + self.status.runs.len()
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
        added: &[Item],
        now: Timestamp,
    ) -> serde_json::Result<Outgoing> {
        let Self { mut metadata, status: Status { shared, records, mut runs, .. } } = self;
        let mut records: Vec<_> =
            records.into_iter().map(|own| shared.clone().into_iter().chain(own).collect()).collect();
        for item in added {
            match item {
                Item::Record(record) => records.push(stored_fields(record)),
                Item::Result(result) => runs.push(stored_fields(result)),
            }
        }
        let uids: Vec<_> = runs.iter().filter_map(|run| run.get("uid")?.as_str()).collect();
        metadata.annotations.extend((!uids.is_empty()).then(|| (RESULTS_ANNOTATION.into(), uids.join(","))));
        let status = serde_json::value::to_raw_value(&Status::of(records, runs))?;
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

fn stored_fields(item: &impl Serialize) -> Fields {
    let Ok(Value::Object(mut fields)) = serde_json::to_value(item) else { return Fields::new() };
    fields.retain(|key, value| !value.is_null() && key != "namespace");
    fields
}

/// The value that over half of the records have for `key`, unless one lacks the field and so cannot override it.
fn majority<'a>(records: &'a [Fields], key: &str) -> Option<&'a Value> {
    let values: Vec<_> = records.iter().map(|record| record.get(key)).collect::<Option<_>>()?;
    // Boyer and Moore's vote finds the only value that can have a majority.
    let vote = |(leader, lead): (Option<&'a Value>, usize), value: &&'a Value| match leader {
        Some(leader) if leader == *value => (Some(leader), lead + 1),
        Some(leader) if lead > 0 => (Some(leader), lead - 1),
        _ => (Some(*value), 1),
    };
    let (leader, _) = values.iter().fold((None, 0), vote);
    leader.filter(|leader| 2 * values.iter().filter(|value| *value == leader).count() > values.len())
}

impl Status {
    /// The API server's work follows the number of fields, so values that repeat are stored once.
    fn of(mut records: Vec<Fields>, runs: Vec<Fields>) -> Self {
        let keys =
            records.first().into_iter().flat_map(Fields::keys).filter(|key| !NEVER_SHARED.contains(&key.as_str()));
        let shared: Fields = keys.filter_map(|key| Some((key.clone(), majority(&records, key)?.clone()))).collect();
        for record in &mut records {
            record.retain(|key, value| shared.get(key) != Some(value));
        }
        let counts = records.iter().filter_map(|record| record.get("outcome")?.as_str()?.parse().ok()).collect();
        Self { counts, shared, records, runs }
    }
}
