//! The only writes that podledger makes to a pod: its finalizers and our labels, pinned to its UID.

use serde_json::{Map, Value, json};

use super::tracked::{Labelled, Tracked};
use crate::{
    cluster::{Api, ApiError, Call, api::METADATA},
    engine::{Finalizer, Finalizers},
    names::{FINALIZER, label},
    outcome::Outcome,
    pod::wire,
};

/// A strategic merge directive. It leaves other finalizers alone, cannot conflict, and is safe to repeat.
const REMOVE_FINALIZERS: &str = "$deleteFromPrimitiveList/finalizers";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Patch {
    /// Protects a pod that missed the webhook.
    Adopt,
    /// Takes the finalizers off and changes nothing else.
    Remove(Finalizers),
    /// Takes the finalizers off and completes our labels.
    Release { outcome: Outcome, finalizers: Finalizers },
}

impl Patch {
    pub fn removes(self) -> Finalizers {
        match self {
            Self::Adopt => Finalizers::empty(),
            Self::Remove(finalizers) | Self::Release { finalizers, .. } => finalizers,
        }
    }

    pub fn call(self, pod: &Tracked) -> Call {
        let labels =
            || pod.identity.labels().map(|(key, value)| (key.to_owned(), value.as_str().into())).collect::<Map<_, _>>();
        let mut metadata = json!({"uid": pod.pod.uid});
        match self {
            Self::Adopt => {
                // By the time of a late adoption another janitor may have released the pod.
                metadata["resourceVersion"] = pod.view.version.to_string().into();
                metadata["finalizers"] = json!([FINALIZER]);
                metadata["labels"] = labels().into();
            }
            Self::Release { outcome, finalizers } if !pod.goes_without(finalizers) => {
                metadata["labels"] = labels().into();
                metadata["labels"][label::OUTCOME] = <&str>::from(outcome).into();
            }
            // The API server would work on labels that it then never stores.
            Self::Release { .. } | Self::Remove(_) => {}
        }
        if !self.removes().is_empty() {
            metadata[REMOVE_FINALIZERS] =
                self.removes().iter().map(|finalizer| Value::from(finalizer.name())).collect();
        }
        Call::patch(&pod.pod.path(), &Map::from_iter([("metadata".to_owned(), metadata)])).accept(METADATA)
    }

    /// Brings what is known of the pod up to date with this patch, before its event arrives.
    pub fn apply(self, pod: &mut Tracked) {
        pod.finalizers -= self.removes();
        match self {
            Self::Adopt => {
                pod.finalizers |= Finalizer::Ours;
                pod.labelled = pod.labelled.max(Labelled::Ownership);
            }
            Self::Remove(_) => {}
            Self::Release { .. } => pod.labelled = Labelled::Outcome,
        }
    }
}

/// Returns the pod's new resource version, or `None` if the pod is gone or its name now belongs to another.
pub async fn send(api: &Api, patch: Call) -> Result<Option<u64>, ApiError> {
    match api.protobuf::<wire::Object>(patch).await {
        Ok(reply) => Ok(Some(reply.metadata.version())),
        // Another webhook can refuse with any status code, so the words count too.
        Err(error) if error.says("admission webhook") => Err(error),
        Err(error) if error.is_not_found() && error.says("not found") => Ok(None),
        Err(error) if error.says("metadata.uid: Invalid value") || error.says("UID in precondition") => Ok(None),
        Err(error) => Err(error),
    }
}
