//! The single calls on pages. None of them decides anything.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use futures::future::try_join_all;
use serde_json::json;

use super::{
    item::Item,
    page::{Page, PageHead, runs_with_results},
    series::{Series, path},
};
use crate::{
    cluster::{
        Api, ApiError, Call,
        api::{METADATA, METADATA_LIST},
        found, list,
    },
    names::label,
    pod::{Uid, wire},
};

/// Each series' pages, in order.
pub type Heads = BTreeMap<Series, Vec<PageHead>>;

/// One version of a page, with all that it takes to append to it.
#[derive(Debug, Clone)]
pub struct PageVersion {
    pub version: u64,
    pub item_count: usize,
    /// As text it takes a fraction of the memory.
    pub text: Bytes,
}

#[derive(Debug, Clone)]
pub struct StoredPage {
    pub page: PageVersion,
    /// Without those that were spoilt by hand.
    pub items: Vec<Item>,
}

#[derive(Debug, Clone)]
pub struct PageWrite {
    pub number: u32,
    /// The version to append to. Without one the page is created.
    pub base: Option<PageVersion>,
    pub added: Vec<Item>,
}

/// Lists from the API server's cache, which can be a little behind: selecting by label in etcd would decode every page.
pub async fn heads(api: &Api, namespace: Option<&str>, selector: &str) -> Result<Heads, ApiError> {
    heads_with(api, namespace, selector, |_, _, _| {}).await
}

/// Also shows each page's metadata to `see`.
pub(super) async fn heads_with(
    api: &Api,
    namespace: Option<&str>,
    selector: &str,
    mut see: impl FnMut(&Series, u32, &wire::Meta),
) -> Result<Heads, ApiError> {
    let call = Call::get(format!("{}?resourceVersion=0&labelSelector={selector}", path(namespace)));
    let (mut heads, now) = (Heads::new(), api.now());
    list::for_each(api, call.accept(METADATA_LIST), |wire::Object { metadata }| {
        if let Some((series, number)) = Series::of_page(&metadata) {
            see(&series, number, &metadata);
            heads.entry(series).or_default().push(PageHead::of(number, &metadata, now));
        }
    })
    .await?;
    for pages in heads.values_mut() {
        pages.sort_unstable_by_key(|page| page.number);
    }
    Ok(heads)
}

/// Which runs the ledgers know.
#[derive(Debug, Default)]
pub struct Contents {
    pub series: BTreeSet<Series>,
    pub with_results: BTreeSet<Uid>,
}

pub async fn contents(api: &Api) -> Result<Contents, ApiError> {
    let (call, mut contents) = (Call::get(format!("{}?resourceVersion=0", path(None))), Contents::default());
    list::for_each(api, call.accept(METADATA_LIST), |wire::Object { metadata }| {
        contents.series.extend(Series::of_page(&metadata).map(|(series, _)| series));
        contents.with_results.extend(runs_with_results(&metadata));
    })
    .await?;
    Ok(contents)
}

/// The pages under `stem`, for each namespace that has any.
pub async fn heads_under(api: &Api, namespace: Option<&str>, stem: &str) -> Result<Heads, ApiError> {
    let mut heads = heads(api, namespace, &format!("{}%3D{stem}", label::RUN)).await?;
    heads.retain(|series, _| series.stem == stem);
    Ok(heads)
}

pub async fn heads_of(api: &Api, series: &Series) -> Result<Vec<PageHead>, ApiError> {
    Ok(heads_under(api, Some(&series.namespace), &series.stem).await?.remove(series).unwrap_or_default())
}

pub(super) async fn text(api: &Api, series: &Series, number: u32) -> Result<Option<Bytes>, ApiError> {
    found(api.bytes(Call::get(series.page_path(number))).await)
}

/// At least as new as its head. The API server's cache answers this, which spares it decoding the page.
pub(super) async fn listed_text(api: &Api, series: &Series, page: PageHead) -> Result<Option<Bytes>, ApiError> {
    found(api.bytes(Call::get(format!("{}?resourceVersion={}", series.page_path(page.number), page.version))).await)
}

/// Each of the pages, or `None` for one that is gone.
pub async fn read(api: &Api, series: &Series, numbers: &[u32]) -> Result<Vec<(u32, Option<StoredPage>)>, ApiError> {
    let read_one = async |number| {
        let Some(text) = text(api, series, number).await? else { return Ok((number, None)) };
        let page: Page = serde_json::from_slice(&text).map_err(ApiError::unreadable)?;
        let version = wire::parse(Some(&page.metadata.resource_version));
        let version = version.filter(|_| page.metadata.name == series.page_name(number));
        let version = version.ok_or_else(|| ApiError::unreadable("it is not the page that was asked for"))?;
        let item_count = page.item_count();
        let mut items: Vec<_> = page.results().map(|result| Item::Result(result.into())).collect();
        items.extend(page.into_records().flatten().map(|record| Item::Record(record.into())));
        Ok((number, Some(StoredPage { page: PageVersion { version, item_count, text }, items })))
    };
    try_join_all(numbers.iter().copied().map(read_one)).await
}

pub async fn write(api: &Api, series: &Series, write: &PageWrite) -> Result<PageVersion, ApiError> {
    let mut page = Page::default();
    if let Some(base) = &write.base {
        page = serde_json::from_slice(&base.text).map_err(ApiError::unreadable)?;
        page.metadata.resource_version = base.version.to_string();
    }
    let item_count = page.item_count() + write.added.len();
    let object = page.with(series, write.number, &write.added, api.now()).map_err(ApiError::unreadable)?;
    let call = match write.base {
        Some(_) => Call::replace(&series.page_path(write.number), &object),
        None => Call::create(&path(Some(&series.namespace)), &object),
    };
    let text = call.body();
    let version = api.protobuf::<wire::Versioned>(call.accept(METADATA)).await?.version();
    Ok(PageVersion { version, item_count, text })
}

/// Fails with a conflict if the page has been written to since it was listed.
pub async fn delete(api: &Api, series: &Series, page: PageHead) -> Result<(), ApiError> {
    let options = json!({"preconditions": {"resourceVersion": page.version.to_string()}});
    found(api.bytes(Call::delete(&series.page_path(page.number), &options)).await).map(drop)
}
