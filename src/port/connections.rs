//! A port's open connections: what each is waiting for, and which to close. Removing one from the table closes it.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use strum::VariantArray;
use tokio::sync::oneshot;

/// Smaller answers are bounded well enough by the number of connections.
const LARGE_ANSWER_BYTES: u64 = 16 << 10;
const MAX_UNSENT_BYTES: u64 = 32 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, VariantArray)]
pub enum Stage {
    /// The client has yet to take all of an answer.
    Sending,
    /// A request has begun to arrive.
    Receiving,
    /// Between requests, or after the TLS handshake and before the first.
    Idle,
    /// The TLS handshake has begun.
    Handshake,
    /// Accepted, and the client has yet to send a byte.
    Opening,
}

impl Stage {
    fn time_limit(self) -> Duration {
        match self {
            // Longer than the API server keeps an idle connection, so that we do not close one that it is about to use.
            Self::Idle => Duration::from_mins(2),
            Self::Opening | Self::Handshake | Self::Receiving | Self::Sending => Duration::from_secs(10),
        }
    }
}

struct Connection {
    stage: Stage,
    since: Instant,
    unsent_bytes: u64,
    _keeps_open: oneshot::Sender<()>,
}

#[derive(Default)]
pub struct Connections {
    open: BTreeMap<u64, Connection>,
    last_id: u64,
}

impl Connections {
    /// The new connection's id, and a future that ends when it has to close.
    pub fn add(&mut self, now: Instant) -> (u64, oneshot::Receiver<()>) {
        let (sender, closed) = oneshot::channel();
        self.last_id += 1;
        self.open.insert(
            self.last_id,
            Connection { stage: Stage::Opening, since: now, unsent_bytes: 0, _keeps_open: sender },
        );
        (self.last_id, closed)
    }

    pub fn remove(&mut self, id: u64) {
        self.open.remove(&id);
    }

    /// Only a change of stage restarts the clock, so a client gains no time by sending a byte now and then.
    pub fn advance(&mut self, id: u64, from: &[Stage], to: Stage, now: Instant) {
        if let Some(connection) = self.open.get_mut(&id).filter(|it| from.contains(&it.stage)) {
            (connection.stage, connection.since, connection.unsent_bytes) = (to, now, 0);
        }
    }

    /// An answer stays in memory until its client has read it, so the oldest unread ones make room for a large one.
    pub fn start_sending(&mut self, id: u64, bytes: u64, now: Instant) {
        let Some(connection) = self.open.get_mut(&id) else { return };
        (connection.stage, connection.since) = (Stage::Sending, now);
        if bytes < LARGE_ANSWER_BYTES {
            return;
        }
        connection.unsent_bytes += bytes;
        while self.open.values().map(|it| it.unsent_bytes).sum::<u64>() > MAX_UNSENT_BYTES.max(bytes) {
            self.close_oldest(|it| it.unsent_bytes > 0);
        }
    }

    /// Closes the connection that has waited longest in the most crowded stage. A flood crowds one stage, so it
    /// pushes out its own connections, and not those of a client that is getting on with its request.
    pub fn make_room(&mut self) {
        let crowd = |stage: &&Stage| self.open.values().filter(|it| it.stage == **stage).count();
        let stage = Stage::VARIANTS.iter().max_by_key(crowd);
        self.close_oldest(|it| Some(&it.stage) == stage);
    }

    fn close_oldest(&mut self, is_candidate: impl Fn(&Connection) -> bool) {
        if let Some((&id, _)) = self.open.iter().filter(|(_, it)| is_candidate(it)).min_by_key(|(_, it)| it.since) {
            self.remove(id);
        }
    }

    pub fn close_overdue(&mut self, now: Instant) {
        self.open.retain(|_, it| now < it.since + it.stage.time_limit());
    }

    pub fn close_unused(&mut self) {
        self.open.retain(|_, it| matches!(it.stage, Stage::Receiving | Stage::Sending));
    }
}

#[cfg(test)]
mod tests {
    use super::{Stage::*, *};

    fn in_stages(stages: &[Stage], now: Instant) -> Connections {
        let mut connections = Connections::default();
        for stage in stages {
            let (id, _) = connections.add(now);
            connections.advance(id, &[Opening], *stage, now);
        }
        connections
    }

    fn ids(connections: &Connections) -> Vec<u64> {
        connections.open.keys().copied().collect()
    }

    #[test]
    fn a_flood_pushes_out_its_own_oldest_connection() {
        for (others, flood) in [
            ([Receiving, Idle, Handshake], Opening),
            ([Sending, Receiving, Idle], Handshake),
            ([Sending, Receiving, Opening], Idle),
            ([Sending, Idle, Opening], Receiving),
            ([Receiving, Idle, Opening], Sending),
        ] {
            let mut connections = in_stages(&[&others[..], &[flood; 2]].concat(), Instant::now());
            connections.make_room();
            assert_eq!(ids(&connections), [1, 2, 3, 5], "{flood:?}");
        }
    }

    #[test]
    fn only_an_idle_connection_lasts_over_ten_seconds_however_its_bytes_trickle() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut connections = in_stages(&[Opening, Receiving, Sending, Idle], start);
        connections.advance(2, &[Opening, Idle], Receiving, at(9));
        for (seconds, left) in [(9, &[1, 2, 3, 4][..]), (10, &[4]), (119, &[4]), (120, &[])] {
            connections.close_overdue(at(seconds));
            assert_eq!(ids(&connections), left, "after {seconds} s");
        }
    }

    #[test]
    fn the_oldest_unread_answers_make_room_for_a_large_one() {
        let now = Instant::now();
        let mut connections = in_stages(&[Receiving; 5], now);
        connections.start_sending(1, 100, now);
        connections.start_sending(2, 12 << 20, now);
        connections.advance(2, &[Sending], Idle, now);
        for id in 3..=5 {
            connections.start_sending(id, 12 << 20, now);
        }
        assert_eq!(ids(&connections), [1, 2, 4, 5]);
    }
}
