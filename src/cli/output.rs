//! What the commands' output has in common. Text from a pod is made inert here, on its way out.

use std::{
    fmt::Display,
    io::{self, Write},
    path::Path,
};

use clap::ValueEnum;
use console::Style;
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;
use tabwriter::TabWriter;

use crate::{ledger::read::Gaps, outcome::Outcome, text};

pub const UNKNOWN: &str = "-";

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[value(alias = "table")]
    Text,
    Json,
}

/// The command as the user calls it, for hints.
pub fn program() -> &'static str {
    let is_plugin = |path| Path::new(&path).file_stem().is_some_and(|name| name == "kubectl-podledger");
    if std::env::args_os().next().is_some_and(is_plugin) { "kubectl podledger" } else { "podledger" }
}

/// A line for the person, which stays out of piped output.
pub fn tell(line: &str) {
    // With standard error closed there is nobody to tell.
    let _ = writeln!(io::stderr(), "{}", text::inert(line));
}

pub fn warn_of(gaps: &Gaps) {
    if let Some(first) = &gaps.first_spoilt {
        tell(&format!(
            "warning: left out {} that cannot be read, first in {first}",
            count(gaps.spoilt_count, "record")
        ));
    }
    let partial: Vec<_> = gaps.partial().map(|series| format!("{}/{}", series.namespace, series.stem)).collect();
    if !partial.is_empty() {
        tell(&format!(
            "warning: {} partial, since some older records were pruned: {}",
            if partial.len() == 1 { "a run is" } else { "runs are" },
            some_of(&partial)
        ));
    }
}

/// JSON allows raw C1 controls and direction overrides, which a terminal would act on.
pub fn json(value: &impl Serialize) -> serde_json::Result<String> {
    let json = serde_json::to_string(value)?;
    if !json.contains(text::is_active) {
        return Ok(json);
    }
    let escape = |it: char| if text::is_active(it) { format!("\\u{:04x}", u32::from(it)) } else { it.into() };
    Ok(json.chars().map(escape).collect())
}

pub fn print_json(out: &mut dyn Write, value: &impl Serialize) -> anyhow::Result<()> {
    Ok(writeln!(out, "{}", json(value)?)?)
}

/// Colour is applied only on a terminal.
pub fn style_of(outcome: Outcome) -> Style {
    match outcome {
        Outcome::Succeeded => Style::new().green(),
        Outcome::Failed => Style::new().red().bold(),
        Outcome::Preempted => Style::new().yellow(),
        Outcome::Aborted => Style::new().magenta(),
    }
}

pub fn cell(value: Option<impl Display>) -> String {
    value.map_or_else(|| UNKNOWN.into(), |value| text::inert(&value.to_string()).into())
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The first few, and how many more there are.
pub fn some_of(names: &[String]) -> String {
    const SHOWN: usize = 3;
    match names.split_at_checked(SHOWN) {
        Some((shown, rest)) if !rest.is_empty() => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

/// The two largest units, as kubectl shows ages.
pub fn span(duration: SignedDuration) -> String {
    let seconds = duration.as_secs().max(0);
    let (large, small) = match seconds {
        ..60 => return format!("{seconds}s"),
        60..3600 => ((60, 'm'), (1, 's')),
        3600..172_800 => ((3600, 'h'), (60, 'm')),
        _ => ((86_400, 'd'), (3600, 'h')),
    };
    match (seconds / large.0, seconds % large.0 / small.0) {
        (whole, 0) => format!("{whole}{}", large.1),
        (whole, rest) => format!("{whole}{}{rest}{}", large.1, small.1),
    }
}

pub fn moment(time: Timestamp, now: Timestamp) -> String {
    let distance = span(time.duration_since(now).abs());
    if time > now { format!("{time:.0} (in {distance})") } else { format!("{time:.0} ({distance} ago)") }
}

/// A message, each line behind a bar so that none can pass for our own.
pub fn quote(out: &mut dyn Write, message: &str) -> io::Result<()> {
    message.lines().try_for_each(|line| writeln!(out, "  | {}", text::inert(line)))
}

/// A labelled line. The value is made inert.
pub fn field(out: &mut dyn Write, indent: &str, label: &str, value: &str) -> io::Result<()> {
    writeln!(out, "{indent}{label:<15}{}", text::inert(value))
}

/// Lines up the tab-separated cells that are written to it, when it is flushed. A cell that is inert holds no tab.
pub fn table(out: &mut dyn Write) -> TabWriter<&mut dyn Write> {
    TabWriter::new(out).minwidth(0).padding(2).ansi(console::colors_enabled())
}

pub fn capitalised(text: &str) -> String {
    let (first, rest) = text.split_at(text.ceil_char_boundary(1));
    first.to_uppercase() + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_show_their_two_largest_units() {
        for (seconds, shown) in
            [(-3, "0s"), (59, "59s"), (60, "1m"), (3599, "59m59s"), (90_000, "25h"), (180_000, "2d2h")]
        {
            assert_eq!(span(SignedDuration::from_secs(seconds)), shown);
        }
    }

    #[test]
    fn json_holds_nothing_that_a_terminal_acts_on_and_keeps_its_value() {
        let message = "a\x1b\u{9b}\u{202e}\x7f\né";
        let shown = json(&message).unwrap();
        assert!(!shown.contains(text::is_active));
        assert_eq!(serde_json::from_str::<String>(&shown).unwrap(), message);
    }
}
