//! Reads ledgers a few pages at a time.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    Page, Record, Series,
    page::{STRAYS_LABEL, written_at},
};
use crate::{
    cluster::{
        Api, ApiError, Call,
        api::{METADATA_LIST, found},
        watch,
    },
    names::label,
    pod::{Uid, wire},
};

const PARALLEL_READS: usize = 4;
const PAGES_PER_LIST: usize = 50;
/// How far a writer's clock can be from the API server's.
const CLOCK_ERROR: SignedDuration = SignedDuration::from_secs(5);

/// The metadata of pages, from the API server's cache: selecting by label in etcd would decode every page.
pub(super) async fn metadata(
    api: &Api,
    namespace: Option<&str>,
    selector: &str,
    mut visit: impl FnMut(&wire::Meta),
) -> Result<(), ApiError> {
    let call = Call::get(format!("{}?resourceVersion=0&labelSelector={selector}", super::path(namespace)));
    watch::for_each(api, call.accept(METADATA_LIST), |page: wire::Object| visit(&page.metadata)).await
}

/// The numbers of each series' pages, in order.
type Numbers = BTreeMap<Series, Vec<u32>>;

async fn numbers(
    api: &Api,
    namespace: Option<&str>,
    selector: &str,
    is_wanted: impl Fn(&Series, &wire::Meta) -> bool,
) -> Result<Numbers, ApiError> {
    let mut pages = Numbers::new();
    metadata(api, namespace, selector, |meta| {
        if let Some((series, number)) = Series::of_page(meta).filter(|(series, _)| is_wanted(series, meta)) {
            pages.entry(series).or_default().push(number);
        }
    })
    .await?;
    for numbers in pages.values_mut() {
        numbers.sort_unstable();
    }
    Ok(pages)
}

/// The pages under `stem`, for each namespace that has any.
pub(super) async fn page_numbers(api: &Api, namespace: Option<&str>, stem: &str) -> Result<Numbers, ApiError> {
    numbers(api, namespace, &format!("{}%3D{stem}", label::RUN), |series, _| series.stem == stem).await
}

/// Visits, in order, those of the pages that exist.
pub(super) async fn pages(
    api: &Api,
    series: &Series,
    numbers: Vec<u32>,
    mut visit: impl FnMut(u32, Bytes),
) -> Result<(), ApiError> {
    let read = async |number| (number, found(api.bytes(Call::get(series.page_path(number))).await));
    let mut pages = stream::iter(numbers).map(read).buffered(PARALLEL_READS);
    while let Some((number, page)) = pages.next().await {
        page?.into_iter().for_each(|text| visit(number, text));
    }
    Ok(())
}

/// What was spoilt by hand and could not be read.
#[derive(Debug, Default)]
pub struct Damage {
    pub count: usize,
    pub first: Option<String>,
}

impl Damage {
    fn read_page(&mut self, text: &[u8], visit: &mut impl FnMut(Record)) {
        let mut note = |place: &str, error: serde_json::Error| {
            self.count += 1;
            self.first.get_or_insert_with(|| format!("{place}: {error}"));
        };
        match serde_json::from_slice::<Page>(text) {
            Err(error) => note("a page", error),
            Ok(page) => {
                let place = format!("{}/{}", page.metadata.namespace, page.metadata.name);
                page.into_records().for_each(|record| record.map_or_else(|error| note(&place, error), &mut *visit));
            }
        }
    }

    async fn read_series(
        &mut self,
        api: &Api,
        series: &Series,
        listed: Vec<u32>,
        visit: &mut impl FnMut(Record),
    ) -> Result<(), ApiError> {
        let mut next = listed.last().map_or(0, |last| last.wrapping_add(1));
        pages(api, series, listed, |_, text| self.read_page(&text, visit)).await?;
        // The cache may not have the newest pages yet.
        while let Some(text) = found(api.bytes(Call::get(series.page_path(next))).await)? {
            self.read_page(&text, visit);
            next = next.wrapping_add(1);
        }
        Ok(())
    }
}

pub async fn series(api: &Api, series: &Series, mut visit: impl FnMut(Record)) -> Result<Damage, ApiError> {
    let listed = page_numbers(api, Some(&series.namespace), &series.stem).await?.remove(series).unwrap_or_default();
    let mut damage = Damage::default();
    damage.read_series(api, series, listed, &mut visit).await.map(|()| damage)
}

/// Visits the records of one run, at a cost that does not depend on other runs.
pub async fn run(
    api: &Api,
    namespace: Option<&str>,
    run: &str,
    mut visit: impl FnMut(Record),
) -> Result<Damage, ApiError> {
    let (stem, run) = (Series::stem_of(run), run.to_lowercase());
    let strays = numbers(api, namespace, STRAYS_LABEL, |series, _| series.stem != stem);
    let (mut listed, strays) = tokio::try_join!(page_numbers(api, namespace, &stem), strays)?;
    if let Some(namespace) = namespace {
        listed.entry(Series { namespace: namespace.into(), stem }).or_default();
    }
    let mut damage = Damage::default();
    let mut visit = |record: Record| {
        if record.run.as_ref().is_some_and(|own| own.to_lowercase() == run) {
            visit(record);
        }
    };
    for (series, numbers) in listed {
        damage.read_series(api, &series, numbers, &mut visit).await?;
    }
    for (series, numbers) in strays {
        pages(api, &series, numbers, |_, text| damage.read_page(&text, &mut visit)).await?;
    }
    Ok(damage)
}

/// The records, under whatever run, of pods that were all created at `since` or later.
pub async fn among(
    api: &Api,
    namespace: &str,
    since: Timestamp,
    pods: &BTreeSet<Uid>,
) -> Result<Vec<Record>, ApiError> {
    let is_recent =
        |_: &Series, meta: &wire::Meta| since.duration_since(written_at(meta, Timestamp::MAX)) < CLOCK_ERROR;
    let (mut records, mut damage) = (Vec::new(), Damage::default());
    let mut keep = |record: Record| records.extend(pods.contains(&record.pod_uid()).then_some(record));
    for (series, numbers) in found(numbers(api, Some(namespace), "", is_recent).await)?.unwrap_or_default() {
        pages(api, &series, numbers, |_, text| damage.read_page(&text, &mut keep)).await?;
    }
    Ok(records)
}

/// Visits every record, in no useful order. The next pages are fetched while these are parsed.
pub async fn all(api: &Api, namespace: Option<&str>, mut visit: impl FnMut(Record)) -> Result<Damage, ApiError> {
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
        let (api, path) = (api.clone(), format!("{}?limit={PAGES_PER_LIST}&continue={token}", super::path(namespace)));
        tokio::spawn(async move { api.bytes(Call::get(path)).await })
    };
    let mut damage = Damage::default();
    let mut next = Some(fetch(""));
    while let Some(reply) = next {
        let text = reply.await.map_err(ApiError::unreadable)??;
        let list: List = serde_json::from_slice(&text).map_err(ApiError::unreadable)?;
        next = list.metadata.r#continue.filter(|token| !token.is_empty()).map(|token| fetch(&token));
        for page in list.items {
            damage.read_page(page.get().as_bytes(), &mut visit);
        }
    }
    Ok(damage)
}
