//! Has a summary stored for each large run that has gone quiet, one at a time.

use std::collections::BTreeSet;

use super::{
    context::Context,
    pods::Pods,
    protocol::{Report, Request, Subject},
};
use crate::{
    cluster::ApiError,
    ledger::{Series, prune, store::Heads, summary},
    metrics::Operation,
};

#[derive(Default)]
pub struct Summaries {
    wanted: Vec<Series>,
    is_in_flight: bool,
    /// Each try reads the whole run, so a write that a policy turned down is not tried again.
    denied: BTreeSet<Series>,
}

impl Summaries {
    pub fn on_listed(&mut self, runs: &Heads, pods: &Pods, cx: &Context) {
        self.denied.retain(|series| runs.contains_key(series));
        let in_use: BTreeSet<_> = pods.iter().filter(|entry| entry.is_open()).map(|entry| &entry.pod.series).collect();
        let is_wanted = |(series, pages): &(&Series, &Vec<_>)| {
            summary::is_wanted(pages)
                && cx.now.cluster.duration_since(prune::last_written(pages)) >= cx.settings.ledger_prune_interval
                && !in_use.contains(series)
                && !self.denied.contains(series)
        };
        self.wanted = runs.iter().filter(is_wanted).map(|(series, _)| series.clone()).collect();
    }

    pub fn send(&mut self, cx: &mut Context) {
        if !self.is_in_flight
            && let Some(series) = self.wanted.pop()
        {
            self.is_in_flight = true;
            cx.send(Request::Summarize(series), 0);
        }
    }

    pub fn on_reply(&mut self, series: Series, reply: Result<(), ApiError>, cx: &mut Context) {
        self.is_in_flight = false;
        // Another writer or the pruner was there first, and the next list says what is left to do.
        let Some(error) = reply.err().filter(|error| !error.is_lost_race()) else { return };
        if error.is_denial() {
            self.denied.insert(series.clone());
        } else {
            self.wanted.clear();
        }
        cx.report(Report::Failed(Operation::Summarize, Subject::Run(series), error));
    }
}

#[cfg(test)]
mod tests {
    use super::{super::fixtures::*, *};
    use crate::ledger::PageHead;

    #[test]
    fn only_large_runs_that_are_quiet_and_unused_are_summarized_and_a_denial_is_not_tried_again() {
        let mut cx = context(&[]);
        let (pods, old, now) = (one_pod(&cx), jiff::Timestamp::UNIX_EPOCH, cx.now.cluster);
        let runs = [("denied", 8, old), ("large", 8, old), ("small", 7, old), ("busy", 8, now), ("run", 8, old)];
        let runs = Heads::from(runs.map(|(stem, count, written_at)| {
            let pages = (0..count).map(|number| PageHead { number, written_at, ..<_>::default() });
            (Series { stem: stem.into(), ..series() }, pages.collect())
        }));
        let (mut summaries, mut asked) = (Summaries::default(), Vec::new());
        for _ in 0..2 {
            summaries.on_listed(&runs, &pods, &cx);
            summaries.send(&mut cx);
            while let [Request::Summarize(series)] = &cx.take_requests()[..] {
                let reply = if series.stem == "denied" { Err(ApiError::refused(403, "denied")) } else { Ok(()) };
                asked.push(series.stem.clone());
                summaries.on_reply(series.clone(), reply, &mut cx);
                summaries.send(&mut cx);
                summaries.send(&mut cx);
            }
        }
        assert_eq!(asked, ["large", "denied", "large"]);
    }
}
