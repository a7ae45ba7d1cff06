//! The server's settings. Their defaults are the chart's.

use std::{ffi::OsString, net::SocketAddr, str::FromStr, time::Duration};

use bytesize::ByteSize;
use clap::{ArgAction, Args, ValueEnum, builder::BoolishValueParser};
use jiff::SignedDuration;
use wildmatch::WildMatch;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    /// Keep each tracked pod until its ending is recorded
    Protect,
    /// Only record: add nothing to pods, and take our finalizer off
    Observe,
}

#[derive(Debug, Clone, Args)]
pub struct Settings {
    /// The namespace that podledger is installed in
    #[arg(short, long, env = "PODLEDGER_NAMESPACE", default_value = "podledger", value_parser = object_name)]
    pub namespace: String,
    /// The name of its webhook configuration, Service and Lease
    #[arg(long, env = "PODLEDGER_NAME", default_value = "podledger", value_parser = object_name)]
    pub name: String,
    /// Where admission is served, over TLS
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

    /// Rebase propeller's finalizer writes onto the live pod
    #[arg(long, env = "PODLEDGER_FLYTE_GUARD", default_value = "true", action = ArgAction::Set, value_parser = BoolishValueParser::new(), value_name = "BOOL")]
    pub flyte_guard: bool,
    /// Propeller's accounts, as NAME or NAMESPACE:NAME, where * matches anything
    #[arg(
        long,
        env = "PODLEDGER_FLYTE_SERVICE_ACCOUNTS",
        value_delimiter = ',',
        default_value = "flytepropeller,*flyte-binary*",
        value_name = "ACCOUNTS"
    )]
    pub flyte_service_accounts: Vec<Account>,
    /// Track ordinary Flyte task pods as well as map subtasks
    #[arg(long, env = "PODLEDGER_FLYTE_PLAIN_TASKS", default_value = "false", num_args = 0..=1, default_missing_value = "true", action = ArgAction::Set, value_parser = BoolishValueParser::new(), value_name = "BOOL")]
    pub flyte_plain_tasks: bool,
    /// How long a deleted pod may wait for propeller to save its result
    #[arg(long, env = "PODLEDGER_FLYTE_HOLD_CAP", default_value = "10m", value_parser = duration, value_name = "DURATION")]
    pub flyte_hold_cap: SignedDuration,

    #[command(flatten)]
    pub ledger: LedgerSettings,
    /// How long a run's records are kept after its last one
    #[arg(long, env = "PODLEDGER_LEDGER_RETENTION", default_value = "7d", value_parser = duration, value_name = "DURATION")]
    pub ledger_retention: SignedDuration,
    /// The size of all ledgers past which the oldest runs are pruned
    #[arg(long, env = "PODLEDGER_LEDGER_MAX_SIZE", default_value = "64Mi", value_parser = size, value_name = "SIZE")]
    pub ledger_max_size: ByteSize,
    /// How often ledgers are measured and pruned
    #[arg(long, env = "PODLEDGER_LEDGER_PRUNE_INTERVAL", default_value = "1m", value_parser = duration, value_name = "DURATION")]
    pub ledger_prune_interval: SignedDuration,
    /// How long a record waits for others to share its write; at most 50ms for a pod that is being deleted
    #[arg(long, env = "PODLEDGER_LEDGER_BATCH_DELAY", default_value = "1s", value_parser = duration, value_name = "DURATION")]
    pub ledger_batch_delay: SignedDuration,

    /// Serve the certificate in this Secret instead of making one
    #[arg(long, env = "PODLEDGER_CERT_SECRET", value_parser = object_name, value_name = "NAME")]
    pub cert_secret: Option<String>,
    /// The lifetime of the certificates that podledger makes; it rotates them when a third is left
    #[arg(long, env = "PODLEDGER_CERT_VALIDITY", default_value = "365d", value_parser = duration, value_name = "DURATION")]
    pub cert_validity: SignedDuration,
}

/// What every writer of ledgers needs to know.
#[derive(Debug, Clone, Copy, Args)]
pub struct LedgerSettings {
    /// The most records in one page
    #[arg(long = "ledger-page-records", env = "PODLEDGER_LEDGER_PAGE_RECORDS", default_value_t = 64, value_parser = clap::value_parser!(u16).range(16..=128), value_name = "COUNT")]
    pub page_records: u16,
    /// Keep termination messages, which can hold log tails, in records
    #[arg(long = "ledger-messages", env = "PODLEDGER_LEDGER_MESSAGES", default_value = "true", action = ArgAction::Set, value_parser = BoolishValueParser::new(), value_name = "BOOL")]
    pub messages: bool,
}

impl Settings {
    pub fn covers(&self, namespace: &str) -> bool {
        namespace != "kube-system"
            && namespace != self.namespace
            && (self.track_namespaces.is_empty() || self.track_namespaces.iter().any(|tracked| tracked == namespace))
    }

    pub fn is_propeller(&self, username: &str) -> bool {
        self.flyte_service_accounts.iter().any(|account| account.matches(username))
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

/// A pattern for service accounts.
#[derive(Debug, Clone)]
pub struct Account(WildMatch);

impl FromStr for Account {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase().replace('/', ":");
        let text = text.strip_prefix("system:serviceaccount:").unwrap_or(&text);
        let (namespace, name) = text.split_once(':').unwrap_or(("*", text));
        let is_pattern =
            |part: &str| !part.is_empty() && part.bytes().all(|it| it.is_ascii_alphanumeric() || b"-.*".contains(&it));
        if !is_pattern(namespace) || !is_pattern(name) {
            return Err("expected NAME or NAMESPACE:NAME, where * matches anything");
        }
        Ok(Self(WildMatch::new(&format!("system:serviceaccount:{namespace}:{name}"))))
    }
}

impl Account {
    pub fn matches(&self, username: &str) -> bool {
        self.0.matches(username)
    }
}

/// Kubernetes' names are lower case, so another case can only mean the same object.
pub fn object_name(text: &str) -> Result<String, &'static str> {
    let name = text.trim().to_ascii_lowercase();
    let is_valid = name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.len() <= 253
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte));
    is_valid.then_some(name).ok_or("expected a Kubernetes name: letters, digits, '-' and '.'")
}

pub fn duration(text: &str) -> Result<SignedDuration, String> {
    const CENTURY: Duration = Duration::from_hours(100 * 365 * 24);
    let parsed = humantime::parse_duration(&text.trim().to_ascii_lowercase()).ok();
    parsed
        .filter(|duration| !duration.is_zero() && *duration <= CENTURY)
        .and_then(|duration| duration.try_into().ok())
        .ok_or_else(|| "expected a duration above zero with its unit, such as 90s, 10m, 12h or 7d".into())
}

fn size(text: &str) -> Result<ByteSize, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|size: &ByteSize| size.0 > 0)
        .ok_or("expected a size above zero, such as 64Mi or 1Gi")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn accounts_match_as_people_write_them() {
        for (pattern, username, matches) in [
            ("flytepropeller", "system:serviceaccount:flyte:flytepropeller", true),
            ("flytepropeller", "flytepropeller", false),
            ("flytepropeller", "system:serviceaccount:flytepropeller:other", false),
            ("*flyte-binary*", "system:serviceaccount:ml:prod-flyte-binary", true),
            ("*flyte-binary*", "system:serviceaccount:flyte-binary:default", false),
            (" Flyte/Propeller\r", "system:serviceaccount:flyte:propeller", true),
            ("system:serviceaccount:flyte:propeller", "system:serviceaccount:other:propeller", false),
        ] {
            assert_eq!(pattern.parse::<Account>().unwrap().matches(username), matches, "{pattern} on {username}");
        }
        assert!("a:b:c".parse::<Account>().is_err());
    }

    #[test]
    fn values_work_in_any_case_and_with_spaces() {
        assert_eq!(duration(" 10M\r\n"), Ok(SignedDuration::from_mins(10)));
        assert_eq!(size(" 64 mib "), Ok(ByteSize::mib(64)));
        assert_eq!(object_name(" Team-A\r").as_deref(), Ok("team-a"));
        assert!(
            duration("10").is_err() && duration("0s").is_err() && size("0").is_err() && object_name("../x").is_err()
        );
    }
}
