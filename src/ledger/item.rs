//! What a page can be given.

use jiff::Timestamp;

use super::record::Record;
use crate::{engine::RunResult, pod::Uid};

/// Each is stored once in its run, under the UID of its pod or of the run's owner.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Item {
    Record(Box<Record>),
    Result(Box<RunResult>),
}

impl Item {
    pub fn uid(&self) -> Uid {
        match self {
            Self::Record(record) => record.pod_uid(),
            Self::Result(result) => result.uid,
        }
    }

    pub fn recorded_at(&self) -> Option<Timestamp> {
        match self {
            Self::Record(record) => Some(record.recorded_at),
            Self::Result(_) => None,
        }
    }
}
