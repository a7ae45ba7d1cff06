//! Keeps the Secret, the `caBundle` and the served pair in step. Every replica does this, with no leader.
//!
//! A new pair goes into the Secret first, then its CA joins the bundle, and a replica serves it only once the bundle
//! has had it for a while. The old CA leaves last. So the API server trusts every replica at every moment.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use base64::{Engine as _, prelude::BASE64_STANDARD};
use k8s_openapi::api::{admissionregistration::v1::MutatingWebhookConfiguration as Configuration, core::v1::Secret};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{
    certificate::{self, Certificate, Pair},
    served::Served,
};
use crate::{
    cluster::{Api, ApiError, Call, WEBHOOK_CONFIGURATIONS, found},
    metrics::{Metrics, Operation},
    pod::after,
    settings::Settings,
};

const CHECK_EVERY: Duration = Duration::from_secs(2);
/// The time for API servers to notice a new bundle, and for another replica to finish what it was writing.
const SETTLE: Duration = Duration::from_millis(200);
/// By then every replica has moved on. One that has not puts its CA back.
const OVERLAP: Duration = Duration::from_secs(30);
const MAX_BUNDLE: usize = 8;

pub struct Keeper {
    api: Api,
    settings: Arc<Settings>,
    metrics: Metrics,
    served: Arc<Served>,
    /// The served pair, and since when.
    current: Option<(Pair, Instant)>,
    /// The pair whose CA the bundle had at the last check.
    trusted: Option<Pair>,
}

/// The names under which the API server calls the webhooks.
pub fn hosts(configuration: &Configuration) -> Vec<String> {
    let mut hosts: Vec<_> = configuration
        .webhooks
        .iter()
        .flatten()
        .filter_map(|webhook| match (&webhook.client_config.service, &webhook.client_config.url) {
            (Some(service), _) => Some(format!("{}.{}.svc", service.name, service.namespace)),
            (None, url) => Some(url.as_ref()?.parse::<http::Uri>().ok()?.host()?.trim_matches(['[', ']']).into()),
        })
        .collect();
    hosts.dedup();
    hosts
}

fn is_same(one: &Pair, other: &Pair) -> bool {
    one.key.cert == other.key.cert && one.authorities == other.authorities
}

impl Keeper {
    pub fn new(api: Api, settings: Arc<Settings>, metrics: Metrics, served: Arc<Served>) -> Self {
        Self { api, settings, metrics, served, current: None, trusted: None }
    }

    #[tracing::instrument(name = "certificate", skip_all)]
    pub async fn run(mut self) {
        loop {
            let pause = match self.check().await {
                Ok(()) if self.current.is_none() => SETTLE,
                Ok(()) => CHECK_EVERY,
                // Another replica wrote first.
                Err(error) if error.downcast_ref().is_some_and(ApiError::is_conflict) => SETTLE / 4,
                Err(error) => {
                    self.metrics.error(Operation::Certificate, &format_args!("{error:#}"));
                    CHECK_EVERY / 2
                }
            };
            sleep(pause).await;
        }
    }

    fn configuration_path(&self) -> String {
        format!("{WEBHOOK_CONFIGURATIONS}/{}", self.settings.name)
    }

    async fn check(&mut self) -> Result<()> {
        // Read first, so that a CA found in the bundle is never newer than the Secret as read.
        let configuration: Configuration = match self.api.json(Call::get(self.configuration_path())).await {
            // An uninstall removes the webhooks first.
            Err(ApiError::Gone(_)) if self.current.is_some() => return Ok(()),
            result => result.context("cannot read the MutatingWebhookConfiguration; is the chart installed?")?,
        };
        let mut hosts = hosts(&configuration);
        if hosts.is_empty() {
            hosts.push(format!("{}.{}.svc", self.settings.name, self.settings.namespace));
        }
        let stored = self.stored_pair(&hosts).await;
        // The bundle is repaired for the served pair even while the Secret is bad.
        let served = self.current.as_ref().map(|(pair, _)| pair);
        let needed = stored.iter().chain(served).flat_map(|pair| &pair.authorities).cloned().collect();
        let was_trusted = self.keep_bundle(&configuration, needed, stored.is_ok()).await?;
        let stored = stored?;

        let has_settled = self.trusted.replace(stored.clone()).is_some_and(|trusted| is_same(&trusted, &stored));
        let is_due = match &self.current {
            None => was_trusted,
            Some((current, _)) => !is_same(current, &stored) && was_trusted && has_settled,
        };
        if is_due {
            let expiry = stored.expiry().unwrap_or_default();
            tracing::info!(%expiry, "serving a certificate");
            self.metrics.certificate_expiry.set(expiry.as_second());
            self.served.set(stored.key.clone());
            self.current = Some((stored, Instant::now()));
        }
        Ok(())
    }

    async fn stored_pair(&self, hosts: &[String]) -> Result<Pair> {
        let Settings { namespace, cert_secret, cert_validity, .. } = &*self.settings;
        let secret_name = self.settings.secret_name();
        let path = format!("/api/v1/namespaces/{namespace}/secrets/{secret_name}");
        let now = self.api.now();
        let read = |secret: &Secret, good_until| {
            let pair = Pair::parse(&secret.data.clone().unwrap_or_default())?;
            pair.verify(hosts, now).and_then(|()| pair.verify(hosts, good_until)).map(|()| pair)
        };
        let secret = found(self.api.json::<Secret>(Call::get(&path)).await)?;
        if cert_secret.is_some() {
            let pair = secret.context("it does not exist").and_then(|secret| read(&secret, now));
            return pair.with_context(|| format!("cannot use the Secret {secret_name}"));
        }
        let mut secret = match secret {
            Some(secret) => secret,
            None => self.api.json(Call::create_empty(&path, "v1", "Secret")).await?,
        };
        if let Ok(pair) = read(&secret, after(now, *cert_validity / 3)) {
            return Ok(pair);
        }
        secret.data = Some(certificate::issue(hosts, now, *cert_validity)?);
        self.api.bytes(Call::replace(&path, &secret)).await?;
        tracing::info!(secret = secret_name, "made a new CA and certificate");
        read(&secret, now)
    }

    /// Returns whether every webhook trusted all of `needed` already. Without the Secret, any other CA may be one
    /// that another replica serves, so none is dropped.
    async fn keep_bundle(
        &self,
        configuration: &Configuration,
        needed: Vec<Certificate>,
        has_secret: bool,
    ) -> Result<bool> {
        let webhooks = configuration.webhooks.as_deref().unwrap_or_default();
        let bundles = certificate::bundles(configuration);
        let is_trusted = bundles.iter().all(|bundle| needed.iter().all(|authority| bundle.contains(authority)));
        let others: Vec<_> =
            bundles.into_iter().flatten().filter(|authority| !needed.contains(authority)).take(MAX_BUNDLE).collect();
        let has_moved_on = has_secret
            && self.current.as_ref().is_some_and(|(current, since)| {
                since.elapsed() > OVERLAP && needed.iter().all(|authority| current.authorities.contains(authority))
            });
        if is_trusted && (others.is_empty() || !has_moved_on) {
            return Ok(true);
        }
        let mut bundle = Vec::new();
        for authority in needed.into_iter().chain(others.into_iter().filter(|_| !is_trusted)) {
            if !bundle.contains(&authority) {
                bundle.push(authority);
            }
        }
        let bundle = BASE64_STANDARD.encode(certificate::to_pem(&bundle));
        let webhooks: Vec<_> = webhooks
            .iter()
            .map(|webhook| json!({"name": webhook.name, "clientConfig": {"caBundle": bundle}}))
            .collect();
        let patch =
            json!({"metadata": {"resourceVersion": configuration.metadata.resource_version}, "webhooks": webhooks});
        self.api.bytes(Call::patch(&self.configuration_path(), &patch)).await?;
        Ok(is_trusted)
    }
}
