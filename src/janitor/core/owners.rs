//! Judges pods against their owners.
//!
//! Every change of an owner is judged as it passes, because the next one may wipe it. No owner is kept: a pod that no
//! change has covered yet gets a live read when it needs one.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use bytes::Bytes;
use jiff::Timestamp;
use serde::Deserialize;

use super::{context::Context, pods::Pods, protocol::Request, reads::Reads};
use crate::{
    cluster::{ApiError, watch::Change},
    engine::{Owner, OwnerKind, OwnerRef, Verdict},
    lifecycle::Tracked,
    metrics::Operation,
    pod::Uid,
};

/// An owner can be over 1 MB.
const PARALLEL_READS: usize = 4;

pub struct Owners {
    groups: BTreeMap<OwnerRef, Group>,
    reads: Reads<OwnerRef>,
    watched_kinds: BTreeSet<&'static OwnerKind>,
}

#[derive(Default)]
struct Group {
    pods: BTreeSet<Uid>,
    is_gone: bool,
    read_sent_at: Timestamp,
}

impl Group {
    /// Once an owner is done with a pod it stays done, so only the others are judged. `judge` says whether that
    /// made a difference.
    fn rejudge(&self, pods: &mut Pods, mut judge: impl FnMut(&mut Tracked) -> bool) {
        for uid in &self.pods {
            pods.change_if(*uid, |entry| !entry.pod.verdict.is_done() && judge(&mut entry.pod));
        }
    }

    fn undecided<'a>(&self, pods: &'a Pods) -> Option<&'a Tracked> {
        self.pods.iter().filter_map(|uid| pods.get(*uid)).map(|entry| &entry.pod).find(|pod| !pod.verdict.is_done())
    }

    fn forget_verdicts(&self, pods: &mut Pods) {
        self.rejudge(pods, |pod| pod.verdict == Verdict::Needed && set(pod, Verdict::Unread));
    }
}

fn set(pod: &mut Tracked, verdict: Verdict) -> bool {
    std::mem::replace(&mut pod.verdict, verdict) != verdict
}

impl Default for Owners {
    fn default() -> Self {
        Self { groups: BTreeMap::new(), reads: Reads::new(PARALLEL_READS), watched_kinds: BTreeSet::new() }
    }
}

impl Owners {
    pub fn add(&mut self, pod: &mut Tracked) {
        let Some(owner) = pod.owner() else { return };
        let group = self.groups.entry(owner).or_default();
        group.pods.insert(pod.reference.uid);
        if group.is_gone {
            pod.verdict = Verdict::Over;
        }
    }

    pub fn forget(&mut self, pod: &Tracked) {
        let Some(owner) = pod.owner() else { return };
        if self
            .groups
            .get_mut(&owner)
            .is_some_and(|group| group.pods.remove(&pod.reference.uid) && group.pods.is_empty())
        {
            self.groups.remove(&owner);
        }
    }

    /// Returns false if the pod need not wait, since reads of its owner have been failing.
    pub fn ask(&mut self, pod: &mut Tracked, now: Instant) -> bool {
        let Some(owner) = pod.owner() else { return true };
        self.reads.ask(&owner, now);
        !(pod.verdict == Verdict::Unread && self.reads.is_unreadable(&owner) && set(pod, Verdict::Unreadable))
    }

    pub fn on_change(&mut self, kind: &'static OwnerKind, change: &Change<Bytes>, pods: &mut Pods, cx: &mut Context) {
        let has_missed_changes = match change {
            Change::Listing => false,
            Change::Lost => self.watched_kinds.remove(kind),
            Change::Listed => {
                self.watched_kinds.insert(kind);
                true
            }
            Change::Applied(line) => return self.judge_change(kind, line, false, pods, cx),
            Change::Deleted(line) => return self.judge_change(kind, line, true, pods, cx),
        };
        for (owner, group) in self.groups.iter_mut().filter(|(owner, _)| has_missed_changes && owner.kind == kind) {
            self.reads.overtake(owner);
            // A restore of etcd brings owners back.
            group.is_gone = false;
            group.forget_verdicts(pods);
        }
    }

    fn judge_change(
        &mut self,
        kind: &'static OwnerKind,
        line: &[u8],
        is_gone: bool,
        pods: &mut Pods,
        cx: &mut Context,
    ) {
        #[derive(Deserialize)]
        struct WatchEvent<'a> {
            #[serde(borrow)]
            object: Owner<'a>,
        }
        let owner = match serde_json::from_slice::<WatchEvent>(line) {
            Ok(event) => event.object,
            Err(error) => return cx.report_failure(Operation::Parse, None, &ApiError::unreadable(error)),
        };
        let reference = OwnerRef::of(kind, &owner);
        self.reads.overtake(&reference);
        let Some(group) = self.groups.get_mut(&reference) else { return };
        group.is_gone = is_gone;
        let least = if is_gone { Verdict::Over } else { Verdict::Needed };
        (kind.read)(&owner, &mut |judge| {
            group.rejudge(pods, |pod| {
                let verdict = judge(&mut pod.identity).max(least);
                set(pod, verdict)
            });
        });
    }

    /// Has the owners that no watch covers read again, for the pods that wait for them.
    pub fn refresh(&mut self, pods: &mut Pods) {
        let is_stale = |owner: &OwnerRef| !self.watched_kinds.contains(owner.kind) && !self.reads.is_pending(owner);
        self.groups.iter().filter(|(owner, _)| is_stale(owner)).for_each(|(_, group)| group.forget_verdicts(pods));
    }

    pub fn send(&mut self, pods: &Pods, cx: &mut Context) {
        while let Some((owner, failures)) = self
            .reads
            .next(cx.now.instant, |owner| self.groups.get(owner).is_some_and(|it| it.undecided(pods).is_some()))
        {
            if let Some(group) = self.groups.get_mut(&owner) {
                group.read_sent_at = cx.now.cluster;
            }
            cx.send(Request::ReadOwner(owner), failures);
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.reads.next_due()
    }

    pub fn on_read(
        &mut self,
        owner: &OwnerRef,
        reply: Result<Option<Bytes>, ApiError>,
        pods: &mut Pods,
        cx: &mut Context,
    ) {
        let mut orphaned = Group::default();
        let group = self.groups.get_mut(owner).unwrap_or(&mut orphaned);
        let (reads, settings, now) = (&mut self.reads, &cx.settings, cx.now.instant);
        let exists = reply.and_then(|text| {
            owner.judge(text.as_deref(), &mut |judge| {
                let is_current = reads.succeed(owner, now);
                group.rejudge(pods, |pod| {
                    let verdict = judge(&mut pod.identity);
                    // A change that came meanwhile may have saved the result of a pod that was first seen after it.
                    if is_current || verdict.is_done() {
                        pod.verdict = verdict;
                    }
                    pod.was_read_past_cap |= pod.hold_cap(settings).is_some_and(|cap| cap <= group.read_sent_at);
                    true
                });
            })
        });
        match exists {
            Ok(exists) => group.is_gone |= !exists,
            Err(error) => {
                cx.report_failure(Operation::Read, group.undecided(pods), &error);
                for group in self.reads.fail(owner, &error, cx).iter().filter_map(|owner| self.groups.get(owner)) {
                    group.rejudge(pods, |pod| pod.verdict == Verdict::Unread && set(pod, Verdict::Unreadable));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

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
            owners.add(pod(&mut pods));
            Self { owner: pod(&mut pods).owner().unwrap(), owners, pods, cx }
        }

        fn read(&mut self, reply: Result<Option<Bytes>, ApiError>) -> Verdict {
            self.owners.ask(pod(&mut self.pods), self.cx.now.instant);
            self.owners.send(&self.pods, &mut self.cx);
            assert!(matches!(self.cx.take_requests()[..], [Request::ReadOwner(_)]));
            self.owners.on_read(&self.owner, reply, &mut self.pods, &mut self.cx);
            self.cx.pass(Duration::from_secs(2));
            pod(&mut self.pods).verdict
        }

        fn see(&mut self, change: &Change<Bytes>) -> Verdict {
            self.owners.on_change(self.owner.kind, change, &mut self.pods, &mut self.cx);
            pod(&mut self.pods).verdict
        }

        fn refresh(&mut self) -> Verdict {
            self.owners.refresh(&mut self.pods);
            pod(&mut self.pods).verdict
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
        let expected = [Verdict::Unread, Verdict::Unread, Verdict::Unreadable, Verdict::Needed, Verdict::Over];
        assert_eq!(replies.map(|reply| bench.read(reply)), expected);
    }

    #[test]
    fn what_a_read_showed_is_kept_only_while_the_watch_is_up() {
        let mut bench = Bench::new();
        bench.see(&Change::Listed);
        bench.read(Ok(Some(workflow(UID))));
        assert_eq!((bench.refresh(), bench.see(&Change::Lost)), (Verdict::Needed, Verdict::Unread));
        assert_eq!((bench.read(Ok(Some(workflow(UID)))), bench.refresh()), (Verdict::Needed, Verdict::Unread));
    }
}
