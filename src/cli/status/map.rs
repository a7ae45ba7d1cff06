//! Draws a step's indexes. Each state has its own character, so the map needs no colour.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use console::Style;

use super::summary::State;
use crate::{cli::output::style_of, outcome::Outcome};

const CELLS_PER_GROUP: u64 = 10;
const CELLS_PER_ROW: u64 = 50;
const MAX_ROWS: u64 = 20;
/// A cell that stands for several indexes shows the first of these that it has.
const MARKS: [(State, char, &str); 6] = [
    (State::Ended(Outcome::Failed), 'F', "failed"),
    (State::Ended(Outcome::Preempted), 'P', "preempted"),
    (State::Ended(Outcome::Aborted), 'A', "aborted"),
    (State::Running, 'r', "running"),
    (State::Held, 'h', "held"),
    (State::Ended(Outcome::Succeeded), '.', "succeeded"),
];

fn mark(rank: usize) -> String {
    let (state, mark, _) = MARKS[rank];
    let style = if let State::Ended(outcome) = state { style_of(outcome) } else { Style::new().cyan() };
    style.apply_to(mark).to_string()
}

pub fn draw(out: &mut dyn Write, states: &BTreeMap<u32, State>) -> io::Result<()> {
    let Some(last) = states.keys().last().copied().map(u64::from) else { return Ok(()) };
    let round_sizes = (0..10).flat_map(|power| [1, 2, 5].map(|digit| digit * 10_u64.pow(power)));
    let per_cell = round_sizes.filter(|size| last / size < CELLS_PER_ROW * MAX_ROWS).min().unwrap_or(u64::MAX);
    let mut cells = BTreeMap::<u64, usize>::new();
    for (index, state) in states {
        let rank = MARKS.iter().position(|(marked, ..)| marked == state).unwrap_or_default();
        cells.entry(u64::from(*index) / per_cell).and_modify(|worst| *worst = rank.min(*worst)).or_insert(rank);
    }
    let cell_count = last / per_cell + 1;
    for first in (0..cell_count.div_ceil(CELLS_PER_ROW)).map(|row| row * CELLS_PER_ROW) {
        write!(out, "  {:>10} ", first * per_cell)?;
        for cell in first..cell_count.min(first + CELLS_PER_ROW) {
            let gap = if cell % CELLS_PER_GROUP == 0 { " " } else { "" };
            write!(out, "{gap}{}", cells.get(&cell).map_or_else(|| "_".into(), |rank| mark(*rank)))?;
        }
        writeln!(out)?;
    }
    let used = (0..MARKS.len()).rev().filter(|rank| cells.values().any(|shown| shown == rank));
    let gaps = (cells.len() as u64 != cell_count).then(|| "_ no pod".to_owned());
    let legend: Vec<_> = used.map(|rank| format!("{} {}", mark(rank), MARKS[rank].2)).chain(gaps).collect();
    writeln!(out, "  {}", legend.join("  "))?;
    if per_cell > 1 {
        writeln!(out, "  Each mark is the worst of {per_cell} indexes.")?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_indexes_fits_a_screen_and_one_failure_still_shows() {
        for last in [1, 999, 4999, u32::MAX] {
            let mut states: BTreeMap<_, _> =
                (0..last.min(5000)).map(|index| (index, State::Ended(Outcome::Succeeded))).collect();
            states.insert(last, State::Ended(Outcome::Failed));
            let mut drawn = Vec::new();
            draw(&mut drawn, &states).unwrap();
            let drawn = console::strip_ansi_codes(str::from_utf8(&drawn).unwrap());
            assert!(drawn.lines().count() <= 22 && drawn.lines().all(|line| line.len() <= 80), "{drawn}");
            assert_eq!(drawn.matches('F').count(), 2, "one in the map and one in the legend: {drawn}");
        }
    }
}
