//! Reads ledgers a few pages at a time.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, stream};
use jiff::SignedDuration;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    page::{Page, PageHead},
    record::Record,
    series::{Series, path},
    store::{self, Heads},
};
use crate::{
    cluster::{Api, ApiError, Call},
    engine::RunResult,
};

const PARALLEL_READS: usize = 8;
const PAGES_PER_FIRST_LIST: usize = 50;
/// Each part of a list costs etcd a count of all the rest, so small pages are fetched in larger numbers.
const BYTES_PER_LIST: usize = 2 << 20;
const MOST_PAGES_PER_LIST: usize = 1000;
const STILL_ACTIVE: SignedDuration = SignedDuration::from_mins(5);
/// Reading a series by name costs the API server about as much as this many small pages in a list.
const LISTED_PAGES_PER_SERIES: usize = 2;
/// So many are read by name within a second, however little that leaves out.
const FEW_SERIES: usize = 500;
/// The first release put this on a page with a record of another run than the page's own.
const STRAYS_LABEL: &str = "podledger.io/strays";

/// What a read found beside the records, and what it could not show.
#[derive(Debug, Default)]
pub struct Reading {
    /// How runs ended, each with its namespace, in the order of each series.
    pub results: Vec<(String, RunResult)>,
    /// The records that were spoilt by hand, and where the first one is.
    pub spoilt_count: usize,
    pub first_spoilt: Option<String>,
    /// The ledgers reach back further than what was asked for.
    pub has_older: bool,
    pages_read: BTreeMap<Series, BTreeSet<u32>>,
}

impl Reading {
    /// The runs that lack some of their earlier pages.
    pub fn partial(&self) -> impl Iterator<Item = &Series> {
        let has_holes = |numbers: &BTreeSet<u32>| numbers.last().is_some_and(|last| *last as usize >= numbers.len());
        self.pages_read.iter().filter(move |(_, numbers)| has_holes(numbers)).map(|(series, _)| series)
    }

    /// Whether this run lacks some of its earlier pages.
    pub fn is_partial(&self, namespace: &str, run: &str) -> bool {
        let stem = Series::stem_of(run);
        self.partial().any(|series| series.namespace == namespace && series.stem == stem)
    }

    /// Forgets the missing pages of all runs but these, each given as its namespace and name.
    pub fn keep_runs<'a>(&mut self, runs: impl Iterator<Item = (&'a str, &'a str)>) {
        let kept: BTreeSet<_> =
            runs.map(|(namespace, run)| Series { namespace: namespace.into(), stem: Series::stem_of(run) }).collect();
        self.pages_read.retain(|series, _| kept.contains(series));
    }

    fn read_page(&mut self, text: &[u8], visit: &mut impl FnMut(Record)) {
        let mut note = |place: &str, error: serde_json::Error| {
            self.spoilt_count += 1;
            self.first_spoilt.get_or_insert_with(|| format!("{place}: {error}"));
        };
        match serde_json::from_slice::<Page>(text) {
            Err(error) => note("a page", error),
            Ok(page) => {
                let (namespace, name) = (&page.metadata.namespace, &page.metadata.name);
                if let Some((series, number)) = Series::of_page_named(namespace, name) {
                    self.pages_read.entry(series).or_default().insert(number);
                }
                self.results.extend(page.results().map(|result| (namespace.clone(), result)));
                let place = format!("{namespace}/{name}");
                page.into_records().for_each(|record| record.map_or_else(|error| note(&place, error), &mut *visit));
            }
        }
    }

    /// Takes the pages that are not read for present, so that their runs do not count as partial.
    pub fn pass_over(&mut self, series: &Series, pages: &[PageHead]) {
        self.pages_read.entry(series.clone()).or_default().extend(pages.iter().map(|page| page.number));
    }

    pub fn has_seen(&self, series: &Series) -> bool {
        self.pages_read.contains_key(series)
    }

    async fn fetch(&mut self, api: &Api, parts: Vec<Part<'_>>, visit: &mut impl FnMut(Record)) -> Result<(), ApiError> {
        // Boxed, since the compiler cannot tell that a closure's future which borrows its argument may change threads.
        let fetches: Vec<_> = parts.into_iter().map(|part| part.texts(api).boxed()).collect();
        let mut replies = stream::iter(fetches).buffered(PARALLEL_READS);
        while let Some(texts) = replies.next().await {
            texts?.iter().for_each(|text| self.read_page(text, visit));
        }
        Ok(())
    }
}

/// A series' listed pages, from any one of them to its last.
pub type Tail<'a> = (&'a Series, &'a [PageHead]);

enum Part<'a> {
    Listed(&'a Series, PageHead),
    /// This page and all after it, as they are now: the list comes from a cache, which may lack the newest records.
    From(&'a Series, u32),
}

impl<'a> Part<'a> {
    fn as_listed((series, pages): Tail<'a>) -> Vec<Self> {
        pages.iter().map(|page| Self::Listed(series, *page)).collect()
    }

    fn up_to_date((series, pages): Tail<'a>) -> Vec<Self> {
        let (last, earlier) = pages.split_last().map_or((0, pages), |(last, earlier)| (last.number, earlier));
        Self::as_listed((series, earlier)).into_iter().chain([Self::From(series, last)]).collect()
    }

    async fn texts(self, api: &Api) -> Result<Vec<Bytes>, ApiError> {
        match self {
            Self::Listed(series, page) => Ok(Vec::from_iter(store::listed_text(api, series, page).await?)),
            Self::From(series, mut number) => {
                let mut texts = Vec::new();
                while let Some(text) = store::text(api, series, number).await? {
                    texts.push(text);
                    number = number.wrapping_add(1);
                }
                Ok(texts)
            }
        }
    }
}

async fn parts(api: &Api, parts: Vec<Part<'_>>, mut visit: impl FnMut(Record)) -> Result<Reading, ApiError> {
    let mut reading = Reading::default();
    reading.fetch(api, parts, &mut visit).await.map(|()| reading)
}

/// Visits the records of these pages, in order. Only a series that is still being written is checked for newer ones.
pub async fn pages(api: &Api, tails: &[Tail<'_>], visit: impl FnMut(Record)) -> Result<Reading, ApiError> {
    let now = api.now();
    let is_active = |(_, pages): &Tail| pages.last().is_none_or(|last| last.was_written_within(STILL_ACTIVE, now));
    let wanted =
        tails.iter().flat_map(|tail| if is_active(tail) { Part::up_to_date(*tail) } else { Part::as_listed(*tail) });
    parts(api, wanted.collect(), visit).await
}

pub async fn series(api: &Api, series: &Series, visit: impl FnMut(Record)) -> Result<Reading, ApiError> {
    parts(api, Part::up_to_date((series, &store::heads_of(api, series).await?)), visit).await
}

/// Reads one page, which is enough to tell what a series is about.
pub async fn sample(
    api: &Api,
    series: &Series,
    page: PageHead,
    visit: impl FnMut(Record),
) -> Result<Reading, ApiError> {
    parts(api, vec![Part::Listed(series, page)], visit).await
}

/// Of each series, the pages from the first that is picked.
pub fn tails(listed: &Heads, is_picked: impl Fn(&PageHead) -> bool) -> Vec<Tail<'_>> {
    listed.iter().filter_map(|(series, pages)| Some((series, &pages[pages.iter().position(&is_picked)?..]))).collect()
}

/// Visits the records of these of the listed pages, and of the others too where one list of all costs less.
pub async fn at_least(
    api: &Api,
    namespace: Option<&str>,
    listed: &Heads,
    tails: &[Tail<'_>],
    visit: impl FnMut(Record),
) -> Result<Reading, ApiError> {
    let (wanted, total) =
        (tails.iter().map(|(_, pages)| pages.len()).sum::<usize>(), listed.values().map(Vec::len).sum());
    let is_one_list = wanted == total && total <= PAGES_PER_FIRST_LIST;
    if is_one_list || (tails.len() > FEW_SERIES && tails.len() * LISTED_PAGES_PER_SERIES > total) {
        return all(api, namespace, visit).await;
    }
    let mut reading = pages(api, tails, visit).await?;
    for (series, tail) in tails {
        let all = listed.get(series).map_or(&[][..], Vec::as_slice);
        reading.pass_over(series, &all[..all.len().saturating_sub(tail.len())]);
    }
    Ok(reading)
}

/// How much to read of a series that has recent pages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    Pages,
    /// For a question that its older records bear on, such as which attempt was the last.
    Runs,
}

/// Visits at least the records of the pods that ended within `span`, or without one all, in no useful order.
pub async fn within(
    api: &Api,
    namespace: Option<&str>,
    span: Option<SignedDuration>,
    extent: Extent,
    visit: impl FnMut(Record),
) -> Result<Reading, ApiError> {
    let (listed, now) = (store::heads(api, namespace, "").await?, api.now());
    let is_recent = |page: &PageHead| span.is_none_or(|span| page.was_written_within(span, now));
    let mut tails = tails(&listed, is_recent);
    if extent == Extent::Runs {
        for (series, pages) in &mut tails {
            *pages = &listed[series];
        }
    }
    let has_older = !listed.values().flatten().all(is_recent);
    Ok(Reading { has_older, ..at_least(api, namespace, &listed, &tails, visit).await? })
}

/// Visits the records of one run, at a cost that does not depend on other runs.
pub async fn run(
    api: &Api,
    namespace: Option<&str>,
    run: &str,
    mut visit: impl FnMut(Record),
) -> Result<Reading, ApiError> {
    let (stem, run) = (Series::stem_of(run), run.to_lowercase());
    let (mut listed, mut strays) =
        tokio::try_join!(store::heads_under(api, namespace, &stem), store::heads(api, namespace, STRAYS_LABEL))?;
    strays.retain(|series, _| series.stem != stem);
    if let Some(namespace) = namespace {
        listed.entry(Series { namespace: namespace.into(), stem }).or_default();
    }
    let mut reading = Reading::default();
    let mut visit = |record: Record| {
        if record.run.as_ref().is_some_and(|own| own.to_lowercase() == run) {
            visit(record);
        }
    };
    let parts = listed.iter().flat_map(|(series, pages)| Part::up_to_date((series, pages)));
    reading.fetch(api, parts.collect(), &mut visit).await?;
    for (series, pages) in &strays {
        reading.fetch(api, Part::as_listed((series, pages)), &mut visit).await?;
        reading.pages_read.remove(series);
    }
    reading.results.retain(|(_, result)| result.run.to_lowercase() == run);
    Ok(reading)
}

/// Visits every record, in no useful order. The next pages are fetched while these are parsed.
async fn all(api: &Api, namespace: Option<&str>, mut visit: impl FnMut(Record)) -> Result<Reading, ApiError> {
    #[derive(Deserialize)]
    struct List<'a> {
        metadata: ListMeta,
        #[serde(borrow)]
        items: Vec<&'a RawValue>,
    }
    #[derive(Deserialize)]
    struct ListMeta {
        r#continue: Option<String>,
    }
    let fetch = |token: &str, limit: usize| {
        let (api, path) = (api.clone(), format!("{}?limit={limit}&continue={token}", path(namespace)));
        tokio::spawn(async move { api.bytes(Call::get(path)).await })
    };
    let mut reading = Reading::default();
    let mut next = Some(fetch("", PAGES_PER_FIRST_LIST));
    while let Some(reply) = next {
        let text = reply.await.map_err(ApiError::unreadable)??;
        let list: List = serde_json::from_slice(&text).map_err(ApiError::unreadable)?;
        let limit = (BYTES_PER_LIST * list.items.len() / text.len()).clamp(PAGES_PER_FIRST_LIST, MOST_PAGES_PER_LIST);
        next = list.metadata.r#continue.filter(|token| !token.is_empty()).map(|token| fetch(&token, limit));
        for page in list.items {
            reading.read_page(page.get().as_bytes(), &mut visit);
        }
    }
    Ok(reading)
}
