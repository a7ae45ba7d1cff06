//! `podledger status`: one run summed up, or a line for each recent run.

mod failures;
mod map;
mod previous;
mod recent;
mod render;
mod step;
mod summary;
mod watch;

use std::{io::Write, process::ExitCode};

use anyhow::Result;
use clap::Args;
use jiff::SignedDuration;

use self::{recent::Line, summary::Summary};
use super::{
    filter::trimmed,
    installation,
    lookup::{self, Found},
    output::{self, Format, ListFormat, cell},
    session::Session,
};
use crate::{settings::Settings, values::duration};

#[derive(Args, Clone)]
pub struct Options {
    /// A run to summarise, or a workflow whose runs to list [default: list all recent runs]
    #[arg(value_parser = trimmed)]
    run: Option<String>,
    /// If several runs have this name, choose one by the start of its UID [default: the newest]
    #[arg(long, value_parser = lookup::uid_prefix, value_name = "PREFIX", requires = "run")]
    uid: Option<String>,
    /// List only the runs of these workflows, cron jobs or deployments
    #[arg(long, value_delimiter = ',', value_parser = trimmed, conflicts_with = "run")]
    workflow: Vec<String>,
    /// List only the runs that were active within this time, such as 90m or 2d
    #[arg(long, value_parser = duration, value_name = "DURATION")]
    since: Option<SignedDuration>,
    /// How many recent runs to list
    #[arg(long, default_value_t = 20, value_name = "COUNT")]
    limit: usize,
    /// Keep showing changes, until the run has ended
    #[arg(short, long)]
    watch: bool,
    /// Exit 1 if the run failed or was aborted
    #[arg(long, requires = "run")]
    exit_status: bool,
    /// The output format
    #[arg(short, long, value_enum, ignore_case = true, default_value_t = ListFormat::Table)]
    output: ListFormat,
    /// Leave out the line of column names
    #[arg(long)]
    no_headers: bool,
}

enum Answer {
    One(Box<Found>),
    /// Newest first.
    List(Vec<Line>),
}

impl Answer {
    async fn get(session: &Session, settings: &Settings, options: &Options) -> Result<Self> {
        let Some(name) = &options.run else {
            return Ok(Self::List(
                recent::lines(session, settings, options, &options.workflow).await?.unwrap_or_default(),
            ));
        };
        if let Some(found) = lookup::find(session, settings, name, options.uid.as_deref()).await? {
            return Ok(Self::One(found.into()));
        }
        let lines = recent::lines(session, settings, options, std::slice::from_ref(name)).await?;
        lines.filter(|_| options.uid.is_none()).map(Self::List).ok_or_else(|| session.unknown_run(name))
    }

    /// A workflow goes by its newest run.
    fn has_failed(&self) -> bool {
        match self {
            Self::One(found) => found.run.has_failed(&found.run.counts()),
            Self::List(lines) => lines.first().is_some_and(|line| line.has_failed),
        }
    }

    async fn print(
        &self,
        session: &Session,
        options: &Options,
        with_previous: bool,
        out: &mut dyn Write,
    ) -> Result<()> {
        let found = match self {
            Self::One(found) => found,
            Self::List(lines) => return recent::print(session, options, lines, out).await,
        };
        output::warn_of(&found.reading);
        if options.output == ListFormat::Name {
            return Ok(writeln!(out, "{}", cell(found.run.name.as_ref()))?);
        }
        let previous_run = if with_previous { previous::find(&session.api, found).await } else { None };
        let now = session.api.now();
        let summary = Summary { previous_run, ..Summary::of(found, now) };
        Format::from(options.output).print(out, &summary, |out| Ok(render::summary(out, &summary, now)?))
    }
}

pub async fn run(session: &Session, options: &Options, out: &mut dyn Write) -> Result<ExitCode> {
    let settings = installation::settings(&session.api).await?;
    let mut answer = Answer::get(session, &settings, options).await?;
    if options.watch {
        answer = watch::until_over(session, &settings, options, answer, out).await?;
    }
    answer.print(session, options, true, out).await?;
    Ok(if options.exit_status && answer.has_failed() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
