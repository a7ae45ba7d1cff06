//! What the tests of the core's parts share.

#![cfg(test)]

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use serde_json::json;

use super::{
    context::Context,
    pods::{Entry, Pods},
    protocol::{Effect, Now, Request},
};
use crate::{
    cluster::ApiError,
    ledger::Series,
    lifecycle::{Policy, Tracked},
    pod::Uid,
    settings::Settings,
};

pub const UID: Uid = Uid::from_u128(1);

pub fn context(flags: &[&str]) -> Context {
    let now = Now { instant: Instant::now(), cluster: Timestamp::from_second(1_800_000_000).unwrap() };
    Context::new(Arc::new(Settings::parse(flags).unwrap()), Policy::Wait, 1, now)
}

pub fn series() -> Series {
    Series { namespace: "team".into(), stem: "run".into() }
}

pub fn refusal() -> ApiError {
    ApiError::refused(500, "no")
}

/// One deleted subtask on the node `n`, whose owner has the same UID as it.
pub fn one_pod(cx: &Context) -> Pods {
    let owner = json!({"apiVersion": "flyte.lyft.com/v1alpha1", "kind": "FlyteWorkflow", "name": "run", "uid": UID, "controller": true});
    let metadata = json!({"namespace": "team", "name": "run-n0-0-0", "uid": UID, "ownerReferences": [owner], "deletionTimestamp": cx.now.cluster});
    let spec = json!({"nodeName": "n", "containers": [{"env": [{"name": "FLYTE_K8S_ARRAY_INDEX", "value": "0"}]}]});
    let pod = serde_json::from_str(&json!({"metadata": metadata, "spec": spec}).to_string()).unwrap();
    let mut pods = Pods::default();
    pods.insert(Entry::new(Tracked::first_seen(&pod, &cx.settings).unwrap()));
    pods
}

pub fn pod(pods: &mut Pods) -> &mut Tracked {
    &mut pods.settle(UID).unwrap().pod
}

impl Context {
    pub fn pass(&mut self, time: Duration) {
        (self.now.instant, self.now.cluster) = (self.now.instant + time, self.now.cluster + time);
    }

    pub fn take_requests(&mut self) -> Vec<Request> {
        let request = |effect| if let Effect::Send(request, _) = effect { Some(request) } else { None };
        self.effects.drain(..).filter_map(request).collect()
    }
}
