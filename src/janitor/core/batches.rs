//! Gathers each run's ended pods into batches, and says whose turn it is. A run writes one batch at a time.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use super::pods::Urgency;
use crate::{ledger::Series, pod::Uid};

const PARALLEL_WRITES: usize = 12;
/// The longest that a pod which is being deleted waits for others to share its write.
const DELETING_DELAY: Duration = Duration::from_millis(50);

pub struct Batches {
    runs: BTreeMap<Series, Run>,
    /// The runs that wait for a turn, by when it is due: those with a pod that is not in the background, and the rest.
    turns: [BTreeSet<(Instant, Series)>; 2],
    in_flight: usize,
    size: usize,
    delay: Duration,
}

struct Run {
    foreground: VecDeque<Uid>,
    background: VecDeque<Uid>,
    /// When the queued pods have waited long enough.
    due: Option<Instant>,
    stage: Stage,
    /// Its place in `turns`.
    turn: Option<(usize, Instant)>,
    failures: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Gathering,
    InFlight {
        began: Instant,
    },
    /// Between two requests of one batch. It goes before runs that have not begun, while what it has read is fresh.
    Midway {
        began: Instant,
    },
    BackingOff {
        until: Instant,
    },
}

/// How a turn ended.
#[derive(Clone, Copy)]
pub enum TurnEnd {
    Midway,
    Written,
    Failed { retry_at: Instant },
}

impl Batches {
    pub fn new(size: usize, delay: Duration) -> Self {
        Self { runs: BTreeMap::new(), turns: <_>::default(), in_flight: 0, size, delay }
    }

    pub fn add(&mut self, series: &Series, uid: Uid, urgency: Urgency, now: Instant) {
        let run = self.runs.entry(series.clone()).or_insert_with(|| Run {
            foreground: VecDeque::new(),
            background: VecDeque::new(),
            due: None,
            stage: Stage::Gathering,
            turn: None,
            failures: 0,
        });
        if urgency == Urgency::Background { &mut run.background } else { &mut run.foreground }.push_back(uid);
        let due = match urgency {
            _ if run.foreground.len() + run.background.len() >= self.size => now,
            Urgency::Deleting => now + self.delay.min(DELETING_DELAY),
            _ => now + self.delay,
        };
        run.due = Some(run.due.map_or(due, |earlier| earlier.min(due)));
        self.schedule(series);
    }

    /// Ends every wait for a fuller batch, now and from now on.
    pub fn hurry(&mut self, now: Instant) {
        self.delay = Duration::ZERO;
        for series in self.runs.keys().cloned().collect::<Vec<_>>() {
            if let Some(run) = self.runs.get_mut(&series) {
                run.due = run.due.min(Some(now));
            }
            self.schedule(&series);
        }
    }

    fn schedule(&mut self, series: &Series) {
        let Some(run) = self.runs.get_mut(series) else { return };
        let lane = usize::from(run.foreground.is_empty());
        let turn = match run.stage {
            Stage::Gathering => run.due.map(|due| (lane, due)),
            Stage::InFlight { .. } => None,
            Stage::Midway { began } => Some((0, began)),
            Stage::BackingOff { until } => Some((lane, until)),
        };
        if run.turn != turn {
            if let Some((lane, at)) = std::mem::replace(&mut run.turn, turn) {
                self.turns[lane].remove(&(at, series.clone()));
            }
            if let Some((lane, at)) = turn {
                self.turns[lane].insert((at, series.clone()));
            }
        }
        if run.stage == Stage::Gathering && run.due.is_none() {
            self.runs.remove(series);
        }
    }

    /// The run whose turn it is. The turn lasts until `end_turn`.
    pub fn next_turn(&mut self, now: Instant) -> Option<Series> {
        self.next_due()?;
        let (began, series) = self.turns.iter().find_map(|turns| turns.first().filter(|(at, _)| *at <= now))?.clone();
        self.runs.get_mut(&series)?.stage = Stage::InFlight { began };
        self.in_flight += 1;
        self.schedule(&series);
        Some(series)
    }

    pub fn take(&mut self, series: &Series) -> Option<Uid> {
        let run = self.runs.get_mut(series)?;
        let uid = run.foreground.pop_front().or_else(|| run.background.pop_front());
        run.due.take_if(|_| run.foreground.is_empty() && run.background.is_empty());
        uid
    }

    pub fn end_turn(&mut self, series: &Series, end: TurnEnd, now: Instant) {
        self.in_flight -= 1;
        let Some(run) = self.runs.get_mut(series) else { return };
        (run.stage, run.failures) = match (end, run.stage) {
            (TurnEnd::Midway, Stage::InFlight { began }) => (Stage::Midway { began }, run.failures),
            (TurnEnd::Failed { retry_at }, _) => (Stage::BackingOff { until: retry_at }, run.failures + 1),
            _ => (Stage::Gathering, 0),
        };
        // A backlog's next batch goes behind the runs that are already waiting.
        run.due = run.due.map(|due| due.max(now));
        self.schedule(series);
    }

    /// How many of the run's batches have failed in a row.
    pub fn failures(&self, series: &Series) -> u32 {
        self.runs.get(series).map_or(0, |run| run.failures)
    }

    pub fn has_work_for(&self, series: &Series) -> bool {
        self.runs.contains_key(series)
    }

    pub fn is_writing(&self) -> bool {
        self.in_flight > 0
    }

    pub fn next_due(&self) -> Option<Instant> {
        let first = self.turns.iter().filter_map(BTreeSet::first).map(|(at, _)| *at).min();
        first.filter(|_| self.in_flight < PARALLEL_WRITES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DELAY: Duration = Duration::from_secs(1);

    fn run(name: &str) -> Series {
        Series { namespace: "team".into(), stem: name.into() }
    }

    #[test]
    fn a_batch_is_due_after_its_delay_sooner_for_a_deleted_pod_and_at_once_when_full() {
        let (mut batches, now) = (Batches::new(3, DELAY), Instant::now());
        let dues = [Urgency::Normal, Urgency::Deleting, Urgency::Background].map(|urgency| {
            batches.add(&run("a"), Uid::nil(), urgency, now);
            batches.next_due().unwrap() - now
        });
        assert_eq!(dues, [DELAY, DELETING_DELAY, Duration::ZERO]);
    }

    #[test]
    fn a_backlog_takes_turns_with_other_runs_and_old_pods_come_last() {
        let (mut batches, began) = (Batches::new(1, DELAY), Instant::now());
        for (name, urgency) in
            [("old", Urgency::Background), ("a", Urgency::Normal), ("a", Urgency::Normal), ("b", Urgency::Normal)]
        {
            batches.add(&run(name), Uid::nil(), urgency, began);
        }
        let order = std::iter::from_fn(|| {
            let series = batches.next_turn(began + DELAY)?;
            batches.take(&series)?;
            batches.end_turn(&series, TurnEnd::Written, began + DELAY);
            Some(series.stem)
        });
        assert_eq!(order.collect::<Vec<_>>(), ["a", "b", "a", "old"]);
        assert!(batches.runs.is_empty());
    }

    #[test]
    fn new_pods_do_not_cut_a_backoff_short() {
        let (mut batches, now) = (Batches::new(1, DELAY), Instant::now());
        batches.add(&run("a"), Uid::nil(), Urgency::Deleting, now);
        let series = batches.next_turn(now).unwrap();
        batches.end_turn(&series, TurnEnd::Failed { retry_at: now + DELAY }, now);
        batches.add(&series, Uid::max(), Urgency::Deleting, now);
        assert_eq!((batches.next_due(), batches.failures(&series)), (Some(now + DELAY), 1));
    }
}
