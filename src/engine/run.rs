//! A run's result, in its owner's own word.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

use super::family::Family;
use crate::pod::Uid;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, Display, IntoStaticStr)]
pub enum RunState {
    /// Only a live read of the owner gives this. It is never stored.
    #[default]
    Running,
    Succeeded,
    Failed,
    Aborted,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RunResult {
    /// The run's name, as its records have it.
    pub run: String,
    /// The UID of the FlyteWorkflow, root TaskAction or Job.
    #[schemars(with = "String")]
    pub uid: Uid,
    /// What ran it: flyte or generic.
    #[schemars(with = "String")]
    pub engine: Family,
    /// The Flyte workflow, the root action's task, or the CronJob.
    pub workflow: Option<String>,
    /// Succeeded, Failed or Aborted.
    #[schemars(with = "String")]
    pub result: RunState,
    /// The owner's error. At most 1 KiB.
    pub error: Option<String>,
    /// When the run started.
    #[schemars(with = "Option<String>")]
    pub started_at: Option<Timestamp>,
    /// When it ended.
    #[schemars(with = "Option<String>")]
    pub finished_at: Option<Timestamp>,
}
