//! Measures the ledgers now and then, and deletes the pages that `prune::plan` chooses.

use std::{collections::BTreeMap, time::Instant};

use jiff::SignedDuration;

use super::{
    context::Context,
    pods::{Entry, Pods},
    protocol::{Report, Request, Subject},
};
use crate::{
    cluster::ApiError,
    ledger::{
        Series,
        prune::{self, Limit, Limits, Pruning, Use},
        store::Heads,
    },
    metrics::{Operation, PodState},
};

const PARALLEL_DELETES: usize = 4;
/// Longer than a write can be on its way, counted from the list that it was based on.
const YOUNGEST_PRUNED: SignedDuration = SignedDuration::from_mins(1);

pub struct Pruner {
    /// `None` while the pages are being listed.
    next_pass: Option<Instant>,
    failures: u32,
    plan: BTreeMap<Series, Pruning>,
    /// The runs with deletions in flight, and how many.
    in_flight: BTreeMap<Series, usize>,
}

impl Pruner {
    pub fn new(now: Instant) -> Self {
        Self { next_pass: Some(now), failures: 0, plan: BTreeMap::new(), in_flight: BTreeMap::new() }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.next_pass.filter(|_| self.plan.is_empty() && self.in_flight.is_empty())
    }

    /// For a pod that has come to need its run since the plan was made.
    pub fn spare(&mut self, entry: &Entry) {
        let Some(pruning) = self.plan.get_mut(&entry.pod.series).filter(|_| entry.is_open()) else { return };
        pruning.pages.retain(|page| Some(page.number) != entry.page);
        if pruning.is_whole {
            self.plan.remove(&entry.pod.series);
        }
    }

    /// For when the pods that are known may no longer be all.
    pub fn cancel(&mut self) {
        self.plan.clear();
    }

    pub fn send(&mut self, cx: &mut Context) {
        let mut room = PARALLEL_DELETES - self.in_flight.values().sum::<usize>();
        let mut finished = Vec::new();
        for (series, pruning) in &mut self.plan {
            // A run's last page goes only after the others, so that what is left of it always reads as partial.
            while room > 0 && pruning.pages.len() > usize::from(self.in_flight.contains_key(series)) {
                room -= 1;
                *self.in_flight.entry(series.clone()).or_default() += 1;
                cx.send(Request::DeletePage(series.clone(), pruning.pages.remove(0)), self.failures);
            }
            if pruning.pages.is_empty() && !self.in_flight.contains_key(series) {
                cx.report(Report::Pruned { series: series.clone(), limit: pruning.limit, is_whole: pruning.is_whole });
                finished.push(series.clone());
            } else if room == 0 {
                break;
            }
        }
        for series in finished {
            self.plan.remove(&series);
        }
        if self.next_due().is_some_and(|due| due <= cx.now.instant) {
            self.next_pass = None;
            cx.send(Request::ListAllPages, self.failures);
        }
    }

    pub fn on_listed(&mut self, reply: Result<Heads, ApiError>, pods: &Pods, cx: &mut Context) {
        let interval = cx.settings.ledger_prune_interval.unsigned_abs();
        let runs = match reply {
            Ok(runs) => runs,
            Err(error) => {
                self.failures += 1;
                self.next_pass = Some(cx.retry_at(self.failures, interval));
                return cx.report_failure(Operation::Prune, None, &error);
            }
        };
        (self.next_pass, self.failures) = (Some(cx.now.instant + interval), 0);
        let (settings, now) = (&cx.settings, cx.now.cluster);
        let mut in_use = BTreeMap::<Series, Use>::new();
        for entry in pods.iter().filter(|entry| entry.is_open()) {
            let usage = in_use.entry(entry.pod.series.clone()).or_default();
            usage.has_running_pods |= entry.state == Some(PodState::Running);
            usage.pages_with_unreleased_pods.extend(entry.page);
        }
        let limits = Limits {
            retention: settings.ledger_retention,
            max_bytes: settings.ledger_max_size.0,
            youngest: settings.ledger_prune_interval.min(YOUNGEST_PRUNED),
        };
        let bytes = runs.values().map(|pages| prune::bytes(pages)).sum();
        self.plan = prune::plan(runs, &in_use, limits, now);
        let for_size = self.plan.values().filter(|pruning| pruning.limit == Limit::Size);
        let history =
            for_size.map(|pruning| now.duration_since(pruning.last_written())).fold(limits.retention, Ord::min);
        cx.report(Report::Measured { bytes, history: history.unsigned_abs() });
    }

    pub fn on_deleted(&mut self, series: Series, reply: Result<(), ApiError>, cx: &mut Context) {
        if self.in_flight.get_mut(&series).is_some_and(|count| std::mem::replace(count, *count - 1) == 1) {
            self.in_flight.remove(&series);
        }
        let Err(error) = reply else { return };
        // The next pass looks at this run again. A refusal in one namespace must not stop the pruning of the others.
        self.plan.remove(&series);
        if error.code().is_none() {
            self.cancel();
        }
        if !error.is_conflict() {
            cx.report(Report::Failed(Operation::Prune, Subject::Run(series), error));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::fixtures::*, *};
    use crate::ledger::PageHead;

    /// A pruner that has just found six pages that are long past the retention.
    fn planned(pods: &Pods, cx: &mut Context) -> Pruner {
        let mut pruner = Pruner::new(cx.now.instant);
        pruner.send(cx);
        assert!(matches!(cx.take_requests()[..], [Request::ListAllPages]));
        let pages = (0..6).map(|number| PageHead { number, version: 1, bytes: 1, ..<_>::default() });
        pruner.on_listed(Ok([(series(), pages.collect())].into()), pods, cx);
        pruner
    }

    /// The pages of each round of deletions, all of which get this reply.
    fn rounds(pruner: &mut Pruner, reply: &Result<(), ApiError>, cx: &mut Context) -> Vec<Vec<u32>> {
        let number =
            |request| if let Request::DeletePage(_, page) = request { page.number } else { panic!("{request:?}") };
        let round = || {
            pruner.send(cx);
            let pages: Vec<_> = cx.take_requests().into_iter().map(number).collect();
            for _ in &pages {
                pruner.on_deleted(series(), reply.clone(), cx);
            }
            (!pages.is_empty()).then_some(pages)
        };
        std::iter::from_fn(round).collect()
    }

    #[test]
    fn a_run_goes_oldest_first_and_its_last_page_only_once_the_others_have() {
        let (pods, cx) = (Pods::default(), &mut context(&[]));
        assert_eq!(rounds(&mut planned(&pods, cx), &Ok(()), cx), [vec![0, 1, 2, 3], vec![4], vec![5]]);
        assert_eq!(rounds(&mut planned(&pods, cx), &Err(refusal()), cx), [vec![0, 1, 2, 3]]);
    }

    #[test]
    fn a_list_that_fails_is_tried_again_long_before_the_next_pass() {
        let cx = &mut context(&[]);
        let mut pruner = Pruner::new(cx.now.instant);
        pruner.send(cx);
        pruner.on_listed(Err(refusal()), &Pods::default(), cx);
        assert_eq!((pruner.next_due().unwrap() - cx.now.instant).as_secs(), 0);
    }

    #[test]
    fn a_pod_that_turns_up_after_the_plan_saves_its_run_or_its_page() {
        let cx = &mut context(&[]);
        let mut pods = one_pod(cx);
        let mut pruner = planned(&Pods::default(), cx);
        pruner.spare(pods.get(UID).unwrap());
        assert!(rounds(&mut pruner, &Ok(()), cx).is_empty());

        let mut pruner = planned(&pods, cx);
        pods.change(UID).unwrap().page = Some(1);
        pruner.spare(pods.get(UID).unwrap());
        assert_eq!(rounds(&mut pruner, &Ok(()), cx).concat(), [0, 2, 3, 4]);
    }
}
