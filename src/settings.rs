//! The server's settings. Their defaults are the chart's.

use std::{ffi::OsString, net::SocketAddr};

use bytesize::ByteSize;
use clap::{ArgAction, Args, ValueEnum, builder::BoolishValueParser};
use jiff::SignedDuration;

use crate::{
    engine,
    values::{certificate_lifetime, duration, object_name, size},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    /// Keep each tracked pod until its ending is recorded
    Protect,
    /// Only record endings: add nothing to pods, and take podledger's finalizer off
    Observe,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum LogLevel {
    /// Records, errors and changes of leader or certificate
    Info,
    /// Also each request, each change in what a pod is waiting for, and every repeat of an error
    Debug,
}

#[derive(Debug, Clone, Args)]
pub struct Settings {
    /// The namespace that podledger is installed in
    #[arg(short, long, env = "PODLEDGER_NAMESPACE", default_value = "podledger", value_parser = object_name)]
    pub namespace: String,
    /// The name of its webhook configuration, Service and Lease
    #[arg(long, env = "PODLEDGER_NAME", default_value = "podledger", value_parser = object_name)]
    pub name: String,
    /// Where the webhooks are served, over TLS
    #[arg(long, env = "PODLEDGER_WEBHOOK_ADDR", default_value = "0.0.0.0:10250", value_name = "IP:PORT")]
    pub webhook_addr: SocketAddr,
    /// Where /metrics, /healthz and /readyz are served
    #[arg(long, env = "PODLEDGER_METRICS_ADDR", default_value = "0.0.0.0:8080", value_name = "IP:PORT")]
    pub metrics_addr: SocketAddr,
    #[arg(long, env = "PODLEDGER_MODE", value_enum, ignore_case = true, default_value_t = Mode::Protect)]
    pub mode: Mode,
    /// Track only these namespaces [default: all but kube-system and podledger's own]
    #[arg(long, env = "PODLEDGER_TRACK_NAMESPACES", value_delimiter = ',', value_parser = object_name, value_name = "NAMES")]
    pub track_namespaces: Vec<String>,
    #[arg(long, env = "PODLEDGER_LOG_LEVEL", value_enum, ignore_case = true, default_value_t = LogLevel::Info)]
    pub log_level: LogLevel,

    #[command(flatten)]
    pub engines: engine::Options,

    #[command(flatten)]
    pub ledger: LedgerSettings,
    /// How long a run's records are kept, counted from its last record
    #[arg(long, env = "PODLEDGER_LEDGER_RETENTION", default_value = "7d", value_parser = duration, value_name = "DURATION")]
    pub ledger_retention: SignedDuration,
    /// When all ledgers together pass this size, the oldest runs are deleted
    #[arg(long, env = "PODLEDGER_LEDGER_MAX_SIZE", default_value = "64Mi", value_parser = size, value_name = "SIZE")]
    pub ledger_max_size: ByteSize,
    /// How often ledgers are measured and pruned
    #[arg(long, env = "PODLEDGER_LEDGER_PRUNE_INTERVAL", default_value = "1m", value_parser = duration, value_name = "DURATION")]
    pub ledger_prune_interval: SignedDuration,
    /// How long a record waits to be written together with others; at most 50ms for a pod that is being deleted
    #[arg(long, env = "PODLEDGER_LEDGER_BATCH_DELAY", default_value = "1s", value_parser = duration, value_name = "DURATION")]
    pub ledger_batch_delay: SignedDuration,

    /// Serve the certificate in this Secret instead of making one
    #[arg(long, env = "PODLEDGER_CERT_SECRET", value_parser = object_name, value_name = "NAME")]
    pub cert_secret: Option<String>,
    /// The lifetime of the certificates that podledger makes; it rotates them when a third is left
    #[arg(long, env = "PODLEDGER_CERT_VALIDITY", default_value = "365d", value_parser = certificate_lifetime, value_name = "DURATION")]
    pub cert_validity: SignedDuration,
}

/// What every writer of ledgers needs to know.
#[derive(Debug, Clone, Copy, Args)]
pub struct LedgerSettings {
    /// The most records in one page of a ledger, which is one object in etcd
    #[arg(long = "ledger-page-records", env = "PODLEDGER_LEDGER_PAGE_RECORDS", default_value_t = 64, value_parser = clap::value_parser!(u16).range(16..=128), value_name = "COUNT")]
    pub page_records: u16,
    /// Keep messages in records: exceptions, Events, and termination messages, which can hold log tails
    #[arg(long = "ledger-messages", env = "PODLEDGER_LEDGER_MESSAGES", default_value = "true", action = ArgAction::Set, value_parser = BoolishValueParser::new(), value_name = "BOOL")]
    pub messages: bool,
}

impl Settings {
    /// Whether `track_namespaces` could bring it into scope.
    pub fn can_cover(&self, namespace: &str) -> bool {
        namespace != "kube-system" && namespace != self.namespace
    }

    pub fn covers(&self, namespace: &str) -> bool {
        self.can_cover(namespace)
            && (self.track_namespaces.is_empty() || self.track_namespaces.iter().any(|tracked| tracked == namespace))
    }

    pub fn secret_name(&self) -> String {
        self.cert_secret.clone().unwrap_or_else(|| format!("{}-tls", self.name))
    }

    /// What a server started with these flags and no environment would use.
    pub fn parse(flags: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> Result<Self, clap::Error> {
        let command = Self::augment_args(clap::Command::new("serve")).mut_args(|argument| argument.env(None));
        clap::FromArgMatches::from_arg_matches(&command.no_binary_name(true).try_get_matches_from(flags)?)
    }
}
