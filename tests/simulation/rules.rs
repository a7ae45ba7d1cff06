//! The guarantees, checked from the cluster's side. Nothing here asks the core what it believes, but for its alerts.

use std::{collections::BTreeMap, time::Duration};

use podledger::{
    engine::{RunResult, RunState},
    janitor::core::Request,
    ledger::{Item, Record, Series},
    lifecycle::{PodWrite, Policy},
    metrics::Watched,
    outcome::Outcome::{self, Aborted, Failed, Succeeded},
};
use strum::VariantArray;

use crate::{
    cluster::{DOOMED, Id, NAMESPACES, Pod},
    objects::{self, OUR_FINALIZER},
    process::Pid,
    server::Call,
    workload::{Place, Plot},
    world::{HOLD_CAP, World},
};

/// The window's limit, and those of the ledger's writes, node and owner reads, pruning, summaries, Events and lists of runs.
const MAX_IN_FLIGHT: usize = 256 + 12 + 8 + 4 + 4 + 1 + 1 + 1;
/// Without faults a pod goes this soon: a batch's delay, and the seconds at which pods are looked at. It is well
/// under the core's periodic pass, which would otherwise hide a missed wake-up.
const PROMPT: Duration = Duration::from_secs(3);
/// Past so many in a run, the release of a pod that nobody is deleting may yield to engines for so long.
const YIELDING: (usize, Duration) = (128, Duration::from_secs(30));
const ALERT_AFTER: Duration = Duration::from_mins(2);
/// How long after a list a page may be created, with the time that the list's reply can take.
const TRUST: Duration = Duration::from_secs(20 + 30);
const KUBELET_PATIENCE: i64 = 30;
const REASON_DELAY: i64 = 3;

#[derive(Debug, Default)]
pub struct Tally(BTreeMap<&'static str, u64>);

impl Tally {
    pub fn note(&mut self, event: &'static str) {
        self.note_many(event, 1);
    }

    pub fn note_many(&mut self, event: &'static str, count: u64) {
        let total = self.0.entry(event).or_default();
        *total = total.wrapping_add(count);
    }

    pub fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|(event, count)| self.note_many(event, *count));
    }

    pub fn count(&self, event: &str) -> u64 {
        self.0.get(event).copied().unwrap_or_default()
    }
}

impl World {
    pub fn check_send(&mut self, pid: Pid, request: &Request) {
        let process = self.processes[pid].as_mut().unwrap();
        process.in_flight += 1;
        assert!(process.in_flight <= MAX_IN_FLIGHT, "too many requests are in flight");
        assert!(process.paused_until <= self.time, "{request:?} was sent in spite of a 429");
        if let Request::DeletePage(series, head) = request
            && self.weather.is_calm
        {
            let page = self.cluster.pages.get(series).and_then(|pages| pages.get(&head.number));
            let records =
                page.into_iter().flat_map(|page| &page.items).filter(|item| matches!(***item, Item::Record(_)));
            let mut pods = records.map(|record| objects::id_of(record.uid()));
            let is_kept = |id| self.cluster.pods.get(&id).is_some_and(|pod: &Pod| pod.finalizers.ours);
            assert!(!pods.any(is_kept), "a page with an unreleased pod is pruned");
        }
    }

    pub fn note_pruned(&mut self, series: &Series) {
        self.tally.note("pages pruned");
        self.pruned_at.insert(series.clone(), self.time);
    }

    /// Whether the engine has been done with the pod, if only in a history that a restore undid.
    fn is_engine_done(&self, id: Id) -> bool {
        let life = &self.lives[id];
        let Place::Subtask { workflow, .. } = life.place else { return true };
        life.was_saved || self.runs[workflow].was_ended || (life.namespace == DOOMED && self.was_doomed)
    }

    fn was_aborted(&self, id: Id) -> bool {
        matches!(self.lives[id].place, Place::Subtask { workflow, .. } if self.runs[workflow].was_ended)
    }

    fn is_past_cap(&self, pod: &Pod) -> bool {
        pod.deletion.is_some_and(|(first, ..)| first + HOLD_CAP <= self.second())
    }

    pub fn check_patch(&mut self, call: &Call, id: Id, write: &PodWrite, before: &Pod, after: &Pod) {
        let (life, recorded) = (&self.lives[id], self.cluster.recorded.get(&id).copied());
        let story = format_args!("pod {id} ({:?}, {:?}), which was {before:?},", life.plot, life.script);
        let is_engines = |name: &&str| name.starts_with("flyte") && matches!(life.place, Place::Subtask { .. });
        assert!(
            write.removed_finalizers.iter().all(|name| *name == OUR_FINALIZER || is_engines(name)),
            "{story} loses another's finalizer"
        );
        assert!(write.labels.iter().all(|(key, _)| key.starts_with("podledger.io/")), "{story} gets another's label");
        let stays = write.skips_field_tracking && !after.is_due_to_vanish();
        assert!(!stays || life.was_shaken, "{story} stays and loses its managed fields");
        let is_written_down =
            recorded.is_some() || (life.was_printed && (call.policy != Policy::Wait || life.namespace == DOOMED));

        if !before.finalizers.ours && after.finalizers.ours {
            assert!(!before.may_have_ended() && !before.labels.released, "{story} is adopted");
            self.tally.note("adoptions");
        }
        if before.finalizers.ours && !after.finalizers.ours {
            if call.policy == Policy::Wait {
                assert!(is_written_down, "{story} is released before it is recorded");
                let needs_hold = recorded.is_some_and(Outcome::has_own_result) && !life.was_shaken;
                assert!(!needs_hold || self.is_engine_done(id) || self.is_past_cap(before), "{story} is not held");
            } else {
                let has_ended = before.exit.is_some() || after.is_due_to_vanish();
                assert!(is_written_down || !has_ended, "{story} is released by hand with no record, stored or printed");
            }
        }
        if before.finalizers.engine && !after.finalizers.engine {
            let is_lost = life.plot == Plot::LoseNode;
            assert!(is_written_down && before.deletion.is_some(), "{story} is freed from its engine too early");
            assert!(self.is_engine_done(id) || is_lost, "{story} is freed while its engine needs it");
            self.tally.note("engine finalizers removed");
        }
        self.lives[id].was_unprotected |= call.policy != Policy::Wait;
    }

    /// Whether `docs/guarantees.md` allows this outcome in place of the true one.
    fn is_excused(&self, id: Id, outcome: Outcome) -> bool {
        let (life, is_calm) = (&self.lives[id], self.weather.is_calm);
        let is_loose = life.misses_webhook || life.was_unprotected;
        match (life.plot, outcome) {
            // The deletion of its namespace cut its script short.
            _ if life.namespace == DOOMED && self.was_doomed => true,
            // Nothing kept it until the failure was saved, or its hold was cut short.
            (Plot::Raise, Succeeded) => is_loose || life.was_shaken,
            // The Event came too late, or could not be read.
            (Plot::FillDisk, Succeeded) => !is_calm || life.was_shaken,
            // Nobody saw whether the exit or the deletion came first, and then the exit code decides.
            (Plot::AbortAndExit0, Succeeded) => !is_calm,
            (Plot::Abort, Failed) => life.was_shaken,
            // Its node could not be read, or the pod was gone before the node was known to be.
            (Plot::LoseNode, Aborted) => !is_calm || is_loose,
            // Nobody saw the order, and a clock that stepped put the workflow's deletion before the exit.
            (_, Aborted) if life.was_shaken && self.was_aborted(id) => true,
            // It vanished while no janitor watched, and was recorded as last seen.
            (_, Aborted) => !is_calm && (is_loose || life.was_shaken) && !self.cluster.pods.contains_key(&id),
            _ => false,
        }
    }

    pub fn check_record(&mut self, record: &Record) {
        let id = objects::id_of(record.pod_uid());
        let life = &self.lives[id];
        if !self.cluster.recorded.contains_key(&id) && record.outcome != life.plot.outcome() {
            assert!(
                self.is_excused(id, record.outcome),
                "pod {id} ({:?}, {:?}) gets {record:?}",
                life.plot,
                life.script
            );
            self.tally.note("records within a stated limit");
        }
    }

    pub fn check_result(&mut self, result: &RunResult) {
        let number = objects::number_in(&result.run);
        let is_true = matches!(result.result, RunState::Failed | RunState::Aborted) && self.runs[number].was_ended;
        assert!(is_true, "run {number} gets {result:?}");
        self.tally.note("results stored");
    }

    pub fn check_single(&mut self, call: &Call, series: &Series, item: &Item) {
        let mut stored = self.cluster.pages.get(series).into_iter().flatten().flat_map(|(_, page)| &page.items);
        if stored.any(|other| other.uid() == item.uid()) {
            let was_pruned_meanwhile = self.pruned_at.get(series).is_some_and(|at| *at + TRUST > call.sent);
            assert!(was_pruned_meanwhile, "{item:?} is stored twice in {series:?}");
            self.tally.note("second records from a write that raced the pruner");
        }
    }

    /// Whether podledger alone has something to do for this pod.
    fn is_owed(&self, id: Id, pod: &Pod) -> bool {
        let life = &self.lives[id];
        let is_unanswered = |(_, deadline, _)| deadline + KUBELET_PATIENCE <= self.second();
        let has_no_kubelet = life.node.is_none_or(|node| !self.cluster.nodes.contains(&node));
        let has_ended =
            pod.exit.is_some() || pod.deletion.is_some_and(|deletion| has_no_kubelet || is_unanswered(deletion));
        if !has_ended {
            return life.misses_webhook && !life.was_unprotected && !pod.finalizers.ours && pod.deletion.is_none();
        }
        let is_done = match life.place {
            Place::OptedIn { .. } => true,
            Place::Subtask { workflow, index } => {
                self.is_doomed(id)
                    || self
                        .cluster
                        .workflows
                        .get(&workflow)
                        .is_none_or(|it| it.is_finished || it.saved.contains_key(&index))
            }
        };
        // Found cold, a pod that exited 0 after its deletion looks like one with a result, and is held like one.
        let may_be_held = life.plot.outcome().has_own_result() || (!self.weather.is_calm && pod.exit.is_some());
        let may_get_reason = pod.deletion.is_some_and(|(first, ..)| self.second() < first + REASON_DELAY);
        let is_waiting =
            if may_be_held { !self.is_past_cap(pod) } else { life.plot.outcome() == Aborted && may_get_reason };
        let is_free = is_done || !is_waiting;
        (pod.finalizers.ours && is_free) || (pod.finalizers.engine && pod.deletion.is_some() && is_done)
    }

    fn may_yield(&self, id: Id, pod: &Pod) -> bool {
        let own = &self.lives[id];
        let run = self.lives.iter().filter(|other| (other.namespace, other.place) == (own.namespace, own.place));
        // Its wait goes on being counted when it is deleted, and must then end.
        let is_awaited =
            pod.deletion.is_some_and(|(first, ..)| self.second() - first >= PROMPT.as_secs().cast_signed());
        !is_awaited && self.cluster.recorded.contains_key(&id) && run.count() > YIELDING.0
    }

    /// Looks at every pod, once a second.
    pub fn check_waits(&mut self) {
        for (id, pod) in &self.cluster.pods {
            let is_owed = self.is_owed(*id, pod);
            let since = &mut self.lives[*id].owed_since;
            *since = is_owed.then(|| since.unwrap_or(self.time));
            let waited = self.time - since.unwrap_or(self.time);
            let is_prompt = || waited < PROMPT || (waited < PROMPT + YIELDING.1 && self.may_yield(*id, pod));
            assert!(!self.weather.is_calm || is_prompt(), "pod {id} waits for nothing: {pod:?}");
            if waited > ALERT_AFTER && pod.may_have_ended() && !self.lives[*id].was_shaken {
                let now = self.origin + self.time;
                let is_alerting = |core: &podledger::janitor::core::Core| {
                    !core.oldest_blocked(now).is_zero()
                        || Watched::VARIANTS.iter().any(|watch| !core.downtime(*watch, now).is_zero())
                };
                // Where no janitor has run for all of that time, another alert has fired.
                let mut witnesses = self.janitors().filter(|(_, it)| self.time - it.started > ALERT_AFTER);
                assert!(witnesses.all(|(_, it)| is_alerting(&it.core)), "pod {id} waits and no alert fires: {pod:?}");
                drop(witnesses);
                self.tally.note("seconds of alerts checked");
            }
        }
    }

    /// Long after the last fault and the last pod.
    pub fn check_end(&self) {
        assert!(self.cluster.pods.is_empty(), "pods are stranded: {:?}", self.cluster.pods);
        for (pid, process) in self.processes.iter().enumerate().filter_map(|(pid, it)| Some((pid, it.as_ref()?))) {
            assert!(!process.core.has_pods() && process.in_flight <= 1, "process {pid} holds on to pods or requests");
        }
        let bytes: u32 = self.cluster.pages.values().flat_map(BTreeMap::values).map(crate::cluster::Page::bytes).sum();
        assert!(u64::from(bytes) <= self.settings.ledger_max_size.0, "the ledgers stay at {bytes} bytes");
        let is_lost = |id: &Id| !self.cluster.recorded.contains_key(id) && self.lives[*id].namespace != DOOMED;
        let lost = (0..self.lives.len()).find(is_lost).filter(|_| self.weather.is_calm);
        assert_eq!(lost, None, "a pod has no record");
        // A result can be missed only if its workflow went while nobody watched, or its run's records were pruned.
        for (number, run) in self.runs.iter().enumerate().filter(|(_, run)| run.was_ended && run.namespace != DOOMED) {
            let series = Series { namespace: NAMESPACES[run.namespace].into(), stem: format!("w{number}").into() };
            let is_findable = self.cluster.workflows.contains_key(&number) && self.cluster.pages.contains_key(&series);
            assert!(
                self.cluster.results.contains(&number) || !(is_findable || self.weather.is_calm),
                "run {number} has no result"
            );
        }
    }
}
