//! The only writes that podledger makes to a pod: its finalizers and our labels, pinned to its UID.

use compact_str::{CompactString, ToCompactString};
use serde::{Serialize, Serializer};

use super::tracked::{Exemption, Holders, Labelled, Tracked};
use crate::{
    cluster::{ApiError, Call, api::METADATA},
    names::{FINALIZER, label},
    outcome::Outcome,
    pod::Uid,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Patch {
    /// Protects a pod that missed the webhook.
    Adopt,
    /// Takes our finalizer off a recorded pod, and completes our labels.
    Release { outcome: Outcome, frees_from_engine: bool },
    /// Takes our finalizer off and changes nothing else.
    Unprotect,
    /// Takes our finalizer off an unfinished pod, unless the pod has changed: it may have ended since.
    Abandon { mark: bool },
}

/// A patch as the `metadata` of a strategic merge.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodWrite {
    pub uid: Uid,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_version: Option<CompactString>,
    #[serde(rename = "finalizers", skip_serializing_if = "<[_]>::is_empty")]
    pub added_finalizers: &'static [&'static str],
    /// This directive leaves other finalizers alone, cannot conflict, and is safe to repeat.
    #[serde(rename = "$deleteFromPrimitiveList/finalizers", skip_serializing_if = "Vec::is_empty")]
    pub removed_finalizers: Vec<&'static str>,
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "as_map")]
    pub labels: Vec<(&'static str, CompactString)>,
    /// Only for a write that deletes the pod, and so is never stored. It spares the API server working out who owns
    /// each field, which is a large part of a patch's cost.
    #[serde(rename = "managedFields", skip_serializing_if = "std::ops::Not::not", serialize_with = "one_empty_entry")]
    pub skips_field_tracking: bool,
}

#[expect(clippy::trivially_copy_pass_by_ref, reason = "serde passes a reference")]
fn one_empty_entry<S: Serializer>(_: &bool, serializer: S) -> Result<S::Ok, S::Error> {
    [serde_json::Map::new()].serialize(serializer)
}

fn as_map<S: Serializer>(pairs: &[(&'static str, CompactString)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().map(|(key, value)| (key, value)))
}

impl Patch {
    pub fn frees_from_engine(self) -> bool {
        matches!(self, Self::Release { frees_from_engine: true, .. })
    }

    /// Whether a finalizer stays on the pod until this patch lands.
    pub fn removes_finalizer_from(self, pod: &Tracked) -> bool {
        self != Self::Adopt && (pod.is_protected() || self.frees_from_engine())
    }

    /// Whether a conflict only means that the pod has changed.
    pub fn is_pinned(self) -> bool {
        matches!(self, Self::Adopt | Self::Abandon { .. })
    }

    pub fn write(self, pod: &Tracked) -> PodWrite {
        let deletes_pod = !self.is_pinned() && pod.goes_with(self.leaves(pod.holders));
        let mut write = PodWrite {
            uid: pod.reference.uid,
            resource_version: self.is_pinned().then(|| pod.view.version.to_compact_string()),
            added_finalizers: if self == Self::Adopt { &[FINALIZER] } else { &[] },
            removed_finalizers: Vec::new(),
            labels: Vec::new(),
            skips_field_tracking: deletes_pod,
        };
        if self != Self::Adopt && pod.is_protected() {
            write.removed_finalizers.push(FINALIZER);
        }
        if self.frees_from_engine() {
            write.removed_finalizers.extend(pod.identity.engine.finalizers);
        }
        match self {
            Self::Adopt => write.labels.extend(pod.identity.labels()),
            // The API server would work on the labels of a pod that is going, and then never store them.
            Self::Release { outcome, .. } if !deletes_pod => {
                let outcome = (label::OUTCOME, CompactString::const_new(outcome.into()));
                write.labels.extend(pod.identity.labels().chain([outcome]));
            }
            Self::Abandon { mark: true } => write.labels.push((label::RELEASED, CompactString::const_new("true"))),
            Self::Release { .. } | Self::Unprotect | Self::Abandon { .. } => {}
        }
        write
    }

    fn leaves(self, holders: Holders) -> Holders {
        Holders { us: self == Self::Adopt, engine: holders.engine && !self.frees_from_engine(), ..holders }
    }

    /// Brings what is known of the pod up to date with this patch, before its event arrives.
    pub fn apply(self, with_labels: bool, pod: &mut Tracked) {
        pod.holders = self.leaves(pod.holders);
        match self {
            Self::Adopt => (pod.labelled, pod.exemption) = (pod.labelled.max(Labelled::Ownership), Exemption::Seen),
            Self::Release { .. } if with_labels => pod.labelled = Labelled::Outcome,
            Self::Release { .. } | Self::Unprotect | Self::Abandon { .. } => {}
        }
    }
}

impl PodWrite {
    pub fn call(&self, path: &str) -> Call {
        #[derive(Serialize)]
        struct Body<'a> {
            metadata: &'a PodWrite,
        }
        Call::patch(path, &Body { metadata: self }).accept(METADATA)
    }

    /// Whether a write failed because the pod is gone, or its name now belongs to another.
    pub fn met_no_pod(error: &ApiError) -> bool {
        matches!(error, ApiError::Gone(_)) || error.is_other_uid()
    }
}
