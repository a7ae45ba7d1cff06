//! Finds podledger's Deployment, whose arguments tell the client what the server's settings are.

use anyhow::Result;
use k8s_openapi::{List, api::apps::v1::Deployment};

use crate::{
    cluster::{Api, Call, collection},
    settings::Settings,
};

pub struct Installation {
    pub settings: Settings,
    pub image: Option<String>,
}

impl Installation {
    pub async fn find(api: &Api, namespace: Option<&str>) -> Result<Option<Self>> {
        let path = collection("/apis/apps/v1", namespace, "deployments");
        let call = Call::get(format!("{path}?labelSelector=app.kubernetes.io/name%3Dpodledger"));
        let deployments: List<Deployment> = api.json(call).await?;
        for deployment in deployments.items {
            let pod = deployment.spec.as_ref().and_then(|spec| spec.template.spec.as_ref());
            let Some(container) = pod.and_then(|pod| pod.containers.first()) else { continue };
            let Ok(settings) = Settings::parse(container.args.iter().flatten().skip(1)) else { continue };
            // Anyone can label a Deployment. Only an administrator can have made the role that goes with it.
            let binding = format!("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/{}", settings.name);
            let bound = api.json::<serde_json::Value>(Call::get(binding)).await;
            let is_bound = |binding: serde_json::Value| binding["subjects"][0]["namespace"] == *settings.namespace;
            let is_home = deployment.metadata.namespace.as_ref() == Some(&settings.namespace);
            if is_home && (namespace.is_some() || bound.is_ok_and(is_bound)) {
                return Ok(Some(Self { settings, image: container.image.clone() }));
            }
        }
        Ok(None)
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
