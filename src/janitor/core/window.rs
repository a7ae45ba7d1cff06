//! A window of fixed size for requests about single pods, so that the API server's speed sets the rate.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    time::{Duration, Instant},
};

use super::{pods::Urgency, queue::FairQueue};
use crate::{ledger::Series, pod::Uid};

/// Enough to keep an API server busy. More would only lengthen the queue that its other clients stand in.
const WINDOW: usize = 32;
const BACKGROUND_WINDOW: usize = 12;
/// A request that takes this long, because a webhook stalls it for instance, gives up its place in the window.
const STALLED_AFTER: Duration = Duration::from_millis(750);
const MAX_IN_FLIGHT: usize = 256;
const MAX_IN_FLIGHT_PER_LANE: usize = 96;

/// A hash of a run and an urgency.
type Lane = u64;

#[derive(Default)]
pub struct Window {
    foreground: FairQueue<Lane, Uid>,
    background: FairQueue<Lane, Uid>,
    /// Oldest first.
    in_flight: Vec<(Instant, Lane, Uid)>,
}

impl Window {
    pub fn push(&mut self, series: &Series, urgency: Urgency, uid: Uid) {
        let queue = if urgency == Urgency::Background { &mut self.background } else { &mut self.foreground };
        queue.push(BuildHasherDefault::<DefaultHasher>::new().hash_one((series, urgency as u8)), uid);
    }

    fn active(&self, now: Instant) -> &[(Instant, Lane, Uid)] {
        &self.in_flight[self.in_flight.partition_point(|(sent, ..)| *sent + STALLED_AFTER <= now)..]
    }

    /// Offers waiting pods to `send` while there is room. It says whether it sent a request for the pod.
    pub fn fill(&mut self, now: Instant, mut send: impl FnMut(Uid) -> bool) {
        loop {
            let (active, in_flight) = (self.active(now).len(), &self.in_flight);
            if active >= WINDOW || in_flight.len() >= MAX_IN_FLIGHT {
                return;
            }
            let has_room =
                |lane| in_flight.iter().filter(|(_, used, _)| *used == lane).count() < MAX_IN_FLIGHT_PER_LANE;
            let is_quiet = active < BACKGROUND_WINDOW && in_flight.len() < MAX_IN_FLIGHT / 2;
            let next = self.foreground.pop(has_room).or_else(|| is_quiet.then(|| self.background.pop(has_room))?);
            let Some((lane, uid)) = next else { return };
            if send(uid) {
                self.in_flight.push((now, lane, uid));
            }
        }
    }

    pub fn finish(&mut self, uid: Uid) {
        if let Some(at) = self.in_flight.iter().position(|(.., sent_for)| *sent_for == uid) {
            self.in_flight.remove(at);
        }
    }

    /// While pods wait for a place, when the oldest request that has one was sent.
    pub fn full_since(&self, now: Instant) -> Option<Instant> {
        let has_waiting = !self.foreground.is_empty() || !self.background.is_empty();
        self.active(now).first().filter(|_| has_waiting).map(|(sent, ..)| *sent)
    }

    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        Some(self.full_since(now)? + STALLED_AFTER)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn window_of(runs: &[(&str, Urgency, std::ops::Range<u128>)]) -> Window {
        let mut window = Window::default();
        for (run, urgency, uids) in runs {
            let series = Series { namespace: "team".into(), stem: (*run).into() };
            uids.clone().for_each(|uid| window.push(&series, *urgency, Uid::from_u128(uid)));
        }
        window
    }

    fn sent(window: &mut Window, now: Instant) -> Vec<u128> {
        let mut sent = Vec::new();
        window.fill(now, |uid| {
            sent.push(uid.as_u128());
            true
        });
        sent
    }

    #[test]
    fn a_reply_makes_room_for_one_more_and_a_small_run_does_not_queue_behind_a_large_one() {
        let (mut window, now) = (
            window_of(&[("large", Urgency::Deleting, 0..500), ("small", Urgency::Deleting, 900..901)]),
            Instant::now(),
        );
        let first = sent(&mut window, now);
        assert_eq!((first.len(), first[1]), (WINDOW, 900));
        window.finish(Uid::from_u128(900));
        assert_eq!(sent(&mut window, now), [WINDOW as u128 - 1]);
    }

    #[test]
    fn stalled_requests_give_up_their_places_up_to_a_limit_for_their_run() {
        let (mut window, mut now) = (window_of(&[("stalled", Urgency::Deleting, 0..500)]), Instant::now());
        let mut count = sent(&mut window, now).len();
        while let Some(due) = window.next_due(now) {
            now = due;
            count += sent(&mut window, now).len();
        }
        assert_eq!(count, MAX_IN_FLIGHT_PER_LANE);
    }

    #[test]
    fn background_work_leaves_half_of_the_window_free() {
        let mut window = window_of(&[("old", Urgency::Background, 0..100), ("new", Urgency::Normal, 900..902)]);
        let sent = sent(&mut window, Instant::now());
        assert_eq!((sent.len(), &sent[..2]), (BACKGROUND_WINDOW, &[900, 901][..]));
    }
}
