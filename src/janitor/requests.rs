//! Requests about single pods and nodes, through a window of fixed size: the API server's speed sets the rate.

use std::{
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use compact_str::CompactString;
use tokio::time::Instant;

use super::{
    Janitor,
    decide::{Lookup, Step},
    entry::{Retry, Urgency, Work},
    nodes,
    patch::{self, Patch},
    queue::FairQueue,
    rest,
    tracked::Duty,
};
use crate::{
    cluster::{
        ApiError, Call,
        api::{METADATA, found},
        backoff,
    },
    engine::Finalizer,
    ledger::Series,
    metrics::Operation,
    pod::{Uid, wire},
};

/// Enough to keep an API server busy. More would only lengthen the queue that its other clients stand in.
const WINDOW: usize = 24;
const BACKGROUND_WINDOW: usize = 12;
/// A request that takes this long, because a webhook stalls it for instance, gives up its place in the window.
const STALLED_AFTER: Duration = Duration::from_millis(750);
const MAX_IN_FLIGHT: usize = 256;
const MAX_IN_FLIGHT_PER_LANE: usize = 96;
const LONGEST_BACKOFF: Duration = Duration::from_secs(15);
/// For a patch that removes no finalizer, so that no pod stays for want of it.
const LONGEST_IDLE_BACKOFF: Duration = Duration::from_mins(10);
/// Longer than the 30 s that another webhook may take before it fails open.
const PATIENT_DEADLINE: Duration = Duration::from_secs(35);

pub enum Request {
    /// Whatever `decide` says when its turn comes.
    Pod(Uid),
    Node(Box<CompactString>),
}

/// A hash of a run and an urgency.
type Lane = u64;
type Slot = (Instant, Lane);

#[derive(Default)]
pub struct Requests {
    foreground: FairQueue<Lane, Request>,
    background: FairQueue<Lane, Request>,
    /// Oldest first.
    in_flight: Vec<Slot>,
    hasher: RandomState,
}

impl Requests {
    pub fn push(&mut self, series: &Series, urgency: Urgency, request: Request) {
        let queue = if urgency == Urgency::Background { &mut self.background } else { &mut self.foreground };
        queue.push(self.hasher.hash_one((series, urgency)), request);
    }

    fn pop(&mut self) -> Option<(Slot, Request)> {
        if self.foreground.is_empty() && self.background.is_empty() {
            return None;
        }
        let (now, in_flight) = (Instant::now(), &self.in_flight);
        let active = &in_flight[in_flight.partition_point(|(sent, _)| *sent + STALLED_AFTER < now)..];
        if active.len() >= WINDOW || in_flight.len() >= MAX_IN_FLIGHT {
            rest::allow(active.first().map(|(sent, _)| now - *sent).unwrap_or_default());
            return None;
        }
        let has_room = |lane| in_flight.iter().filter(|(_, used)| *used == lane).count() < MAX_IN_FLIGHT_PER_LANE;
        let is_quiet = active.len() < BACKGROUND_WINDOW && in_flight.len() < MAX_IN_FLIGHT / 2;
        let (lane, request) =
            self.foreground.pop(has_room).or_else(|| is_quiet.then(|| self.background.pop(has_room))?)?;
        Some(((now, lane), request))
    }
}

impl Janitor {
    pub(super) fn send_requests(&mut self) {
        while let Some((slot, request)) = self.requests.pop() {
            match request {
                Request::Pod(uid) => self.send_pod_request(slot, uid),
                Request::Node(name) => {
                    let (api, wanted) = (self.api.clone(), name.clone());
                    self.request_in(slot, async move { nodes::read(&api, &wanted).await }, |janitor, node| {
                        janitor.on_node_read(*name, node);
                    });
                }
            }
        }
    }

    fn request_in<T: Send + 'static>(
        &mut self,
        slot: Slot,
        request: impl Future<Output = T> + Send + 'static,
        then: impl FnOnce(&mut Self, T) + Send + 'static,
    ) {
        self.requests.in_flight.push(slot);
        self.request(request, move |janitor, result| {
            if let Some(at) = janitor.requests.in_flight.iter().position(|taken| *taken == slot) {
                janitor.requests.in_flight.remove(at);
            }
            then(janitor, result);
        });
    }

    fn send_pod_request(&mut self, slot: Slot, uid: Uid) {
        let Some(entry) = self.pods.get(&uid).filter(|entry| matches!(entry.work, Work::QueuedForRequest(_))) else {
            return;
        };
        let (api, failures) = (self.api.clone(), entry.retry.as_ref().map_or(0, |retry| retry.failures));
        let work = match self.next_step(&entry.pod) {
            Step::Patch(wanted) => {
                let patch = match wanted {
                    // A policy may refuse our labels and nothing else, which is no reason for the pod to stay.
                    Patch::Release { finalizers, .. } if failures % 3 == 2 && !finalizers.is_empty() => {
                        Patch::Remove(finalizers)
                    }
                    patch => patch,
                };
                let call = patch.call(&entry.pod);
                let call = if failures % 4 == 3 { call.within(PATIENT_DEADLINE) } else { call };
                self.request_in(slot, async move { patch::send(&api, call).await }, move |janitor, result| {
                    janitor.on_patched(uid, wanted, patch, result);
                });
                Work::InFlight
            }
            Step::Read(Lookup::Pod) => {
                let call = Call::get(entry.pod.pod.path()).accept(METADATA);
                self.request_in(slot, async move { found(api.protobuf(call).await) }, move |janitor, result| {
                    janitor.on_pod_read(uid, result);
                });
                Work::InFlight
            }
            _ => Work::None,
        };
        self.pods.entry(uid).and_modify(|entry| entry.work = work);
    }

    fn on_patched(&mut self, uid: Uid, wanted: Patch, sent: Patch, result: Result<Option<u64>, ApiError>) {
        let Some(entry) = self.pods.get_mut(&uid) else { return };
        match result {
            Ok(version) => {
                if entry.pod.duty == Duty::Ignore {
                    entry.pod.log_unstored("not stored: tracking is turned off", self.api.now());
                }
                // An event from after the patch may be here already, and knows better.
                if version.is_none_or(|version| entry.pod.view.version <= version) {
                    sent.apply(&mut entry.pod);
                }
                entry.patched = Some((sent, version.unwrap_or(u64::MAX)));
                entry.retry = None;
                if let Some(since) = entry.blocked_since {
                    self.metrics.release_seconds.observe(since.elapsed().as_secs_f64());
                }
                self.metrics.adopted.inc_by(u64::from(sent == Patch::Adopt && version.is_some()));
                self.metrics.flyte_finalizers_removed.inc_by(u64::from(!(sent.removes() - Finalizer::Ours).is_empty()));
            }
            // The pod changed before it could be adopted, and that event is on its way.
            Err(error) if sent == Patch::Adopt && error.is_conflict() => {
                self.retry_later(uid, Some(wanted), LONGEST_BACKOFF);
            }
            Err(error) => {
                let operation = if sent == Patch::Adopt { Operation::Adopt } else { Operation::Release };
                let is_idle = sent != Patch::Adopt && sent.removes().is_empty() && error.says("denied");
                self.metrics.error(operation, &error);
                self.report_refusal(uid, operation, &error);
                self.retry_later(uid, Some(wanted), if is_idle { LONGEST_IDLE_BACKOFF } else { LONGEST_BACKOFF });
            }
        }
        self.resume(uid);
    }

    fn on_pod_read(&mut self, uid: Uid, result: Result<Option<wire::Object>, ApiError>) {
        let Some(entry) = self.pods.get_mut(&uid) else { return };
        match result {
            Ok(Some(live)) if live.metadata.version() == entry.pod.view.version => entry.pod.is_confirmed = true,
            // The watch is behind. What it has yet to bring may be the real ending.
            Ok(_) => self.retry_later(uid, None, LONGEST_BACKOFF),
            Err(error) => {
                self.metrics.error(Operation::Read, &error);
                self.retry_later(uid, None, LONGEST_BACKOFF);
            }
        }
        self.resume(uid);
    }

    fn retry_later(&mut self, uid: Uid, patch: Option<Patch>, longest: Duration) {
        if let Some(entry) = self.pods.get_mut(&uid) {
            let failures = entry.retry.as_ref().map_or(0, |retry| retry.failures) + 1;
            entry.retry = Some(Box::new(Retry { patch, failures, at: Instant::now() + backoff(failures, longest) }));
        }
    }
}
