//! Tells a pod's owners, through an Event on the pod, that the API server refused to let it go.

use std::{collections::HashMap, time::Duration};

use serde_json::json;
use tokio::time::Instant;

use super::Janitor;
use crate::{
    cluster::{ApiError, Call, collection},
    metrics::Operation,
    names::FIELD_MANAGER,
    pod::Uid,
};

pub const RECORD_REFUSED: &str = "RecordRefused";
pub const PATCH_REFUSED: &str = "ReleaseRefused";
/// Each pod gets one Event in this time, and at most so many pods get one.
const PERIOD: Duration = Duration::from_mins(5);
const MAX_PODS_PER_PERIOD: usize = 100;

#[derive(Default)]
pub struct Refusals {
    reported: HashMap<Uid, Instant>,
}

impl Refusals {
    fn admit(&mut self, uid: Uid) -> bool {
        self.reported.retain(|_, at| at.elapsed() < PERIOD);
        self.reported.len() < MAX_PODS_PER_PERIOD
            && !self.reported.contains_key(&uid)
            && self.reported.insert(uid, Instant::now()).is_none()
    }
}

impl Janitor {
    pub(super) fn report_refusal(&mut self, uid: Uid, operation: Operation, error: &ApiError) {
        let Some(entry) = self.pods.get(&uid).filter(|entry| entry.blocked_since.is_some()) else { return };
        if error.code().is_none() || !self.refusals.admit(uid) {
            return;
        }
        let (pod, now) = (&entry.pod.pod, format!("{:.0}", self.api.now()));
        let event = json!({
            "metadata": {"generateName": "podledger-"},
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": uid},
            "type": "Warning",
            "reason": if operation == Operation::Record { RECORD_REFUSED } else { PATCH_REFUSED },
            "message": error.to_string(),
            "source": {"component": FIELD_MANAGER},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        let (api, call) =
            (self.api.clone(), Call::create(&collection("/api/v1", Some(&pod.namespace), "events"), &event));
        self.request(async move { api.bytes(call).await }, |janitor, result| {
            if let Err(error) = result {
                janitor.metrics.error(Operation::Event, &error);
            }
        });
    }
}
