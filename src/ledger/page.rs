//! One `PodLedger` object. Values stay JSON text here, so that appending keeps fields that this version lacks.

use std::collections::BTreeMap;

use compact_str::CompactString;
use jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::{
    Deserialize, Serialize,
    de::{DeserializeOwned, value::MapDeserializer},
};
use serde_json::{Map, Value, value::RawValue};

use super::{item::Item, record::Record, series::Series, summary};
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
pub(super) const BYTES_ANNOTATION: &str = "podledger.io/bytes";
const WRITTEN_ANNOTATION: &str = "podledger.io/written";
/// The UIDs of the runs whose results are on the page, so that those without one are found from metadata too.
const RESULTS_ANNOTATION: &str = "podledger.io/results";
/// What the API server adds to a page: its UID, times and managed fields.
const OVERHEAD_BYTES: usize = 900;
/// These stay on each record, so that a reader of the raw object can always tell what became of a pod.
const NEVER_SHARED: [&str; 3] = ["pod", "uid", "outcome"];

type Fields<'a> = BTreeMap<CompactString, &'a RawValue>;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Page<'a> {
    pub metadata: Metadata,
    #[serde(borrow)]
    status: Status<'a>,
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
    managed_fields: [Map<String, Value>; 1],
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
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct PageHead {
    pub number: u32,
    pub version: u64,
    pub bytes: u32,
    pub written_at: Timestamp,
    /// The API server raises it when the content changes, but not for a change of metadata.
    pub generation: i64,
    /// Which pages the summary on this one is of.
    pub summary_of: Option<summary::Stamp>,
}

impl PageHead {
    /// Whether it can hold a pod that ended so lately, by a node's clock that is a little ahead.
    pub fn was_written_within(&self, span: SignedDuration, now: Timestamp) -> bool {
        now.duration_since(self.written_at) <= span.saturating_add(SignedDuration::from_mins(1))
    }

    /// Times are in whole seconds, and within one the resource version tells the order.
    pub fn recency(&self) -> (Timestamp, u64) {
        (self.written_at, self.version)
    }

    pub(super) fn of(number: u32, meta: &wire::Meta, now: Timestamp) -> Self {
        // A time far in the future was put there by hand. One that is slightly ahead is another replica's clock.
        let is_believable = |written: &Timestamp| written.duration_since(now).as_mins() < 1;
        let written = wire::parse(meta.annotation(WRITTEN_ANNOTATION)).filter(is_believable);
        Self {
            number,
            version: meta.version(),
            bytes: wire::parse(meta.annotation(BYTES_ANNOTATION)).unwrap_or_default(),
            written_at: written.or(wire::timestamp(meta.creation_timestamp)).unwrap_or(now),
            generation: meta.generation,
            summary_of: wire::parse(meta.annotation(summary::STAMP_ANNOTATION)),
        }
    }
}

pub(super) fn runs_with_results(meta: &wire::Meta) -> impl Iterator<Item = Uid> {
    meta.annotation(RESULTS_ANNOTATION).unwrap_or_default().split(',').filter_map(|uid| uid.parse().ok())
}

/// How the pods on this page ended.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub(super) struct Status<'a> {
    /// The number of records with each outcome.
    #[serde(skip_deserializing)]
    #[schemars(!skip_deserializing)]
    counts: Counts,
    /// The value that most records have for a field, stored once. A record that differs has its own.
    #[schemars(with = "Record")]
    #[serde(borrow)]
    shared: Fields<'a>,
    /// One record for each pod, less the shared fields and those that are unknown.
    #[schemars(with = "Vec<Record>")]
    #[serde(borrow)]
    records: Vec<Fields<'a>>,
    /// How runs ended, by their owners' own word.
    #[serde(borrow, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<RunResult>")]
    runs: Vec<Fields<'a>>,
}

impl Page<'_> {
    pub fn item_count(&self) -> usize {
        self.status.records.len() + self.status.runs.len()
    }

    /// Without those that were spoilt by hand.
    pub fn results(&self) -> impl Iterator<Item = RunResult> {
        self.status.runs.iter().filter_map(|fields| parse(fields.iter()).ok())
    }

    /// A record that was spoilt by hand is an error of its own, and hides no other.
    pub fn into_records(self) -> impl Iterator<Item = serde_json::Result<Record>> {
        let Self { metadata, status: Status { shared, records, .. } } = self;
        records.into_iter().map(move |own| {
            let fields = shared.iter().filter(|(key, _)| !own.contains_key(*key)).chain(&own);
            Ok(Record { namespace: metadata.namespace.clone(), ..parse(fields)? })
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
        let text_of = |item: &Item| match item {
            Item::Record(record) => serde_json::to_string(record),
            Item::Result(result) => serde_json::to_string(result),
        };
        let texts: Vec<_> = added.iter().map(text_of).collect::<Result<_, _>>()?;
        let Self { mut metadata, status: Status { shared, records, runs, .. } } = self;
        let mut records: Vec<Fields> =
            records.into_iter().map(|own| shared.clone().into_iter().chain(own).collect()).collect();
        let mut runs: Vec<Fields> = runs;
        for (item, text) in added.iter().zip(&texts) {
            if matches!(item, Item::Record(_)) { &mut records } else { &mut runs }.push(stored_fields(text)?);
        }
        let uids: Vec<_> = runs.iter().filter_map(|run| word(run, "uid")).collect();
        metadata.annotations.extend((!uids.is_empty()).then(|| (RESULTS_ANNOTATION.into(), uids.join(","))));
        let status = serde_json::value::to_raw_value(&Status::of(records, runs))?;
        metadata.annotations.retain(|key, _| key != summary::ANNOTATION && key != summary::STAMP_ANNOTATION);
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
pub(super) fn stored_length(json: &str) -> usize {
    let escaped = json.matches(['<', '>', '&', '\u{2028}', '\u{2029}']);
    json.len() + escaped.map(|character| 6 - character.len()).sum::<usize>()
}

fn parse<'a, T: DeserializeOwned>(
    fields: impl Iterator<Item = (&'a CompactString, &'a &'a RawValue)>,
) -> serde_json::Result<T> {
    T::deserialize(MapDeserializer::new(fields.map(|(key, value)| (key.as_str(), *value))))
}

fn word<'a>(fields: &Fields<'a>, key: &str) -> Option<&'a str> {
    serde_json::from_str(fields.get(key)?.get()).ok()
}

fn stored_fields(item: &str) -> serde_json::Result<Fields<'_>> {
    let mut fields: Fields = serde_json::from_str(item)?;
    fields.retain(|key, value| value.get() != "null" && key != "namespace");
    Ok(fields)
}

/// The value that over half of the records have for `key`, unless one lacks the field and so cannot override it.
fn majority<'a>(records: &[Fields<'a>], key: &str) -> Option<&'a RawValue> {
    let mut values: Vec<_> = records.iter().map(|record| record.get(key).copied()).collect::<Option<_>>()?;
    // In order, such a value covers the middle.
    let middle = values.len() / 2;
    let candidate = *values.select_nth_unstable_by_key(middle, |value| value.get()).1;
    (values.iter().filter(|value| value.get() == candidate.get()).count() > middle).then_some(candidate)
}

impl<'a> Status<'a> {
    /// The API server's work follows the number of fields, so values that repeat are stored once.
    fn of(mut records: Vec<Fields<'a>>, runs: Vec<Fields<'a>>) -> Self {
        let keys =
            records.first().into_iter().flat_map(Fields::keys).filter(|key| !NEVER_SHARED.contains(&key.as_str()));
        let shared: Fields = keys.filter_map(|key| Some((key.clone(), majority(&records, key)?))).collect();
        for record in &mut records {
            record.retain(|key, value| shared.get(key).is_none_or(|common| common.get() != value.get()));
        }
        let counts = records.iter().filter_map(|record| word(record, "outcome")?.parse().ok()).collect();
        Self { counts, shared, records, runs }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn appended(page: &str, records: &[Record]) -> String {
        let series = Series { namespace: "team".into(), stem: "run".into() };
        let items: Vec<_> = records.iter().map(|record| Item::Record(record.clone().into())).collect();
        let page: Page = serde_json::from_str(page).unwrap();
        serde_json::to_string(&page.with(&series, 0, &items, Timestamp::UNIX_EPOCH).unwrap()).unwrap()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn records_come_back_whole_and_a_value_that_most_have_is_stored_once(
            images in prop::collection::vec(prop::option::weighted(0.9, "image-[a\"]"), 1..12),
            split: prop::sample::Index,
        ) {
            let records: Vec<_> = images.iter().map(|image| Record { image: image.clone(), ..Record::default() }).collect();
            let (first, second) = records.split_at(split.index(records.len()));
            let text = appended(&appended("{}", first), second);
            let read: Vec<_> = serde_json::from_str::<Page>(&text).unwrap().into_records().flatten().collect();
            prop_assert_eq!(read, records);
            let count = images.iter().filter(|image| image.as_deref() == Some("image-a")).count();
            let is_shared = 2 * count > images.len() && images.iter().all(Option::is_some);
            prop_assert_eq!(text.matches("image-a").count(), if is_shared { 1 } else { count });
        }
    }
}
