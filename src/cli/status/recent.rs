//! A line for each recent run. Only the runs that are shown are read.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
    io::Write,
};

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use super::Options;
use crate::{
    cli::{
        live,
        output::{self, Columns, Format, cell, span},
        session::Session,
    },
    cluster::{api::METADATA_LIST, watch},
    ledger::{Series, prune, read},
    names::label,
    outcome::Counts,
    pod::wire,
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

pub async fn run(session: &Session, options: &Options, out: &mut dyn Write) -> Result<()> {
    let (api, namespace) = (&session.api, session.namespace());
    let mut lines = BTreeMap::<(String, Option<String>), Line>::new();
    let mut note = |namespace: &str, run: Option<&str>, at: Timestamp, change: &dyn Fn(&mut Line)| {
        let (namespace, run) = (namespace.to_owned(), run.map(str::to_owned));
        let line =
            lines.entry((namespace.clone(), run.clone())).or_insert_with(|| Line { namespace, run, ..Line::default() });
        line.last_active_at = line.last_active_at.max(at);
        change(line);
    };

    let mut runs = prune::survey(api, namespace).await?;
    let unreleased = live::list(namespace, &format!("{},!{}", label::ENGINE, label::OUTCOME)).accept(METADATA_LIST);
    let mut live_series = HashSet::new();
    watch::for_each(api, unreleased, |wire::Object { metadata: meta }| {
        let (namespace, run, created_at) = (
            wire::lossy(&meta.namespace),
            meta.label(label::RUN),
            wire::timestamp(meta.creation_timestamp).unwrap_or_default(),
        );
        live_series.insert(Series::of_pod(&namespace, run, created_at));
        note(&namespace, run, created_at, &|line| {
            line.live += 1;
            line.workflow = line.workflow.take().or_else(|| meta.label("workflow-name").map(Into::into));
        });
    })
    .await?;
    runs.sort_by_key(|run| Reverse(run.last_written));
    for (_, run) in
        runs.iter().enumerate().filter(|(rank, run)| *rank < options.limit || live_series.contains(&run.series))
    {
        let damage = read::series(api, &run.series, |record| {
            note(&record.namespace, record.run.as_deref(), record.recorded_at, &|line| {
                line.counts.add(record.outcome);
                line.workflow = line.workflow.take().or_else(|| record.workflow.clone());
            });
        });
        output::warn_of(&damage.await?);
    }

    let mut lines: Vec<_> = lines.into_values().collect();
    lines.sort_by_key(|line| Reverse(line.last_active_at));
    lines.truncate(options.limit);
    if options.output == Format::Json {
        return output::print_json(out, &lines);
    }
    if lines.is_empty() {
        output::tell(&format!("No runs found in {}.", session.place()));
        return Ok(());
    }
    let titles = ["NAMESPACE", "RUN", "WORKFLOW", "SUCCEEDED", "FAILED", "PREEMPTED", "ABORTED", "LIVE", "AGE"]
        .map(String::from);
    let rows: Vec<_> = [titles.to_vec()].into_iter().chain(lines.iter().map(|line| line.cells(api.now()))).collect();
    let shown = || rows.iter().map(|row| row.iter().skip(namespace.is_some().into()).map(String::as_str));
    let mut columns = Columns::default();
    shown().for_each(|row| columns.fit(row));
    Ok(shown().try_for_each(|row| columns.print(out, row))?)
}
