//! Counts pods by what they wait for, and knows who has waited longest for podledger alone.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use strum::VariantArray;

use super::pods::{Entry, Standing, Urgency};
use crate::{lifecycle::Phase, metrics::PodState, pod::Uid};

#[derive(Default)]
pub struct Census {
    counts: [i64; PodState::VARIANTS.len()],
    blocked: BTreeSet<(Instant, Uid)>,
    /// The earliest end of a pod that has been held since the last pass.
    unread_since: Option<Timestamp>,
}

fn state_of(entry: &Entry, phase: &Phase) -> PodState {
    let is_backfill = entry.standing != Standing::Unrecorded && entry.urgency() == Urgency::Background;
    match phase {
        Phase::Adopting | Phase::Running => PodState::Running,
        Phase::Stopping { .. } | Phase::AwaitingReason { .. } => PodState::Terminating,
        Phase::LeftToEngine => PodState::LeftToEngine,
        Phase::Done => PodState::Done,
        _ if is_backfill => PodState::Backfill,
        Phase::Held { .. } => PodState::Held,
        Phase::Reading(_) | Phase::Recording(_) if entry.pod.recorded.is_none() => PodState::Recording,
        _ => PodState::Releasing,
    }
}

impl Census {
    /// Returns whether the pod's state has changed.
    pub fn note(&mut self, entry: &mut Entry, phase: &Phase, now: Instant) -> bool {
        let (state, uid) = (state_of(entry, phase), entry.pod.reference.uid);
        let previous = entry.state.replace(state);
        if let Some(previous) = previous {
            self.counts[previous as usize] -= 1;
        }
        self.counts[state as usize] += 1;
        if state == PodState::Held {
            let ended_at = entry.pod.view.status.finished_at().or(entry.pod.history.deleted_at);
            self.unread_since = self.unread_since.into_iter().chain(ended_at).min();
        }

        // A deleted pod that waits for a read may have only its engine's finalizer left, and that is ours to remove.
        let is_kept = entry.pod.is_protected() || entry.pod.is_kept_by_engine();
        if is_kept && matches!(state, PodState::Recording | PodState::Releasing) {
            if entry.blocked_since.is_none() {
                self.blocked.insert((*entry.blocked_since.insert(now), uid));
            }
        } else if let Some(since) = entry.blocked_since.take() {
            self.blocked.remove(&(since, uid));
        }
        previous != Some(state)
    }

    pub fn forget(&mut self, entry: &Entry) {
        if let Some(state) = entry.state {
            self.counts[state as usize] -= 1;
        }
        if let Some(since) = entry.blocked_since {
            self.blocked.remove(&(since, entry.pod.reference.uid));
        }
    }

    pub fn count(&self, state: PodState) -> i64 {
        self.counts[state as usize]
    }

    /// For just before every pod is noted again.
    pub fn begin_pass(&mut self) {
        self.unread_since = None;
    }

    pub fn oldest_unread(&self, now: Timestamp) -> Duration {
        let since = self.unread_since.filter(|_| self.count(PodState::Held) > 0);
        since.and_then(|since| now.duration_since(since).try_into().ok()).unwrap_or_default()
    }

    pub fn oldest_blocked(&self, now: Instant) -> Duration {
        self.blocked.first().map(|(since, _)| now - *since).unwrap_or_default()
    }
}
