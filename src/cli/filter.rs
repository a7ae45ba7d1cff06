//! The flags that choose among records.

use std::ops::RangeInclusive;

use clap::Args;

use crate::{ledger::Record, outcome::Outcome};

#[derive(Args, Clone)]
pub struct Filter {
    /// Only the runs of these workflows, cron jobs or deployments
    #[arg(long, value_delimiter = ',', value_parser = trimmed)]
    pub workflow: Vec<String>,
    /// Only these steps, as `status RUN` names them, such as n2
    #[arg(long, value_delimiter = ',', value_parser = trimmed)]
    pub step: Vec<String>,
    /// Only these tasks
    #[arg(long, value_delimiter = ',', value_parser = trimmed)]
    task: Vec<String>,
    /// Only these indexes, such as 3,17-19
    #[arg(long, value_delimiter = ',', value_parser = indexes)]
    index: Vec<RangeInclusive<u32>>,
    /// Only these outcomes: Succeeded, Failed, Preempted, Aborted
    #[arg(long, value_delimiter = ',', value_parser = outcome)]
    outcome: Vec<Outcome>,
    /// Only these reasons, such as `OOMKilled` or `NodeLost`
    #[arg(long, value_delimiter = ',', value_parser = trimmed)]
    reason: Vec<String>,
    /// Only pods that ran on these nodes
    #[arg(long, value_delimiter = ',', value_parser = trimmed)]
    node: Vec<String>,
}

pub fn trimmed(text: &str) -> Result<String, &'static str> {
    Some(text.trim()).filter(|text| !text.is_empty()).map(Into::into).ok_or("expected a name")
}

fn outcome(text: &str) -> Result<Outcome, &'static str> {
    text.trim().parse().map_err(|_| "expected Succeeded, Failed, Preempted or Aborted")
}

fn indexes(text: &str) -> Result<RangeInclusive<u32>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = first.trim().parse().ok().zip(last.trim().parse().ok()).map(|(first, last)| first..=last);
    range.filter(|range| !range.is_empty()).ok_or("expected an index, or a range such as 17-19")
}

/// With nothing wanted in particular, anything will do.
pub fn is_among(wanted: &[String], value: Option<&str>) -> bool {
    wanted.is_empty() || value.is_some_and(|value| wanted.iter().any(|wanted| value.eq_ignore_ascii_case(wanted)))
}

impl Filter {
    /// By all but its workflow, which a record may not name by itself.
    pub fn selects(&self, record: &Record) -> bool {
        let has_index = |range: &RangeInclusive<u32>| record.index.is_some_and(|index| range.contains(&index));
        is_among(&self.step, record.step.as_deref())
            && is_among(&self.task, record.task.as_deref())
            && is_among(&self.reason, Some(&record.reason))
            && is_among(&self.node, record.node.as_deref())
            && (self.index.is_empty() || self.index.iter().any(has_index))
            && (self.outcome.is_empty() || self.outcome.contains(&record.outcome))
    }
}
