//! Puts off the releases that nobody waits for, while an engine needs the API server.
//!
//! When a large map task ends, thousands of pods become free just as the engine is finishing the run. None of them is
//! being deleted, so our finalizer keeps nothing, and the run finishes sooner if their patches come afterwards.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use crate::ledger::Series;

/// So many of a run's releases slow nobody down, and go at once in each `LONGEST`.
const ALLOWANCE: usize = 128;
/// An engine that is working through a large run writes at least this often.
const QUIET_AFTER: Duration = Duration::from_secs(5);
/// A busy cluster is never quiet, so no release is put off for longer.
const LONGEST: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Courtesy {
    quiet_at: Option<Instant>,
    /// How much of its allowance each run has used, and when that is renewed.
    used: BTreeMap<Series, (usize, Instant)>,
}

impl Courtesy {
    pub fn note_traffic(&mut self, now: Instant) {
        self.quiet_at = Some(now + QUIET_AFTER);
    }

    /// Until when to put off a release that has been due `since`.
    pub fn delay(&mut self, series: &Series, since: Instant, now: Instant) -> Option<Instant> {
        let until = self.quiet_at.map(|quiet_at| quiet_at.min(since + LONGEST)).filter(|until| now < *until)?;
        let (used, _) = self.used.entry(series.clone()).or_insert((0, now + LONGEST));
        *used += 1;
        (*used > ALLOWANCE).then_some(until)
    }

    pub fn renew_allowances(&mut self, now: Instant) {
        self.used.retain(|_, (_, renewed_at)| now < *renewed_at);
    }
}

#[cfg(test)]
mod tests {
    use super::{super::fixtures::series, *};

    #[test]
    fn only_a_wave_waits_and_only_until_the_engine_is_quiet_or_the_time_is_up() {
        let (mut courtesy, start) = (Courtesy::default(), Instant::now());
        assert!((0..1000).all(|_| courtesy.delay(&series(), start, start).is_none()));
        courtesy.note_traffic(start);
        assert!((0..ALLOWANCE).all(|_| courtesy.delay(&series(), start, start).is_none()));
        assert_eq!(courtesy.delay(&series(), start, start), Some(start + QUIET_AFTER));
        assert_eq!(courtesy.delay(&Series { stem: "other".into(), ..series() }, start, start), None);
        assert_eq!(courtesy.delay(&series(), start, start + QUIET_AFTER), None);

        let (late, end) = (start + LONGEST.saturating_sub(Duration::from_secs(1)), start + LONGEST);
        courtesy.note_traffic(late);
        courtesy.renew_allowances(late);
        assert_eq!(courtesy.delay(&series(), start, late), Some(end));
        assert_eq!(courtesy.delay(&series(), start, end), None);
        courtesy.renew_allowances(end);
        assert_eq!(courtesy.delay(&series(), end, end), None);
    }
}
