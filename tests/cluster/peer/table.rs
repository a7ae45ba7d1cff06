//! The table of faults in docs/flyte.md: one row for each fault, one column for each setup.

use super::Setup;

/// What each fault came to under one setup.
pub type Column = Vec<(String, &'static str)>;

/// Prints every cell, and then compares them all.
pub fn check(expected: &[(impl AsRef<str>, [&str; 4])], measure: impl Fn(Setup) -> Column) {
    let columns = Setup::ALL.map(measure);
    let mut wrong = Vec::new();
    for (row, (fault, _)) in columns[0].iter().enumerate() {
        let cells = columns.each_ref().map(|column| column[row].1);
        println!("| {fault} | {} |", cells.join(" | "));
        if !expected.iter().any(|(name, right)| name.as_ref() == fault && *right == cells) {
            wrong.push(fault);
        }
    }
    assert!(wrong.is_empty() && columns[0].len() == expected.len(), "these rows have changed: {wrong:?}");
}
