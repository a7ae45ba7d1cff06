//! What the commands' output has in common. Text from a pod is made inert here, on its way out.

use std::{
    fmt::Display,
    io::{self, Write},
    path::Path,
};

use clap::ValueEnum;
use console::{Style, Term, measure_text_width};
use jiff::{SignedDuration, Timestamp, tz::TimeZone};
use serde::Serialize;

use super::{progress, yaml};
use crate::{engine::RunState, ledger::read::Reading, outcome::Outcome, text};

pub const UNKNOWN: &str = "-";
pub const LABEL_WIDTH: usize = 15;
/// Below this, nothing would be left to read.
const NARROWEST: usize = 30;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[value(alias = "table")]
    Text,
    Json,
    Yaml,
}

impl Format {
    /// Prints a value for programs, or has `as_text` print it for people.
    pub fn print(
        self,
        out: &mut dyn Write,
        value: &impl Serialize,
        as_text: impl FnOnce(&mut dyn Write) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        match self {
            Self::Text => as_text(out),
            Self::Json => print_json(out, value),
            Self::Yaml => Ok(out.write_all(yaml::to_string(value)?.as_bytes())?),
        }
    }
}

/// The formats of a command that lists things.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum ListFormat {
    #[value(alias = "text")]
    Table,
    Wide,
    Json,
    Yaml,
    Name,
}

impl From<ListFormat> for Format {
    fn from(format: ListFormat) -> Self {
        match format {
            ListFormat::Table | ListFormat::Wide | ListFormat::Name => Self::Text,
            ListFormat::Json => Self::Json,
            ListFormat::Yaml => Self::Yaml,
        }
    }
}

/// The columns that output has to fit in. A pipe has no limit, unless its reader sets `COLUMNS` as `watch` does.
pub fn width() -> Option<usize> {
    let set = std::env::var("COLUMNS").ok().and_then(|columns| columns.trim().parse().ok()).filter(|it| *it > 0);
    set.or_else(|| Term::stdout().size_checked().map(|(_, columns)| columns.into())).map(|it: usize| it.max(NARROWEST))
}

/// The command as the user calls it, for hints.
pub fn program() -> &'static str {
    let is_plugin = |path| Path::new(&path).file_stem().is_some_and(|name| name == "kubectl-podledger");
    if std::env::args_os().next().is_some_and(is_plugin) { "kubectl podledger" } else { "podledger" }
}

/// A line for the person, which stays out of piped output.
pub fn tell(line: &str) {
    // With standard error closed there is nobody to tell.
    let _ = progress::aside(|| writeln!(io::stderr(), "{}", text::inert(line)));
}

pub fn warn_of(reading: &Reading) {
    if let Some(first) = &reading.first_spoilt {
        tell(&format!(
            "warning: left out {} that cannot be read; the first is in {first}",
            count(reading.spoilt_count, "record")
        ));
    }
    let partial: Vec<_> = reading.partial().map(|series| format!("{}/{}", series.namespace, series.stem)).collect();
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

pub fn styled_result(result: RunState) -> String {
    let style = match result {
        RunState::Running => Style::new().cyan(),
        RunState::Succeeded => style_of(Outcome::Succeeded),
        RunState::Failed => style_of(Outcome::Failed),
        RunState::Aborted => style_of(Outcome::Aborted),
    };
    style.apply_to(result).to_string()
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
    let local = local_time(time);
    if time > now { format!("{local} (in {distance})") } else { format!("{local} ({distance} ago)") }
}

/// Breaks a line at spaces to fit `room` columns, and within a word only where that word would not fit by itself.
fn wrapped(line: &str, room: usize) -> Vec<String> {
    let (mut lines, mut current) = (Vec::new(), String::new());
    for word in line.split_inclusive(' ') {
        let fits = |start: &str, more: &str| measure_text_width(start) + measure_text_width(more.trim_end()) <= room;
        if !current.trim().is_empty() && !fits(&current, word) {
            lines.push(std::mem::take(&mut current).trim_end().to_owned());
        }
        if fits(&current, word) {
            current.push_str(word);
            continue;
        }
        for character in console::strip_ansi_codes(word).chars() {
            if character != ' ' && !fits(&current, character.encode_utf8(&mut [0; 4])) {
                lines.push(std::mem::take(&mut current));
            }
            current.push(character);
        }
    }
    lines.push(current);
    lines
}

/// Prints `lead` and then text that is already inert. What does not fit goes on in lines that start with `hang`.
pub fn paragraph(out: &mut dyn Write, lead: &str, hang: &str, text: &str) -> io::Result<()> {
    let Some(width) = width() else { return writeln!(out, "{lead}{text}") };
    let lines = wrapped(text, width.saturating_sub(measure_text_width(lead)).max(1));
    lines.iter().enumerate().try_for_each(|(at, line)| writeln!(out, "{}{line}", if at == 0 { lead } else { hang }))
}

/// As the user's clock shows it. Output for programs stays in UTC.
pub fn local_time(time: Timestamp) -> String {
    let zone = TimeZone::try_system().unwrap_or(TimeZone::UTC);
    time.to_zoned(zone).strftime("%F %T %Z").to_string()
}

/// A message, each line behind a bar so that none can pass for our own.
pub fn quote(out: &mut dyn Write, message: &str) -> io::Result<()> {
    message.lines().try_for_each(|line| paragraph(out, "  | ", "  | ", &text::inert(line)))
}

/// A labelled line. The value is made inert.
pub fn field(out: &mut dyn Write, indent: &str, label: &str, value: &str) -> io::Result<()> {
    let [lead, hang] = [label, ""].map(|label| format!("{indent}{label:<LABEL_WIDTH$}"));
    paragraph(out, &lead, &hang, &text::inert(value))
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
    fn lines_break_at_spaces_and_long_words_break_anywhere() {
        assert_eq!(wrapped("  one two three", 9), ["  one two", "three"]);
        assert_eq!(wrapped("a 日本語日本語 b", 6), ["a", "日本語", "日本語", "b"]);
        assert_eq!(wrapped("", 6), [""]);
    }

    #[test]
    fn json_holds_nothing_that_a_terminal_acts_on_and_keeps_its_value() {
        let message = "a\x1b\u{9b}\u{202e}\x7f\né";
        let shown = json(&message).unwrap();
        assert!(!shown.contains(text::is_active));
        assert_eq!(serde_json::from_str::<String>(&shown).unwrap(), message);
    }
}
