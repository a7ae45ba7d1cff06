//! Keeps a text about a whole series in the metadata of its last page. It counts only until any of the pages changes.

use std::{collections::BTreeMap, ops::RangeInclusive};

use serde_json::Value;

use super::{
    page::{BYTES_ANNOTATION, PageHead, stored_length},
    series::Series,
    store::{self, Heads},
};
use crate::cluster::{Api, ApiError, Call, api::METADATA};

pub(super) const ANNOTATION: &str = "podledger.io/summary";
pub(super) const STAMP_ANNOTATION: &str = "podledger.io/summary-of";
/// Fewer pages are quickly read, and more would take too much of the janitor's memory.
const PAGE_COUNTS: RangeInclusive<usize> = 8..=2500;

/// Changes when a page is added, pruned or edited.
pub type Stamp = i64;

fn stamp(pages: &[PageHead]) -> Stamp {
    pages.iter().map(|page| (1 << 32) + page.generation).sum()
}

fn is_current(pages: &[PageHead]) -> bool {
    pages.last().is_some_and(|last| last.summary_of == Some(stamp(pages)))
}

pub fn is_wanted(pages: &[PageHead]) -> bool {
    PAGE_COUNTS.contains(&pages.len()) && !is_current(pages)
}

/// Every page's head, and the summaries that are current.
pub async fn list(api: &Api, namespace: Option<&str>) -> Result<(Heads, BTreeMap<Series, String>), ApiError> {
    let mut texts = BTreeMap::new();
    let heads = store::heads_with(api, namespace, "", |series, number, meta| {
        texts.extend(meta.annotation(ANNOTATION).map(|text| ((series.clone(), number), text.to_owned())));
    })
    .await?;
    let current = heads.iter().filter(|(_, pages)| is_current(pages));
    let texts = current.filter_map(|(series, pages)| texts.remove_entry(&(series.clone(), pages.last()?.number)));
    let texts = texts.map(|((series, _), text)| (series, text)).collect();
    Ok((heads, texts))
}

/// Fails with a conflict if the last page has changed since it was listed. Its records stay as they are.
pub async fn store(api: &Api, series: &Series, pages: &[PageHead], text: &str) -> Result<(), ApiError> {
    let Some(last) = pages.last() else { return Ok(()) };
    let path = series.page_path(last.number);
    let mut page: Value = api.json(Call::get(&path)).await?;
    let Some(metadata) = page.get_mut("metadata").filter(|it| it["name"] == series.page_name(last.number)) else {
        return Err(ApiError::unreadable("it is not the page that was asked for"));
    };
    metadata["resourceVersion"] = last.version.to_string().into();
    let size = |text: &Value| text.as_str().map_or(0, |_| stored_length(&text.to_string()));
    let (annotations, text) = (&mut metadata["annotations"], Value::from(text));
    let bytes = (last.bytes as usize + size(&text)).saturating_sub(size(&annotations[ANNOTATION]));
    annotations[BYTES_ANNOTATION] = bytes.to_string().into();
    annotations[STAMP_ANNOTATION] = stamp(pages).to_string().into();
    annotations[ANNOTATION] = text;
    api.bytes(Call::replace(&path, &page).accept(METADATA)).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_summary_counts_only_until_a_page_is_added_pruned_or_edited() {
        let mut pages: Vec<_> = (0..10).map(|number| PageHead { number, generation: 1, ..<_>::default() }).collect();
        assert!(is_wanted(&pages) && !is_wanted(&pages[..7]));
        pages[9].summary_of = Some(stamp(&pages));
        assert!(!is_wanted(&pages));
        let changes: [fn(&mut Vec<PageHead>); 4] = [
            |pages| pages.push(PageHead { number: 10, generation: 1, ..<_>::default() }),
            |pages| pages.retain(|page| page.number > 0),
            |pages| pages[3].generation += 1,
            |pages| {
                pages.remove(0);
                pages[8].generation += 1;
            },
        ];
        for change in changes {
            let mut later = pages.clone();
            change(&mut later);
            assert!(is_wanted(&later));
        }
    }
}
