//! `podledger outcomes`. Rows wait in a temporary file while only their sort keys stay in memory.

use std::{
    collections::HashSet,
    io::{self, BufWriter, Read, Seek, SeekFrom, Write},
};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use compact_str::CompactString;
use jiff::{SignedDuration, Timestamp};
use tempfile::SpooledTempFile;

use super::{
    installation, live,
    output::{self, cell, span},
    session::Session,
};
use crate::{
    ledger::{Origin, Record, keep_earliest, read},
    outcome::Outcome,
    text,
    values::duration,
};

const IN_MEMORY_BYTES: usize = 4 << 20;

#[derive(Args)]
pub struct Options {
    /// Only this run
    #[arg(long, value_parser = trimmed)]
    run: Option<String>,
    /// Only these steps
    #[arg(long, value_delimiter = ',', value_parser = trimmed)]
    step: Vec<String>,
    /// Only these outcomes: Succeeded, Failed, Preempted, Aborted
    #[arg(long, value_delimiter = ',', value_parser = outcome)]
    outcome: Vec<Outcome>,
    /// Only pods that ran on these nodes
    #[arg(long, value_delimiter = ',', value_parser = trimmed)]
    node: Vec<String>,
    /// Only pods that ended within this time, such as 90m or 2d
    #[arg(long, alias = "age", value_parser = duration, value_name = "DURATION")]
    since: Option<SignedDuration>,
    /// The format
    #[arg(short, long, value_enum, ignore_case = true, default_value_t = Format::Table)]
    output: Format,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    Table,
    Wide,
    Json,
    Csv,
}

pub fn trimmed(text: &str) -> Result<String, &'static str> {
    Some(text.trim()).filter(|text| !text.is_empty()).map(Into::into).ok_or("expected a name")
}

fn outcome(text: &str) -> Result<Outcome, &'static str> {
    text.trim().parse().map_err(|_| "expected Succeeded, Failed, Preempted or Aborted")
}

impl Options {
    fn selects(&self, record: &Record, now: Timestamp) -> bool {
        let is_among = |wanted: &[String], value: Option<&str>| {
            wanted.is_empty()
                || wanted.iter().any(|wanted| value.is_some_and(|value| value.eq_ignore_ascii_case(wanted)))
        };
        is_among(&self.step, record.step.as_deref())
            && is_among(&self.node, record.node.as_deref())
            && (self.outcome.is_empty() || self.outcome.contains(&record.outcome))
            && self.since.is_none_or(|since| now.duration_since(record.ended_at()) <= since)
    }
}

type Column = (&'static str, fn(&Record, Timestamp) -> String);

const NAMESPACE: [Column; 1] = [("NAMESPACE", |it, _| cell(Some(&it.namespace)))];
const TABLE: [Column; 9] = [
    ("POD", |it, _| cell(Some(&it.pod))),
    ("RUN", |it, _| cell(it.run.as_ref())),
    ("STEP", |it, _| cell(it.step.as_ref())),
    ("INDEX", |it, _| cell(it.index)),
    ("ATTEMPT", |it, _| cell(it.attempt)),
    ("OUTCOME", |it, _| output::style_of(it.outcome).apply_to(it.outcome).to_string()),
    ("REASON", |it, _| cell(Some(&it.reason))),
    ("EXIT", |it, _| cell(it.exit_code)),
    ("AGE", |it, now| span(now.duration_since(it.ended_at()))),
];
const WIDE: [Column; 6] = [
    ("DURATION", |it, _| cell(it.duration().map(span))),
    ("PHASE", |it, _| cell(it.phase.map(<&str>::from))),
    ("NODE", |it, _| cell(it.node.as_ref())),
    ("INSTANCE-TYPE", |it, _| cell(it.instance_type.as_ref())),
    ("SPOT", |it, _| cell(it.spot)),
    ("MESSAGE", |it, _| cell(it.message.as_ref())),
];

/// A spreadsheet would run a cell that starts like a formula.
fn defuse(text: &mut String) {
    if text.contains(text::is_active) {
        *text = text::inert(text).into();
    }
    if text.trim_start().starts_with(['=', '+', '-', '@']) {
        text.insert(0, '\'');
    }
}

fn csv_row(mut record: Record, with_header: bool) -> Result<Vec<u8>> {
    let Record { pod, uid, reason, run, step, workflow, task, message, node, instance_type, .. } = &mut record;
    let optional = [run, step, workflow, task, message, node, instance_type];
    [pod, uid, reason].into_iter().chain(optional.into_iter().flatten()).for_each(defuse);
    let mut writer = csv::WriterBuilder::new().has_headers(with_header).buffer_capacity(512).from_writer(Vec::new());
    writer.serialize(record)?;
    Ok(writer.into_inner()?)
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Row {
    names: [Option<CompactString>; 3],
    numbers: [Option<u32>; 2],
    ended_at: Timestamp,
    offset: u64,
    length: usize,
}

struct Sheet {
    format: Format,
    columns: Vec<Column>,
    rows: Vec<Row>,
    /// Every record that was read, with the offset of its row if it has one.
    origins: Vec<(Origin, Option<u64>)>,
    spool: BufWriter<SpooledTempFile>,
}

impl Sheet {
    fn new(format: Format, with_namespace: bool) -> Self {
        let parts = [(&NAMESPACE[..], with_namespace), (&TABLE, true), (&WIDE, format == Format::Wide)];
        let columns: Vec<_> =
            parts.iter().filter(|(_, is_shown)| *is_shown).flat_map(|(part, _)| *part).copied().collect();
        Self {
            format,
            columns,
            rows: Vec::new(),
            origins: Vec::new(),
            spool: BufWriter::new(SpooledTempFile::new(IN_MEMORY_BYTES)),
        }
    }

    /// A record that is not shown can still be the earlier of a pod's two.
    fn add(&mut self, record: Record, is_shown: bool, now: Timestamp) -> Result<()> {
        let offset = self.rows.last().map_or(0, |last| last.offset + last.length as u64);
        self.origins.push((record.origin(), is_shown.then_some(offset)));
        if !is_shown {
            return Ok(());
        }
        let names =
            [Some(&record.namespace), record.run.as_ref(), record.step.as_ref()].map(|name| name.map(Into::into));
        let (numbers, ended_at) = ([record.index, record.attempt], record.ended_at());
        let text = match self.format {
            Format::Json => output::json(&record)?.into_bytes(),
            Format::Csv => csv_row(record, false)?,
            Format::Table | Format::Wide => {
                let cells: Vec<_> = self.columns.iter().map(|(_, cell)| cell(&record, now)).collect();
                (cells.join("\t") + "\n").into_bytes()
            }
        };
        self.rows.push(Row { names, numbers, ended_at, offset, length: text.len() });
        self.spool.write_all(&text).context("cannot write a temporary file (set TMPDIR)")
    }

    fn drop_later_copies(&mut self) {
        let mut origins = std::mem::take(&mut self.origins);
        keep_earliest(&mut origins, |(origin, _)| *origin);
        let kept: HashSet<_> = origins.into_iter().filter_map(|(_, offset)| offset).collect();
        self.rows.retain(|row| kept.contains(&row.offset));
    }

    fn print(mut self, out: &mut dyn Write) -> Result<()> {
        match self.format {
            Format::Json => write!(out, "[")?,
            Format::Csv => {
                let with_header = csv_row(Record::default(), true)?;
                out.write_all(with_header.split_inclusive(|byte| *byte == b'\n').next().unwrap_or_default())?;
            }
            Format::Table | Format::Wide => {
                writeln!(out, "{}", self.columns.iter().map(|(title, _)| *title).collect::<Vec<_>>().join("\t"))?;
            }
        }
        self.rows.sort_unstable();
        let (mut spool, mut text) = (self.spool.into_inner().map_err(io::IntoInnerError::into_error)?, Vec::new());
        for (number, row) in self.rows.iter().enumerate() {
            text.resize(row.length, 0);
            spool.seek(SeekFrom::Start(row.offset))?;
            spool.read_exact(&mut text)?;
            match self.format {
                Format::Json => write!(out, "{}{}", if number == 0 { "" } else { ",\n " }, str::from_utf8(&text)?)?,
                Format::Csv | Format::Table | Format::Wide => out.write_all(&text)?,
            }
        }
        if self.format == Format::Json {
            writeln!(out, "]")?;
        }
        Ok(out.flush()?)
    }
}

pub async fn run(session: &Session, options: &Options, out: &mut dyn Write) -> Result<()> {
    let (api, namespace, now) = (&session.api, session.namespace(), session.api.now());
    let mut sheet = Sheet::new(options.output, namespace.is_none());
    let (mut has_records, mut added) = (false, Ok(()));
    let visit = |record: Record| {
        has_records = true;
        if added.is_ok() {
            let is_shown = options.selects(&record, now);
            added = sheet.add(record, is_shown, now);
        }
    };
    let gaps = match &options.run {
        Some(run) => read::run(api, namespace, run, visit).await?,
        None => read::all(api, namespace, visit).await?,
    };
    added?;
    sheet.drop_later_copies();
    output::warn_of(&gaps);
    if let Some(run) = options.run.as_ref().filter(|_| !has_records)
        && live::of_run(api, namespace, run, false, &installation::settings(api).await?).await?.is_empty()
    {
        return Err(session.unknown_run(run));
    }
    if matches!(options.output, Format::Json | Format::Csv) {
        return sheet.print(out);
    }
    if sheet.rows.is_empty() {
        output::tell(&format!("No records {} in {}.", if has_records { "match" } else { "found" }, session.place()));
        return Ok(());
    }
    sheet.print(&mut output::table(out))
}
