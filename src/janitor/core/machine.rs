//! Hands each event to the part that it concerns, and each changed pod to the part that takes its next step.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;

use super::{
    census::Census,
    context::Context,
    feed::Feed,
    intake::{self, Cause},
    namespaces::Namespaces,
    nodes::Nodes,
    owners::Owners,
    patcher::Patcher,
    pods::{Entry, Pods},
    protocol::{Effect, Event, Now, Reply, Report, Unstored},
    pruner::Pruner,
    recorder::Recorder,
    refusals::Refusals,
    summaries::Summaries,
    timers::Timers,
    warnings::Warnings,
    writer::Writer,
};
use crate::{
    cluster::{ApiError, watch::Change},
    lifecycle::{Lookup, Phase, Policy},
    metrics::{PodState, Watched},
    pod::Uid,
    settings::{LogLevel, Settings},
};

/// Every pod is decided again this often, so a missed wake-up or a step of the clock costs no more than that.
const PASS_EVERY: Duration = Duration::from_secs(10);
/// Nothing but our memory keeps these, so during a ledger outage they could grow without end.
const MAX_VANISHED_PODS: usize = 50_000;

pub struct Core {
    cx: Context,
    pods: Pods,
    pod_feed: Feed,
    census: Census,
    timers: Timers,
    nodes: Nodes,
    namespaces: Namespaces,
    owners: Owners,
    warnings: Warnings,
    recorder: Recorder,
    patcher: Patcher,
    refusals: Refusals,
    pruner: Pruner,
    summaries: Summaries,
    next_pass: Instant,
    /// A 429 holds back every request until then.
    paused_until: Instant,
}

impl Core {
    /// The seed is for the jitter of backoffs.
    pub fn new(settings: Arc<Settings>, policy: Policy, seed: u64, now: Now) -> Self {
        let (cx, now) = (Context::new(settings, policy, seed, now), now.instant);
        Self {
            pods: Pods::default(),
            pod_feed: Feed::new(now),
            census: Census::default(),
            timers: Timers::default(),
            nodes: Nodes::new(now),
            namespaces: Namespaces::new(now),
            owners: Owners::default(),
            warnings: Warnings::new(policy),
            recorder: Recorder::new(&cx),
            patcher: Patcher::default(),
            refusals: Refusals::default(),
            pruner: Pruner::new(now),
            summaries: Summaries::default(),
            next_pass: now + PASS_EVERY,
            paused_until: now,
            cx,
        }
    }

    /// Takes in one event. Nothing is sent before the next `poll`, so that many events can share a write.
    pub fn handle(&mut self, event: Event, now: Now) {
        self.cx.now = now;
        let Self { pods, cx, .. } = self;
        match event {
            Event::Pod(change) => {
                self.pod_feed.note(&change, now.instant);
                if matches!(change, Change::Lost | Change::Listing) {
                    self.recorder.writers().for_each(Writer::doubt);
                    self.pruner.cancel();
                }
                // A list that keeps breaking off must not keep the pods that it did bring waiting.
                if matches!(change, Change::Listed) || (matches!(change, Change::Lost) && !pods.is_empty()) {
                    self.warnings.on_pods_listed(now.instant);
                }
                if intake::take_in(&change, &self.pod_feed, pods, cx) == Cause::Others {
                    self.patcher.courtesy.note_traffic(now.instant);
                }
            }
            Event::RecordedPodGone(uid) => {
                if let Some(entry) = pods.change(uid) {
                    entry.pod.history.vanished = true;
                }
            }
            Event::Node(change) => self.nodes.on_change(&change, pods, now.instant),
            Event::Namespace(change) => self.namespaces.on_change(&change, pods, now.instant),
            Event::Warning(change) => self.warnings.on_change(&change, pods, now.instant),
            Event::Owner(kind, change) => {
                if matches!(change, Change::Applied(_)) {
                    self.patcher.courtesy.note_traffic(now.instant);
                }
                self.owners.on_change(kind, &change, pods, &mut self.recorder, cx);
            }
            Event::Chosen(pod) => pods.insert(Entry::new(*pod)),
            Event::Reply(reply) => self.on_reply(reply),
            Event::Stopping => self.recorder.batches.hurry(now.instant),
        }
        self.advance_touched();
    }

    fn on_reply(&mut self, reply: Reply) {
        let Self { pods, refusals, cx, .. } = self;
        if let Some(ApiError::Throttled(pause)) = reply.error() {
            self.paused_until = self.paused_until.max(cx.now.instant + *pause);
        }
        match reply {
            Reply::Pod(uid, result) => {
                // An ending that no kubelet reported turns on the node, which must not count as unreadable for an
                // outage that is now over.
                if self.patcher.on_read(uid, result, pods, cx)
                    && let Some(node) = pods.get(uid).and_then(|entry| entry.pod.view.node.clone())
                {
                    self.nodes.ask_again(&node, pods);
                }
            }
            Reply::Patch(uid, result) => self.patcher.on_patched(uid, result, pods, refusals, cx),
            Reply::Node(name, result) => self.nodes.on_read(&name, result, pods, cx),
            Reply::Owner(owner, result) => self.owners.on_read(&owner, &result, pods, &mut self.recorder, cx),
            Reply::Runs(kind, result) => self.owners.runs.on_listed(kind, result, cx),
            Reply::Ledger(series, result) => self.recorder.on_reply(&series, result, pods, refusals, cx),
            Reply::AllPages(result) => {
                self.recorder.writers().for_each(Writer::distrust);
                if let Ok(runs) = &result {
                    self.summaries.on_listed(runs, pods, cx);
                }
                self.pruner.on_listed(result, pods, cx);
                if !self.pod_feed.is_up() {
                    self.pruner.cancel();
                }
            }
            Reply::Deletion(series, result) => self.pruner.on_deleted(series, result, cx),
            Reply::Summarized(series, result) => self.summaries.on_reply(series, result, cx),
            Reply::Warned(result) => refusals.on_sent(&result, cx),
        }
    }

    /// Does what is due, and returns all that is to be done. Call it after events, and at `next_wake`.
    pub fn poll(&mut self, now: Now) -> Vec<Effect> {
        self.cx.now = now;
        self.timers.fire(&mut self.pods, now.instant);
        self.warnings.fire(&mut self.pods, now.instant);
        self.owners.give_up_waiting(&mut self.pods, now.instant);
        if self.next_pass <= now.instant {
            self.pass();
        }
        loop {
            self.advance_touched();
            if self.paused_until > now.instant {
                break;
            }
            let Self { pods, cx, .. } = self;
            self.nodes.send(cx);
            self.owners.send(pods, cx);
            self.recorder.send(pods, cx);
            self.patcher.send(pods, cx);
            self.refusals.send(cx);
            // Only a janitor that knows every pod can tell which runs are in use.
            if self.pod_feed.is_up() {
                self.pruner.send(cx);
                // A summary's write would make the deletion of its page fail.
                if self.pruner.next_due().is_some() {
                    self.summaries.send(cx);
                }
                self.owners.runs.send(pods, &self.recorder, cx);
            }
            if !pods.has_touched() {
                break;
            }
        }
        std::mem::take(&mut self.cx.effects)
    }

    pub fn next_wake(&self) -> Instant {
        let now = self.cx.now.instant;
        let sends = if self.paused_until > now {
            Some(self.paused_until)
        } else {
            let upkeep = self.pruner.next_due().into_iter().chain(self.owners.runs.next_due()).min();
            let (batch, window) = (self.recorder.batches.next_due(), self.patcher.window.next_due(now));
            [self.nodes.next_due(), self.owners.next_due(), batch, window, upkeep.filter(|_| self.pod_feed.is_up())]
                .into_iter()
                .flatten()
                .min()
        };
        let timers = [self.timers.next_due(), self.warnings.next_due(), self.owners.patience_ends(), sends];
        timers.into_iter().flatten().fold(self.next_pass, Ord::min)
    }

    fn pass(&mut self) {
        let Self { pods, cx, .. } = self;
        self.next_pass = cx.now.instant + PASS_EVERY;
        self.recorder.forget_idle_runs(cx.now.instant);
        self.patcher.courtesy.renew_allowances(cx.now.instant);
        if cx.policy == Policy::Wait {
            self.nodes.refresh(pods);
            self.owners.refresh(pods);
        }
        self.census.begin_pass();
        pods.change_all(|_| {});
        let vanished = pods.iter().filter(|entry| entry.pod.history.vanished && entry.flight.is_none());
        for uid in vanished.skip(MAX_VANISHED_PODS).map(|entry| entry.pod.reference.uid).collect::<Vec<_>>() {
            if let Some(entry) = self.pods.get(uid) {
                self.cx.report_unstored(&entry.pod, Unstored::Overflow);
            }
            self.forget(uid);
        }
    }

    fn advance_touched(&mut self) {
        while self.pods.has_touched() {
            for uid in self.pods.take_touched() {
                self.advance(uid);
            }
        }
    }

    /// Decides the pod's phase, and hands it to the part that takes the next step.
    fn advance(&mut self, uid: Uid) {
        let (now, cx) = (self.cx.now, &mut self.cx);
        let Some(entry) = self.pods.settle(uid) else { return };
        if entry.state.is_none() {
            self.owners.add(&mut entry.pod, now.cluster);
            self.warnings.add(&mut entry.pod);
        }
        self.warnings.inform(&mut entry.pod);
        self.nodes.inform(&mut entry.pod);
        self.namespaces.inform(&mut entry.pod);
        if entry.flight.is_some() {
            return;
        }
        if entry.is_settled() {
            entry.pod.ending = None;
        }
        let phase = cx.phase(&entry.pod);
        if self.census.note(entry, &phase, now.instant) && cx.settings.log_level == LogLevel::Debug {
            cx.report(Report::Entered(entry.pod.reference.clone(), (&phase).into()));
        }
        self.pruner.spare(entry);
        let mut wakes_at = None;
        match phase {
            Phase::Done if entry.pod.history.vanished || cx.policy != Policy::Wait => return self.forget(uid),
            Phase::Running
            | Phase::Held { until: None }
            | Phase::Reading(Lookup::Events)
            | Phase::LeftToEngine
            | Phase::Done => {}
            Phase::Stopping { until } | Phase::AwaitingReason { until } | Phase::Held { until: Some(until) } => {
                wakes_at = before_next_pass(until, now);
            }
            Phase::Reading(Lookup::Node) => self.nodes.ask(&entry.pod, now.instant),
            Phase::Reading(Lookup::Owner) => {
                if !self.owners.ask(&mut entry.pod, now.instant) {
                    return self.pods.touch(uid);
                }
            }
            Phase::Recording(ending) => self.recorder.ask(entry, ending, now.instant),
            Phase::Reading(Lookup::Pod) | Phase::Adopting | Phase::Releasing(_) => {
                wakes_at = self.patcher.ask(entry, phase.patch(), cx);
            }
        }
        self.timers.set(entry, wakes_at);
    }

    fn forget(&mut self, uid: Uid) {
        if let Some(mut entry) = self.pods.remove(uid) {
            self.timers.set(&mut entry, None);
            self.census.forget(&entry);
            self.nodes.forget(&entry.pod);
            self.owners.forget(&entry.pod);
        }
    }

    /// Whether stopping now would lose nothing. The next janitor finds every pod that still exists, but those that
    /// are gone are known only here.
    pub fn can_stop(&self) -> bool {
        self.recorder.is_idle() && self.pods.iter().all(|entry| !entry.pod.history.vanished)
    }

    /// Reports what is lost by stopping.
    pub fn stop(mut self) -> Vec<Effect> {
        for entry in self.pods.iter().filter(|entry| entry.pod.history.vanished) {
            self.cx.report_unstored(&entry.pod, Unstored::Stopped);
        }
        self.cx.effects
    }

    pub fn has_recorded(&self, uid: Uid) -> bool {
        self.pods.get(uid).is_some_and(|entry| entry.pod.recorded.is_some())
    }

    pub fn has_pods(&self) -> bool {
        !self.pods.is_empty()
    }

    pub fn count(&self, state: PodState) -> i64 {
        self.census.count(state)
    }

    /// The longest that a pod has been waiting for podledger alone.
    pub fn oldest_blocked(&self, now: Instant) -> Duration {
        self.census.oldest_blocked(now)
    }

    /// The longest that a result has been waiting for its engine.
    pub fn oldest_unread(&self) -> Duration {
        self.census.oldest_unread(self.cx.now.cluster)
    }

    pub fn downtime(&self, watch: Watched, now: Instant) -> Duration {
        match watch {
            Watched::Pods => &self.pod_feed,
            Watched::Nodes => &self.nodes.feed,
            Watched::Namespaces => &self.namespaces.feed,
        }
        .downtime(now)
    }

    /// While pods wait for a place in the window, how long its oldest request has taken so far.
    pub fn backlog_latency(&self) -> Option<Duration> {
        let now = self.cx.now.instant;
        self.patcher.window.full_since(now).map(|since| now - since)
    }
}

/// The cluster's clock can step, so a later deadline is left to a later pass.
fn before_next_pass(deadline: Timestamp, now: Now) -> Option<Instant> {
    let wait = Duration::try_from(deadline.duration_since(now.cluster)).unwrap_or_default();
    (wait <= PASS_EVERY).then(|| now.instant + wait)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::fixtures::context, *};

    #[test]
    fn pods_that_are_gone_are_kept_for_a_silent_ledger_only_up_to_a_limit_and_the_rest_are_logged() {
        let mut cx = context(&[]);
        let mut core = Core::new(cx.settings.clone(), Policy::Wait, 1, cx.now);
        let pod = json!({"metadata": {"namespace": "team", "name": "gone", "labels": {"podledger.io/track": "true"}}});
        let mut pod: Box<crate::pod::wire::Pod> = serde_json::from_str(&pod.to_string()).unwrap();
        for uid in 0..MAX_VANISHED_PODS + 7 {
            pod.metadata.uid = Uid::from_u128(uid as u128).to_string().into();
            core.handle(Event::Pod(Change::Deleted(pod.clone())), cx.now);
        }
        cx.pass(PASS_EVERY);
        let is_logged = |effect: &&Effect| matches!(effect, Effect::Report(Report::Unstored(_, Unstored::Overflow)));
        assert_eq!(core.poll(cx.now).iter().filter(is_logged).count(), 7);
        assert_eq!(core.pods.iter().count(), MAX_VANISHED_PODS);
    }

    #[test]
    fn a_pod_whose_step_changes_while_it_is_queued_takes_its_new_step_at_once() {
        let cx = context(&[]);
        let mut core = Core::new(cx.settings.clone(), Policy::Wait, 1, cx.now);
        core.handle(Event::Warning(Change::Listed), cx.now);
        core.poll(cx.now);
        // It is queued for adoption, and is deleted before its turn comes.
        for deleted_at in [None, Some(cx.now.cluster)] {
            let labels = json!({"podledger.io/track": "true"});
            let meta = json!({"namespace": "team", "name": "a", "uid": Uid::max(), "labels": labels, "deletionTimestamp": deleted_at});
            let pod = serde_json::from_str(&json!({"metadata": meta}).to_string()).unwrap();
            core.handle(Event::Pod(Change::Applied(pod)), cx.now);
        }
        assert!(core.poll(cx.now).is_empty());
        let due = core.next_wake();
        assert!(due - cx.now.instant < Duration::from_secs(1));
        let effects = core.poll(Now { instant: due, ..cx.now });
        assert!(matches!(effects[..], [Effect::Send(super::super::Request::ListPages(_), _)]), "{effects:?}");
    }
}
