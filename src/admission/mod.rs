//! The mutating webhook. It does no I/O and never denies: its only answers are a patch or no patch.

mod guard;
mod inject;
pub mod server;

use std::borrow::Cow;

use base64::{Engine as _, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize, de::Error as _};
use serde_json::{json, value::RawValue};

use crate::{
    engine::flyte,
    metrics::Metrics,
    names::FINALIZER,
    pod::wire,
    settings::{Mode, Settings},
};

#[derive(Deserialize)]
struct Review<'a> {
    #[serde(borrow)]
    request: Request<'a>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request<'a> {
    uid: Cow<'a, str>,
    operation: Cow<'a, str>,
    #[serde(default)]
    namespace: Cow<'a, str>,
    #[serde(default)]
    sub_resource: Option<Cow<'a, str>>,
    kind: Option<Named<'a>>,
    #[serde(default)]
    user_info: Named<'a>,
    dry_run: Option<bool>,
    #[serde(borrow)]
    object: Option<Sections<'a>>,
    #[serde(borrow)]
    old_object: Option<Sections<'a>>,
}

#[derive(Default, Deserialize)]
struct Named<'a> {
    #[serde(default, alias = "kind", alias = "username")]
    name: Cow<'a, str>,
}

/// A pod's parts as they were sent. A round trip through our types would drop the fields that they lack.
#[derive(Clone, Copy, Deserialize)]
struct Sections<'a> {
    #[serde(borrow)]
    metadata: &'a RawValue,
    #[serde(borrow)]
    spec: &'a RawValue,
}

impl Sections<'_> {
    fn metadata(self) -> serde_json::Result<wire::Meta> {
        serde_json::from_str(self.metadata.get())
    }

    fn pod(self) -> serde_json::Result<wire::Pod> {
        Ok(wire::Pod {
            metadata: self.metadata()?,
            spec: serde_json::from_str(self.spec.get())?,
            status: wire::PodStatus::default(),
        })
    }
}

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
    let is_propeller = || settings.is_propeller(&request.user_info.name);
    let is_real = request.dry_run != Some(true);
    let required = |field| move || serde_json::Error::missing_field(field);
    match &*request.operation {
        "CREATE" => {
            let pod = request.object.ok_or_else(required("object"))?.pod()?;
            let patch = inject::inject(&pod, settings.flyte_plain_tasks);
            if patch.is_some() && is_real && !pod.metadata.has_finalizer(FINALIZER) {
                metrics.injected.inc();
                metrics.unguarded.inc_by(u64::from(settings.flyte_guard && flyte::is_task(&pod) && !is_propeller()));
            }
            encode(patch.as_ref())
        }
        "UPDATE" if settings.flyte_guard && is_propeller() => {
            let written = request.object.ok_or_else(required("object"))?;
            let patch = guard::guard(written, request.old_object.ok_or_else(required("oldObject"))?)?;
            metrics.rebased.inc_by(u64::from(patch.is_some() && is_real));
            encode(patch.as_ref())
        }
        _ => Ok(None),
    }
}
