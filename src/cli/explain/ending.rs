//! A record in words.

use std::io::{self, Write};

use jiff::Timestamp;

use crate::{
    cli::output::{self, capitalised, cell, field, moment, span},
    engine::Engines,
    ledger::Record,
    outcome::{Outcome, reason},
    pod::status::OOM_KILLED,
};

/// Why the record has the outcome that it has.
pub fn evidence(record: &Record, engines: &Engines) -> String {
    let saver = engines.profile_of(record.engine).controller_in_short;
    let cause = match (record.outcome, record.reason.as_str()) {
        (Outcome::Succeeded, _) => "Its work ended by itself before anyone asked the pod to go".into(),
        (Outcome::Failed, reason::TASK_ERROR) => {
            format!("{} saved the attempt as failed, as it does when a task raises an exception", capitalised(saver))
        }
        (Outcome::Failed, OOM_KILLED) => "The kernel killed one of its processes for lack of memory".into(),
        (Outcome::Failed, reason::STORAGE_LIMIT) => "The kubelet evicted it for exceeding its own storage limit".into(),
        (Outcome::Failed, "DeadlineExceeded") => "It ran past its activeDeadlineSeconds".into(),
        (Outcome::Failed, _) => "Its work failed by itself before anyone asked the pod to go".into(),
        (Outcome::Preempted, reason::NODE_LOST) => {
            "Its node was gone or unreachable, and no kubelet reported an exit".into()
        }
        (Outcome::Preempted, reason::NODE_REMOVAL) => "It was deleted while its node was being removed".into(),
        (Outcome::Preempted, reason) => {
            format!("Kubernetes marked it as disrupted ({reason}) before its work had ended")
        }
        (Outcome::Aborted, reason::DELETED) => "Someone deleted it before its work had ended".into(),
        (Outcome::Aborted, reason) => format!("Someone deleted it while it could not run ({reason})"),
    };
    let exit = record.exit_code.map_or_else(|| "no exit code".into(), |code| format!("exit code {code}"));
    format!("{cause}. Phase {}, {exit}.", record.phase.map_or("unknown", Into::into))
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
        record.spot.map(|spot| if spot { "spot" } else { "not spot" }.into()),
    ];
    let ended = [Some(moment(record.ended_at(), now)), record.duration().map(|time| format!("after {}", span(time)))];
    let recorded = if is_recorded { moment(record.recorded_at, now) } else { "not in the ledger".into() };
    let fields = [
        ("Evidence", evidence.map(Into::into)),
        ("Run", join(&run)),
        ("Node", join(&node)),
        ("Ended", join(&ended)),
        ("Recorded", Some(recorded)),
    ];
    for (label, value) in fields {
        value.iter().try_for_each(|value| field(out, "", label, value))?;
    }
    record.message.iter().try_for_each(|message| writeln!(out, "Message").and_then(|()| output::quote(out, message)))
}
