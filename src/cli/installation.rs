//! Finds the server's settings. The chart keeps a copy of them on its `ClusterRole`, which only a cluster's administrator
//! can write: anyone can make a Deployment that looks like ours.

use anyhow::Result;

use crate::{
    cluster::{Api, Call, api::METADATA_LIST, list, served},
    ledger::crd,
    pod::wire,
    settings::Settings,
};

const ROLES: &str = "/apis/rbac.authorization.k8s.io/v1/clusterroles?labelSelector=app.kubernetes.io/name%3Dpodledger";
/// A JSON array of the flags of `podledger serve`.
const FLAGS_ANNOTATION: &str = "podledger.io/flags";
const IMAGE_ANNOTATION: &str = "podledger.io/image";

pub struct Installation {
    pub settings: Settings,
    pub image: Option<String>,
}

impl Installation {
    /// The first installation, or the one in `namespace`.
    pub async fn find(api: &Api, namespace: Option<&str>) -> Result<Option<Self>> {
        let mut all = Vec::new();
        list::for_each(api, Call::get(ROLES).accept(METADATA_LIST), |role: wire::Object| {
            all.extend(Self::of(&role.metadata));
        })
        .await?;
        Ok(all.into_iter().find(|it| namespace.is_none_or(|namespace| it.settings.namespace == namespace)))
    }

    fn of(role: &wire::Meta) -> Option<Self> {
        let flags: Vec<String> = serde_json::from_str(role.annotation(FLAGS_ANNOTATION)?).ok()?;
        Some(Self { settings: Settings::parse(flags).ok()?, image: role.annotation(IMAGE_ANNOTATION).map(Into::into) })
    }

    /// The account that the server runs as.
    pub fn username(&self) -> String {
        format!("system:serviceaccount:{}:{}", self.settings.namespace, self.settings.name)
    }
}

/// The server's settings, or the defaults for a user who may not see them.
pub async fn settings(api: &Api) -> Result<Settings> {
    settings_of(Installation::find(api, None).await.ok().flatten().as_ref())
}

pub fn settings_of(installation: Option<&Installation>) -> Result<Settings> {
    // Messages may have been turned off, so none is stored on a guess.
    Ok(installation.map_or_else(|| Settings::parse(["--ledger-messages=false"]), |it| Ok(it.settings.clone()))?)
}

/// Why a namespace's pods are not tracked, if they are not.
pub fn exclusion(settings: &Settings, namespace: &str) -> Option<String> {
    if settings.covers(namespace) {
        None
    } else if namespace == settings.namespace {
        Some(format!("{namespace} is podledger's own namespace, which is never tracked"))
    } else if namespace == "kube-system" {
        Some(format!("{namespace} is never tracked"))
    } else {
        Some(format!("{namespace} is not in trackNamespaces ({})", settings.track_namespaces.join(", ")))
    }
}

/// Anyone may ask this, whereas a role that has never heard of ledgers is refused them before they are missed.
pub async fn lacks_crd(api: &Api) -> bool {
    let group = Call::get(format!("/apis/{}", crd::GROUP));
    matches!(served(api.bytes(group).await), Ok(None))
}
