//! `podledger status`: one run summed up, or a line for each recent run.

mod map;
mod recent;
mod render;
mod summary;

use std::{collections::HashSet, io::Write};

use anyhow::{Result, bail};
use clap::Args;

use self::summary::{Attempt, State, Summary};
use super::{
    installation, live,
    outcomes::trimmed,
    output::{self, Format},
    session::Session,
};
use crate::{
    ledger::{keep_earliest, read},
    outcome::{Ending, Outcome},
};

#[derive(Args)]
pub struct Options {
    /// The run; without one, recent runs are listed
    #[arg(value_parser = trimmed)]
    run: Option<String>,
    /// How many recent runs to list
    #[arg(long, default_value_t = 20, value_name = "COUNT")]
    limit: usize,
    /// The format
    #[arg(short, long, value_enum, ignore_case = true, default_value_t = Format::Text)]
    output: Format,
}

pub async fn run(session: &Session, options: &Options, out: &mut dyn Write) -> Result<()> {
    let Some(run) = &options.run else { return recent::run(session, options.limit, options.output, out).await };
    let (attempts, gaps) = attempts(session, run).await?;
    output::warn_of(&gaps);
    let summary = Summary { partial: gaps.partial().next().is_some(), ..Summary::of(&attempts) };
    match options.output {
        Format::Json => output::print_json(out, &summary),
        Format::Text => Ok(render::summary(out, &summary, session.api.now())?),
    }
}

/// Every pod of the run, recorded or live. There is at least one.
async fn attempts(session: &Session, run: &str) -> Result<(Vec<Attempt>, read::Gaps)> {
    let (api, namespace) = (&session.api, session.namespace());
    let settings = installation::settings(api).await?;
    // Pods first: one that leaves meanwhile has its record by the time that the ledger is read.
    let mut pods = live::of_run(api, namespace, run, true, &settings).await?;
    let mut attempts = Vec::new();
    let recorded =
        |record: crate::ledger::Record| attempts.push(Attempt { state: State::Ended(record.outcome), record });
    let gaps = read::run(api, namespace, run, recorded).await?;
    keep_earliest(&mut attempts, |attempt| attempt.record.origin());
    if pods.is_empty() && attempts.first().is_none_or(|first| first.record.run.as_deref() != Some(run)) {
        pods = live::of_run(api, namespace, run, false, &settings).await?;
    }

    let recorded: HashSet<_> = attempts.iter().map(|attempt| attempt.record.pod_uid()).collect();
    pods.retain(|pod| !recorded.contains(&pod.reference.uid));
    live::look_up(api, &mut pods).await;
    let now = api.now();
    attempts.extend(pods.iter().map(|pod| {
        let ending = pod.ending_so_far(now);
        let state = match &ending {
            None => State::Running,
            Some(ending) if ending.outcome == Outcome::Succeeded && pod.is_needed() && pod.recorded.is_none() => {
                State::Held
            }
            Some(ending) => State::Ended(ending.outcome),
        };
        Attempt { state, record: pod.record(&ending.unwrap_or_else(Ending::default), true, now) }
    }));

    let Some(first) = attempts.first() else { return Err(session.unknown_run(run)) };
    if let Some(other) = attempts.iter().find(|other| other.record.namespace != first.record.namespace) {
        bail!(
            "Run \"{run}\" exists in both {} and {}. Choose one with -n.",
            first.record.namespace,
            other.record.namespace
        );
    }
    Ok((attempts, gaps))
}
