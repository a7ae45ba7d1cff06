//! Draws a step's indexes. Each state has its own character, so the map needs no colour.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use console::Style;

use crate::{
    cli::output::{paragraph, style_of},
    outcome::Outcome,
    runs::State,
};

const CELLS_PER_GROUP: u64 = 10;
const MAX_GROUPS_PER_ROW: u64 = 5;
/// The row's first index, with the space around it.
const MARGIN: u64 = 13;
/// A map of more rows than this leaves out those in which all succeeded.
const ROWS_SHOWN_WHOLE: u64 = 4;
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

pub fn draw(out: &mut dyn Write, states: &BTreeMap<u32, State>, width: usize) -> io::Result<()> {
    let groups = (width as u64).saturating_sub(MARGIN) / (CELLS_PER_GROUP + 1);
    let per_row = groups.clamp(1, MAX_GROUPS_PER_ROW) * CELLS_PER_GROUP;
    let Some(last) = states.keys().last().copied().map(u64::from) else { return Ok(()) };
    let round_sizes = (0..10).flat_map(|power| [1, 2, 5].map(|digit| digit * 10_u64.pow(power)));
    let per_cell = round_sizes.filter(|size| last / size < per_row * MAX_ROWS).min().unwrap_or(u64::MAX);
    let mut cells = BTreeMap::<u64, usize>::new();
    for (index, state) in states {
        let rank = MARKS.iter().position(|(marked, ..)| marked == state).unwrap_or_default();
        cells.entry(u64::from(*index) / per_cell).and_modify(|worst| *worst = rank.min(*worst)).or_insert(rank);
    }
    let cell_count = last / per_cell + 1;
    let row_count = cell_count.div_ceil(per_row);
    let is_telling = |first: &u64| {
        row_count <= ROWS_SHOWN_WHOLE
            || cells.range(*first..first + per_row).any(|(_, rank)| MARKS[*rank].0 != State::SUCCEEDED)
    };
    let rows: Vec<_> = (0..row_count).map(|row| row * per_row).filter(is_telling).collect();
    for &first in &rows {
        write!(out, "  {:>10} ", first * per_cell)?;
        for cell in first..cell_count.min(first + per_row) {
            let gap = if cell % CELLS_PER_GROUP == 0 { " " } else { "" };
            write!(out, "{gap}{}", cells.get(&cell).map_or_else(|| "_".into(), |rank| mark(*rank)))?;
        }
        writeln!(out)?;
    }
    let used = (0..MARKS.len()).rev().filter(|rank| cells.values().any(|shown| shown == rank));
    let gaps = (cells.len() as u64 != cell_count).then(|| "_ no pod".to_owned());
    let legend: Vec<_> = used.map(|rank| format!("{} {}", mark(rank), MARKS[rank].2)).chain(gaps).collect();
    paragraph(out, "  ", "  ", &legend.join("  "))?;
    if per_cell > 1 {
        paragraph(out, "  ", "  ", &format!("Each mark shows the worst outcome among {per_cell} indexes."))?;
    }
    if rows.len() as u64 != row_count {
        paragraph(out, "  ", "  ", "Rows with only successes are left out.")?;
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
            draw(&mut drawn, &states, 80).unwrap();
            let drawn = console::strip_ansi_codes(str::from_utf8(&drawn).unwrap());
            assert!(drawn.lines().count() <= 4 && drawn.lines().all(|line| line.len() <= 80), "{drawn}");
            assert_eq!(drawn.matches('F').count(), 2, "one in the map and one in the legend: {drawn}");
        }
    }
}
