//! Prints records in order. Rows wait in a temporary file while only their sort keys stay in memory.

use std::{
    collections::HashSet,
    io::{self, BufWriter, Read, Seek, SeekFrom, Write},
};

use anyhow::{Context, Result};
use compact_str::CompactString;
use jiff::Timestamp;
use tempfile::SpooledTempFile;

use super::Format;
use crate::{
    cli::{
        output::{self, cell, span},
        table::{self, ALWAYS, Look, Table},
        yaml,
    },
    ledger::Record,
    text,
};

const IN_MEMORY_BYTES: usize = 4 << 20;

type Column = table::Column<fn(&Record, Timestamp) -> String>;

static NAMESPACE: [Column; 1] = [Column { title: "NAMESPACE", need: ALWAYS, cell: |it, _| cell(Some(&it.namespace)) }];
static TABLE: [Column; 9] = [
    Column { title: "POD", need: ALWAYS, cell: |it, _| cell(Some(&it.pod)) },
    Column { title: "RUN", need: 1, cell: |it, _| cell(it.run.as_ref()) },
    Column { title: "STEP", need: 2, cell: |it, _| cell(it.step.as_ref()) },
    Column { title: "INDEX", need: 6, cell: |it, _| cell(it.index) },
    Column { title: "ATTEMPT", need: 3, cell: |it, _| cell(it.attempt) },
    Column {
        title: "OUTCOME",
        need: ALWAYS,
        cell: |it, _| output::style_of(it.outcome).apply_to(it.outcome).to_string(),
    },
    Column { title: "REASON", need: ALWAYS, cell: |it, _| cell(Some(&it.reason)) },
    Column { title: "EXIT", need: 4, cell: |it, _| cell(it.exit_code) },
    Column { title: "AGE", need: 5, cell: |it, now| span(now.duration_since(it.ended_at())) },
];
static WIDE: [Column; 6] = [
    Column { title: "DURATION", need: ALWAYS, cell: |it, _| cell(it.duration().map(span)) },
    Column { title: "PHASE", need: ALWAYS, cell: |it, _| cell(it.phase.map(<&str>::from)) },
    Column { title: "NODE", need: ALWAYS, cell: |it, _| cell(it.node.as_ref()) },
    Column { title: "INSTANCE-TYPE", need: ALWAYS, cell: |it, _| cell(it.instance_type.as_ref()) },
    Column { title: "SPOT", need: ALWAYS, cell: |it, _| cell(it.spot) },
    Column { title: "MESSAGE", need: ALWAYS, cell: |it, _| cell(it.message.as_ref()) },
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
    let Record { container, image, zone, owner_uid, rule, .. } = &mut record;
    [container, image, zone, owner_uid, rule].into_iter().flatten().for_each(defuse);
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

pub struct Sheet {
    format: Format,
    has_headers: bool,
    now: Timestamp,
    columns: Vec<&'static Column>,
    table: Table,
    rows: Vec<Row>,
    spool: BufWriter<SpooledTempFile>,
    /// The first row that could not be added. Printing reports it.
    failure: Option<anyhow::Error>,
}

impl Sheet {
    pub fn new(format: Format, with_namespace: bool, has_headers: bool, now: Timestamp) -> Self {
        let is_wide = format == Format::Wide;
        let parts = [(&NAMESPACE[..], with_namespace), (&TABLE, true), (&WIDE, is_wide)];
        let columns: Vec<_> = parts.iter().filter(|(_, is_shown)| *is_shown).flat_map(|(part, _)| *part).collect();
        let table = Table::new(&columns, Look { has_headers, is_wide });
        let spool = BufWriter::new(SpooledTempFile::new(IN_MEMORY_BYTES));
        Self { format, has_headers, now, columns, table, rows: Vec::new(), spool, failure: None }
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    fn spool(&mut self, record: Record) -> Result<usize> {
        let text = match self.format {
            Format::Json => output::json(&record)?.into_bytes(),
            Format::Yaml => yaml::to_string(&[record])?.into_bytes(),
            Format::Csv => csv_row(record, false)?,
            Format::Name | Format::Indexes => format!("pod/{}\n", cell(Some(&record.pod))).into_bytes(),
            Format::Table | Format::Wide => {
                let cells: Vec<_> = self.columns.iter().map(|column| (column.cell)(&record, self.now)).collect();
                self.table.measure(&cells);
                // A cell that is inert holds no tab.
                cells.join("\t").into_bytes()
            }
        };
        self.spool.write_all(&text).context("cannot write a temporary file (set TMPDIR)").map(|()| text.len())
    }

    /// Returns what `keep` knows the row by.
    pub fn add(&mut self, record: Record) -> u64 {
        let offset = self.rows.last().map_or(0, |last| last.offset + last.length as u64);
        let names =
            [Some(&record.namespace), record.run.as_ref(), record.step.as_ref()].map(|name| name.map(Into::into));
        let (numbers, ended_at) = ([record.index, record.attempt], record.ended_at());
        let length = self.spool(record).map_err(|error| self.failure.get_or_insert(error)).unwrap_or_default();
        self.rows.push(Row { names, numbers, ended_at, offset, length });
        offset
    }

    pub fn keep(&mut self, kept: &HashSet<u64>) {
        self.rows.retain(|row| kept.contains(&row.offset));
    }

    pub fn print(mut self, out: &mut dyn Write) -> Result<()> {
        self.failure.map_or(Ok(()), Err)?;
        match self.format {
            Format::Json => write!(out, "[")?,
            Format::Yaml if self.rows.is_empty() => writeln!(out, "[]")?,
            Format::Csv if self.has_headers => {
                let with_header = csv_row(Record::default(), true)?;
                out.write_all(with_header.split_inclusive(|byte| *byte == b'\n').next().unwrap_or_default())?;
            }
            Format::Table | Format::Wide => self.table.begin(out)?,
            _ => {}
        }
        self.rows.sort_unstable();
        let (mut spool, mut text) = (self.spool.into_inner().map_err(io::IntoInnerError::into_error)?, Vec::new());
        for (number, row) in self.rows.iter().enumerate() {
            text.resize(row.length, 0);
            spool.seek(SeekFrom::Start(row.offset))?;
            spool.read_exact(&mut text)?;
            match self.format {
                Format::Json => write!(out, "{}{}", if number == 0 { "" } else { ",\n " }, str::from_utf8(&text)?)?,
                Format::Table | Format::Wide => self.table.row(out, str::from_utf8(&text)?.split('\t'))?,
                _ => out.write_all(&text)?,
            }
        }
        if self.format == Format::Json {
            writeln!(out, "]")?;
        }
        Ok(out.flush()?)
    }
}
