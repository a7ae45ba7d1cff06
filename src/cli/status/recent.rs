//! A line for each recent run. It reads only the runs that may be shown, and of those only the ones without a summary.

use std::{cmp::Reverse, collections::BTreeSet, io::Write};

use anyhow::Result;
use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::Options;
use crate::{
    cli::{
        filter::is_among,
        lookup,
        output::{self, Format, ListFormat, cell, span},
        session::Session,
        table::{self, ALWAYS, Look, Table},
    },
    engine::{Family, RunState},
    ledger::{PageHead, read, summary},
    outcome,
    pod::Uid,
    runs::{Attempt, Counts, Run, summary::Summary},
    settings::Settings,
};

const PARALLEL_READS: usize = 8;
/// A workflow's runs are first looked for among this many times as many of the latest.
const RUNS_PER_MATCH: usize = 25;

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
    fn of(Summary { run, counts }: Summary, now: Timestamp) -> Self {
        let (has_failed, Counts { ended, running, held }) = (run.has_failed(&counts), counts);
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
            has_failed,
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

/// The live runs, and at least the `limit` latest of the others that were active within `since`.
async fn read_runs(
    session: &Session,
    settings: &Settings,
    limit: usize,
    since: Option<SignedDuration>,
) -> Result<(Vec<Summary>, read::Reading)> {
    let (api, namespace) = (&session.api, session.namespace());
    let pods = lookup::unreleased_pods(session, settings).await?;
    let live: BTreeSet<_> = pods.iter().map(|pod| &pod.series).collect();
    let ((listed, texts), now) = (summary::list(api, namespace).await?, api.now());
    let mut latest = read::tails(&listed, |_| true);
    latest.sort_by_cached_key(|(_, pages)| Reverse(pages.iter().map(PageHead::recency).max()));
    let (mut stored, mut unread) = (Vec::new(), Vec::new());
    for (rank, (series, pages)) in latest.into_iter().enumerate() {
        let is_recent = since.is_none_or(|since| pages.iter().any(|page| page.was_written_within(since, now)));
        if live.contains(series) {
            unread.push((series, pages));
        } else if rank < limit && is_recent {
            match texts.get(series).and_then(|text| Summary::parse(text)) {
                Some(summaries) => stored.push((series, pages, summaries)),
                None => unread.push((series, pages)),
            }
        }
    }
    // Oldest first, since the order of reading tells apart the runs of one second.
    unread.reverse();
    let mut attempts = Vec::new();
    let visit = |record| attempts.push(Attempt::recorded(record, drop));
    let mut reading = read::at_least(api, namespace, &listed, &unread, visit).await?;
    attempts.extend(pods.iter().map(|pod| Attempt::live(pod, now, drop)));
    let mut runs = Summary::of_all(attempts, &reading.results);
    for (series, pages, summaries) in stored {
        if !reading.has_seen(series) {
            reading.pass_over(series, pages);
            runs.extend(summaries);
        }
    }
    reading.has_older = listed.len() > limit;
    Ok((runs, reading))
}

/// Newest first, or `None` if these workflows have no run at all.
pub async fn lines(
    session: &Session,
    settings: &Settings,
    options: &Options,
    workflows: &[String],
) -> Result<Option<Vec<Line>>> {
    let api = &session.api;
    let limit = if workflows.is_empty() { options.limit } else { options.limit.saturating_mul(RUNS_PER_MATCH) };
    // Only its older runs can tell an idle workflow from a name that is mistyped.
    let since = options.since.filter(|_| options.run.is_none());
    let (mut runs, mut reading) = read_runs(session, settings, limit, since).await?;
    let is_wanted = |it: &Summary| is_among(workflows, it.run.workflow());
    if !workflows.is_empty() && reading.has_older && runs.iter().filter(|it| is_wanted(it)).count() < options.limit {
        (runs, reading) = read_runs(session, settings, usize::MAX, since).await?;
    }
    runs.retain(is_wanted);
    if runs.is_empty() {
        return Ok(None);
    }
    let now = api.now();
    let is_recent = |run: &Run<()>| options.since.is_none_or(|since| now.duration_since(run.last_active_at()) <= since);
    runs.retain(|Summary { run, .. }| run.result() == Some(RunState::Running) || is_recent(run));
    runs.sort_by_cached_key(|Summary { run, .. }| {
        Reverse((run.result() == Some(RunState::Running), run.last_active_at(), run.order()))
    });
    runs.truncate(options.limit);
    reading.keep_runs(runs.iter().filter_map(|it| Some((it.run.namespace.as_str(), it.run.name.as_deref()?))));
    output::warn_of(&reading);

    // A run between two pods is still running, which only its owner can tell.
    let ask_owner = async |run: &mut Run<()>| {
        let owner = lookup::owner_of(api, run.engine, &run.namespace, run.name.as_deref().unwrap_or_default()).await;
        run.word = owner.ok().flatten().filter(|owner| run.uid.is_none_or(|uid| uid == owner.uid));
    };
    let undecided = runs.iter_mut().map(|it| &mut it.run).filter(|run| run.awaits_owner());
    stream::iter(undecided).for_each_concurrent(PARALLEL_READS, ask_owner).await;
    runs.sort_by_cached_key(|it| Reverse((it.run.started_at(), it.run.order())));
    Ok(Some(runs.into_iter().map(|run| Line::of(run, now)).collect()))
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
