//! Where a pod's owner is found, and what a read of it shows.

use compact_str::CompactString;

use super::{
    run::RunResult,
    seam::{Identity, Owner, OwnerKind, owner_name},
};
use crate::{
    cluster::{Api, ApiError, Call, api::METADATA, collection, found},
    pod::Uid,
    text::{self, Shared},
};

const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct OwnerRef {
    pub uid: Uid,
    pub namespace: CompactString,
    pub name: Shared,
    pub kind: &'static OwnerKind,
}

pub fn owners_path(kind: &OwnerKind, namespace: Option<&str>) -> String {
    collection(&format!("/apis/{}/{}", kind.group, kind.version), namespace, kind.plural)
}

impl OwnerRef {
    pub fn of_pod(namespace: &str, pod: &Identity) -> Option<Self> {
        let (kind, name) = (pod.engine.owner?, pod.owner_name.clone()?);
        Some(Self { uid: pod.owner_uid.as_deref()?.parse().ok()?, namespace: namespace.into(), name, kind })
    }

    pub fn of(kind: &'static OwnerKind, Owner { metadata, .. }: &Owner) -> Option<Self> {
        Some(Self {
            uid: metadata.uid,
            namespace: metadata.namespace.clone(),
            name: text::shared(&metadata.name)?,
            kind,
        })
    }

    pub fn owns(&self, namespace: &str, pod: &Identity) -> bool {
        pod.engine.owner == Some(self.kind)
            && pod.owner_name.as_ref() == Some(&self.name)
            && namespace == self.namespace
    }

    pub fn path(&self) -> String {
        format!("{}/{}", owners_path(self.kind, Some(&self.namespace)), &*self.name)
    }

    /// The object that has the owner's name now, or `None` if there is none.
    pub async fn read(&self, api: &Api) -> Result<Option<bytes::Bytes>, ApiError> {
        match found(api.bytes(Call::get(self.path())).await) {
            // A kind that is not installed gets the same bare 404 as a lost proxy gives. Its definition tells which.
            Err(error) if error.code() == Some(404) => {
                let definition = Call::get(format!("{DEFINITIONS}/{}.{}", self.kind.plural, self.kind.group));
                matches!(api.bytes(definition.accept(METADATA)).await, Err(ApiError::Gone(_)))
                    .then_some(None)
                    .ok_or(error)
            }
            result => result,
        }
    }

    /// What `read` returned, or `None` if this owner is gone.
    pub fn parse<'a>(&self, text: Option<&'a [u8]>) -> Result<Option<Owner<'a>>, ApiError> {
        Ok(self.parse_namesake(text)?.filter(|owner| owner.metadata.uid == self.uid))
    }

    fn parse_namesake<'a>(&self, text: Option<&'a [u8]>) -> Result<Option<Owner<'a>>, ApiError> {
        match text.map(serde_json::from_slice::<Owner>).transpose().map_err(ApiError::unreadable)? {
            Some(owner) if owner.metadata.name != *self.name => Err(ApiError::unreadable("it is about another object")),
            owner => Ok(owner),
        }
    }
}

pub async fn read_run(
    api: &Api,
    kind: &'static OwnerKind,
    namespace: &str,
    run: &str,
) -> Result<Option<RunResult>, ApiError> {
    let Some(name) = owner_name(format!("{run}{}", kind.run_suffix).as_bytes()) else { return Ok(None) };
    let owner = OwnerRef { uid: Uid::nil(), namespace: namespace.into(), name, kind };
    Ok(owner.parse_namesake(owner.read(api).await?.as_deref())?.as_ref().and_then(kind.run))
}
