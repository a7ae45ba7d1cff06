//! The engines' settings. Both versions of Flyte go by the same ones.

use clap::{ArgAction, Args, builder::BoolishValueParser};
use jiff::SignedDuration;

use crate::values::{Account, duration};

#[derive(Debug, Clone, Args)]
#[group(id = "engines")]
pub struct Options {
    /// Rebase Flyte's finalizer writes onto the live pod
    #[arg(long = "flyte-guard", env = "PODLEDGER_FLYTE_GUARD", default_value = "true", action = ArgAction::Set, value_parser = BoolishValueParser::new(), value_name = "BOOL")]
    pub guard: bool,
    /// Flyte's accounts, as NAME or NAMESPACE:NAME, where * matches anything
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
    /// The chart value that lists the accounts.
    pub const ACCOUNTS_VALUE: &str = "flyte.serviceAccounts";

    /// Whether this user's writes to pods are an engine's own, and so are rebased onto the live pod.
    pub fn guards(&self, username: &str) -> bool {
        self.guard && self.service_accounts.iter().any(|account| account.matches(username))
    }
}
