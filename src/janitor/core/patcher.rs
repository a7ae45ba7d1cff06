//! Sends each pod's own request, a patch or a live read, and retries it.

use std::time::{Duration, Instant};

use super::{
    context::Context,
    courtesy::Courtesy,
    pods::{Entry, Flight, Pods, Retry, SentPatch, Urgency},
    protocol::{Report, Request, Unstored},
    refusals::Refusals,
    window::Window,
};
use crate::{
    cluster::ApiError,
    lifecycle::{Duty, Freshness, Lookup, Patch, Phase, PodWrite, Policy},
    metrics::Operation,
    pod::{Uid, wire},
};

const LONGEST_BACKOFF: Duration = Duration::from_secs(15);
/// For a denied patch that removes no finalizer, so that no pod stays for want of it.
const LONGEST_IDLE_BACKOFF: Duration = Duration::from_mins(10);
/// A policy may refuse our labels and nothing else, which is no reason for a pod to stay. So one try in this many goes
/// without them.
const TRIES_PER_BARE_TRY: u32 = 3;

#[derive(Default)]
pub struct Patcher {
    pub window: Window,
    pub courtesy: Courtesy,
}

impl Patcher {
    /// Queues the patch, or with none a read. Returns when to ask again if that request is put off.
    pub fn ask(&mut self, entry: &mut Entry, patch: Option<Patch>, cx: &Context) -> Option<Instant> {
        // `LetGo` counts a pod's failures together, so that it ends even if a read and a patch keep taking turns.
        entry.retry.take_if(|retry| retry.patch != patch && cx.policy == Policy::Wait);
        let retry = entry.retry.as_ref().filter(|retry| retry.patch == patch);
        if let Some(retry) = retry.filter(|retry| retry.at > cx.now.instant) {
            return Some(retry.at);
        }
        let urgency = if retry.is_some() { Urgency::Background } else { entry.urgency() };
        if entry.in_window < Some(urgency) {
            if let (Some(Patch::Release { .. }), Urgency::Normal, Some(since)) = (patch, urgency, entry.blocked_since)
                && let Some(until) = self.courtesy.delay(&entry.pod.series, since, cx.now.instant)
            {
                return Some(until);
            }
            entry.in_window = Some(urgency);
            self.window.push(&entry.pod.series, urgency, entry.pod.reference.uid);
        }
        None
    }

    /// The phase is decided again when a pod's turn comes, so nothing acts on old news.
    pub fn send(&mut self, pods: &mut Pods, cx: &mut Context) {
        self.window.fill(cx.now.instant, |uid| {
            let Some(entry) = pods.change(uid) else { return false };
            entry.in_window.take().is_some() && entry.flight.is_none() && send_request(entry, cx)
        });
    }

    pub fn on_patched(
        &mut self,
        uid: Uid,
        reply: Result<u64, ApiError>,
        pods: &mut Pods,
        refusals: &mut Refusals,
        cx: &mut Context,
    ) {
        self.window.finish(uid);
        let Some(entry) = pods.change(uid) else { return };
        let Some(Flight::Patch(sent)) = entry.flight.take() else { return };
        let error = match reply {
            Ok(version) => return note_success(entry, sent, Some(version), cx),
            Err(error) if PodWrite::met_no_pod(&error) => return note_success(entry, sent, None, cx),
            Err(error) => error,
        };
        let (patch, is_adoption) = (sent.patch, sent.patch == Patch::Adopt);
        if patch.is_pinned() && error.is_conflict() {
            entry.pod.freshness = Freshness::Stale;
        } else {
            let operation = if is_adoption { Operation::Adopt } else { Operation::Release };
            cx.report_failure(operation, Some(&entry.pod), &error);
            refusals.note(entry, operation, &error, cx);
        }
        let is_idle = !is_adoption && !patch.removes_finalizer_from(&entry.pod) && error.is_denial();
        retry_later(entry, Some(patch), if is_idle { LONGEST_IDLE_BACKOFF } else { LONGEST_BACKOFF }, Some(error), cx);
    }

    /// Returns whether the read has confirmed the pod.
    pub fn on_read(
        &mut self,
        uid: Uid,
        reply: Result<Option<Box<wire::Pod>>, ApiError>,
        pods: &mut Pods,
        cx: &mut Context,
    ) -> bool {
        self.window.finish(uid);
        let Some(entry) = pods.change(uid) else { return false };
        entry.flight = None;
        let is_same_pod = |live: &wire::Pod| live.metadata.uid() == Some(uid);
        match reply.map(|live| live.filter(|live| is_same_pod(live))) {
            Ok(Some(live)) if live.metadata.version() == entry.pod.view.version || cx.policy != Policy::Wait => {
                entry.pod.update(&live, &cx.settings);
                entry.pod.freshness = Freshness::Confirmed;
                return true;
            }
            Ok(None) if cx.policy != Policy::Wait => entry.pod.history.vanished = true,
            // The watch is behind. What it has yet to bring may be the real ending.
            Ok(_) => retry_later(entry, None, LONGEST_BACKOFF, None, cx),
            Err(error) => {
                cx.report_failure(Operation::Read, Some(&entry.pod), &error);
                retry_later(entry, None, LONGEST_BACKOFF, Some(error), cx);
            }
        }
        false
    }
}

fn send_request(entry: &mut Entry, cx: &mut Context) -> bool {
    let (phase, pod) = (cx.phase(&entry.pod), &entry.pod);
    let failures = entry.retry.as_ref().map_or(0, |retry| retry.failures);
    let request = if let Some(patch) = phase.patch() {
        let is_bare_try = (failures + 1).is_multiple_of(TRIES_PER_BARE_TRY) && patch.removes_finalizer_from(pod);
        let mut write = patch.write(pod);
        if is_bare_try {
            write.labels.clear();
        }
        entry.flight =
            Some(Flight::Patch(SentPatch { patch, with_labels: !is_bare_try, had_our_finalizer: pod.is_protected() }));
        Request::PatchPod(pod.reference.clone(), write)
    } else if phase == Phase::Reading(Lookup::Pod) {
        entry.flight = Some(Flight::Read);
        Request::ReadPod(pod.reference.clone())
    } else {
        return false;
    };
    cx.send(request, failures);
    true
}

/// `version` is `None` if the pod is gone.
fn note_success(entry: &mut Entry, sent: SentPatch, version: Option<u64>, cx: &mut Context) {
    if entry.pod.duty == Duty::Ignore {
        cx.report_unstored(&entry.pod, Unstored::TrackingOff);
    }
    let is_past_cap = entry.pod.hold_cap(&cx.settings).is_some_and(|cap| cap <= cx.now.cluster);
    let was_held =
        matches!(sent.patch, Patch::Release { outcome, .. } if outcome.has_own_result()) && entry.pod.is_needed();
    if was_held && is_past_cap && sent.had_our_finalizer {
        cx.report(Report::HoldExpired);
    }
    if sent.patch != Patch::Adopt || version.is_some() {
        cx.report(Report::Patched {
            patch: sent.patch,
            waited: entry.blocked_since.map(|since| cx.now.instant - since),
        });
    }
    let (version, seen) = (version.unwrap_or(u64::MAX), entry.pod.view.version);
    // The event of this patch, or a later one, may be here already. The write that deletes a pod has no new version.
    if seen < version || (seen == version && entry.pod.is_being_deleted()) {
        entry.patched = Some((sent, version));
    }
    if seen <= version {
        sent.patch.apply(sent.with_labels, &mut entry.pod);
    }
    entry.retry = None;
}

fn retry_later(entry: &mut Entry, patch: Option<Patch>, longest: Duration, error: Option<ApiError>, cx: &mut Context) {
    let failures = entry.retry.as_ref().map_or(0, |retry| retry.failures) + 1;
    entry.retry = Some(Box::new(Retry { patch, failures, at: cx.retry_at(failures, longest) }));
    if let Some(error) = error.filter(|error| cx.gives_up(failures, error)) {
        cx.report(Report::GaveUp(entry.pod.reference.clone(), error));
        // Nothing more is done for a pod that is gone.
        entry.pod.history.vanished = true;
    }
}
