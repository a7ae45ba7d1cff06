//! The Helm commands in fixes, spelt out for the release that is installed.

use crate::{
    cluster::{Api, ApiError, Call, api::METADATA_LIST, list},
    pod::wire,
    settings::Settings,
};

pub const INSTALL: &str = "Install podledger's Helm chart, as docs/install.md describes.";

/// The chart leaves the command here, since only it knows the release's name and where the chart came from.
const UPGRADE_ANNOTATION: &str = "podledger.io/upgrade";

/// The `helm upgrade` that keeps every earlier value.
pub struct Upgrade(String);

impl Upgrade {
    pub async fn find(api: &Api, Settings { namespace, name, .. }: &Settings) -> Result<Self, ApiError> {
        // The account of `helm test` may list roles, but not get one.
        let path = format!("/apis/rbac.authorization.k8s.io/v1/clusterroles?fieldSelector=metadata.name%3D{name}");
        let mut command = format!("helm upgrade RELEASE CHART -n {namespace} --reset-then-reuse-values");
        list::for_each(api, Call::get(path).accept(METADATA_LIST), |role: wire::Object| {
            if let Some(annotation) = role.metadata.annotation(UPGRADE_ANNOTATION) {
                command = annotation.into();
            }
        })
        .await?;
        Ok(Self(command))
    }

    pub fn set(&self, value: &str) -> String {
        format!("`{} --set '{value}'`", self.0)
    }

    /// Helm 4 overwrites another writer's change only when forced. It can force only a server-side apply, which it
    /// does not choose by itself for a release that Helm 3 made. Helm 3 knows neither flag.
    pub fn restore(&self) -> String {
        let Self(command) = self;
        format!(
            "Restore the chart's objects. With Helm 4:\n`{command} --server-side=true --force-conflicts`\nWith Helm 3:\n`{command}`"
        )
    }
}
