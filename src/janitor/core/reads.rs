//! Live reads of objects that many pods share: one at a time for each, a few at a time in all, retried with backoff.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use super::context::{Context, MAX_TRIES_IN_A_CROWD};
use crate::cluster::ApiError;

/// After failing for this long an object counts as unreadable, and pods that can do without it go on.
pub const PATIENCE: Duration = Duration::from_secs(3);
const LONGEST_BACKOFF: Duration = Duration::from_secs(10);
const LONGEST_EARLY_BACKOFF: Duration = Duration::from_secs(1);

pub struct Reads<Key> {
    pending: BTreeMap<Key, Read>,
    /// Those that are not in flight, by when they are to be sent.
    due: BTreeSet<(Instant, Key)>,
    in_flight: usize,
    max_in_flight: usize,
    last_success: Option<Instant>,
}

#[derive(Default)]
struct Read {
    failures: u32,
    /// Until its first try is sent.
    first_due: Option<Instant>,
    first_sent: Option<Instant>,
    is_unreadable: bool,
    /// The object has changed since the read was sent.
    is_overtaken: bool,
}

impl<Key: Ord + Clone> Reads<Key> {
    pub fn new(max_in_flight: usize) -> Self {
        Self { pending: BTreeMap::new(), due: BTreeSet::new(), in_flight: 0, max_in_flight, last_success: None }
    }

    /// Has the object read by then, unless a read of it has already been tried.
    pub fn ask(&mut self, key: &Key, at: Instant) {
        match self.pending.get_mut(key) {
            None => drop(self.pending.insert(key.clone(), Read { first_due: Some(at), ..Read::default() })),
            Some(Read { first_due: Some(due), .. }) if at < *due => {
                self.due.remove(&(std::mem::replace(due, at), key.clone()));
            }
            Some(_) => return,
        }
        self.due.insert((at, key.clone()));
    }

    pub fn is_pending(&self, key: &Key) -> bool {
        self.pending.contains_key(key)
    }

    pub fn is_unreadable(&self, key: &Key) -> bool {
        self.pending.get(key).is_some_and(|read| read.is_unreadable)
    }

    /// Gives a read that has been failing its whole patience again.
    pub fn start_afresh(&mut self, key: &Key) {
        if let Some(read) = self.pending.get_mut(key) {
            *read = Read { is_overtaken: read.is_overtaken, ..Read::default() };
        }
    }

    pub fn overtake(&mut self, key: &Key) {
        if let Some(read) = self.pending.get_mut(key) {
            read.is_overtaken = true;
        }
    }

    /// The next read to send, with its failures so far. Those that are no longer wanted are dropped.
    pub fn next(&mut self, now: Instant, is_wanted: impl Fn(&Key) -> bool) -> Option<(Key, u32)> {
        while self.next_due()? <= now {
            let (_, key) = self.due.pop_first()?;
            if let Some(read) = self.pending.get_mut(&key).filter(|_| is_wanted(&key)) {
                (read.first_due, read.first_sent, read.is_overtaken) = (None, read.first_sent.or(Some(now)), false);
                self.in_flight += 1;
                return Some((key, read.failures));
            }
            self.pending.remove(&key);
        }
        None
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.due.first().filter(|_| self.in_flight < self.max_in_flight).map(|(at, _)| *at)
    }

    /// Returns whether the reply is newer than every change that was seen.
    pub fn succeed(&mut self, key: &Key, now: Instant) -> bool {
        (self.in_flight, self.last_success) = (self.in_flight - 1, Some(now));
        self.pending.remove(key).is_some_and(|read| !read.is_overtaken)
    }

    /// Returns the objects that count as unreadable from now on.
    pub fn fail(&mut self, key: &Key, error: &ApiError, cx: &mut Context) -> Vec<Key> {
        self.in_flight -= 1;
        let now = cx.now.instant;
        let Some(read) = self.pending.get_mut(key) else { return Vec::new() };
        read.failures += 1;
        // Being asked to slow down says nothing about this object.
        if matches!(error, ApiError::Throttled(_)) && read.failures < MAX_TRIES_IN_A_CROWD {
            read.first_sent = None;
        }
        let since = read.first_sent.unwrap_or(now);
        let longest = if read.is_unreadable { LONGEST_BACKOFF } else { LONGEST_EARLY_BACKOFF };
        self.due.insert((cx.retry_at(read.failures, longest), key.clone()));
        if now - since < PATIENCE { Vec::new() } else { self.count_as_unreadable(key, since) }
    }

    /// For a read that has had no answer since then. Returns the objects that count as unreadable from now on.
    pub fn count_as_unreadable(&mut self, key: &Key, since: Instant) -> Vec<Key> {
        // If no read of this kind has worked meanwhile, those in the queue need not each find that out.
        let is_kind_down = self.last_success.is_none_or(|at| at < since);
        let affected =
            self.pending.iter_mut().filter(|(other, read)| !read.is_unreadable && (is_kind_down || *other == key));
        affected
            .map(|(key, read)| {
                read.is_unreadable = true;
                key.clone()
            })
            .collect()
    }
}
