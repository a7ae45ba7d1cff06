//! `podledger outcomes`: the records of one run, or of all.

mod indexes;
mod sheet;

use std::io::Write;

use anyhow::{Result, bail};
use clap::{ArgGroup, Args, ValueEnum};
use jiff::{SignedDuration, Timestamp};

use self::sheet::Sheet;
pub use super::filter::trimmed;
use super::{
    filter::{Filter, is_among},
    installation,
    output::{self, program},
    runs::{self, Attempt, Found, Workflows},
    session::Session,
};
use crate::{
    ledger::{Record, keep_earliest, read},
    values::duration,
};

#[derive(Args)]
#[command(group = ArgGroup::new("one_run").args(["run", "run_flag"]))]
pub struct Options {
    /// Only this run, or the runs of this workflow
    #[arg(value_parser = trimmed)]
    run: Option<String>,
    /// The same as RUN
    #[arg(long = "run", value_parser = trimmed, value_name = "RUN")]
    run_flag: Option<String>,
    /// Which of the runs of one name [default: the newest]
    #[arg(long, value_parser = runs::uid_prefix, value_name = "PREFIX", requires = "one_run")]
    uid: Option<String>,
    /// Only each subtask's last attempt, and none while that still runs. The filters apply afterwards
    #[arg(long)]
    latest: bool,
    #[command(flatten)]
    filter: Filter,
    /// Only pods that ended within this time, such as 90m or 2d
    #[arg(long, alias = "age", value_parser = duration, value_name = "DURATION")]
    since: Option<SignedDuration>,
    /// The format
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

/// Fills the sheet from every ledger, and says whether there was anything to choose from.
async fn read_all(session: &Session, options: &Options, workflow: &[String], sheet: &mut Sheet) -> Result<bool> {
    let (api, now) = (&session.api, session.api.now());
    let pods = if options.latest {
        runs::unreleased_pods(session, &installation::settings(api).await?).await?
    } else {
        Vec::new()
    };
    let mut workflows = Workflows::default();
    // A record that is not shown can still be a later attempt, or the earlier of a pod's two.
    let mut add = |record: Record| (workflows.note(&record), options.selects(&record, now).then(|| sheet.add(record)));
    let (mut attempts, mut origins) = (Vec::new(), Vec::new());
    let reading = read::all(api, session.namespace(), |record| {
        if options.latest {
            attempts.push(Attempt::recorded(record, &mut add));
        } else {
            origins.push((record.origin(), add(record)));
        }
    })
    .await?;
    attempts.extend(pods.iter().map(|pod| Attempt::live(pod, now, &mut add)));
    output::warn_of(&reading);
    keep_earliest(&mut origins, |(origin, _)| *origin);
    let mut rows: Vec<_> = origins.into_iter().map(|(_, row)| row).collect();
    for run in runs::group(attempts, &reading.results) {
        let lasts = run.subtasks().into_iter().map(|it| it.last);
        rows.extend(lasts.map(|it| (it.detail.0, it.detail.1.filter(|_| it.state.has_ended()))));
    }
    let names = workflows.settle(&reading.results);
    rows.retain(|(ticket, _)| is_among(workflow, names.of(*ticket)));
    let wanted = rows.iter().filter(|(ticket, _)| is_among(&options.filter.workflow, names.of(*ticket)));
    sheet.keep(&wanted.filter_map(|(_, row)| *row).collect());
    Ok(!rows.is_empty())
}

pub async fn run(session: &Session, options: &Options, out: &mut dyn Write) -> Result<()> {
    let (api, now, name) = (&session.api, session.api.now(), options.run.as_ref().or(options.run_flag.as_ref()));
    let found = match name {
        Some(name) => runs::find(session, &installation::settings(api).await?, name, options.uid.as_deref()).await?,
        None => None,
    };
    let mut sheet = Sheet::new(options.output, session.namespace().is_none(), !options.no_headers, now);
    let has_records = if let Some(found) = &found {
        let records = options.records_of(found, now);
        if options.output == Format::Indexes {
            return indexes::print(out, found, &records, &options.filter.step);
        }
        output::warn_of(&found.reading);
        found.tell_of_others();
        for record in records {
            sheet.add(record.clone());
        }
        found.run.attempts.iter().any(|it| it.is_recorded)
    } else {
        let needs_run = || format!("-o indexes needs the name of one run. Run `{} status` to list them.", program());
        if options.output == Format::Indexes && name.is_none() {
            bail!(needs_run());
        }
        let has_records = read_all(session, options, name.cloned().as_slice(), &mut sheet).await?;
        match name {
            Some(name) if !has_records || options.uid.is_some() => return Err(session.unknown_run(name)),
            Some(name) if options.output == Format::Indexes => bail!("{name} is a workflow, and {}", needs_run()),
            _ => has_records,
        }
    };
    if sheet.is_empty() && matches!(options.output, Format::Table | Format::Wide | Format::Name) {
        session.tell_none(if has_records { "No records match" } else { "No records found" }).await;
        return Ok(());
    }
    sheet.print(out)
}
