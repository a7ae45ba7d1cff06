//! kubectl's flags for choosing a cluster and a namespace, and the connection that they lead to.

use std::{ffi::OsString, time::Duration};

use anyhow::{Result, anyhow, bail};
use clap::{Args, ValueHint};

use super::{
    failure,
    installation::{self, Installation},
    output::{self, program},
};
use crate::{
    cluster::{Api, ApiError, Call, NAMESPACES, api::METADATA, kubeconfig::Source},
    values::object_name,
};

/// Short, so that an unreachable cluster is reported in seconds. Real calls may list a whole cluster.
const FIRST_CONTACT: Duration = Duration::from_secs(4);
const DEADLINE: Duration = Duration::from_mins(1);

#[derive(Args)]
#[command(next_help_heading = "Cluster options", next_display_order = 100)]
pub struct Target {
    /// The namespace [default: that of the kubeconfig context]
    #[arg(short, long, global = true, value_parser = object_name)]
    namespace: Option<String>,
    /// Look in every namespace
    #[arg(short = 'A', long, global = true)]
    all_namespaces: bool,
    /// The kubeconfig context
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The kubeconfig file, in place of KUBECONFIG and ~/.kube/config
    #[arg(long, global = true, value_name = "FILE", value_hint = ValueHint::FilePath)]
    kubeconfig: Option<OsString>,
}

impl Target {
    /// Picks these flags out of a command line that is still being typed, and so cannot be parsed.
    pub fn among(words: &[String]) -> Self {
        // Bash makes three words of `--flag=value`.
        let words: Vec<_> = words.iter().map(String::as_str).filter(|word| *word != "=").collect();
        let value = |flag: &str| {
            words.iter().enumerate().rev().find_map(|(at, word)| match word.strip_prefix(flag)? {
                "" => words.get(at + 1).copied(),
                rest => rest.strip_prefix('=').or((!flag.starts_with("--")).then_some(rest)),
            })
        };
        Self {
            namespace: value("-n").or(value("--namespace")).and_then(|name| object_name(name).ok()),
            all_namespaces: words.iter().any(|word| ["-A", "--all-namespaces"].contains(word)),
            context: value("--context").map(Into::into),
            kubeconfig: value("--kubeconfig").map(Into::into),
        }
    }

    pub async fn connect(&self, deadline: Option<Duration>) -> Result<Api> {
        // As in kubectl, an empty value is no value, so that a script can pass `--context "$CONTEXT"`.
        let source = Source {
            kubeconfig: self.kubeconfig.as_ref().filter(|file| !file.is_empty()).map(Into::into),
            context: self.context.clone().filter(|name| !name.is_empty()),
        };
        let next_step = "Check --kubeconfig, --context and KUBECONFIG.";
        Api::connect(source, deadline)
            .await
            .map_err(|error| anyhow!("No cluster is configured correctly: {error}. {next_step}"))
    }
}

/// Only the API server's word counts, so a user who may not ask is told nothing.
pub async fn is_missing(api: &Api, namespace: &str) -> bool {
    matches!(api.bytes(Call::get(format!("{NAMESPACES}/{namespace}")).accept(METADATA)).await, Err(ApiError::Gone(_)))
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

    /// A list in a namespace that does not exist is merely empty, which would read as an answer.
    pub async fn require_namespace(&self) -> Result<()> {
        if let Some(namespace) = self.namespace()
            && is_missing(&self.api, namespace).await
        {
            bail!("Namespace {namespace} does not exist. Check -n, or run `kubectl get namespaces`.");
        }
        Ok(())
    }

    /// Says that an answer is empty, as in "No runs found", and why if the user may see that.
    pub async fn tell_none(&self, what: &str) {
        let installation = Installation::find(&self.api, None).await.ok().flatten();
        let why = installation.zip(self.namespace()).and_then(|(it, name)| installation::exclusion(&it.settings, name));
        let why = why.map(|why| format!(" podledger does not track this namespace: {why}.")).unwrap_or_default();
        output::tell(&format!("{what} in {}.{why}", self.place()));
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
