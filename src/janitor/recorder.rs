//! Gathers each run's ended pods into batches and has them written, one batch of a run at a time.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use tokio::time::Instant;

use super::{
    Alarm, Janitor,
    decide::Step,
    entry::{Entry, Urgency, Work},
};
use crate::{
    cluster::{ApiError, backoff},
    ledger::{Receipt, Record, Series, Writer, Written},
    metrics::Operation,
    pod::Uid,
};

const PARALLEL_WRITES: usize = 12;
const LEAVING_DELAY: Duration = Duration::from_millis(50);
const LONGEST_BACKOFF: Duration = Duration::from_secs(5);
/// Forgetting an idle run costs only a new read of its pages.
const IDLE_TIME: Duration = Duration::from_mins(5);
const MAX_IDLE_RUNS: usize = 1024;

#[derive(Default)]
pub struct Recorder {
    runs: HashMap<Series, Run>,
    ready: VecDeque<Series>,
    ready_in_background: VecDeque<Series>,
    writes_in_flight: usize,
}

struct Run {
    /// `None` while it is writing.
    writer: Option<Writer>,
    pending: VecDeque<Uid>,
    pending_in_background: VecDeque<Uid>,
    /// When the pending pods have waited long enough.
    due: Option<Instant>,
    failures: u32,
    last_used: Instant,
}

impl Run {
    fn pending_count(&self) -> usize {
        self.pending.len() + self.pending_in_background.len()
    }

    fn is_ready(&self, now: Instant) -> bool {
        self.writer.is_some() && self.due.is_some_and(|due| due <= now)
    }
}

impl Recorder {
    pub fn wake(&mut self, series: &Series, now: Instant) {
        if let Some(run) = self.runs.get(series).filter(|run| run.is_ready(now)) {
            if run.pending.is_empty() { &mut self.ready_in_background } else { &mut self.ready }
                .push_back(series.clone());
        }
    }

    /// Ends every wait for a fuller batch.
    pub fn hurry(&mut self) {
        for (series, run) in self.runs.iter_mut().filter(|(_, run)| !run.pending.is_empty() && run.failures == 0) {
            run.due = Some(Instant::now());
            self.ready.push_back(series.clone());
        }
    }

    pub fn is_writing(&self) -> bool {
        self.writes_in_flight > 0
    }

    pub fn forget_idle_runs(&mut self) {
        let idle_time = if self.runs.len() > MAX_IDLE_RUNS { Duration::from_secs(1) } else { IDLE_TIME };
        self.runs
            .retain(|_, run| run.writer.is_none() || run.pending_count() > 0 || run.last_used.elapsed() < idle_time);
    }
}

impl Janitor {
    pub(super) fn queue_record(&mut self, series: Series, uid: Uid, urgency: Urgency) {
        let (now, page_records) = (Instant::now(), self.settings.ledger.page_records);
        let run = self.recorder.runs.entry(series.clone()).or_insert_with(|| Run {
            writer: Some(Writer::new(series.clone(), page_records)),
            pending: VecDeque::new(),
            pending_in_background: VecDeque::new(),
            due: None,
            failures: 0,
            last_used: now,
        });
        let is_first_in_foreground = run.pending.is_empty() && urgency != Urgency::Background;
        if urgency == Urgency::Background { &mut run.pending_in_background } else { &mut run.pending }.push_back(uid);
        let delay = self.settings.ledger_batch_delay.unsigned_abs();
        let due = match urgency {
            _ if run.pending_count() >= page_records.into() => now,
            Urgency::Leaving => now + delay.min(LEAVING_DELAY),
            _ => now + delay,
        };
        if run.due.is_none_or(|set| due < set && run.failures == 0) {
            run.due = Some(due);
            self.set_alarm(due, Alarm::Batch(Box::new(series)));
        } else if is_first_in_foreground {
            self.recorder.wake(&series, now);
        }
    }

    pub(super) fn send_records(&mut self) {
        while self.recorder.writes_in_flight < PARALLEL_WRITES
            && let Some(series) =
                self.recorder.ready.pop_front().or_else(|| self.recorder.ready_in_background.pop_front())
        {
            if !self.recorder.runs.get(&series).is_some_and(|run| run.is_ready(Instant::now())) {
                continue;
            }
            let mut batch = self.take_batch(&series);
            let Some(run) = self.recorder.runs.get_mut(&series) else { continue };
            run.due = run.due.filter(|_| run.pending_count() > 0);
            let Some(mut writer) = run.writer.take_if(|_| !batch.is_empty()) else { continue };
            self.recorder.writes_in_flight += 1;
            let api = self.api.clone();
            let write = async move {
                let mut receipts = Vec::with_capacity(batch.len());
                let result = writer.write(&api, &mut batch, &mut receipts).await;
                (writer, receipts, result.map_err(|error| (error, batch)))
            };
            self.request(write, |janitor, (writer, receipts, result)| {
                janitor.on_written(series, writer, receipts, result);
            });
        }
    }

    fn take_batch(&mut self, series: &Series) -> Vec<Record> {
        let (mut batch, ledger) = (Vec::new(), self.settings.ledger);
        while batch.len() < ledger.page_records.into()
            && let Some(run) = self.recorder.runs.get_mut(series)
            && let Some(uid) = run.pending.pop_front().or_else(|| run.pending_in_background.pop_front())
        {
            let is_queued_here =
                |entry: &Entry| matches!(entry.work, Work::QueuedToRecord(_)) && entry.pod.series == *series;
            let Some(entry) = self.pods.get(&uid).filter(|entry| is_queued_here(entry)) else { continue };
            let work = if let Step::Record(ending) = self.next_step(&entry.pod) {
                batch.push(entry.pod.record(&ending, ledger.messages, self.api.now()));
                Work::InFlight
            } else {
                Work::None
            };
            self.pods.entry(uid).and_modify(|entry| entry.work = work);
        }
        batch
    }

    fn on_written(
        &mut self,
        series: Series,
        writer: Writer,
        receipts: Vec<Receipt>,
        result: Result<(), (ApiError, Vec<Record>)>,
    ) {
        self.recorder.writes_in_flight -= 1;
        let now = Instant::now();
        if let Some(run) = self.recorder.runs.get_mut(&series) {
            (run.writer, run.last_used) = (Some(writer), now);
            run.failures = if result.is_ok() { 0 } else { run.failures + 1 };
            if result.is_ok() {
                self.recorder.wake(&series, now);
            } else {
                let due = *run.due.insert(now + backoff(run.failures, LONGEST_BACKOFF));
                self.set_alarm(due, Alarm::Batch(Box::new(series)));
            }
        }
        for Receipt { record, written } in receipts {
            self.on_stored(&record, written);
            self.resume(record.pod_uid());
        }
        if let Err((error, unwritten)) = result {
            self.metrics.error(Operation::Record, &error);
            for uid in unwritten.iter().map(Record::pod_uid) {
                self.report_refusal(uid, Operation::Record, &error);
                self.resume(uid);
            }
        }
    }

    pub(super) fn on_stored(&mut self, record: &Record, written: Written) {
        let Some(entry) = self.pods.get_mut(&record.pod_uid()) else { return };
        let pod = &mut entry.pod;
        match written {
            Written::Now => record.log(None),
            Written::Never => record.log(Some("not stored: the namespace is being deleted")),
            // Whoever stored it did not get as far as the release, and may not have logged it.
            Written::Earlier if pod.is_protected() => record.log(Some("stored earlier")),
            Written::Earlier => {}
        }
        if written != Written::Earlier {
            self.metrics.outcome(
                &record.namespace,
                record.engine.into(),
                record.outcome.into(),
                &record.reason,
                record.lost_seconds(),
            );
            if record.outcome.is_own() && !pod.verdict.is_done() && !pod.history.vanished {
                self.metrics.holds_expired.inc();
            }
        }
        pod.recorded = Some(record.outcome);
        pod.ending = None;
    }

    /// Moves on a pod whose request has been answered.
    pub(super) fn resume(&mut self, uid: Uid) {
        self.pods.entry(uid).and_modify(|entry| entry.work = Work::None);
        self.advance(uid);
    }
}
