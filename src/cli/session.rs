//! kubectl's flags for choosing a cluster and a namespace, and the connection that they lead to.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, anyhow};
use clap::Args;

use super::{failure, output::program};
use crate::{
    cluster::{Api, Call, api::Source},
    values::object_name,
};

/// Short, so that an unreachable cluster is reported in seconds. Real calls may list a whole cluster.
const FIRST_CONTACT: Duration = Duration::from_secs(4);
const DEADLINE: Duration = Duration::from_mins(1);

#[derive(Args)]
#[command(next_help_heading = "Cluster options", next_display_order = 100)]
pub struct Target {
    /// The namespace [default: the context's]
    #[arg(short, long, global = true, value_parser = object_name)]
    namespace: Option<String>,
    /// Look in every namespace
    #[arg(short = 'A', long, global = true)]
    all_namespaces: bool,
    /// The kubeconfig context
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The kubeconfig file, in place of KUBECONFIG and ~/.kube/config
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

impl Target {
    pub async fn connect(&self, deadline: Option<Duration>) -> Result<Api> {
        let source = Source { kubeconfig: self.kubeconfig.clone(), context: self.context.clone() };
        let next_step = "Check --kubeconfig, --context and KUBECONFIG.";
        Api::connect(source, deadline).await.map_err(|error| anyhow!("No cluster is configured: {error}. {next_step}"))
    }
}

pub struct Session {
    pub api: Api,
    /// `None` for all of them.
    namespace: Option<String>,
    is_namespace_named: bool,
}

impl Session {
    pub async fn open(target: &Target) -> Result<Self> {
        let api = target.connect(Some(DEADLINE)).await?;
        let contact = api.bytes(Call::get("/version").within(FIRST_CONTACT)).await;
        if let Some(error) = contact.err().filter(|error| error.code().is_none()) {
            return Err(failure::explain(error.into(), &api));
        }
        let chosen = || target.namespace.clone().unwrap_or_else(|| api.default_namespace());
        let namespace = (!target.all_namespaces).then(chosen);
        Ok(Self { api, namespace, is_namespace_named: target.namespace.is_some() })
    }

    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    /// For commands that are about the whole cluster unless `-n` is given.
    pub fn named_namespace(&self) -> Option<&str> {
        self.namespace().filter(|_| self.is_namespace_named)
    }

    pub fn unknown_run(&self, run: &str) -> anyhow::Error {
        let (place, program) = (self.place(), program());
        anyhow!("No run named \"{run}\" has records or pods in {place}. Run `{program} status` to list recent runs.")
    }

    /// Ends a sentence that starts "nothing was found in".
    pub fn place(&self) -> String {
        self.namespace().map_or_else(|| "any namespace".into(), |namespace| format!("namespace {namespace}"))
    }
}
