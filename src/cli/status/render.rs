//! A run's summary as text for 80 columns.

use std::io::{self, Write};

use console::style;
use jiff::{SignedDuration, Timestamp};

use super::{
    map,
    summary::{Step, Summary, Tally},
};
use crate::{
    cli::output::{self, cell, count, field, moment, span},
    ledger::Record,
};

const VALUE_WIDTH: usize = 62;
const MAX_LINES_PER_FIELD: usize = 4;

pub fn summary(out: &mut dyn Write, summary: &Summary, now: Timestamp) -> io::Result<()> {
    let failures = [
        ("First failure", &summary.first_failure),
        ("First failure that no retry cured", &summary.first_standing_failure),
    ];
    for (title, record) in failures.iter().filter_map(|(title, record)| Some((title, record.as_ref()?))) {
        failure(out, title, record, now)?;
    }
    let workflow = summary.workflow.as_ref().map(|name| format!(" of {}", cell(Some(name)))).unwrap_or_default();
    writeln!(out, "Run {}{workflow} in {}", style(cell(summary.run.as_ref())).bold(), summary.namespace)?;
    summary.steps.iter().try_for_each(|it| step(out, it))
}

fn failure(out: &mut dyn Write, title: &str, record: &Record, now: Timestamp) -> io::Result<()> {
    writeln!(out, "{}: {}", style(title).bold(), cell(Some(&record.pod)))?;
    let known = |label: &str, value: Option<i64>| value.map(|value| format!(", {label} {value}")).unwrap_or_default();
    let details = [
        ("exit code", record.exit_code.map(i64::from)),
        ("index", record.index.map(i64::from)),
        ("attempt", record.attempt.map(i64::from)),
    ];
    let details = details.map(|(label, value)| known(label, value)).concat();
    writeln!(
        out,
        "  {}, {}{details}",
        output::style_of(record.outcome).apply_to(record.outcome),
        cell(Some(&record.reason))
    )?;
    let node = record.node.as_ref().map(|node| format!(" on {}", cell(Some(node)))).unwrap_or_default();
    writeln!(out, "  at {}{node}", moment(record.ended_at(), now))?;
    output::quote(out, record.message.as_deref().unwrap_or_default())?;
    writeln!(out)
}

/// Items that wrap under their label. Nothing is printed for none.
fn list(out: &mut dyn Write, label: &str, items: impl IntoIterator<Item = String>, separator: &str) -> io::Result<()> {
    let mut lines: Vec<String> = Vec::new();
    for item in items {
        match lines.last_mut() {
            Some(line) if line.len() + separator.len() + item.len() <= VALUE_WIDTH => line.extend([separator, &item]),
            Some(line) => {
                line.push(',');
                lines.push(item);
            }
            None => lines.push(item),
        }
    }
    if lines.len() > MAX_LINES_PER_FIELD {
        lines.truncate(MAX_LINES_PER_FIELD - 1);
        lines.push("and more, which -o json shows".into());
    }
    lines.iter().enumerate().try_for_each(|(number, line)| field(out, "  ", if number == 0 { label } else { "" }, line))
}

fn step(out: &mut dyn Write, step: &Step) -> io::Result<()> {
    let title = step.name.as_ref().map_or_else(|| "All".into(), |name| format!("Step {}", cell(Some(name))));
    let task = step.task.as_ref().map(|task| format!(" ({})", cell(Some(task)))).unwrap_or_default();
    writeln!(out, "\n{}{task}: {} in {}", style(title).bold(), count(step.total, "subtask"), count(step.pods, "pod"))?;
    let (it, live) = (&step.counts.ended, &step.counts);
    let counts = [
        (it.succeeded, "succeeded"),
        (it.failed, "failed"),
        (it.preempted, "preempted"),
        (it.aborted, "aborted"),
        (live.running, "running"),
        (live.held, "held"),
    ];
    list(
        out,
        "Latest",
        counts.iter().filter(|(number, _)| *number > 0).map(|(number, state)| format!("{number} {state}")),
        ", ",
    )?;
    for (label, ranges) in
        [("Failed", &step.failed_indexes), ("Preempted", &step.preempted_indexes), ("Aborted", &step.aborted_indexes)]
    {
        list(out, label, ranges.split_terminator(',').map(Into::into), ",")?;
    }
    for (label, tallies) in [
        ("Causes", &step.causes),
        ("Lost on nodes", &step.lost_by_node),
        ("Lost on types", &step.lost_by_instance_type),
    ] {
        list(out, label, tallies.iter().map(|Tally { name, pods }| format!("{name} ({pods})")), ", ")?;
    }
    let time = |seconds: i64| span(SignedDuration::from_secs(seconds));
    if step.lost_seconds > 0 {
        field(out, "  ", "Time lost", &format!("{} to preemption", time(step.lost_seconds.cast_signed())))?;
    }
    if let Some(median) = step.median_seconds {
        field(out, "  ", "Median time", &time(median))?;
        let slowest = step.slowest.iter().map(|slow| {
            let name = slow.index.map_or_else(|| slow.pod.clone(), |index| format!("#{index}"));
            format!("{name} {} ({:.1}x)", time(slow.seconds), slow.seconds as f64 / median.max(1) as f64)
        });
        list(out, "Slowest", slowest, ", ")?;
    }
    if step.states.len() > 1 {
        writeln!(out)?;
        map::draw(out, &step.states)?;
    }
    Ok(())
}
