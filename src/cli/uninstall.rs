//! `podledger uninstall`, the chart's pre-delete hook. The order matters: whatever can add a finalizer stops first.

use std::{io::Write, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use clap::Args;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{installation::Installation, live, output, release, session::Session};
use crate::{
    cluster::{Api, ApiError, Call, WEBHOOK_CONFIGURATIONS, found, lease, list},
    lifecycle::Tracked,
    pod::{PodView, wire},
    settings::Settings,
};

/// The API server gives up on a create after 34 s, so by then every admitted one has landed.
const LAST_CREATE: Duration = Duration::from_secs(36);
/// Within Helm's default timeout of five minutes.
const PATIENCE: Duration = Duration::from_mins(4);
const PAUSE: Duration = Duration::from_secs(3);

#[derive(Args)]
pub struct Options {
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
}

pub async fn run(session: &Session, options: &Options, out: &mut dyn Write) -> Result<()> {
    let api = &session.api;
    let installation = Installation::find(api, session.named_namespace()).await?;
    let missing = || {
        format!(
            "podledger does not seem to be installed: its ClusterRole was not found. To free any pods that still have \
             its finalizer, run `{} release --all -A`.",
            output::program()
        )
    };
    let settings = Arc::new(installation.with_context(missing)?.settings);
    let Settings { namespace, name, .. } = &*settings;
    release::confirm("Stop podledger and release every pod in the cluster", options.yes)?;

    found(api.bytes(Call::delete(&format!("{WEBHOOK_CONFIGURATIONS}/{name}"), &json!({}))).await)?;
    let began = Instant::now();
    let scale = format!("/apis/apps/v1/namespaces/{namespace}/deployments/{name}/scale");
    api.bytes(Call::patch(&scale, &json!({"spec": {"replicas": 0}}))).await?;
    output::tell(
        "Removed the webhooks and told the server to stop. A pod that was admitted just before can still appear, so \
         this keeps releasing pods for about 40 s.",
    );

    let mut has_had_last_try = false;
    loop {
        // Only a pass that starts after both can be the last.
        let is_settled = began.elapsed() > LAST_CREATE;
        let is_stopped = has_stopped(api, &settings).await?;
        let pods = live::tracked(api, live::list(None, ""), &settings, Tracked::is_protected).await?;
        if pods.is_empty() && is_settled && is_stopped {
            return Ok(writeln!(out, "No pod has podledger's finalizer. The records are kept.")?);
        }
        let is_late = began.elapsed() > PATIENCE;
        if is_late && !is_stopped {
            bail!("A podledger server is still running, and would put the finalizer back. Stop it and run this again.");
        }
        if is_late && has_had_last_try {
            let left = output::count(pods.len(), "pod");
            bail!("Something keeps putting podledger's finalizer back, now on {left}. Stop it and run this again.");
        }
        // A janitor that still runs does better: it waits for engines and for kubelets.
        if is_stopped && !pods.is_empty() {
            has_had_last_try = is_late;
            match release::release(api, pods, settings.clone(), false, out).await {
                Err(error) if is_late => return Err(error),
                Err(error) => output::tell(&format!("warning: {error}")),
                Ok(()) => {}
            }
        }
        sleep(PAUSE).await;
    }
}

async fn has_stopped(api: &Api, Settings { namespace, name, .. }: &Settings) -> Result<bool, ApiError> {
    let (now, mut is_running) = (api.now(), false);
    let servers =
        live::list(Some(namespace), "app.kubernetes.io/name%3Dpodledger,app.kubernetes.io/component%3Dserver");
    list::for_each(api, servers, |pod: wire::Pod| {
        let view = PodView::of(&pod);
        // A pod on a lost node stays past its deadline for ever.
        is_running |=
            view.node.is_some() && !view.status.is_terminal() && view.deletion.is_none_or(|it| now < it.deadline);
    })
    .await?;
    let lease = found(api.json(Call::get(lease::path(namespace, name))).await)?;
    Ok(!is_running && lease.as_ref().and_then(|lease| lease::holder(lease, now)).is_none())
}
