//! The Lease that picks the janitor. It only saves work: two janitors at once are safe.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use tokio::time::sleep;

use super::{
    api::{Api, Call},
    error::{ApiError, found},
};
use crate::{
    metrics::{Metrics, Operation},
    pod::after,
};

const TERM_SECONDS: i32 = 12;
const RENEW_EVERY: Duration = Duration::from_secs(3);
const ASK_EVERY: Duration = Duration::from_secs(1);
const DEADLINE: Duration = Duration::from_secs(4);

pub fn path(namespace: &str, name: &str) -> String {
    format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{name}")
}

/// Who holds the Lease, unless the term has run out. A renewal from the future is no renewal.
pub fn holder(lease: &Lease, now: Timestamp) -> Option<&str> {
    let spec = lease.spec.as_ref()?;
    let term = SignedDuration::from_secs(spec.lease_duration_seconds?.into());
    let renewed = spec.renew_time.as_ref()?.0;
    spec.holder_identity
        .as_deref()
        .filter(|name| !name.is_empty() && now < after(renewed, term) && renewed < after(now, term))
}

pub struct Candidate {
    pub api: Api,
    pub path: String,
    pub identity: String,
    pub metrics: Metrics,
}

impl Candidate {
    /// Returns once we hold the Lease.
    pub async fn win(&self) {
        while self.attempt().await != Some(true) {
            sleep(ASK_EVERY).await;
        }
    }

    /// Returns once another holds it. Being cut off is no reason to stop, and would lose what has been watched.
    pub async fn keep(&self) {
        loop {
            sleep(RENEW_EVERY).await;
            if self.attempt().await == Some(false) {
                return;
            }
        }
    }

    /// Lets the next candidate in without waiting out the term.
    pub async fn resign(&self) -> Result<(), ApiError> {
        let mut lease: Lease = self.api.json(Call::get(&self.path)).await?;
        if let Some(spec) = lease.spec.as_mut().filter(|spec| spec.holder_identity.as_ref() == Some(&self.identity)) {
            spec.holder_identity = None;
            self.api.bytes(Call::replace(&self.path, &lease)).await?;
        }
        Ok(())
    }

    /// Whether we hold the Lease, if that could be found out.
    #[tracing::instrument(name = "lease", skip_all)]
    async fn attempt(&self) -> Option<bool> {
        let result = self.claim().await;
        if let Some(error) = result.as_ref().err().filter(|error| !error.is_conflict()) {
            self.metrics.error(Operation::Lease, error);
        }
        result.ok()
    }

    async fn claim(&self) -> Result<bool, ApiError> {
        let mut lease: Lease = if let Some(lease) = found(self.api.json(Call::get(&self.path).within(DEADLINE)).await)?
        {
            lease
        } else {
            self.api.json(Call::create_empty(&self.path, "coordination.k8s.io/v1", "Lease")).await?
        };
        let now = self.api.now();
        if holder(&lease, now).is_some_and(|holder| holder != self.identity) {
            return Ok(false);
        }
        let spec = lease.spec.get_or_insert_default();
        spec.holder_identity = Some(self.identity.clone());
        spec.lease_duration_seconds = Some(TERM_SECONDS);
        spec.renew_time = Some(MicroTime(now));
        self.api.bytes(Call::replace(&self.path, &lease).within(DEADLINE)).await.map(|_| true)
    }
}
