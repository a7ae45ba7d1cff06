//! Lines up cells, and makes a table fit a narrow terminal.

use std::io::{self, Write};

use console::{Alignment, measure_text_width, pad_str, truncate_str};

use super::output;

const GAP: &str = "  ";
/// The `need` of a column that is never left out.
pub const ALWAYS: u8 = u8::MAX;

pub struct Column<Cell> {
    pub title: &'static str,
    /// Where there is too little room, the columns with the least are left out first.
    pub need: u8,
    pub cell: Cell,
}

#[derive(Clone, Copy)]
pub struct Look {
    pub has_headers: bool,
    /// Every column is printed whole, whatever the terminal's width.
    pub is_wide: bool,
}

/// Every row is measured before the first is printed.
pub struct Table {
    look: Look,
    titles: Vec<&'static str>,
    needs: Vec<u8>,
    /// Zero for a column that is left out.
    widths: Vec<usize>,
}

impl Table {
    pub fn new<Cell>(columns: &[&Column<Cell>], look: Look) -> Self {
        let (titles, needs): (Vec<_>, _) = columns.iter().map(|column| (column.title, column.need)).unzip();
        let widths = titles.iter().map(|title| if look.has_headers { title.len() } else { 1 }).collect();
        Self { look, titles, needs, widths }
    }

    pub fn measure(&mut self, cells: &[String]) {
        for (width, cell) in self.widths.iter_mut().zip(cells) {
            *width = measure_text_width(cell).max(*width);
        }
    }

    fn fit(&mut self, room: usize) {
        let total = |widths: &[usize]| widths.iter().filter(|it| **it > 0).map(|it| it + GAP.len()).sum::<usize>();
        while total(&self.widths) > room + GAP.len() {
            let shown = || (0..self.widths.len()).filter(|at| self.widths[*at] > 0);
            let spare = shown().filter(|at| self.needs[*at] != ALWAYS).min_by_key(|at| self.needs[*at]);
            match (spare, shown().max_by_key(|at| self.widths[*at])) {
                (Some(spare), _) => self.widths[spare] = 0,
                (None, Some(widest)) => self.widths[widest] -= 1,
                (None, None) => break,
            }
        }
    }

    /// Settles the widths. Without headers nobody could tell which columns are missing, so all stay.
    pub fn begin(&mut self, out: &mut dyn Write) -> io::Result<()> {
        if !self.look.has_headers {
            return Ok(());
        }
        if let Some(room) = output::width().filter(|_| !self.look.is_wide) {
            self.fit(room);
        }
        self.row(out, self.titles.iter().copied())
    }

    pub fn row<'a>(&self, out: &mut dyn Write, cells: impl Iterator<Item = &'a str>) -> io::Result<()> {
        let mut line = String::new();
        for (cell, &width) in cells.zip(&self.widths).filter(|(_, width)| **width > 0) {
            line.extend([&*pad_str(&truncate_str(cell, width, "…"), width, Alignment::Left, None), GAP]);
        }
        writeln!(out, "{}", line.trim_end())
    }

    pub fn print(mut self, out: &mut dyn Write, rows: &[Vec<String>]) -> io::Result<()> {
        for cells in rows {
            self.measure(cells);
        }
        self.begin(out)?;
        rows.iter().try_for_each(|cells| self.row(out, cells.iter().map(String::as_str)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_loses_its_least_needed_columns_before_any_cell_is_cut() {
        let columns = [("POD", ALWAYS), ("RUN", 1), ("AGE", 2)].map(|(title, need)| Column { title, need, cell: () });
        let cells = ["a-long-name", "run", "5s"];
        for (room, expected) in [(21, "a-long-name  run  5s\n"), (20, "a-long-name  5s\n"), (8, "a-long-…\n")] {
            let mut table = Table::new(&columns.each_ref(), Look { has_headers: true, is_wide: false });
            table.measure(&cells.map(String::from));
            table.fit(room);
            let mut line = Vec::new();
            table.row(&mut line, cells.into_iter()).unwrap();
            assert_eq!(String::from_utf8(line).unwrap(), expected);
        }
    }
}
