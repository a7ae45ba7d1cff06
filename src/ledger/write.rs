//! Writes each record of a run exactly once, beside any number of other writers.
//!
//! All writers aim at the same spot: the last page while it is open, by its resource version, and otherwise the
//! name after it. So of two writes based on the same knowledge only one lands, and the loser reads that page.

use std::collections::HashMap;

use super::{Page, Record, Series, read};
use crate::{
    cluster::{Api, ApiError, Call, api::METADATA},
    pod::{Uid, wire},
};

/// Each append rewrites the page in etcd, so only small pages take one. Writers must agree on this number.
const OPEN_BELOW: usize = 16;
/// A writer that loses this often in a row leaves the run to the winner for a while.
const MAX_CONFLICTS: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Written {
    Now,
    /// By another writer, or before a restart.
    Earlier,
    /// The namespace is being deleted, and takes its ledgers along.
    Never,
}

pub struct Receipt {
    /// As it is stored, which for an earlier record can differ from the one that was offered.
    pub record: Record,
    pub written: Written,
}

pub struct Writer {
    series: Series,
    page_records: usize,
    /// `None` until the run has been read.
    cursor: Option<Cursor>,
    /// The pods of writes that failed but may have landed.
    in_doubt: HashMap<Uid, jiff::Timestamp>,
}

#[derive(Default)]
struct Cursor {
    page_of: HashMap<Uid, u32>,
    /// The page that the next write goes to.
    number: u32,
    /// That page, if it exists. As text it takes a fraction of the memory.
    open_page: Option<Box<[u8]>>,
}

impl Cursor {
    fn absorb(&mut self, number: u32, text: &[u8]) {
        // A page that cannot be parsed is left alone, like a full one.
        let page = serde_json::from_slice::<Page>(text).ok();
        self.page_of.extend(
            page.iter()
                .flat_map(Page::uids)
                .filter_map(|uid| Some((uid.parse().ok()?, number)))
                .collect::<Vec<(Uid, u32)>>(),
        );
        self.advance(number, page.filter(|page| page.record_count() < OPEN_BELOW).map(|_| text.into()));
    }

    fn advance(&mut self, number: u32, open_page: Option<Box<[u8]>>) {
        self.number = if open_page.is_some() { number } else { number.wrapping_add(1) };
        self.open_page = open_page;
    }
}

impl Writer {
    pub fn new(series: Series, page_records: u16) -> Self {
        Self { series, page_records: page_records.into(), cursor: None, in_doubt: HashMap::new() }
    }

    /// Moves each record of `batch` to `receipts` once the API server has acknowledged it.
    pub async fn write(
        &mut self,
        api: &Api,
        batch: &mut Vec<Record>,
        receipts: &mut Vec<Receipt>,
    ) -> Result<(), ApiError> {
        let mut conflicts = 0;
        while !batch.is_empty() {
            let mut cursor = match self.cursor.take() {
                Some(cursor) => cursor,
                None => self.load(api).await?,
            };
            let result = self.step(api, &mut cursor, batch, receipts).await;
            // A page that is gone was pruned or deleted by hand, and others may have gone with it.
            self.cursor = Some(cursor).filter(|_| !result.as_ref().is_err_and(ApiError::is_not_found));
            match result {
                Err(error) if is_namespace_ending(&error, &self.series.namespace) => {
                    receipts.extend(batch.drain(..).map(|record| Receipt { record, written: Written::Never }));
                }
                Err(error) if (error.is_conflict() || error.is_not_found()) && conflicts < MAX_CONFLICTS => {
                    conflicts += 1;
                }
                result => result?,
            }
        }
        self.in_doubt.shrink_to_fit();
        Ok(())
    }

    async fn load(&self, api: &Api) -> Result<Cursor, ApiError> {
        let mut cursor = Cursor::default();
        // This can be a little behind. The first write then conflicts, which brings the cursor up to date.
        let pages = read::page_numbers(api, Some(&self.series.namespace), &self.series.stem).await?;
        let numbers = pages.into_values().next().unwrap_or_default();
        read::pages(api, &self.series, numbers, |number, text| cursor.absorb(number, &text)).await?;
        Ok(cursor)
    }

    async fn step(
        &mut self,
        api: &Api,
        cursor: &mut Cursor,
        batch: &mut Vec<Record>,
        receipts: &mut Vec<Receipt>,
    ) -> Result<(), ApiError> {
        if let Some(&number) = batch.iter().find_map(|record| cursor.page_of.get(&record.pod_uid())) {
            return self.collect_earlier(api, cursor, number, batch, receipts).await;
        }
        let number = cursor.number;
        let page: Page =
            cursor.open_page.as_ref().and_then(|text| serde_json::from_slice(text).ok()).unwrap_or_default();
        let count = batch.len().min(self.page_records - page.record_count());
        let stays_open = page.record_count() + count < OPEN_BELOW;
        let mut object = page.with(&self.series, number, &batch[..count], api.now());
        let call = match cursor.open_page {
            Some(_) => Call::replace(&self.series.page_path(number), &object),
            None => Call::create(&super::path(Some(&self.series.namespace)), &object),
        };
        match api.protobuf::<wire::Object>(call.accept(METADATA)).await {
            Ok(reply) => {
                object["metadata"]["resourceVersion"] = wire::lossy(&reply.metadata.resource_version).into();
                cursor.advance(number, stays_open.then(|| object.to_string().into_bytes().into()));
                for record in batch.drain(..count) {
                    cursor.page_of.insert(record.pod_uid(), number);
                    self.in_doubt.remove(&record.pod_uid());
                    receipts.push(Receipt { record, written: Written::Now });
                }
                Ok(())
            }
            Err(error) if error.is_conflict() => {
                cursor.absorb(number, &api.bytes(Call::get(self.series.page_path(number))).await?);
                Err(error)
            }
            Err(error) => {
                if error.code().is_none_or(|code| code >= 500) {
                    for record in &batch[..count] {
                        self.in_doubt.entry(record.pod_uid()).or_insert(record.recorded_at);
                    }
                }
                Err(error)
            }
        }
    }

    /// Answers for the records that a page already holds. Reading it again also shows that it is still there.
    async fn collect_earlier(
        &mut self,
        api: &Api,
        cursor: &mut Cursor,
        number: u32,
        batch: &mut Vec<Record>,
        receipts: &mut Vec<Receipt>,
    ) -> Result<(), ApiError> {
        let text = api.bytes(Call::get(self.series.page_path(number))).await?;
        let page: Page = serde_json::from_slice(&text).unwrap_or_default();
        let mut stored: HashMap<_, _> =
            page.into_records().flatten().map(|record| (record.pod_uid(), record)).collect();
        batch.retain(|offered| {
            let uid = offered.pod_uid();
            if cursor.page_of.get(&uid) != Some(&number) {
                return true;
            }
            let Some(record) = stored.remove(&uid) else {
                // It was removed or spoilt by hand, so it is written again.
                cursor.page_of.remove(&uid);
                return true;
            };
            let is_ours = self.in_doubt.remove(&uid).is_some_and(|first_sent| first_sent <= record.recorded_at);
            receipts.push(Receipt { record, written: if is_ours { Written::Now } else { Written::Earlier } });
            false
        });
        Ok(())
    }
}

fn is_namespace_ending(error: &ApiError, namespace: &str) -> bool {
    error.says(&format!("namespace {namespace} because it is being terminated"))
        || error.says(&format!("namespaces \"{namespace}\" not found"))
}
