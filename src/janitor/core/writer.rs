//! The ledger's write protocol for one run: each record is stored once, beside any number of other writers.
//!
//! All writers aim at the same spot: the last page while it is open, by its resource version, and otherwise the name
//! after it. So of two writes based on the same knowledge only one lands, and the loser reads that page.
//!
//! Pruning frees names again, so a free name proves nothing to a writer whose knowledge is old. A page is therefore
//! created only just after a list or a write has shown where the run ends, and the pruner spares young pages.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use jiff::Timestamp;

use super::protocol::{LedgerReply, Request};
use crate::{
    cluster::ApiError,
    ledger::{
        Item, PageHead, Series,
        store::{PageVersion, PageWrite, StoredPage},
    },
    pod::Uid,
};

/// Each append rewrites the page in etcd, so only small pages take one. Writers must agree on this number.
const OPEN_BELOW: usize = 16;
/// A writer that loses this often in a row leaves the run to the winner for a while.
const MAX_CONFLICTS: u32 = 8;
const PAGES_PER_READ: usize = 4;
/// How long the end of the run counts as known between two batches, and within the batch that listed it.
const TRUST_BETWEEN_BATCHES: Duration = Duration::from_secs(1);
const TRUST_WITHIN_BATCH: Duration = Duration::from_secs(20);

#[derive(Debug)]
pub struct Receipt {
    /// As it is stored, which for another writer's record can differ from the one that was offered.
    pub item: Item,
    pub page: u32,
    pub is_ours: bool,
}

#[derive(Default)]
pub struct Writer {
    batch: Vec<Item>,
    known: Known,
    sent: Option<Sent>,
    conflicts: u32,
    /// The pods of writes that failed but may have landed, each with the time of its first such record.
    in_doubt: BTreeMap<Uid, Option<Timestamp>>,
}

/// What has been learnt of the run's pages.
#[derive(Default)]
struct Known {
    versions: BTreeMap<u32, u64>,
    page_of: BTreeMap<Uid, u32>,
    /// The last page, if it takes appends.
    open_page: Option<PageVersion>,
    /// Pages that must be read before the next write, the next one last.
    unread: Vec<u32>,
    /// Until then a page may be created without a list.
    trusted_until: Option<Instant>,
}

struct Sent {
    at: Instant,
    /// The page and the number of records, if it is a write.
    write: Option<(u32, usize)>,
    /// Its reply may be about a ledger that no longer exists.
    is_outdated: bool,
}

impl Known {
    fn last(&self) -> Option<u32> {
        self.versions.last_key_value().map(|(number, _)| *number)
    }

    fn note(&mut self, number: u32, page: PageVersion) {
        self.versions.insert(number, page.version);
        if self.last() == Some(number) {
            self.open_page = (page.item_count < OPEN_BELOW).then_some(page);
        }
    }

    /// The list comes from a cache, so what it lacks at the end of the run may only be too new for it.
    fn note_list(&mut self, listed: &[PageHead], now: Instant) {
        let last_listed = listed.last().map(|page| page.number);
        let is_listed = |number: u32| listed.binary_search_by_key(&number, |page| page.number).is_ok();
        let known_count = self.versions.len();
        self.versions.retain(|number, _| Some(*number) > last_listed || is_listed(*number));
        if self.versions.len() < known_count {
            self.page_of.retain(|_, number| self.versions.contains_key(number));
        }
        let changed = listed.iter().filter(|page| self.versions.get(&page.number).is_none_or(|it| *it < page.version));
        self.unread =
            changed.map(|page| page.number).chain(self.last().filter(|last| Some(*last) > last_listed)).rev().collect();
        self.trusted_until = Some(now + TRUST_WITHIN_BATCH);
    }
}

impl Writer {
    pub fn has_batch(&self) -> bool {
        !self.batch.is_empty()
    }

    pub fn begin(&mut self, batch: Vec<Item>) {
        (self.batch, self.conflicts) = (batch, 0);
    }

    /// Gives back the records that have no receipt.
    pub fn abandon(&mut self) -> Vec<Item> {
        std::mem::take(&mut self.batch)
    }

    /// Forgets all that it knows of the ledger, for when etcd may have been restored.
    pub fn doubt(&mut self) {
        self.known = Known::default();
        if let Some(sent) = &mut self.sent {
            sent.is_outdated = true;
        }
    }

    /// Has the run listed before its next page is created, which also frees what is known of pruned pages.
    pub fn distrust(&mut self) {
        self.known.trusted_until = None;
    }

    /// The next step for the batch. It must be answered through `on_reply` before this is called again.
    pub fn request(&mut self, series: &Series, page_records: usize, now: Instant) -> Request {
        let (known, series) = (&mut self.known, series.clone());
        self.sent = Some(Sent { at: now, write: None, is_outdated: false });
        if known.unread.is_empty() {
            // Reading a record's page again also shows that it is still there.
            known.unread.extend(self.batch.iter().find_map(|item| known.page_of.get(&item.uid())));
        }
        if !known.unread.is_empty() {
            return Request::ReadPages(series, known.unread.iter().rev().take(PAGES_PER_READ).copied().collect());
        }
        let base = known.open_page.clone();
        let number = match (&base, known.last()) {
            (Some(_), Some(last)) => last,
            _ if known.trusted_until.is_none_or(|until| until <= now) => return Request::ListPages(series),
            (_, last) => last.map_or(0, |last| last.wrapping_add(1)),
        };
        let count = self.batch.len().min(page_records - base.as_ref().map_or(0, |page| page.item_count));
        self.sent = Some(Sent { at: now, write: Some((number, count)), is_outdated: false });
        Request::WritePage(series, PageWrite { number, base, added: self.batch[..count].to_vec() })
    }

    /// Returns the receipts that this step has earned. After an error the batch is to be abandoned.
    pub fn on_reply(&mut self, reply: Result<LedgerReply, ApiError>, now: Instant) -> Result<Vec<Receipt>, ApiError> {
        let Some(sent) = self.sent.take() else { return Ok(Vec::new()) };
        if let Some((_, count)) = sent.write
            && reply.as_ref().map_or_else(ApiError::leaves_doubt, |_| sent.is_outdated)
        {
            for item in &self.batch[..count] {
                self.in_doubt.entry(item.uid()).or_insert(item.recorded_at());
            }
        }
        let mut receipts = Vec::new();
        match (reply, sent.write) {
            (Ok(_), _) if sent.is_outdated => {}
            (Ok(LedgerReply::Listed(_)), _) if self.conflicts > MAX_CONFLICTS => {
                return Err(ApiError::unreadable("its list keeps naming pages that are gone"));
            }
            (Ok(LedgerReply::Listed(pages)), _) => self.known.note_list(&pages, now),
            (Ok(LedgerReply::Read(pages)), _) => self.take_in(pages, &mut receipts),
            (Ok(LedgerReply::Written(page)), Some((number, count))) => {
                self.known.note(number, page);
                self.known.trusted_until = Some(sent.at + TRUST_BETWEEN_BATCHES);
                for item in self.batch.drain(..count) {
                    let uid = item.uid();
                    self.known.page_of.insert(uid, number);
                    self.in_doubt.remove(&uid);
                    receipts.push(Receipt { item, page: number, is_ours: true });
                }
            }
            (Err(error), Some((number, _))) if error.is_lost_race() && self.conflicts < MAX_CONFLICTS => {
                self.conflicts += 1;
                self.known.unread.extend((!sent.is_outdated).then_some(number));
            }
            (Err(error), _) => return Err(error),
            (Ok(LedgerReply::Written(_)), None) => return Err(ApiError::unreadable("nothing was being written")),
        }
        if self.batch.is_empty() {
            self.known.trusted_until = self.known.trusted_until.min(Some(now + TRUST_BETWEEN_BATCHES));
        }
        Ok(receipts)
    }

    fn take_in(&mut self, pages: Vec<(u32, Option<StoredPage>)>, receipts: &mut Vec<Receipt>) {
        for (number, stored) in pages {
            self.known.unread.retain(|unread| *unread != number);
            // A record that is not on its page any more was pruned, or removed or spoilt by hand, and is written again.
            for uid in self.batch.iter().map(Item::uid) {
                if self.known.page_of.get(&uid) == Some(&number) {
                    self.known.page_of.remove(&uid);
                }
            }
            let Some(StoredPage { page, items }) = stored else {
                if self.known.last() <= Some(number) && self.known.unread.is_empty() {
                    // The end of the run is gone, and another writer may have begun it anew.
                    (self.known, self.conflicts) = (Known::default(), self.conflicts + 1);
                    return;
                }
                self.known
                    .open_page
                    .take_if(|_| self.known.versions.last_key_value().is_some_and(|(last, _)| *last == number));
                self.known.versions.remove(&number);
                continue;
            };
            self.known.note(number, page);
            for item in items {
                let uid = item.uid();
                self.known.page_of.insert(uid, number);
                if let Some(at) = self.batch.iter().position(|offered| offered.uid() == uid) {
                    self.batch.remove(at);
                    let is_ours = self.in_doubt.remove(&uid).is_some_and(|first_sent| first_sent <= item.recorded_at());
                    receipts.push(Receipt { item, page: number, is_ours });
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::fixtures::*, *};
    use crate::ledger::Record;

    struct Bench {
        writer: Writer,
        now: Instant,
    }

    fn records(uids: std::ops::Range<u128>) -> Vec<Item> {
        uids.map(|uid| Item::Record(Record { uid: Uid::from_u128(uid).to_string(), ..Record::default() }.into()))
            .collect()
    }

    fn version(item_count: usize) -> PageVersion {
        PageVersion { version: 7, item_count, text: <_>::default() }
    }

    fn page(number: u32, items: Vec<Item>) -> LedgerReply {
        LedgerReply::Read(vec![(number, Some(StoredPage { page: version(items.len()), items }))])
    }

    impl Bench {
        /// It has just filled page 0 with the pods up to 16, and has the next pod to write.
        fn new() -> Self {
            let mut bench = Self { writer: Writer::default(), now: Instant::now() };
            bench.writer.begin(records(0..16));
            bench.step("list", Ok(LedgerReply::Listed(vec![])));
            assert_eq!(bench.step("create 0", Ok(LedgerReply::Written(version(16)))), [true; 16]);
            bench.writer.begin(records(16..17));
            bench
        }

        fn request(&mut self) -> String {
            match self.writer.request(&series(), 64, self.now) {
                Request::ReadPages(_, numbers) => format!("read {numbers:?}"),
                Request::WritePage(_, write) => {
                    format!("{} {}", if write.base.is_some() { "append" } else { "create" }, write.number)
                }
                _ => "list".into(),
            }
        }

        /// Returns, for each receipt, whether this writer stored the record.
        #[track_caller]
        fn step(&mut self, expected: &str, reply: Result<LedgerReply, ApiError>) -> Vec<bool> {
            assert_eq!(self.request(), expected);
            self.writer.on_reply(reply, self.now).iter().flatten().map(|receipt| receipt.is_ours).collect()
        }
    }

    #[test]
    fn the_loser_of_a_race_reads_the_page_and_writes_only_what_is_missing() {
        let mut bench = Bench::new();
        bench.writer.begin(records(16..18));
        bench.step("create 1", Err(ApiError::refused(409, "exists")));
        assert_eq!(bench.step("read [1]", Ok(page(1, records(16..17)))), [false]);
        assert_eq!(bench.step("append 1", Ok(LedgerReply::Written(version(2)))), [true]);
    }

    #[test]
    fn a_write_whose_reply_was_lost_counts_as_ours_when_it_is_found() {
        let mut bench = Bench::new();
        bench.step("create 1", Err(ApiError::Timeout));
        bench.step("create 1", Err(ApiError::refused(409, "exists")));
        assert_eq!(bench.step("read [1]", Ok(page(1, records(16..17)))), [true]);
    }

    #[test]
    fn after_a_lull_a_run_that_was_pruned_begins_at_its_first_page_as_it_does_for_a_new_writer() {
        let mut bench = Bench::new();
        bench.now += TRUST_BETWEEN_BATCHES;
        bench.step("list", Ok(LedgerReply::Listed(vec![])));
        bench.step("read [0]", Ok(LedgerReply::Read(vec![(0, None)])));
        bench.step("list", Ok(LedgerReply::Listed(vec![])));
        assert_eq!(bench.request(), "create 0");
    }

    #[test]
    fn a_cache_that_is_stuck_fails_the_batch_instead_of_keeping_it_spinning() {
        let mut bench = Bench::new();
        bench.writer.doubt();
        let listed = || LedgerReply::Listed(vec![PageHead { version: 1, ..<_>::default() }]);
        for _ in 0..=MAX_CONFLICTS {
            bench.step("list", Ok(listed()));
            bench.step("read [0]", Ok(LedgerReply::Read(vec![(0, None)])));
        }
        assert_eq!(bench.request(), "list");
        assert!(bench.writer.on_reply(Ok(listed()), bench.now).is_err());
    }

    #[test]
    fn an_acknowledgement_from_before_a_doubt_earns_no_receipt() {
        let mut bench = Bench::new();
        assert_eq!(bench.request(), "create 1");
        bench.writer.doubt();
        assert!(bench.writer.on_reply(Ok(LedgerReply::Written(version(1))), bench.now).unwrap().is_empty());
        assert_eq!(bench.request(), "list");
    }
}
