//! Judges pods against their owners.
//!
//! Every change of an owner is judged as it passes, because the next one may wipe it. No owner is kept: a pod that no
//! change has covered yet gets a live read when it needs one.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use bytes::Bytes;
use jiff::Timestamp;
use serde::Deserialize;

use super::{
    context::Context,
    pods::Pods,
    protocol::Request,
    reads::{PATIENCE, Reads},
    recorder::Recorder,
    runs::Runs,
};
use crate::{
    cluster::{ApiError, watch::Change},
    engine::{Owner, OwnerKind, OwnerRef},
    lifecycle::{Policy, Tracked},
    metrics::Operation,
    outcome::{Verdict, Word},
    pod::Uid,
};

/// An owner can be over 1 MB.
const PARALLEL_READS: usize = 4;
const MAX_GONE: usize = 1024;
/// Each new pod of a large run would have its large owner read again. So pods that nobody is deleting share a later read.
const LARGE_OWNER_BYTES: usize = 32 << 10;
const LARGE_OWNER_PAUSE: Duration = Duration::from_secs(2);

pub struct Owners {
    members: Members,
    /// Some owners that are gone, for their pods that turn up later, and whether the watch showed each one going.
    gone: BTreeMap<OwnerRef, bool>,
    reads: Reads<OwnerRef>,
    in_flight: BTreeMap<OwnerRef, Flight>,
    /// The large owners that were read lately, and when each may be read again without need.
    resting: BTreeMap<OwnerRef, Instant>,
    watched_kinds: BTreeSet<&'static OwnerKind>,
    pub runs: Runs,
    /// These are read one at a time, so that pods do not queue behind them.
    read_for_run: Option<OwnerRef>,
}

struct Flight {
    sent_at: Timestamp,
    /// While pods still wait for its answer, since when.
    awaited_since: Option<Instant>,
}

/// Pairs of an owner's UID and a pod's. Many owners have a single pod, so they have no entry of their own.
#[derive(Default)]
struct Members(BTreeSet<(Uid, Uid)>);

impl Members {
    fn of(&self, owner: &OwnerRef) -> impl Iterator<Item = Uid> {
        self.0.range((owner.uid, Uid::nil())..=(owner.uid, Uid::max())).map(|(_, pod)| *pod)
    }

    fn first_listener<'a>(&self, owner: &OwnerRef, pods: &'a Pods) -> Option<&'a Tracked> {
        self.of(owner).filter_map(|uid| pods.get(uid)).map(|entry| &entry.pod).find(|pod| listens_to(pod, owner))
    }

    /// `tell` says whether it made a difference to the pod.
    fn tell(&self, owner: &OwnerRef, pods: &mut Pods, mut tell: impl FnMut(&mut Tracked) -> bool) {
        for uid in self.of(owner) {
            pods.change_if(uid, |entry| listens_to(&entry.pod, owner) && tell(&mut entry.pod));
        }
    }

    /// Has the pods that still wait for one of these owners ask again.
    fn forget_verdicts(&self, pods: &mut Pods, is_stale: impl Fn(&Tracked) -> bool) {
        for (_, uid) in &self.0 {
            pods.change_if(*uid, |it| {
                it.pod.listens() && is_stale(&it.pod) && change(&mut it.pod, Verdict::Pending, Verdict::Unread)
            });
        }
    }
}

fn listens_to(pod: &Tracked, owner: &OwnerRef) -> bool {
    pod.listens() && owner.owns(&pod.reference.namespace, &pod.identity)
}

fn change(pod: &mut Tracked, from: Verdict, to: Verdict) -> bool {
    let is_from = pod.word.verdict == from;
    if is_from {
        pod.word.verdict = to;
    }
    is_from
}

impl Default for Owners {
    fn default() -> Self {
        Self {
            members: Members::default(),
            gone: BTreeMap::new(),
            reads: Reads::new(PARALLEL_READS),
            in_flight: BTreeMap::new(),
            resting: BTreeMap::new(),
            watched_kinds: BTreeSet::new(),
            runs: Runs::default(),
            read_for_run: None,
        }
    }
}

impl Owners {
    pub fn add(&mut self, pod: &mut Tracked, now: Timestamp) {
        let Some(owner) = pod.owner() else { return };
        self.members.0.insert((owner.uid, pod.reference.uid));
        if let Some(was_seen_going) = self.gone.get(&owner) {
            pod.hear(Word::of_lost_owner(*was_seen_going || !pod.history.was_seen_alive), now);
        }
    }

    pub fn forget(&mut self, pod: &Tracked) {
        if let Some(owner) = pod.owner() {
            self.members.0.remove(&(owner.uid, pod.reference.uid));
        }
    }

    fn note_gone(&mut self, owner: OwnerRef, was_seen_going: bool) {
        if self.gone.len() >= MAX_GONE {
            self.gone.clear();
        }
        *self.gone.entry(owner).or_default() |= was_seen_going;
    }

    /// Returns false if the pod need not wait, since reads of its owner have been failing.
    pub fn ask(&mut self, pod: &mut Tracked, now: Instant) -> bool {
        let Some(owner) = pod.owner() else { return true };
        let can_wait = !pod.is_being_deleted();
        self.reads.ask(&owner, self.resting.get(&owner).filter(|_| can_wait).map_or(now, |until| now.max(*until)));
        !(self.reads.is_unreadable(&owner) && change(pod, Verdict::Unread, Verdict::Unreadable))
    }

    pub fn on_change(
        &mut self,
        kind: &'static OwnerKind,
        change: &Change<Bytes>,
        pods: &mut Pods,
        recorder: &mut Recorder,
        cx: &mut Context,
    ) {
        let has_missed_changes = match change {
            Change::Listing => false,
            Change::Lost => self.watched_kinds.remove(kind),
            Change::Listed => {
                self.watched_kinds.insert(kind);
                self.runs.on_watched(kind, cx.now.instant);
                true
            }
            Change::Applied(line) => return self.judge_change(kind, line, false, pods, recorder, cx),
            Change::Deleted(line) => return self.judge_change(kind, line, true, pods, recorder, cx),
        };
        if has_missed_changes {
            self.in_flight.keys().filter(|owner| owner.kind == kind).for_each(|owner| self.reads.overtake(owner));
            // A restore of etcd brings owners back.
            self.gone.retain(|owner, _| owner.kind != kind);
            self.members.forget_verdicts(pods, |pod| pod.identity.engine.owner == Some(kind));
        }
    }

    fn judge_change(
        &mut self,
        kind: &'static OwnerKind,
        line: &[u8],
        is_gone: bool,
        pods: &mut Pods,
        recorder: &mut Recorder,
        cx: &mut Context,
    ) {
        #[derive(Deserialize)]
        struct WatchEvent<'a> {
            #[serde(borrow)]
            object: Owner<'a>,
        }
        let mut owner = match serde_json::from_slice::<WatchEvent>(line) {
            Ok(event) => event.object,
            Err(error) => return cx.report_failure(Operation::Parse, None, &ApiError::unreadable(error)),
        };
        let (Some(reference), now) = (OwnerRef::of(kind, &owner), cx.now.cluster) else { return };
        self.reads.overtake(&reference);
        if is_gone {
            // An owner without finalizers goes with no time of deletion.
            owner.metadata.deletion_timestamp.get_or_insert(Timestamp::from_second(now.as_second()).unwrap_or(now));
        }
        self.runs.see(kind, &owner, is_gone, recorder, cx);
        if self.members.first_listener(&reference, pods).is_some() {
            let least = if is_gone { Verdict::Over } else { Verdict::Pending };
            (kind.read)(&owner, &mut |judge| {
                self.members.tell(&reference, pods, |pod| {
                    let word = judge(&mut pod.identity);
                    pod.hear(Word { verdict: word.verdict.max(least), ..word }, now)
                });
            });
        }
        if is_gone {
            self.note_gone(reference, true);
        }
    }

    /// Has the owners that no watch covers read again, for the pods that wait for them.
    pub fn refresh(&mut self, pods: &mut Pods) {
        self.members.forget_verdicts(pods, |pod| {
            pod.identity.engine.owner.is_some_and(|kind| !self.watched_kinds.contains(kind))
                && pod.owner().is_some_and(|owner| !self.reads.is_pending(&owner))
        });
    }

    /// A read can take many seconds to time out, and pods that can do without their owner do not wait for that.
    pub fn give_up_waiting(&mut self, pods: &mut Pods, now: Instant) {
        for (owner, flight) in &mut self.in_flight {
            let Some(since) = flight.awaited_since.take_if(|since| *since + PATIENCE <= now) else { continue };
            for owner in self.reads.count_as_unreadable(owner, since) {
                self.members.tell(&owner, pods, |pod| change(pod, Verdict::Unread, Verdict::Unreadable));
            }
        }
    }

    pub fn patience_ends(&self) -> Option<Instant> {
        self.in_flight.values().filter_map(|flight| flight.awaited_since).min().map(|since| since + PATIENCE)
    }

    pub fn send(&mut self, pods: &Pods, cx: &mut Context) {
        if self.read_for_run.is_none() {
            self.read_for_run = self.runs.next_unread().inspect(|owner| self.reads.ask(owner, cx.now.instant));
        }
        let is_wanted = |owner: &OwnerRef| {
            self.read_for_run.as_ref() == Some(owner) || self.members.first_listener(owner, pods).is_some()
        };
        while let Some((owner, failures)) = self.reads.next(cx.now.instant, is_wanted) {
            // Whoever lets pods go would print a record that a slow read could still have had stored.
            let awaited_since = (cx.policy == Policy::Wait).then_some(cx.now.instant);
            self.in_flight.insert(owner.clone(), Flight { sent_at: cx.now.cluster, awaited_since });
            cx.send(Request::ReadOwner(owner), failures);
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.reads.next_due()
    }

    pub fn on_read(
        &mut self,
        reference: &OwnerRef,
        reply: &Result<Option<Bytes>, ApiError>,
        pods: &mut Pods,
        recorder: &mut Recorder,
        cx: &mut Context,
    ) {
        let sent_at = self.in_flight.remove(reference).map_or(Timestamp::MIN, |flight| flight.sent_at);
        let owner = match reply.as_ref().map_err(Clone::clone).and_then(|text| reference.parse(text.as_deref())) {
            Ok(owner) => owner,
            Err(error) => return self.on_failure(reference, &error, pods, cx),
        };
        self.read_for_run.take_if(|owner| owner == reference);
        if cx.policy == Policy::Wait && matches!(reply, Ok(Some(text)) if text.len() >= LARGE_OWNER_BYTES) {
            self.resting.retain(|_, until| cx.now.instant < *until);
            self.resting.insert(reference.clone(), cx.now.instant + LARGE_OWNER_PAUSE);
        }
        let (is_current, now) = (self.reads.succeed(reference, cx.now.instant), cx.now.cluster);
        let Some(owner) = owner else {
            // With the watch up, an owner that went after its pod was seen alive would have been seen going.
            let is_watched = self.watched_kinds.contains(reference.kind);
            self.members.tell(reference, pods, |pod| {
                pod.hear(Word::of_lost_owner(!is_watched || !pod.history.was_seen_alive), now)
            });
            return self.note_gone(reference.clone(), false);
        };
        self.runs.see(reference.kind, &owner, false, recorder, cx);
        (reference.kind.read)(&owner, &mut |judge| {
            self.members.tell(reference, pods, |pod| {
                let word = judge(&mut pod.identity);
                // A change that came meanwhile may have saved the result of a pod that was first seen after it.
                if is_current || word.verdict.is_done() {
                    pod.hear(word, now);
                }
                pod.owner_read_at = sent_at;
                true
            });
        });
    }

    fn on_failure(&mut self, owner: &OwnerRef, error: &ApiError, pods: &mut Pods, cx: &mut Context) {
        let listener = self.members.first_listener(owner, pods);
        cx.report_failure(Operation::Read, listener, error);
        // A record can do without an owner that reads no results, and a missing permission will not come by waiting.
        let is_dispensable = error.code() == Some(403) && listener.is_none_or(|pod| !pod.is_needed());
        for owner in self.reads.fail(owner, error, cx).iter().chain(is_dispensable.then_some(owner)) {
            self.members.tell(owner, pods, |pod| change(pod, Verdict::Unread, Verdict::Unreadable));
        }
        if let Some(owner) = self.read_for_run.take_if(|owner| self.reads.is_unreadable(owner)) {
            self.runs.read_later(owner);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::fixtures::*, *};

    struct Bench {
        owners: Owners,
        owner: OwnerRef,
        pods: Pods,
        cx: Context,
    }

    impl Bench {
        fn new() -> Self {
            let (cx, mut owners) = (context(&[]), Owners::default());
            let mut pods = one_pod(&cx);
            owners.add(pod(&mut pods), cx.now.cluster);
            Self { owner: pod(&mut pods).owner().unwrap(), owners, pods, cx }
        }

        fn read(&mut self, reply: &Result<Option<Bytes>, ApiError>) -> Verdict {
            self.owners.ask(pod(&mut self.pods), self.cx.now.instant);
            self.owners.send(&self.pods, &mut self.cx);
            assert!(matches!(self.cx.take_requests()[..], [Request::ReadOwner(_)]));
            self.owners.on_read(&self.owner, reply, &mut self.pods, &mut Recorder::new(&self.cx), &mut self.cx);
            self.cx.pass(Duration::from_secs(2));
            pod(&mut self.pods).word.verdict
        }

        fn see(&mut self, change: &Change<Bytes>) -> Verdict {
            self.owners.on_change(self.owner.kind, change, &mut self.pods, &mut Recorder::new(&self.cx), &mut self.cx);
            pod(&mut self.pods).word.verdict
        }

        fn refresh(&mut self) -> Verdict {
            self.owners.refresh(&mut self.pods);
            pod(&mut self.pods).word.verdict
        }
    }

    fn workflow(uid: Uid) -> Bytes {
        json!({"metadata": {"namespace": "team", "name": "run", "uid": uid}}).to_string().into()
    }

    #[test]
    fn neither_a_failure_nor_junk_is_an_answer_and_a_namesake_means_that_the_owner_is_gone() {
        let mut bench = Bench::new();
        let replies = [
            Err(refusal()),
            Ok(Some("<html>".into())),
            Ok(Some(r#"{"metadata":{}}"#.into())),
            Ok(Some(workflow(UID))),
            Ok(Some(workflow(Uid::max()))),
        ];
        let expected = [Verdict::Unread, Verdict::Unread, Verdict::Unreadable, Verdict::Pending, Verdict::Over];
        assert_eq!(replies.map(|reply| bench.read(&reply)), expected);
    }

    #[test]
    fn a_read_that_hangs_is_waited_for_only_a_few_seconds() {
        let Bench { owners, pods, cx, .. } = &mut Bench::new();
        owners.ask(pod(pods), cx.now.instant);
        owners.send(pods, cx);
        let due = owners.patience_ends().unwrap();
        let verdicts = [cx.now.instant, due].map(|now| {
            owners.give_up_waiting(pods, now);
            pod(pods).word.verdict
        });
        assert_eq!((verdicts, due - cx.now.instant), ([Verdict::Unread, Verdict::Unreadable], Duration::from_secs(3)));
    }

    #[test]
    fn a_large_owner_is_read_again_at_once_only_for_a_pod_that_is_being_deleted() {
        let Bench { owners, owner, pods, cx } = &mut Bench::new();
        let (large, now) = ([&workflow(UID)[..], &vec![b' '; LARGE_OWNER_BYTES]].concat(), cx.now.instant);
        let deletion = pod(pods).view.deletion.take();
        owners.ask(pod(pods), now);
        owners.send(pods, cx);
        owners.on_read(owner, &Ok(Some(large.into())), pods, &mut Recorder::new(cx), cx);
        owners.ask(pod(pods), now);
        assert_eq!(owners.next_due(), Some(now + LARGE_OWNER_PAUSE));
        pod(pods).view.deletion = deletion;
        owners.ask(pod(pods), now);
        assert_eq!(owners.next_due(), Some(now));
        owners.send(pods, cx);
        assert_eq!((cx.take_requests().len(), owners.next_due()), (2, None));
    }

    #[test]
    fn what_a_read_showed_is_kept_only_while_the_watch_is_up() {
        let mut bench = Bench::new();
        bench.see(&Change::Listed);
        bench.read(&Ok(Some(workflow(UID))));
        assert_eq!((bench.refresh(), bench.see(&Change::Lost)), (Verdict::Pending, Verdict::Unread));
        assert_eq!((bench.read(&Ok(Some(workflow(UID)))), bench.refresh()), (Verdict::Pending, Verdict::Unread));
    }
}
