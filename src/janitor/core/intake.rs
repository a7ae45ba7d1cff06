//! Takes in the pod watch. It shows all pods, since a label selector would hide one whose labels were stripped.

use super::{
    context::Context,
    feed::Feed,
    pods::{Entry, Pods, Standing},
    protocol::Report,
};
use crate::{
    cluster::watch::Change,
    lifecycle::{Duty, Freshness, Tracked, released_as},
    names::{FINALIZER, label},
    pod::wire,
};

/// What brought an event about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    /// Someone else has just made or changed a tracked pod.
    Others,
    Unrelated,
}

pub fn take_in(change: &Change<Box<wire::Pod>>, feed: &Feed, pods: &mut Pods, cx: &mut Context) -> Cause {
    match change {
        Change::Lost => pods.change_all(|entry| doubt(entry, cx)),
        Change::Listing => pods.change_all(|entry| {
            doubt(entry, cx);
            entry.pod.forget_protection();
        }),
        Change::Listed => pods.change_all(|entry| entry.pod.history.vanished |= entry.listed_in != feed.list_number),
        Change::Applied(pod) => {
            let entry = |pods: &Pods| pods.get(pod.metadata.uid()?).map(Entry::awaits_echo);
            let awaited_echo = entry(pods) == Some(true);
            see(pod, false, feed, pods, cx);
            if !feed.is_listing && !awaited_echo && entry(pods).is_some() {
                return Cause::Others;
            }
        }
        Change::Deleted(pod) => see(pod, true, feed, pods, cx),
    }
    Cause::Unrelated
}

/// A broken watch may hide a restore of etcd, which takes records with it. So the ledger is asked again.
fn doubt(entry: &mut Entry, cx: &Context) {
    entry.pod.freshness = Freshness::Stale;
    if !entry.is_settled() && entry.pod.ending.is_some() && !is_past_retention(&entry.pod, cx) {
        entry.pod.recorded = None;
    }
}

fn see(pod: &wire::Pod, is_gone: bool, feed: &Feed, pods: &mut Pods, cx: &mut Context) {
    let Some(uid) = pod.metadata.uid() else { return };
    if let Some(entry) = pods.change(uid) {
        update(entry, pod, is_gone, feed.is_listing, cx);
        (entry.listed_in, entry.pod.history.vanished) = (feed.list_number, is_gone);
    } else if let Some(mut pod) = Tracked::first_seen(pod, &cx.settings).filter(|pod| !is_past_retention(pod, cx)) {
        pod.history.vanished = is_gone;
        let mut entry = Entry::new(pod);
        entry.listed_in = feed.list_number;
        pods.insert(entry);
    }
}

fn update(entry: &mut Entry, pod: &wire::Pod, is_gone: bool, is_listed: bool, cx: &mut Context) {
    let meta = &pod.metadata;
    // A deletion's event still lists the finalizer whose removal caused it.
    let has_finalizer = meta.has_finalizer(FINALIZER) && !is_gone;
    // The ending is dropped once a release has been seen. From then on our labels are the only proof of the record.
    let rests_on_labels = entry.is_settled() || (entry.pod.recorded.is_some() && entry.pod.ending.is_none());
    let is_release_undone = rests_on_labels && (has_finalizer || (is_listed && released_as(meta).is_none()));
    // A list knows better than our memory of a patch, which a restore may have undone.
    entry.patched.take_if(|(_, version)| is_listed || meta.version() >= *version);
    if is_release_undone || entry.pod.is_rewound_in(meta) {
        entry.patched = None;
        return entry.pod.start_over(pod, &cx.settings);
    }
    let was_protected = entry.pod.is_protected();
    if is_listed {
        entry.pod.forget_labels();
    }
    entry.pod.update(pod, &cx.settings);
    if let Some((sent, _)) = entry.patched {
        sent.patch.apply(sent.with_labels, &mut entry.pod);
    }
    // With the outcome label it was another janitor, which records first.
    let is_unrecorded = entry.standing != Standing::Reported && meta.label(label::OUTCOME).is_none();
    let has_lost_ours = was_protected && (is_gone || !entry.pod.is_protected());
    if has_lost_ours && is_unrecorded && entry.pod.duty == Duty::Protect {
        cx.report(Report::FinalizerLost);
    }
}

/// An observed pod carries no mark of its record, so it would be recorded again after each pruning.
fn is_past_retention(pod: &Tracked, cx: &Context) -> bool {
    pod.duty == Duty::Observe
        && !pod.is_protected()
        && pod
            .view
            .status
            .finished_at()
            .is_some_and(|at| cx.now.cluster.duration_since(at) > cx.settings.ledger_retention)
}
