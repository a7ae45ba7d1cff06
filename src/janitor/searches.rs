//! Looks for a pod's record under other runs before it is given one.
//!
//! A writer knows only its own run's pages, and a pod's author can change which run that is. So a pod that had ended
//! before this janitor saw it under its present run may have been recorded already, somewhere in its namespace.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use compact_str::CompactString;
use jiff::Timestamp;
use tokio::time::Instant;

use super::{Alarm, Janitor};
use crate::{
    cluster::{ApiError, backoff},
    ledger::{Record, Written, read},
    metrics::Operation,
    pod::Uid,
};

const PARALLEL_SEARCHES: usize = 4;
const LONGEST_BACKOFF: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Searches {
    /// By namespace. One search serves all the pods that wait when it starts.
    waiting: HashMap<CompactString, BTreeSet<Uid>>,
    /// The namespaces that are being searched, or whose last search has just failed.
    busy: BTreeSet<CompactString>,
    in_flight: usize,
    failures: u32,
}

impl Searches {
    pub fn add(&mut self, namespace: &CompactString, uid: Uid) {
        self.waiting.entry(namespace.clone()).or_default().insert(uid);
    }

    pub fn allow(&mut self, namespace: &str) {
        self.busy.remove(namespace);
    }
}

impl Janitor {
    pub(super) fn send_searches(&mut self) {
        while self.listing.is_complete
            && self.searches.in_flight < PARALLEL_SEARCHES
            && let Some((namespace, uids)) =
                self.searches.waiting.extract_if(|namespace, _| !self.searches.busy.contains(namespace)).next()
        {
            let created = uids.iter().filter_map(|uid| self.pods.get(uid)).map(|entry| entry.pod.created_at);
            let (api, since) = (self.api.clone(), created.min().unwrap_or(Timestamp::MAX));
            self.searches.busy.insert(namespace.clone());
            self.searches.in_flight += 1;
            let search = async move { (read::among(&api, &namespace, since, &uids).await, namespace, uids) };
            self.request(search, |janitor, (result, namespace, uids)| janitor.on_searched(namespace, uids, &result));
        }
    }

    fn on_searched(&mut self, namespace: CompactString, uids: BTreeSet<Uid>, result: &Result<Vec<Record>, ApiError>) {
        self.searches.in_flight -= 1;
        match result {
            Ok(records) => {
                self.searches.failures = 0;
                self.searches.allow(&namespace);
                for record in records {
                    self.on_stored(record, Written::Earlier);
                }
            }
            Err(error) => {
                self.metrics.error(Operation::Record, error);
                self.searches.failures += 1;
                let retry_at = Instant::now() + backoff(self.searches.failures, LONGEST_BACKOFF);
                self.set_alarm(retry_at, Alarm::Search(Box::new(namespace)));
            }
        }
        for uid in uids {
            match (result, self.pods.get_mut(&uid)) {
                (Ok(_), Some(entry)) => entry.pod.may_be_filed_elsewhere = false,
                (Err(error), _) => self.report_refusal(uid, Operation::Record, error),
                _ => {}
            }
            self.resume(uid);
        }
    }
}
