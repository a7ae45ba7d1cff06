//! A line for each recent run. Unless a workflow is asked for, only the runs that are shown are read.

use std::{cmp::Reverse, collections::BTreeSet, io::Write};

use anyhow::Result;
use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::{Options, step::Counts};
use crate::{
    cli::{
        filter::is_among,
        output::{self, Format, ListFormat, cell, span},
        runs::{self, Attempt, Run},
        session::Session,
        table::{self, ALWAYS, Look, Table},
    },
    engine::{Family, RunState},
    ledger::{prune, read, store},
    outcome,
    pod::Uid,
    settings::Settings,
};

const PARALLEL_READS: usize = 8;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Line {
    namespace: String,
    pub run: Option<String>,
    uid: Option<Uid>,
    engine: Family,
    workflow: Option<String>,
    pub result: Option<RunState>,
    /// Of subtasks, each by its last attempt.
    #[serde(flatten)]
    counts: outcome::Counts,
    live: usize,
    started_at: Option<Timestamp>,
    finished_at: Option<Timestamp>,
    last_active_at: Timestamp,
    #[serde(skip)]
    duration: Option<SignedDuration>,
    #[serde(skip)]
    pub has_failed: bool,
}

impl Line {
    fn of(run: &Run<()>, now: Timestamp) -> Self {
        let Counts { ended, running, held } = Counts::of(&run.subtasks());
        Self {
            namespace: run.namespace.clone(),
            run: run.name.clone(),
            uid: run.uid,
            engine: run.engine,
            workflow: run.workflow().map(Into::into),
            result: run.result(),
            counts: ended,
            live: running + held,
            started_at: run.started_at(),
            finished_at: run.finished_at(),
            last_active_at: run.last_active_at(),
            duration: run.duration(now),
            has_failed: run.has_failed(),
        }
    }

    pub fn numbers(&self) -> [usize; 5] {
        let outcome::Counts { succeeded, failed, preempted, aborted } = self.counts;
        [succeeded, failed, preempted, aborted, self.live]
    }
}

type Column = table::Column<fn(&Line, Timestamp) -> String>;

const NAMESPACE: [Column; 1] = [Column { title: "NAMESPACE", need: ALWAYS, cell: |it, _| cell(Some(&it.namespace)) }];
const TABLE: [Column; 9] = [
    Column { title: "RUN", need: ALWAYS, cell: |it, _| cell(it.run.as_ref()) },
    Column { title: "WORKFLOW", need: 3, cell: |it, _| cell(it.workflow.as_ref()) },
    Column {
        title: "RESULT",
        need: ALWAYS,
        cell: |it, _| it.result.map_or_else(|| output::UNKNOWN.into(), output::styled_result),
    },
    Column { title: "SUCCEEDED", need: 5, cell: |it, _| it.counts.succeeded.to_string() },
    Column { title: "FAILED", need: 6, cell: |it, _| it.counts.failed.to_string() },
    Column { title: "PREEMPTED", need: 2, cell: |it, _| it.counts.preempted.to_string() },
    Column { title: "ABORTED", need: 1, cell: |it, _| it.counts.aborted.to_string() },
    Column { title: "LIVE", need: 4, cell: |it, _| it.live.to_string() },
    Column { title: "AGE", need: 7, cell: |it, now| cell(it.started_at.map(|start| span(now.duration_since(start)))) },
];
const WIDE: [Column; 2] = [
    Column { title: "DURATION", need: ALWAYS, cell: |it, _| cell(it.duration.map(span)) },
    Column { title: "UID", need: ALWAYS, cell: |it, _| cell(it.uid) },
];

/// The live runs and at least the `limit` latest of the others, or all runs without a limit.
async fn read_runs(
    session: &Session,
    settings: &Settings,
    limit: Option<usize>,
) -> Result<(Vec<Run<()>>, read::Reading)> {
    let (api, namespace) = (&session.api, session.namespace());
    let pods = runs::unreleased_pods(session, settings).await?;
    let mut attempts = Vec::new();
    let mut visit = |record| attempts.push(Attempt::recorded(record, drop));
    let reading = if let Some(limit) = limit {
        let live: BTreeSet<_> = pods.iter().map(|pod| &pod.series).collect();
        let mut heads: Vec<_> = store::heads(api, namespace, "").await?.into_iter().collect();
        // Times are in whole seconds, and within one the resource version tells the order.
        heads.sort_by_cached_key(|(_, pages)| {
            Reverse((prune::last_written(pages), pages.iter().map(|it| it.version).max()))
        });
        let mut reading = read::Reading::default();
        for (_, (series, pages)) in
            heads.iter().enumerate().filter(|(rank, (it, _))| *rank < limit || live.contains(it))
        {
            reading.read_series(api, series, pages, &mut visit).await?;
        }
        reading
    } else {
        read::all(api, namespace, visit).await?
    };
    attempts.extend(pods.iter().map(|pod| Attempt::live(pod, api.now(), drop)));
    Ok((runs::group(attempts, &reading.results), reading))
}

/// Newest first, or `None` if these workflows have no run at all.
pub async fn lines(
    session: &Session,
    settings: &Settings,
    options: &Options,
    workflows: &[String],
) -> Result<Option<Vec<Line>>> {
    let (api, limit) = (&session.api, workflows.is_empty().then_some(options.limit));
    let (mut runs, mut reading) = read_runs(session, settings, limit).await?;
    runs.retain(|run| is_among(workflows, run.workflow()));
    if runs.is_empty() {
        return Ok(None);
    }
    let now = api.now();
    let is_recent = |run: &Run<()>| options.since.is_none_or(|since| now.duration_since(run.last_active_at()) <= since);
    runs.retain(|run| run.result() == Some(RunState::Running) || is_recent(run));
    runs.sort_by_cached_key(|run| {
        Reverse((run.result() == Some(RunState::Running), run.last_active_at(), run.order()))
    });
    runs.truncate(options.limit);
    reading.keep_runs(runs.iter().filter_map(|run| Some((run.namespace.as_str(), run.name.as_deref()?))));
    output::warn_of(&reading);

    // A run between two pods is still running, which only its owner can tell.
    let ask_owner = async |run: &mut Run<()>| {
        let owner = runs::owner_of(api, run.engine, &run.namespace, run.name.as_deref().unwrap_or_default()).await;
        run.word = owner.ok().flatten().filter(|owner| run.uid.is_none_or(|uid| uid == owner.uid));
    };
    stream::iter(runs.iter_mut().filter(|run| run.awaits_owner())).for_each_concurrent(PARALLEL_READS, ask_owner).await;
    runs.sort_by_cached_key(|run| Reverse((run.started_at(), run.order())));
    Ok(Some(runs.iter().map(|run| Line::of(run, now)).collect()))
}

pub async fn print(session: &Session, options: &Options, lines: &[Line], out: &mut dyn Write) -> Result<()> {
    let format = Format::from(options.output);
    if lines.is_empty() && format == Format::Text {
        session.tell_none("No runs found").await;
        return Ok(());
    }
    format.print(out, &lines, |out| {
        if options.output == ListFormat::Name {
            let mut seen = BTreeSet::new();
            let mut names = lines.iter().flat_map(|line| &line.run).filter(|name| seen.insert(*name));
            return Ok(names.try_for_each(|name| writeln!(out, "{}", cell(Some(name))))?);
        }
        let look = Look { has_headers: !options.no_headers, is_wide: options.output == ListFormat::Wide };
        let parts = [(&NAMESPACE[..], session.namespace().is_none()), (&TABLE, true), (&WIDE, look.is_wide)];
        let columns: Vec<_> = parts.iter().filter(|(_, is_shown)| *is_shown).flat_map(|(part, _)| *part).collect();
        let cells = |line| columns.iter().map(|column| (column.cell)(line, session.api.now())).collect();
        Ok(Table::new(&columns, look).print(out, &lines.iter().map(cells).collect::<Vec<_>>())?)
    })
}
