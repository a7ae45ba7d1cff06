//! `podledger report`: what was used and what was lost, by machine or by work.

use std::{cmp::Ordering, collections::BTreeMap, io::Write};

use anyhow::Result;
use clap::{Args, ValueEnum};
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::{
    filter::{Filter, is_among},
    lookup::{Ticket, Workflows},
    output::{self, Format, ListFormat, cell, moment, span},
    session::Session,
    table::{self, ALWAYS, Look, Table},
};
use crate::{
    ledger::{
        Record, keep_earliest,
        read::{self, Extent},
    },
    outcome::{Counts, Loss, Outcome},
    pod::amount::Cores,
    runs,
    text::{self, Shared},
    values::duration,
};

const BAR_CELLS: usize = 10;

#[derive(Args)]
pub struct Options {
    /// What to group the pods by
    #[arg(long, value_enum, ignore_case = true, default_value_t = By::InstanceType)]
    by: By,
    /// Count the pods that ended within this time
    #[arg(long, value_parser = duration, value_name = "DURATION", default_value = "7d")]
    since: SignedDuration,
    #[command(flatten)]
    filter: Filter,
    /// The output format
    #[arg(short, long, value_enum, ignore_case = true, default_value_t = ListFormat::Table)]
    output: ListFormat,
    /// Leave out the column names and the notes
    #[arg(long)]
    no_headers: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum By {
    InstanceType,
    Zone,
    Node,
    Task,
    Workflow,
}

impl By {
    fn title(self) -> &'static str {
        match self {
            Self::InstanceType => "INSTANCE-TYPE",
            Self::Zone => "ZONE",
            Self::Node => "NODE",
            Self::Task => "TASK",
            Self::Workflow => "WORKFLOW",
        }
    }

    fn name_of(self, record: &Record) -> Option<&String> {
        match self {
            Self::InstanceType => record.instance_type.as_ref(),
            Self::Zone => record.zone.as_ref(),
            Self::Node => record.node.as_ref(),
            Self::Task => record.task.as_ref(),
            Self::Workflow => None,
        }
    }

    /// A full node or a busy queue would have taken the pod on any type of machine, in any zone.
    fn answers_for(self, loss: Loss) -> bool {
        loss == Loss::Machine || !matches!(self, Self::InstanceType | Self::Zone)
    }
}

/// What one record adds to its row. Each is kept until all are read, since an earlier copy may yet replace it.
struct Share {
    name: Option<Shared>,
    workflow: Ticket,
    outcome: Outcome,
    loss: Option<Loss>,
    is_oom_kill: bool,
    cpu_hours: f64,
    gpu_hours: f64,
}

impl Share {
    fn of(record: &Record, by: By, workflow: Ticket) -> Self {
        let hours = record.duration().unwrap_or_default().as_secs_f64() / 3600.0;
        Self {
            name: by.name_of(record).and_then(text::shared),
            workflow,
            outcome: record.outcome,
            loss: record.loss(),
            is_oom_kill: runs::is_oom_kill(record),
            cpu_hours: record.cpu.map_or(0.0, Cores::count) * hours,
            gpu_hours: record.gpu.unwrap_or_default() as f64 * hours,
        }
    }
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    name: Option<String>,
    pods: usize,
    #[serde(flatten)]
    counts: Counts,
    oom_killed: usize,
    cpu_hours: f64,
    gpu_hours: f64,
    lost_cpu_hours: f64,
    lost_gpu_hours: f64,
    preemption_rate: f64,
    evicted_for_pressure: usize,
    preempted_by_scheduler: usize,
}

impl Row {
    fn add(&mut self, share: &Share, by: By) {
        self.pods += 1;
        self.oom_killed += usize::from(share.is_oom_kill);
        self.cpu_hours += share.cpu_hours;
        self.gpu_hours += share.gpu_hours;
        self.evicted_for_pressure += usize::from(share.loss == Some(Loss::Pressure));
        self.preempted_by_scheduler += usize::from(share.loss == Some(Loss::Scheduler));
        if share.loss.is_none_or(|loss| by.answers_for(loss)) {
            self.counts.add(share.outcome);
            if share.loss.is_some() {
                self.lost_cpu_hours += share.cpu_hours;
                self.lost_gpu_hours += share.gpu_hours;
            }
        }
        self.preemption_rate = self.counts.preempted as f64 / self.pods as f64;
    }

    /// Sums of fractions pick up noise in their last digits, which would show in JSON and break ties.
    fn round(&mut self) {
        let Self { cpu_hours, gpu_hours, lost_cpu_hours, lost_gpu_hours, preemption_rate, .. } = self;
        for figure in [cpu_hours, gpu_hours, lost_cpu_hours, lost_gpu_hours, preemption_rate] {
            *figure = (*figure * 1e6).round() / 1e6;
        }
    }

    /// The worst row has the greatest.
    fn badness(&self) -> impl PartialOrd {
        let others = self.evicted_for_pressure + self.preempted_by_scheduler;
        let troubles = (self.oom_killed, self.counts.failed, others);
        (self.lost_gpu_hours, self.lost_cpu_hours, self.preemption_rate, troubles, self.gpu_hours, self.cpu_hours)
    }

    /// Any preemption at all fills one cell.
    fn bar(&self) -> String {
        let filled = (self.counts.preempted * BAR_CELLS).div_ceil(self.pods.max(1));
        let style = output::style_of(Outcome::Preempted);
        format!("{}{}", style.apply_to("█".repeat(filled)), "░".repeat(BAR_CELLS - filled))
    }
}

/// Zero is kept for nothing at all.
fn amount(value: f64) -> String {
    match value {
        ..=0.0 => "0".into(),
        ..0.05 => "<0.1".into(),
        ..99.95 => format!("{value:.1}"),
        _ => format!("{value:.0}"),
    }
}

type Column = table::Column<fn(&Row) -> String>;

const COLUMNS: [Column; 11] = [
    Column { title: "PODS", need: 9, cell: |it| it.pods.to_string() },
    Column { title: "PREEMPTED", need: 1, cell: |it| it.counts.preempted.to_string() },
    Column { title: "RATE", need: ALWAYS, cell: |it| format!("{}%", amount(it.preemption_rate * 100.0)) },
    Column { title: "", need: 8, cell: Row::bar },
    Column { title: "OOM", need: 7, cell: |it| it.oom_killed.to_string() },
    Column { title: "CPU-H", need: 5, cell: |it| amount(it.cpu_hours) },
    Column { title: "CPU-LOST", need: 11, cell: |it| amount(it.lost_cpu_hours) },
    Column { title: "GPU-H", need: 4, cell: |it| amount(it.gpu_hours) },
    Column { title: "GPU-LOST", need: 10, cell: |it| amount(it.lost_gpu_hours) },
    Column { title: "PRESSURE", need: 3, cell: |it| it.evicted_for_pressure.to_string() },
    Column { title: "SCHEDULER", need: 2, cell: |it| it.preempted_by_scheduler.to_string() },
];

/// The rows, worst first, and when the oldest record's pod ended, unless that was before `--since`.
async fn rows(session: &Session, options: &Options, now: Timestamp) -> Result<(Vec<Row>, Option<Timestamp>)> {
    let (mut workflows, mut shares, mut oldest) = (Workflows::default(), Vec::new(), None::<Timestamp>);
    let needs_workflows = options.by == By::Workflow || !options.filter.workflow.is_empty();
    let extent = if needs_workflows { Extent::Runs } else { Extent::Pages };
    let reading = read::within(&session.api, session.namespace(), Some(options.since), extent, |record| {
        oldest = oldest.into_iter().chain([record.ended_at()]).min();
        let is_counted = now.duration_since(record.ended_at()) <= options.since && options.filter.selects(&record);
        let workflow = workflows.note(&record);
        shares.push((record.origin(), is_counted.then(|| Share::of(&record, options.by, workflow))));
    })
    .await?;
    output::warn_of(&reading);
    keep_earliest(&mut shares, |(origin, _)| *origin);
    let (workflows, mut by_name) = (workflows.settle(&reading.results), BTreeMap::<_, Row>::new());
    for share in shares.iter().filter_map(|(_, share)| share.as_ref()) {
        let workflow = workflows.of(share.workflow);
        if is_among(&options.filter.workflow, workflow) {
            let name = if options.by == By::Workflow { workflow } else { share.name.as_deref() };
            by_name.entry(name).or_default().add(share, options.by);
        }
    }
    let mut rows: Vec<_> = by_name.into_iter().map(|(name, row)| Row { name: name.map(Into::into), ..row }).collect();
    rows.iter_mut().for_each(Row::round);
    rows.sort_by(|a, b| b.badness().partial_cmp(&a.badness()).unwrap_or(Ordering::Equal));
    Ok((rows, oldest.filter(|_| !reading.has_older)))
}

fn print_table(out: &mut dyn Write, rows: &[Row], options: &Options) -> std::io::Result<()> {
    let name = Column { title: options.by.title(), need: ALWAYS, cell: |it| cell(it.name.as_ref()) };
    let look = Look { has_headers: !options.no_headers, is_wide: options.output == ListFormat::Wide };
    let says_nothing = |column: &Column| {
        let is_optional = ["GPU-H", "GPU-LOST", "PRESSURE", "SCHEDULER"].contains(&column.title);
        is_optional && look.has_headers && !look.is_wide && rows.iter().all(|row| (column.cell)(row) == "0")
    };
    let columns: Vec<_> = [&name].into_iter().chain(COLUMNS.iter().filter(|it| !says_nothing(it))).collect();
    let cells: Vec<_> = rows.iter().map(|row| columns.iter().map(|column| (column.cell)(row)).collect()).collect();
    Table::new(&columns, look).print(out, &cells)
}

fn notes(rows: &[Row], options: &Options) -> Option<String> {
    let (pressure, scheduler) = rows.iter().fold((0, 0), |(pressure, scheduler), row| {
        (pressure + row.evicted_for_pressure, scheduler + row.preempted_by_scheduler)
    });
    let kinds = [(pressure, "evicted for node pressure"), (scheduler, "preempted by a scheduler or queue")];
    let kinds: Vec<_> =
        kinds.iter().filter(|(pods, _)| *pods > 0).map(|(pods, what)| format!("{pods} {what}")).collect();
    let lead = if options.by.answers_for(Loss::Pressure) { "Among the preempted" } else { "Not counted as preempted" };
    (!kinds.is_empty()).then(|| format!("{lead}: {}.", kinds.join(", ")))
}

pub async fn run(session: &Session, options: &Options, out: &mut dyn Write) -> Result<()> {
    let now = session.api.now();
    let (rows, oldest) = rows(session, options, now).await?;
    let reach = oldest
        .filter(|oldest| now.duration_since(*oldest) < options.since)
        .map(|oldest| format!("The records reach back only to {}, not {}.", moment(oldest, now), span(options.since)));
    let format = Format::from(options.output);
    if rows.is_empty() && format == Format::Text {
        session.tell_none(&format!("No records from the last {} found", span(options.since))).await;
        return Ok(());
    }
    let has_notes = format == Format::Text && options.output != ListFormat::Name && !options.no_headers;
    reach.iter().filter(|_| !has_notes).for_each(|reach| output::tell(reach));
    format.print(out, &rows, |out| {
        if options.output == ListFormat::Name {
            return Ok(rows
                .iter()
                .flat_map(|row| &row.name)
                .try_for_each(|name| writeln!(out, "{}", cell(Some(name))))?);
        }
        print_table(out, &rows, options)?;
        for (number, note) in notes(&rows, options).iter().chain(&reach).filter(|_| has_notes).enumerate() {
            write!(out, "{}", if number == 0 { "\n" } else { "" })?;
            output::paragraph(out, "", "", note)?;
        }
        Ok(())
    })
}
