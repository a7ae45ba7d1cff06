//! Engines as records name them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

/// A record's `engine`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Family {
    Flyte,
    #[default]
    Generic,
}

impl Family {
    /// As a sentence has it.
    pub fn title(self) -> &'static str {
        match self {
            Self::Flyte => "Flyte",
            Self::Generic => "Kubernetes",
        }
    }
}
