//! `podledger outcomes`: the records of one run, or of all.

mod indexes;
mod sheet;

use std::io::Write;

use anyhow::{Result, bail};
use clap::{ArgGroup, Args, ValueEnum};
use jiff::{SignedDuration, Timestamp};

use self::sheet::Sheet;
use super::filter::trimmed;
use super::{
    filter::{Filter, is_among},
    installation,
    lookup::{self, Found, Workflows},
    output::{self, program},
    session::Session,
};
use crate::{
    ledger::{
        Record, keep_earliest,
        read::{self, Extent},
    },
    runs::{self, Attempt},
    values::duration,
};

#[derive(Args)]
#[command(group = ArgGroup::new("one_run").args(["run", "run_flag"]))]
pub struct Options {
    /// Only this run, or the runs of this workflow
    #[arg(value_parser = trimmed)]
    run: Option<String>,
    /// Like RUN, but if several runs have this name, list all of them and not just the newest
    #[arg(long = "run", value_parser = trimmed, value_name = "RUN")]
    run_flag: Option<String>,
    /// If several runs have this name, choose one by the start of its UID [default: the newest]
    #[arg(long, value_parser = lookup::uid_prefix, value_name = "PREFIX", requires = "one_run")]
    uid: Option<String>,
    /// Keep each subtask's last attempt, then apply the filters. Subtasks that still run are left out
    #[arg(long)]
    latest: bool,
    #[command(flatten)]
    filter: Filter,
    /// Only pods that ended within this time, such as 90m or 2d
    #[arg(long, alias = "age", value_parser = duration, value_name = "DURATION")]
    since: Option<SignedDuration>,
    /// The output format
    #[arg(short, long, value_enum, ignore_case = true, default_value_t = Format::Table)]
    output: Format,
    /// Leave out the line of column names
    #[arg(long)]
    no_headers: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    Table,
    Wide,
    Json,
    Yaml,
    Csv,
    Name,
    Indexes,
}

impl Options {
    fn selects(&self, record: &Record, now: Timestamp) -> bool {
        self.filter.selects(record) && self.since.is_none_or(|since| now.duration_since(record.ended_at()) <= since)
    }

    /// `--run` is a filter by name, unless something asks about one run.
    fn spans_namesakes(&self) -> bool {
        self.run_flag.is_some() && self.uid.is_none() && !self.latest && self.output != Format::Indexes
    }

    fn records_of<'a>(&self, found: &'a Found, now: Timestamp) -> Vec<&'a Record> {
        let attempts: Vec<_> = if !is_among(&self.filter.workflow, found.run.workflow()) {
            Vec::new()
        } else if self.latest {
            found.run.subtasks().iter().map(|subtask| subtask.last).filter(|it| it.state.has_ended()).collect()
        } else {
            found.run.attempts.iter().filter(|it| it.is_recorded).collect()
        };
        attempts.into_iter().map(|it| &it.detail).filter(|record| self.selects(record, now)).collect()
    }
}

#[derive(Clone, Copy)]
enum Source<'a> {
    All,
    /// Every run of this name.
    Named(&'a str),
    Workflow(&'a String),
}

/// Fills the sheet as records pass by, and says whether there was anything to choose from.
async fn fill(session: &Session, options: &Options, source: Source<'_>, sheet: &mut Sheet) -> Result<bool> {
    let (api, now) = (&session.api, session.api.now());
    let pods = if options.latest {
        lookup::unreleased_pods(session, &installation::settings(api).await?).await?
    } else {
        Vec::new()
    };
    let mut workflows = Workflows::default();
    // A record that is not shown can still be a later attempt, or the earlier of a pod's two.
    let mut add = |record: Record| (workflows.note(&record), options.selects(&record, now).then(|| sheet.add(record)));
    let (mut attempts, mut origins) = (Vec::new(), Vec::new());
    let visit = |record| {
        if options.latest {
            attempts.push(Attempt::recorded(record, &mut add));
        } else {
            origins.push((record.origin(), add(record)));
        }
    };
    let extent = if options.latest || !options.filter.workflow.is_empty() { Extent::Runs } else { Extent::Pages };
    let reading = match source {
        Source::Named(run) => read::run(api, session.namespace(), run, visit).await?,
        Source::All => read::within(api, session.namespace(), options.since, extent, visit).await?,
        // Only its older runs can tell an idle workflow from a name that is mistyped.
        Source::Workflow(_) => read::within(api, session.namespace(), None, extent, visit).await?,
    };
    attempts.extend(pods.iter().map(|pod| Attempt::live(pod, now, &mut add)));
    keep_earliest(&mut origins, |(origin, _)| *origin);
    let mut rows: Vec<_> = origins.into_iter().map(|(_, row)| row).collect();
    for run in runs::group(attempts, &reading.results) {
        let lasts = run.subtasks().into_iter().map(|it| it.last);
        rows.extend(lasts.map(|it| (it.detail.0, it.detail.1.filter(|_| it.state.has_ended()))));
    }
    let names = workflows.settle(&reading.results);
    if let Source::Workflow(workflow) = source {
        rows.retain(|(ticket, _)| is_among(std::slice::from_ref(workflow), names.of(*ticket)));
    }
    // Other runs' gaps say nothing of a name that was not found.
    if !rows.is_empty() || matches!(source, Source::All) {
        output::warn_of(&reading);
    }
    let wanted = rows.iter().filter(|(ticket, _)| is_among(&options.filter.workflow, names.of(*ticket)));
    sheet.keep(&wanted.filter_map(|(_, row)| *row).collect());
    Ok(!rows.is_empty() || reading.has_older)
}

pub async fn run(session: &Session, options: &Options, out: &mut dyn Write) -> Result<()> {
    let (api, now) = (&session.api, session.api.now());
    let mut sheet = Sheet::new(options.output, session.namespace().is_none(), !options.no_headers, now);
    let needs_run = || format!("-o indexes needs the name of one run. Run `{} status` to list them.", program());
    let has_records = match options.run.as_ref().or(options.run_flag.as_ref()) {
        None if options.output == Format::Indexes => bail!(needs_run()),
        None => fill(session, options, Source::All, &mut sheet).await?,
        Some(name) if options.spans_namesakes() && fill(session, options, Source::Named(name), &mut sheet).await? => {
            true
        }
        Some(name) => match lookup::find(session, &installation::settings(api).await?, name, options.uid.as_deref())
            .await?
        {
            Some(found) => {
                let records = options.records_of(&found, now);
                if options.output == Format::Indexes {
                    return indexes::print(out, &found, &records, &options.filter.step);
                }
                output::warn_of(&found.reading);
                found.tell_of_others();
                for record in records {
                    sheet.add(record.clone());
                }
                found.run.attempts.iter().any(|it| it.is_recorded)
            }
            None if options.uid.is_some() || !fill(session, options, Source::Workflow(name), &mut sheet).await? => {
                return Err(session.unknown_run(name));
            }
            None if options.output == Format::Indexes => bail!("{name} is a workflow, and {}", needs_run()),
            None => true,
        },
    };
    if sheet.is_empty() && matches!(options.output, Format::Table | Format::Wide | Format::Name) {
        session.tell_none(if has_records { "No records match" } else { "No records found" }).await;
        return Ok(());
    }
    sheet.print(out)
}
