//! Whether a watch can be trusted, and which list it is in.

use std::time::{Duration, Instant};

use crate::cluster::watch::Change;

pub struct Feed {
    down_since: Option<Instant>,
    /// Counts lists. An object that the newest one has not shown is gone once that is complete.
    pub list_number: u32,
    pub is_listing: bool,
}

impl Feed {
    /// A watch is down until its first list is complete.
    pub fn new(now: Instant) -> Self {
        Self { down_since: Some(now), list_number: 0, is_listing: false }
    }

    pub fn note<T>(&mut self, change: &Change<T>, now: Instant) {
        match change {
            Change::Lost => (self.is_listing, self.down_since) = (false, self.down_since.or(Some(now))),
            Change::Listing => (self.is_listing, self.list_number) = (true, self.list_number.wrapping_add(1)),
            Change::Listed => (self.is_listing, self.down_since) = (false, None),
            Change::Applied(_) | Change::Deleted(_) => {}
        }
    }

    pub fn is_up(&self) -> bool {
        self.down_since.is_none()
    }

    pub fn downtime(&self, now: Instant) -> Duration {
        self.down_since.map(|since| now - since).unwrap_or_default()
    }
}
