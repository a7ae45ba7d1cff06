//! A line for each recent run. Only the runs that are shown are read.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
    io::Write,
};

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use crate::{
    cli::{
        live,
        output::{self, Format, cell, span},
        session::Session,
    },
    cluster::{api::METADATA_LIST, list},
    ledger::{Series, keep_earliest, prune, read, store},
    names::label,
    outcome::Counts,
    pod::wire,
    text,
};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Line {
    namespace: String,
    run: Option<String>,
    workflow: Option<String>,
    /// Of pods, so a retried index counts more than once.
    #[serde(flatten)]
    counts: Counts,
    live: usize,
    last_active_at: Timestamp,
}

impl Line {
    fn cells(&self, now: Timestamp) -> Vec<String> {
        let Counts { succeeded, failed, preempted, aborted } = self.counts;
        let names = [Some(&self.namespace), self.run.as_ref(), self.workflow.as_ref()].map(cell);
        let numbers = [succeeded, failed, preempted, aborted, self.live].map(|number| number.to_string());
        [&names[..], &numbers, &[span(now.duration_since(self.last_active_at))]].concat()
    }
}

pub async fn run(session: &Session, limit: usize, format: Format, out: &mut dyn Write) -> Result<()> {
    let (api, namespace) = (&session.api, session.namespace());
    let mut lines = BTreeMap::<(String, Option<String>), Line>::new();
    let mut note = |namespace: &str, run: Option<&str>, at: Timestamp, change: &dyn Fn(&mut Line)| {
        let (namespace, run) = (namespace.to_owned(), run.map(str::to_owned));
        let line =
            lines.entry((namespace.clone(), run.clone())).or_insert_with(|| Line { namespace, run, ..Line::default() });
        line.last_active_at = line.last_active_at.max(at);
        change(line);
    };

    let mut runs: Vec<_> = store::heads(api, namespace, "").await?.into_iter().collect();
    let unreleased = live::list(namespace, &format!("{},!{}", label::ENGINE, label::OUTCOME)).accept(METADATA_LIST);
    let mut live_series = HashSet::new();
    list::for_each(api, unreleased, |wire::Object { metadata: meta }| {
        let (namespace, run, created_at) = (
            wire::lossy(&meta.namespace),
            meta.label(label::RUN),
            wire::timestamp(meta.creation_timestamp).unwrap_or_default(),
        );
        live_series.insert(Series::of_pod(&namespace, run, created_at));
        note(&namespace, run, created_at, &|line| {
            line.live += 1;
            line.workflow = line.workflow.take().or_else(|| crate::engine::workflow_name(&meta).map(Into::into));
        });
    })
    .await?;
    runs.sort_by_cached_key(|(_, pages)| Reverse(prune::last_written(pages)));
    let (mut gaps, mut records) = (read::Gaps::default(), Vec::new());
    for (_, (series, pages)) in
        runs.iter().enumerate().filter(|(rank, (series, _))| *rank < limit || live_series.contains(series))
    {
        gaps.read_series(api, series, pages, &mut |record| {
            let [run, workflow] = [&record.run, &record.workflow].map(|name| name.as_ref().and_then(text::shared));
            records.push((record.origin(), &series.namespace, run, workflow, record.outcome));
        })
        .await?;
    }
    output::warn_of(&gaps);
    keep_earliest(&mut records, |(origin, ..)| *origin);
    for (origin, namespace, run, workflow, outcome) in records {
        note(namespace, run.as_deref(), origin.recorded_at, &|line| {
            line.counts.add(outcome);
            line.workflow = line.workflow.take().or_else(|| workflow.as_deref().map(Into::into));
        });
    }

    let mut lines: Vec<_> = lines.into_values().collect();
    lines.sort_by_key(|line| Reverse(line.last_active_at));
    lines.truncate(limit);
    if format == Format::Json {
        return output::print_json(out, &lines);
    }
    if lines.is_empty() {
        output::tell(&format!("No runs found in {}.", session.place()));
        return Ok(());
    }
    let titles = ["NAMESPACE", "RUN", "WORKFLOW", "SUCCEEDED", "FAILED", "PREEMPTED", "ABORTED", "LIVE", "AGE"]
        .map(String::from);
    let mut table = output::table(out);
    for row in [titles.to_vec()].into_iter().chain(lines.iter().map(|line| line.cells(api.now()))) {
        writeln!(table, "{}", row[namespace.is_some().into()..].join("\t"))?;
    }
    Ok(table.flush()?)
}
