//! A record in words.

use std::io::{self, Write};

use jiff::Timestamp;

use crate::{
    cli::output::{self, cell, field, moment, span},
    ledger::Record,
    outcome::Rule,
    pod::exit::OOM_KILLED,
};

/// As a manifest would have it: in the largest unit that it is a whole number of.
pub fn size(bytes: u64) -> String {
    let units =
        [("Ti", 1 << 40), ("Gi", 1 << 30), ("Mi", 1 << 20), ("G", 1_000_000_000), ("M", 1_000_000), ("Ki", 1 << 10)];
    let (unit, factor) =
        units.into_iter().find(|(_, factor)| bytes > 0 && bytes.is_multiple_of(*factor)).unwrap_or((" bytes", 1));
    format!("{}{unit}", bytes / factor)
}

/// Why the record has the outcome that it has.
pub fn evidence(record: &Record) -> String {
    let rule = record
        .rule
        .as_deref()
        .and_then(Rule::named)
        .map(|rule| format!("{} (rule {}).", rule.text.trim_end_matches('.'), rule.name));
    let of_container = record.container.as_ref().map(|name| format!(" of container {name}")).unwrap_or_default();
    let exit = record.exit_code.map_or_else(|| "no exit code".into(), |code| format!("exit code {code}{of_container}"));
    let restarts = record
        .restarts
        .filter(|count| *count > 0)
        .map(|it| format!(", after {}", output::count(it as usize, "restart")));
    let facts =
        format!("Phase {}, {exit}{}.", record.phase.map_or("unknown", Into::into), restarts.unwrap_or_default());
    let memory = (record.reason == OOM_KILLED).then(|| match record.oom_limit {
        Some(limit) => format!("The kernel killed a process for lack of memory, at a limit of {}.", size(limit)),
        None => "The kernel killed a process for lack of memory.".into(),
    });
    [rule, memory, Some(facts)].into_iter().flatten().collect::<Vec<_>>().join(" ")
}

pub fn print(
    out: &mut dyn Write,
    record: &Record,
    evidence: Option<&str>,
    is_recorded: bool,
    now: Timestamp,
) -> io::Result<()> {
    let outcome = output::style_of(record.outcome).apply_to(record.outcome);
    writeln!(out, "{:<15}{outcome}, {}", "Outcome", cell(Some(&record.reason)))?;
    let join = |parts: &[Option<String>]| {
        Some(parts.iter().flatten().cloned().collect::<Vec<_>>().join(", ")).filter(|text| !text.is_empty())
    };
    let run = [
        record.run.clone(),
        record.step.as_ref().map(|step| format!("step {step}")),
        record.index.map(|index| format!("index {index}")),
        record.attempt.map(|attempt| format!("attempt {attempt}")),
    ];
    let node = [
        record.node.clone(),
        record.instance_type.clone(),
        record.zone.clone(),
        record.spot.map(|spot| if spot { "spot" } else { "not spot" }.into()),
    ];
    let asked = [
        record.cpu.map(|cpu| format!("{} CPU", cpu.count())),
        record.gpu.map(|gpu| format!("{gpu} GPU")),
        record.memory_request.map(|bytes| format!("{} of memory", size(bytes))),
        record.memory_limit.map(|bytes| format!("a memory limit of {}", size(bytes))),
    ];
    let ended = [Some(moment(record.ended_at(), now)), record.duration().map(|time| format!("after {}", span(time)))];
    let recorded = if is_recorded { moment(record.recorded_at, now) } else { "no record is stored".into() };
    let fields = [
        ("Evidence", evidence.map(Into::into)),
        ("Run", join(&run)),
        ("Node", join(&node)),
        ("Image", record.image.clone()),
        ("Asked for", join(&asked)),
        ("Ended", join(&ended)),
        ("Recorded", Some(recorded)),
    ];
    for (label, value) in fields {
        value.iter().try_for_each(|value| field(out, "", label, value))?;
    }
    record.message.iter().try_for_each(|message| writeln!(out, "Message").and_then(|()| output::quote(out, message)))
}
