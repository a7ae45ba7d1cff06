//! Has each run's result stored. Most results pass by on the watch of owners. After each gap in that watch, the runs
//! that have records and no result are looked up.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use super::{context::Context, pods::Pods, protocol::Request, recorder::Recorder};
use crate::{
    cluster::ApiError,
    engine::{Owner, OwnerKind, OwnerRef, RunState},
    ledger::{Series, store::Contents},
    lifecycle::Policy,
    metrics::Operation,
    pod::Uid,
};

/// Forgetting one costs only another look at its pages.
const MAX_REMEMBERED: usize = 100_000;
const LONGEST_BACKOFF: Duration = Duration::from_mins(1);

#[derive(Default)]
pub struct Runs {
    /// The runs whose owners have been seen since the watch came up, and whether their results were taken.
    seen: BTreeMap<Uid, bool>,
    searches: BTreeMap<&'static OwnerKind, Search>,
    unread: VecDeque<OwnerRef>,
}

#[derive(Default)]
struct Search {
    due: Option<Instant>,
    failures: u32,
    /// While a list is in flight, the runs that it may not show records of yet.
    unwritten: Option<BTreeSet<Series>>,
}

fn series_of(namespace: &str, run: &str) -> Series {
    Series { namespace: namespace.into(), stem: Series::stem_of(run) }
}

impl Runs {
    pub fn on_watched(&mut self, kind: &'static OwnerKind, now: Instant) {
        self.seen.clear();
        self.searches.entry(kind).or_default().due = Some(now);
    }

    pub fn see(&mut self, kind: &OwnerKind, owner: &Owner, is_gone: bool, recorder: &mut Recorder, cx: &Context) {
        let meta = &owner.metadata;
        let was_taken = if is_gone { self.seen.remove(&meta.uid) } else { self.seen.get(&meta.uid).copied() };
        if was_taken == Some(true) || cx.policy != Policy::Wait || !cx.settings.covers(&meta.namespace) {
            return;
        }
        let Some(mut run) = (kind.run)(owner) else { return };
        let has_ended = run.result != RunState::Running;
        if !is_gone && self.seen.len() < MAX_REMEMBERED {
            self.seen.insert(meta.uid, has_ended);
        }
        // The ledger of a run that ended long ago was pruned, and is not to be begun again.
        if has_ended
            && run.finished_at.is_none_or(|at| cx.now.cluster.duration_since(at) < cx.settings.ledger_retention)
        {
            run.error.take_if(|_| !cx.settings.ledger.messages);
            recorder.offer(&series_of(&meta.namespace, &run.run), run, cx.now.instant);
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.searches.values().filter(|search| search.unwritten.is_none()).filter_map(|search| search.due).min()
    }

    pub fn send(&mut self, pods: &Pods, recorder: &Recorder, cx: &mut Context) {
        for (kind, search) in self.searches.iter_mut().filter(|(_, search)| search.unwritten.is_none()) {
            if search.due.take_if(|due| *due <= cx.now.instant).is_some() {
                let owned = pods.iter().map(|entry| &entry.pod).filter(|pod| pod.identity.engine.owner == Some(kind));
                let series: BTreeSet<_> = owned.map(|pod| &pod.series).chain(recorder.recent_runs()).collect();
                search.unwritten = Some(series.into_iter().cloned().collect());
                cx.send(Request::ListRuns(kind), search.failures);
            }
        }
    }

    pub fn on_listed(
        &mut self,
        kind: &'static OwnerKind,
        reply: Result<(Vec<OwnerRef>, Contents), ApiError>,
        cx: &mut Context,
    ) {
        let search = self.searches.entry(kind).or_default();
        let unwritten = search.unwritten.take().unwrap_or_default();
        let (owners, ledgers) = match reply {
            Ok(reply) => reply,
            Err(error) => {
                search.failures += 1;
                search.due = Some(cx.retry_at(search.failures, LONGEST_BACKOFF));
                return cx.report_failure(Operation::Read, None, &error);
            }
        };
        search.failures = 0;
        self.unread.retain(|owner| owner.kind != kind);
        for owner in owners.into_iter().filter(|owner| cx.settings.covers(&owner.namespace)) {
            let series = series_of(&owner.namespace, owner.name.strip_suffix(kind.run_suffix).unwrap_or(&owner.name));
            if ledgers.with_results.contains(&owner.uid) {
                self.seen.extend((self.seen.len() < MAX_REMEMBERED).then_some((owner.uid, true)));
            } else if ledgers.series.contains(&series) || unwritten.contains(&series) {
                self.unread.push_back(owner);
            }
        }
    }

    pub fn read_later(&mut self, owner: OwnerRef) {
        self.unread.push_back(owner);
    }

    /// The next owner that has to be read for its result.
    pub fn next_unread(&mut self) -> Option<OwnerRef> {
        std::iter::from_fn(|| self.unread.pop_front()).find(|owner| !self.seen.contains_key(&owner.uid))
    }
}
