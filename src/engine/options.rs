//! The engines' settings. Both versions of Flyte go by the same ones.

use clap::{ArgAction, Args, builder::BoolishValueParser};
use jiff::SignedDuration;

use crate::values::{Account, duration};

#[derive(Debug, Clone, Args)]
#[group(id = "engines")]
pub struct Options {
    /// Apply Flyte's finalizer changes to the current pod, so that they cannot conflict or drop podledger's
    #[arg(long = "flyte-guard", env = "PODLEDGER_FLYTE_GUARD", default_value = "true", action = ArgAction::Set, value_parser = BoolishValueParser::new(), value_name = "BOOL")]
    pub guard: bool,
    /// The service accounts whose writes the guard acts on, as NAME or NAMESPACE:NAME, where * matches anything
    #[arg(
        long = "flyte-service-accounts",
        env = "PODLEDGER_FLYTE_SERVICE_ACCOUNTS",
        value_delimiter = ',',
        default_value = "flytepropeller,*flyte-binary*",
        value_name = "ACCOUNTS"
    )]
    service_accounts: Vec<Account>,
    /// Track Flyte 1's ordinary task pods as well as its map subtasks
    #[arg(long = "flyte-plain-tasks", env = "PODLEDGER_FLYTE_PLAIN_TASKS", default_value = "true", num_args = 0..=1, default_missing_value = "true", action = ArgAction::Set, value_parser = BoolishValueParser::new(), value_name = "BOOL")]
    pub(super) plain_tasks: bool,
    /// How long a deleted pod may wait for Flyte to save its result
    #[arg(long = "flyte-hold-cap", env = "PODLEDGER_FLYTE_HOLD_CAP", default_value = "24h", value_parser = duration, value_name = "DURATION")]
    pub hold_cap: SignedDuration,
}

impl Options {
    /// For someone whose tracked pods have an engine's own finalizer too.
    pub const FINALIZER_TIP: &str = "Tracked pods also have Flyte's own finalizer. Map tasks run faster with Flyte's \
        inject-finalizer turned off, and podledger stands in for it in the namespaces that it protects. First read \
        what that gives up: docs/flyte.md#turning-inject-finalizer-off";

    /// The chart value that adds these accounts to the present ones, as Helm's `--set` takes it.
    pub fn value_with_accounts(&self, added: &[&str]) -> String {
        let present: Vec<_> = self.service_accounts.iter().map(ToString::to_string).collect();
        format!("flyte.serviceAccounts={{{},{}}}", present.join(","), added.join(","))
    }

    /// Whether this user's writes to pods are an engine's own, and so are rebased onto the live pod.
    pub fn guards(&self, username: &str) -> bool {
        self.guard && self.service_accounts.iter().any(|account| account.matches(username))
    }
}
