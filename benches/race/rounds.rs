//! A machine's speed drifts, so rivals take turns, and each figure is the median of its rounds.

use std::fmt;

/// `BENCH_ROUNDS`, or three.
pub fn count() -> usize {
    std::env::var("BENCH_ROUNDS").map_or(3, |rounds| rounds.trim().parse().unwrap())
}

/// Measures each rival once in every round, and returns each one's results.
pub fn in_turns<Rival, T, const N: usize>(rivals: &[Rival; N], mut measure: impl FnMut(&Rival) -> T) -> [Vec<T>; N] {
    let mut results = [(); N].map(|()| Vec::new());
    for _ in 0..count() {
        results.iter_mut().zip(rivals).for_each(|(results, rival)| results.push(measure(rival)));
    }
    results
}

/// It is shown with its least and greatest round.
pub struct Median(Vec<f64>);

impl Median {
    pub fn of(rounds: impl IntoIterator<Item = f64>) -> Self {
        let mut rounds: Vec<_> = rounds.into_iter().collect();
        rounds.sort_by(f64::total_cmp);
        Self(rounds)
    }

    /// Of the ratios within each round, which drift touches least.
    pub fn of_ratios(above: &[f64], below: &[f64]) -> Self {
        Self::of(above.iter().zip(below).map(|(above, below)| above / below))
    }
}

impl fmt::Display for Median {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (rounds, digits) = (&self.0, out.precision().unwrap_or(2));
        let [least, median, greatest] = [0, rounds.len() / 2, rounds.len() - 1].map(|at| rounds[at]);
        write!(out, "{median:.digits$} ({least:.digits$} to {greatest:.digits$})")
    }
}
