//! Turns batches of ended pods into records, has each run's writer store them, and tells the pods.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{
    batches::{Batches, TurnEnd},
    context::Context,
    pods::{Entry, Flight, Pods, Standing, Urgency},
    protocol::{LedgerReply, Report, Unstored, Written},
    refusals::Refusals,
    writer::{Receipt, Writer},
};
use crate::{
    cluster::ApiError,
    engine::{RunResult, RunState},
    ledger::{Item, Record, Series},
    lifecycle::{Phase, Policy},
    metrics::Operation,
    outcome::{Ending, Outcome, Rule, Verdict},
    pod::{Uid, node::NodeState},
};

const LONGEST_BACKOFF: Duration = Duration::from_secs(5);
/// Forgetting an idle run costs only a new read of its pages.
const IDLE_TIME: Duration = Duration::from_mins(5);
const MAX_IDLE_RUNS: usize = 1024;
/// Results wait in memory while the ledger is down. One that is dropped is found again after a restart.
const MAX_WAITING_RESULTS: usize = 20_000;

pub struct Recorder {
    pub batches: Batches,
    /// Each with the time of its last reply.
    writers: BTreeMap<Series, (Writer, Instant)>,
    /// These wait in their runs' batches, as pods do.
    results: BTreeMap<Uid, Box<RunResult>>,
}

impl Recorder {
    pub fn new(cx: &Context) -> Self {
        let delay =
            if cx.policy == Policy::Wait { cx.settings.ledger_batch_delay.unsigned_abs() } else { Duration::ZERO };
        Self {
            batches: Batches::new(cx.settings.ledger.page_records.into(), delay),
            writers: BTreeMap::new(),
            results: BTreeMap::new(),
        }
    }

    pub fn ask(&mut self, entry: &mut Entry, ending: Ending, now: Instant) {
        // An ending that rests on silence can still be corrected until it is written.
        if entry.pod.ending.is_none() && !ending.is_presumed && entry.pod.node != NodeState::Unreadable {
            entry.pod.ending = Some(Box::new(ending));
        }
        let urgency = entry.urgency();
        if entry.in_batch < Some(urgency) {
            entry.in_batch = Some(urgency);
            self.batches.add(&entry.pod.series, entry.pod.reference.uid, urgency, now);
        }
    }

    pub fn offer(&mut self, series: &Series, result: impl Into<Box<RunResult>>, now: Instant) {
        let (result, has_room) = (result.into(), self.results.len() < MAX_WAITING_RESULTS);
        // An aborted run's owner is about to go, and nothing else knows its result.
        let urgency = if result.result == RunState::Aborted { Urgency::Deleting } else { Urgency::Normal };
        if has_room && !self.results.contains_key(&result.uid) {
            self.batches.add(series, result.uid, urgency, now);
            self.results.insert(result.uid, result);
        }
    }

    pub fn is_idle(&self) -> bool {
        !self.batches.is_writing() && self.results.is_empty()
    }

    pub fn recent_runs(&self) -> impl Iterator<Item = &Series> {
        self.writers.keys()
    }

    pub fn send(&mut self, pods: &mut Pods, cx: &mut Context) {
        let (now, size) = (cx.now.instant, usize::from(cx.settings.ledger.page_records));
        while let Some(series) = self.batches.next_turn(now) {
            let (writer, _) = self.writers.entry(series.clone()).or_insert_with(|| (Writer::default(), now));
            if !writer.has_batch() {
                writer.begin(take_items(&mut self.batches, &mut self.results, &series, size, pods, cx));
            }
            if writer.has_batch() {
                cx.send(writer.request(&series, size, now), self.batches.failures(&series));
            } else {
                self.batches.end_turn(&series, TurnEnd::Written, now);
            }
        }
    }

    pub fn on_reply(
        &mut self,
        series: &Series,
        reply: Result<LedgerReply, ApiError>,
        pods: &mut Pods,
        refusals: &mut Refusals,
        cx: &mut Context,
    ) {
        let now = cx.now.instant;
        let Some((writer, last_used)) = self.writers.get_mut(series) else { return };
        *last_used = now;
        let end = match writer.on_reply(reply, now) {
            Ok(receipts) => {
                for receipt in receipts {
                    note_stored(receipt, pods, cx);
                }
                if writer.has_batch() { TurnEnd::Midway } else { TurnEnd::Written }
            }
            // The namespace takes its ledgers along, so the log is all that there can be.
            Err(error) if error.is_namespace_ending(&series.namespace) => {
                for item in writer.abandon() {
                    note_unstored(item, Unstored::NamespaceEnding, pods, cx);
                }
                TurnEnd::Written
            }
            Err(error) => {
                let (mut unwritten, failures) = (writer.abandon(), self.batches.failures(series) + 1);
                let first = unwritten.first().and_then(|item| pods.get(item.uid()));
                cx.report_failure(Operation::Record, first.map(|entry| &entry.pod), &error);
                if cx.gives_up(failures, &error) {
                    unwritten.extend(take_items(&mut self.batches, &mut self.results, series, usize::MAX, pods, cx));
                    for item in unwritten.drain(..) {
                        note_unstored(item, Unstored::Refused(error.clone()), pods, cx);
                    }
                }
                for item in unwritten {
                    if let Item::Result(result) = item {
                        self.offer(series, result, now);
                    } else if let Some(entry) = pods.change(item.uid()) {
                        entry.flight = None;
                        refusals.note(entry, Operation::Record, &error, cx);
                    }
                }
                TurnEnd::Failed { retry_at: cx.retry_at(failures, LONGEST_BACKOFF) }
            }
        };
        self.batches.end_turn(series, end, now);
    }

    pub fn writers(&mut self) -> impl Iterator<Item = &mut Writer> {
        self.writers.values_mut().map(|(writer, _)| writer)
    }

    pub fn forget_idle_runs(&mut self, now: Instant) {
        let idle_time = if self.writers.len() > MAX_IDLE_RUNS { Duration::from_secs(1) } else { IDLE_TIME };
        self.writers.retain(|series, (_, last_used)| now - *last_used < idle_time || self.batches.has_work_for(series));
    }
}

/// The phase is decided again when a pod's turn comes, so nothing acts on old news.
fn take_items(
    batches: &mut Batches,
    results: &mut BTreeMap<Uid, Box<RunResult>>,
    series: &Series,
    most: usize,
    pods: &mut Pods,
    cx: &mut Context,
) -> Vec<Item> {
    let mut items = Vec::new();
    while items.len() < most
        && let Some(uid) = batches.take(series)
    {
        let Some(entry) = pods.change(uid) else {
            items.extend(results.remove(&uid).map(Item::Result));
            continue;
        };
        let is_waiting = entry.in_batch.take().is_some() && entry.flight.is_none();
        let (true, Phase::Recording(ending)) = (is_waiting, cx.phase(&entry.pod)) else { continue };
        let item = Item::Record(entry.pod.record(&ending, cx.settings.ledger.messages, cx.now.cluster).into());
        // Only `LetGo` gets this far without the owner's word, and a guess must not be stored for good.
        if let Some(owner) = entry.pod.identity.engine.owner
            && cx.policy != Policy::Wait
            && entry.pod.is_needed()
            && (ending.outcome, entry.pod.word.verdict) == (Outcome::Succeeded, Verdict::Unreadable)
        {
            note_unstored(item, Unstored::OwnerUnreadable(owner.kind), pods, cx);
        } else {
            entry.flight = Some(Flight::Record);
            items.push(item);
        }
    }
    items
}

fn note_stored(Receipt { item, page, is_ours }: Receipt, pods: &mut Pods, cx: &mut Context) {
    let (Some(entry), Item::Record(record)) = (pods.change(item.uid()), item) else { return };
    let (was_reported, pod) = (entry.standing == Standing::Reported, &entry.pod);
    let written = match (is_ours, was_reported) {
        (true, false) => Some(Written::Now),
        (true, true) => Some(Written::Again),
        // Whoever stored it did not get as far as the release, and may not have logged it.
        (false, false) => pod.is_protected().then_some(Written::Earlier),
        (false, true) => None,
    };
    entry.page = Some(page);
    close(entry, &record);
    if let Some(written) = written {
        cx.report(Report::Recorded(record, written));
    }
}

fn note_unstored(item: Item, why: Unstored, pods: &mut Pods, cx: &mut Context) {
    let (Some(entry), Item::Record(record)) = (pods.change(item.uid()), item) else { return };
    let was_reported = entry.standing == Standing::Reported;
    close(entry, &record);
    if !was_reported {
        cx.report(Report::Unstored(record, why));
    }
}

/// The ending is kept until the release has been seen, in case the record has to be written again. It is the stored
/// one, since an earlier writer may have known more than can be found out now.
fn close(entry: &mut Entry, record: &Record) {
    (entry.flight, entry.standing, entry.pod.recorded) = (None, Standing::Reported, Some(record.outcome));
    if entry.pod.ending.as_ref().is_none_or(|own| own.outcome != record.outcome || own.reason != record.reason) {
        let (reason, message) = (record.reason.as_str().into(), record.message.as_deref().map(Into::into));
        let (rule, exit) =
            (record.rule.as_deref().and_then(Rule::named).map(|it| it.name), entry.pod.view.status.exit.clone());
        entry.pod.ending =
            Some(Box::new(Ending { outcome: record.outcome, reason, message, exit, rule, ..Ending::default() }));
    }
}
