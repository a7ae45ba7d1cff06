//! How long to wait before a failed request is sent again, and how long to wait for its answer.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

const FIRST_WAIT: Duration = Duration::from_millis(50);
/// By then every wait has reached its longest.
const MAX_DOUBLINGS: u32 = 16;

/// Draws waits that double with each failure. The same seed gives the same waits.
#[derive(Debug, Clone)]
pub struct Backoff {
    seed: u64,
}

impl Backoff {
    pub fn new(seed: u64) -> Self {
        Self { seed }
    }

    /// The wait after so many failures in a row, which is never above `longest`.
    pub fn wait(&mut self, failures: u32, longest: Duration) -> Duration {
        self.seed = self.seed.wrapping_add(1);
        // Jitter adds up to as much again.
        let waits =
            ExponentialBuilder::new().with_min_delay(FIRST_WAIT).with_max_delay(longest / 2).without_max_times();
        let doublings = failures.saturating_sub(1).min(MAX_DOUBLINGS);
        waits.with_jitter().with_jitter_seed(self.seed).build().nth(doublings as usize).unwrap_or(longest)
    }
}

/// How long a request may take.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    Usual,
    /// Until the API server itself gives up.
    Full,
}

impl Patience {
    /// Most tries are short, so that a dead connection costs little. Every other retry is given all the time that it
    /// needs, so that a request that is merely slow gets through.
    pub fn after(failures: u32) -> Self {
        if failures >= 2 && failures.is_multiple_of(2) { Self::Full } else { Self::Usual }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_grow_up_to_the_longest_and_differ_between_draws() {
        let (mut backoff, longest) = (Backoff::new(1), Duration::from_secs(4));
        let waits: Vec<_> = [1, 4, 30, u32::MAX].map(|failures| backoff.wait(failures, longest)).into();
        assert!(waits[0] <= 2 * FIRST_WAIT && waits[1] >= 7 * FIRST_WAIT, "{waits:?}");
        assert!(waits[2..].iter().all(|wait| (longest / 2..=longest).contains(wait)) && waits[2] != waits[3]);
        assert_eq!(Backoff::new(1).wait(1, longest), waits[0]);
    }
}
