//! `-o indexes`. A program runs these again, so a list that could be wrong is an error and prints nothing.

use std::{collections::BTreeSet, io::Write};

use anyhow::{Result, bail};

use crate::{
    cli::{
        filter::is_among,
        lookup::Found,
        output::{self, cell, some_of},
    },
    engine::RunState,
    ledger::Record,
};

fn steps_of<'a>(records: impl Iterator<Item = &'a Record>) -> Vec<String> {
    records.map(|record| record.step.as_ref()).collect::<BTreeSet<_>>().into_iter().map(cell).collect()
}

pub fn print(out: &mut dyn Write, found: &Found, chosen: &[&Record], wanted_steps: &[String]) -> Result<()> {
    let run = cell(found.run.name.as_ref());
    if found.is_partial() {
        bail!(
            "Run {run} is partial: some older records were pruned, so indexes may be missing. -o wide shows what is left."
        );
    }
    if let Some(first) = &found.reading.first_spoilt {
        bail!("Run {run} has records that cannot be read, so indexes may be missing. The first is in {first}");
    }
    let all = || found.run.attempts.iter().map(|it| &it.detail);
    let has_step = |step: &&String| all().any(|it| is_among(std::slice::from_ref(*step), it.step.as_deref()));
    if let Some(step) = wanted_steps.iter().find(|step| !has_step(step)) {
        bail!("Run {run} has no step {step}. Its steps are {}.", some_of(&steps_of(all())));
    }
    let in_question = || all().filter(|it| is_among(wanted_steps, it.step.as_deref()));
    let lacks_index = if in_question().any(|it| it.index.is_some()) {
        chosen.iter().copied().find(|it| it.index.is_none())
    } else {
        chosen.first().copied().or_else(|| in_question().next())
    };
    if let Some(record) = lacks_index {
        let what =
            record.step.as_ref().map_or_else(|| format!("Run {run}"), |step| format!("Step {step} of run {run}"));
        bail!("{what} has no indexes. Choose a step that has them with --step, or list the pods with -o name.");
    }
    if found.run.attempts.is_empty() {
        bail!("Run {run} has no indexes, since it has no records or live pods. `status` shows how it ended.");
    }
    let steps = steps_of(chosen.iter().copied());
    if steps.len() > 1 {
        bail!("These indexes come from several steps: {}. Choose one with --step.", some_of(&steps));
    }
    found.tell_of_others();
    if found.run.result() == Some(RunState::Running) {
        output::tell(&format!("warning: run {run} is still running, so this list may change"));
    }
    let indexes: BTreeSet<_> = chosen.iter().filter_map(|record| record.index).collect();
    Ok(indexes.iter().try_for_each(|index| writeln!(out, "{index}"))?)
}
