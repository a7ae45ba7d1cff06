//! The parts of an `AdmissionReview` that the webhook reads.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::pod::wire;

#[derive(Deserialize)]
pub struct Review<'a> {
    #[serde(borrow)]
    pub request: Request<'a>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request<'a> {
    pub uid: Cow<'a, str>,
    pub operation: Cow<'a, str>,
    #[serde(default)]
    pub namespace: Cow<'a, str>,
    #[serde(default)]
    pub sub_resource: Option<Cow<'a, str>>,
    pub kind: Option<Named<'a>>,
    #[serde(default)]
    pub user_info: Named<'a>,
    pub dry_run: Option<bool>,
    #[serde(borrow)]
    pub object: Option<Sections<'a>>,
    #[serde(borrow)]
    pub old_object: Option<Sections<'a>>,
}

#[derive(Default, Deserialize)]
pub struct Named<'a> {
    #[serde(default, alias = "kind", alias = "username")]
    pub name: Cow<'a, str>,
}

/// A pod's parts as they were sent. A round trip through our types would drop the fields that they lack.
#[derive(Clone, Copy, Deserialize)]
pub struct Sections<'a> {
    #[serde(borrow)]
    pub metadata: &'a RawValue,
    #[serde(borrow)]
    pub spec: &'a RawValue,
}

impl Sections<'_> {
    pub fn metadata(self) -> serde_json::Result<wire::Meta> {
        serde_json::from_str(self.metadata.get())
    }

    pub fn pod(self) -> serde_json::Result<wire::Pod> {
        Ok(wire::Pod {
            metadata: self.metadata()?,
            spec: serde_json::from_str(self.spec.get())?,
            status: wire::PodStatus::default(),
        })
    }
}
