//! Reads ledgers a few pages at a time.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, stream};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    page::{Page, PageHead},
    record::Record,
    series::{Series, path},
    store,
};
use crate::{
    cluster::{Api, ApiError, Call},
    engine::RunResult,
};

const PARALLEL_READS: usize = 4;
const PAGES_PER_LIST: usize = 50;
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

    /// Reads, in order, those of the pages that still exist.
    async fn read_pages(
        &mut self,
        api: &Api,
        series: &Series,
        listed: &[PageHead],
        visit: &mut impl FnMut(Record),
    ) -> Result<(), ApiError> {
        let mut texts = stream::iter(listed).map(|page| store::text(api, series, page.number)).buffered(PARALLEL_READS);
        while let Some(text) = texts.next().await {
            if let Some(text) = text? {
                self.read_page(&text, visit);
            }
        }
        Ok(())
    }

    /// Visits the records of a series whose pages have been listed.
    pub async fn read_series(
        &mut self,
        api: &Api,
        series: &Series,
        listed: &[PageHead],
        visit: &mut impl FnMut(Record),
    ) -> Result<(), ApiError> {
        self.read_pages(api, series, listed, visit).await?;
        // The cache may not have the newest pages yet.
        let mut next = listed.last().map_or(0, |last| last.number.wrapping_add(1));
        while let Some(text) = store::text(api, series, next).await? {
            self.read_page(&text, visit);
            next = next.wrapping_add(1);
        }
        Ok(())
    }
}

pub async fn series(api: &Api, series: &Series, mut visit: impl FnMut(Record)) -> Result<Reading, ApiError> {
    let mut reading = Reading::default();
    reading.read_series(api, series, &store::heads_of(api, series).await?, &mut visit).await.map(|()| reading)
}

/// Reads one page, which is enough to tell what a series is about.
pub async fn sample(
    api: &Api,
    series: &Series,
    page: PageHead,
    mut visit: impl FnMut(Record),
) -> Result<Reading, ApiError> {
    let mut reading = Reading::default();
    reading.read_pages(api, series, &[page], &mut visit).await.map(|()| reading)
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
    for (series, pages) in &listed {
        reading.read_series(api, series, pages, &mut visit).await?;
    }
    for (series, pages) in &strays {
        reading.read_pages(api, series, pages, &mut visit).await?;
        reading.pages_read.remove(series);
    }
    reading.results.retain(|(_, result)| result.run.to_lowercase() == run);
    Ok(reading)
}

/// Visits every record, in no useful order. The next pages are fetched while these are parsed.
pub async fn all(api: &Api, namespace: Option<&str>, mut visit: impl FnMut(Record)) -> Result<Reading, ApiError> {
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
    let fetch = |token: &str| {
        let (api, path) = (api.clone(), format!("{}?limit={PAGES_PER_LIST}&continue={token}", path(namespace)));
        tokio::spawn(async move { api.bytes(Call::get(path)).await })
    };
    let mut reading = Reading::default();
    let mut next = Some(fetch(""));
    while let Some(reply) = next {
        let text = reply.await.map_err(ApiError::unreadable)??;
        let list: List = serde_json::from_slice(&text).map_err(ApiError::unreadable)?;
        next = list.metadata.r#continue.filter(|token| !token.is_empty()).map(|token| fetch(&token));
        for page in list.items {
            reading.read_page(page.get().as_bytes(), &mut visit);
        }
    }
    Ok(reading)
}
