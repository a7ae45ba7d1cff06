//! Chooses the answer to one request.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use serde::{Serialize, de::Error as _};
use serde_json::json;

use super::{
    guard, inject,
    request::{Request, Review},
};
use crate::{
    engine,
    metrics::Metrics,
    names::FINALIZER,
    settings::{Mode, Settings},
};

/// Answers one `AdmissionReview`.
pub fn review(body: &[u8], settings: &Settings, metrics: &Metrics) -> serde_json::Result<Vec<u8>> {
    let Review { request } = serde_json::from_slice(body)?;
    let mut response = json!({"uid": request.uid, "allowed": true});
    if let Some(patch) = patch_for(&request, settings, metrics)? {
        response["patchType"] = "JSONPatch".into();
        response["patch"] = BASE64_STANDARD.encode(patch).into();
    }
    let mut review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"});
    review["response"] = response;
    serde_json::to_vec(&review)
}

fn patch_for(request: &Request, settings: &Settings, metrics: &Metrics) -> serde_json::Result<Option<Vec<u8>>> {
    fn encode(patch: Option<&impl Serialize>) -> serde_json::Result<Option<Vec<u8>>> {
        patch.map(serde_json::to_vec).transpose()
    }
    let is_pod = request.kind.as_ref().is_none_or(|kind| kind.name == "Pod")
        && request.sub_resource.as_deref().is_none_or(str::is_empty);
    if !is_pod || settings.mode == Mode::Observe || !settings.covers(&request.namespace) {
        return Ok(None);
    }
    let (engines, user) = (&settings.engines, &request.user_info.name);
    let is_real = request.dry_run != Some(true);
    let required = |field| move || serde_json::Error::missing_field(field);
    match &*request.operation {
        "CREATE" => {
            let pod = request.object.ok_or_else(required("object"))?.pod()?;
            if !engine::is_wanted(&pod, engines) {
                return Ok(None);
            }
            let identity = engine::identify(&pod);
            let patch = inject::inject(&pod.metadata, &identity);
            if patch.is_some() && is_real && !pod.metadata.has_finalizer(FINALIZER) {
                metrics.injected.inc();
                let needs_guard = engines.guard && !identity.engine.finalizers.is_empty();
                metrics.unguarded.inc_by(u64::from(needs_guard && !engines.guards(user)));
            }
            encode(patch.as_ref())
        }
        "UPDATE" if engines.guards(user) => {
            // One account can run several engines.
            let finalizers: Vec<_> = engine::profiles().flat_map(|engine| engine.finalizers).copied().collect();
            let written = request.object.ok_or_else(required("object"))?;
            let patch = guard::guard(written, request.old_object.ok_or_else(required("oldObject"))?, &finalizers)?;
            metrics.rebased.inc_by(u64::from(patch.is_some() && is_real));
            encode(patch.as_ref())
        }
        _ => Ok(None),
    }
}
