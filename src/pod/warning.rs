//! The Warning Events that say something about a pod's ending.

use compact_str::CompactString;
use jiff::Timestamp;

use super::{
    PodRef, Uid,
    status::{Cause, EVICTED, VOLCANO_EVICTION},
    wire,
};
use crate::text;

/// What a kubelet says of a pod that it cannot start, where the pod itself shows only `ContainerCreating`.
const OBSTACLES: [&str; 8] = [
    "FailedMount",
    "FailedAttachVolume",
    "FailedMapVolume",
    "FailedCreatePodSandBox",
    "FailedCreatePodContainer",
    "FailedPrepareDynamicResources",
    "FailedValidation",
    "NetworkNotReady",
];
/// A selector cannot list the reasons that are wanted, so it leaves out the commonest of the others.
pub const SELECTOR: &str = "type%3DWarning,involvedObject.kind%3DPod,\
    reason!%3DBackOff,reason!%3DUnhealthy,reason!%3DFailedScheduling,reason!%3DFailed,reason!%3DDNSConfigForming";

/// The pod that an Event is about. Anyone can make one in a namespace of their own, so that must match too.
pub struct PodId {
    pub uid: Uid,
    namespace: CompactString,
}

impl PodId {
    pub fn is(&self, pod: &PodRef) -> bool {
        self.uid == pod.uid && self.namespace == pod.namespace
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Warning {
    pub cause: Cause,
    pub at: Option<Timestamp>,
}

impl Warning {
    /// `None` for an Event that is of no use.
    pub fn of(event: &wire::Event) -> Option<(PodId, Self)> {
        OBSTACLES.iter().chain(&[EVICTED, VOLCANO_EVICTION]).find(|reason| event.reason == **reason)?;
        let times = [event.last_timestamp, event.event_time, event.metadata.creation_timestamp];
        let warning =
            Self { cause: Cause::of(&event.reason, &event.message)?, at: times.into_iter().find_map(wire::timestamp) };
        let uid = Uid::try_parse_ascii(&event.involved_object.uid).ok()?;
        Some((PodId { uid, namespace: text::name(&event.metadata.namespace)? }, warning))
    }

    pub fn is_obstacle(&self) -> bool {
        OBSTACLES.contains(&self.cause.reason.as_str())
    }
}
