//! A run's summary as text, for 80 columns or a narrower terminal.

use std::io::{self, Write};

use console::style;
use jiff::{SignedDuration, Timestamp};

use super::{
    map,
    step::{OomKills, Step, Tally},
    summary::{Brief, Summary},
};
use crate::{
    cli::{
        explain::size,
        output::{self, LABEL_WIDTH, cell, count, field, moment, paragraph, span, styled_result},
    },
    engine::RunState,
    ledger::Record,
    outcome::Outcome,
    runs::{Counts, State},
};

const WIDTH: usize = 80;
const INDENT: &str = "  ";
const MAX_LINES_PER_FIELD: usize = 4;
const MAX_LISTED: usize = 3;
/// A subtask that took less than this many times the median is no straggler.
const SLOW: f64 = 1.5;

fn width() -> usize {
    output::width().map_or(WIDTH, |width| width.min(WIDTH))
}

fn time(seconds: i64) -> String {
    span(SignedDuration::from_secs(seconds))
}

pub fn summary(out: &mut dyn Write, summary: &Summary, now: Timestamp) -> io::Result<()> {
    overlooked(out, &summary.overlooked)?;
    head(out, summary, now)?;
    match (summary.result, summary.ending_failure, summary.standing) {
        (_, Some(record), _) => failure(out, "Ended by", record, summary.error, now)?,
        (Some(RunState::Succeeded), ..) | (.., None) => {}
        (.., Some(record)) if summary.first_standing_failure.is_none() => {
            failure(out, "First failure", record, None, now)?;
        }
        (.., Some(record)) => failure(out, "First failure that no retry fixed", record, None, now)?,
    }
    summary.steps.iter().try_for_each(|it| step(out, it))?;
    if summary.steps.is_empty() {
        writeln!(out, "\nIt has no records or live pods.")?;
    }
    others(out, &summary.other_runs, now)
}

fn details(record: &Record) -> String {
    let known = |(label, value): (&str, Option<i64>)| value.map(|it| format!(", {label} {it}")).unwrap_or_default();
    let numbers = [
        ("exit code", record.exit_code.map(i64::from)),
        ("index", record.index.map(i64::from)),
        ("attempt", record.attempt.map(i64::from)),
    ];
    let outcome = output::style_of(record.outcome).apply_to(record.outcome);
    format!("{outcome}, {}{}", cell(Some(&record.reason)), numbers.map(known).concat())
}

fn overlooked(out: &mut dyn Write, records: &[&Record]) -> io::Result<()> {
    if records.is_empty() {
        return Ok(());
    }
    let (title, subtasks) = (style("Warning").yellow().bold(), count(records.len(), "subtask"));
    paragraph(out, "", "", &format!("{title}: the run succeeded, but the last attempt of {subtasks} did not."))?;
    for record in records.iter().take(MAX_LISTED) {
        paragraph(out, INDENT, "    ", &format!("{}: {}", cell(Some(&record.pod)), details(record)))?;
    }
    if records.len() > MAX_LISTED {
        writeln!(out, "{INDENT}and {} more", records.len() - MAX_LISTED)?;
    }
    writeln!(out)
}

fn head(out: &mut dyn Write, summary: &Summary, now: Timestamp) -> io::Result<()> {
    let workflow = summary.workflow.map(|name| format!(" of {}", cell(Some(name)))).unwrap_or_default();
    let result = summary.result.map(styled_result).or(summary.awaits_owner.then(|| "no result recorded".into()));
    let result = result.map(|result| format!(": {result}")).unwrap_or_default();
    let (run, namespace) = (style(cell(summary.run)).bold(), summary.namespace);
    paragraph(out, "", INDENT, &format!("Run {run}{workflow} in {namespace}{result}"))?;
    output::quote(out, summary.error.unwrap_or_default())?;
    summary.started_at.iter().try_for_each(|start| field(out, INDENT, "Started", &moment(*start, now)))?;
    let Some(seconds) = summary.duration_seconds else { return Ok(()) };
    let so_far = if summary.result == Some(RunState::Running) { " so far" } else { "" };
    let previous = summary.previous_run.as_ref().and_then(|it| {
        let result = it.result.filter(|it| *it != RunState::Succeeded).map(|it| format!(" ({it})")).unwrap_or_default();
        Some(format!("; the previous run, {}, took {}{result}", it.run.as_ref()?, time(it.duration_seconds?)))
    });
    field(out, INDENT, "Duration", &format!("{}{so_far}{}", time(seconds), previous.unwrap_or_default()))
}

/// A message that `error` has shown in full is not shown again.
fn failure(out: &mut dyn Write, title: &str, record: &Record, error: Option<&str>, now: Timestamp) -> io::Result<()> {
    writeln!(out)?;
    paragraph(out, "", INDENT, &format!("{}: {}", style(title).bold(), cell(Some(&record.pod))))?;
    paragraph(out, INDENT, INDENT, &details(record))?;
    let node = record.node.as_ref().map(|node| format!(" on {}", cell(Some(node)))).unwrap_or_default();
    paragraph(out, INDENT, INDENT, &format!("at {}{node}", moment(record.ended_at(), now)))?;
    output::quote(out, record.message.as_deref().filter(|message| Some(*message) != error).unwrap_or_default())
}

fn others(out: &mut dyn Write, runs: &[Brief], now: Timestamp) -> io::Result<()> {
    if runs.is_empty() {
        return Ok(());
    }
    writeln!(out)?;
    paragraph(out, "", "", &format!("{} had this name. To see one, add:", count(runs.len(), "other run")))?;
    for run in runs.iter().take(MAX_LISTED) {
        let start = run.started_at.map(|start| format!("started {}", moment(start, now)));
        let about: Vec<_> = run.result.map(styled_result).into_iter().chain(start).collect();
        paragraph(out, INDENT, "    ", &format!("--uid {}  {}", run.short_uid, about.join(", ")))?;
    }
    if runs.len() > MAX_LISTED {
        paragraph(out, INDENT, INDENT, &format!("and {} more: use -o json to see all", runs.len() - MAX_LISTED))?;
    }
    Ok(())
}

/// Items that wrap under their label. Nothing is printed for none.
fn list(out: &mut dyn Write, label: &str, items: impl IntoIterator<Item = String>, separator: &str) -> io::Result<()> {
    // One column is kept for the comma.
    let room = width() - INDENT.len() - LABEL_WIDTH - 1;
    let mut lines: Vec<String> = Vec::new();
    for item in items {
        match lines.last_mut() {
            Some(line) if line.len() + separator.len() + item.len() <= room => line.extend([separator, &item]),
            Some(line) => {
                line.push(',');
                lines.push(item);
            }
            None => lines.push(item),
        }
    }
    if lines.len() > MAX_LINES_PER_FIELD {
        lines.truncate(MAX_LINES_PER_FIELD - 1);
        lines.push("and more: use -o json to see all".into());
    }
    lines
        .iter()
        .enumerate()
        .try_for_each(|(number, line)| field(out, INDENT, if number == 0 { label } else { "" }, line))
}

/// Those that are not zero, such as `2 failed`.
pub fn counts(Counts { ended, running, held }: &Counts) -> Vec<String> {
    let counts = [
        (ended.succeeded, "succeeded"),
        (ended.failed, "failed"),
        (ended.preempted, "preempted"),
        (ended.aborted, "aborted"),
        (*running, "running"),
        (*held, "held"),
    ];
    counts.iter().filter(|(number, _)| *number > 0).map(|(number, state)| format!("{number} {state}")).collect()
}

fn step(out: &mut dyn Write, step: &Step) -> io::Result<()> {
    let title = step.name.as_ref().map_or_else(|| "All".into(), |name| format!("Step {}", cell(Some(name))));
    let task = step.task.as_ref().filter(|_| step.task != step.name).map(|task| format!(" ({})", cell(Some(task))));
    let title = format!("{}{}", style(title).bold(), task.unwrap_or_default());
    writeln!(out)?;
    if step.pods == 1 && step.counts.ended.succeeded == 1 {
        let took = step.median_seconds.map(|seconds| format!(" in {}", time(seconds))).unwrap_or_default();
        return paragraph(out, "", INDENT, &format!("{title}: 1 succeeded{took}"));
    }
    paragraph(out, "", INDENT, &format!("{title}: {} in {}", count(step.total, "subtask"), count(step.pods, "pod")))?;
    list(out, "Latest", counts(&step.counts), ", ")?;
    let lists = [
        (Outcome::Failed, &step.failed_indexes),
        (Outcome::Preempted, &step.preempted_indexes),
        (Outcome::Aborted, &step.aborted_indexes),
    ];
    for (outcome, ranges) in lists {
        list(out, outcome.into(), ranges.split_terminator(',').map(Into::into), ",")?;
        let pods: Vec<_> = step.unsuccessful_pods.iter().filter(|it| it.0 == outcome).map(|it| it.1.clone()).collect();
        if step.total > 1 && !pods.is_empty() {
            field(out, INDENT, outcome.into(), &output::some_of(&pods))?;
        }
    }
    let tallies =
        |tallies: &[Tally]| tallies.iter().map(|Tally { name, pods }| format!("{name} ({pods})")).collect::<Vec<_>>();
    list(out, "Causes", tallies(&step.causes), ", ")?;
    let oom_kills = step.oom_kills.iter().map(|OomKills { limit, pods }| match limit {
        Some(bytes) => format!("{pods} at a limit of {}", size(*bytes)),
        None => format!("{pods} with no limit known"),
    });
    list(out, "OOM kills", oom_kills, ", ")?;
    list(out, "Lost on nodes", tallies(&step.lost_by_node), ", ")?;
    list(out, "Lost on types", tallies(&step.lost_by_instance_type), ", ")?;
    times(out, step)?;
    if step.states.len() > 1 && step.states.values().any(|state| *state != State::SUCCEEDED) {
        writeln!(out)?;
        map::draw(out, &step.states, width())?;
    }
    Ok(())
}

fn times(out: &mut dyn Write, step: &Step) -> io::Result<()> {
    if step.lost_seconds > 0 {
        field(out, INDENT, "Time lost", &format!("{} to preemption", time(step.lost_seconds.cast_signed())))?;
    }
    let Some(median) = step.median_seconds else { return Ok(()) };
    field(out, INDENT, if step.total == 1 { "Time" } else { "Median time" }, &time(median))?;
    let slowest = step.slowest.iter().filter_map(|slow| {
        let (name, ratio) = (
            slow.index.map_or_else(|| slow.pod.clone(), |index| format!("#{index}")),
            slow.seconds as f64 / median.max(1) as f64,
        );
        (ratio >= SLOW).then(|| format!("{name} {} ({ratio:.1}x)", time(slow.seconds)))
    });
    list(out, "Slowest", slowest, ", ")
}
