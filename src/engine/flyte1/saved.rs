//! What one node's saved status says about one of its pods.

use std::{cell::OnceCell, collections::BTreeMap};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use serde::Deserialize;

use super::{
    gob::{self, LegacyState},
    packed::Packed,
    task::Kind,
};
use crate::engine::seam::Verdict;

mod node_phase {
    pub const FAILING: u32 = 3;
    pub const SUCCEEDING: u32 = 4;
    pub const SUCCEEDED: u32 = 5;
    pub const FAILED: u32 = 6;
    pub const SKIPPED: u32 = 7;
    pub const TO_RETRY: u32 = 8;
    pub const TIMING_OUT: u32 = 9;
    pub const TIMED_OUT: u32 = 10;
    pub const DYNAMIC: u32 = 11;
    pub const RECOVERED: u32 = 12;
}

const LEGACY_CHECKING_SUBTASKS: u64 = 4;
const ARRAY_FAILING: u32 = 2;
const ARRAY_SUCCEEDING: u32 = 3;

pub type Nodes = BTreeMap<String, Option<NodeStatus>>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    phase: u32,
    pub attempts: u32,
    pub stopped_at: Option<Timestamp>,
    pub parent_node: Option<String>,
    #[serde(rename = "subNodeStatus")]
    pub children: Option<Nodes>,
    #[serde(rename = "TaskNodeStatus")]
    task: Option<TaskStatus>,
    #[serde(rename = "arrayNodeStatus")]
    array: Option<Box<ArrayStatus>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TaskStatus {
    phase: u32,
    #[serde(rename = "pState")]
    plugin_state: Option<String>,
    #[serde(skip)]
    decoded: OnceCell<Option<Box<LegacyState>>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ArrayStatus {
    phase: u32,
    subphase: Packed,
    subattempts: Packed,
}

fn by_node_phase(phase: u32) -> Verdict {
    use node_phase::{
        DYNAMIC, FAILED, FAILING, RECOVERED, SKIPPED, SUCCEEDED, SUCCEEDING, TIMED_OUT, TIMING_OUT, TO_RETRY,
    };
    match phase {
        SUCCEEDING | SUCCEEDED | DYNAMIC => Verdict::Succeeded,
        FAILING | FAILED | TO_RETRY => Verdict::Failed,
        SKIPPED | TIMING_OUT | TIMED_OUT | RECOVERED => Verdict::Over,
        _ => Verdict::Needed,
    }
}

fn by_task_phase(phase: u32) -> Verdict {
    match phase {
        6 => Verdict::Succeeded,
        7 | 8 => Verdict::Failed,
        _ => Verdict::Needed,
    }
}

/// Only a failure makes propeller start another attempt. The saved phase is that of the saved attempt.
fn by_attempt(pods_attempt: u32, saved_attempt: u32, by_phase: Verdict) -> Verdict {
    match saved_attempt.cmp(&pods_attempt) {
        std::cmp::Ordering::Greater => Verdict::Failed,
        std::cmp::Ordering::Equal => by_phase,
        std::cmp::Ordering::Less => Verdict::Needed,
    }
}

impl NodeStatus {
    pub fn is_terminal(&self) -> bool {
        use node_phase::{FAILED, RECOVERED, SKIPPED, SUCCEEDED, TIMED_OUT};
        matches!(self.phase, SUCCEEDED | FAILED | SKIPPED | TIMED_OUT | RECOVERED)
    }

    /// A node that runs a task of its own is no ArrayNode.
    pub fn may_be_array(&self) -> bool {
        self.array.is_some() || self.task.is_none()
    }

    /// The verdict on a pod of this node's `attempt`, from this node alone.
    pub fn verdict(&self, kind: Kind, attempt: u32) -> Verdict {
        let over_if = |is_over| if is_over { Verdict::Over } else { Verdict::Needed };
        match (kind, &self.task, &self.array) {
            (Kind::Plain, task, _) => {
                let by_task = task.as_ref().map_or(Verdict::Needed, |task| by_task_phase(task.phase));
                by_attempt(attempt, self.attempts, by_task.max(by_node_phase(self.phase)))
            }
            // What is saved about subtasks belongs to the map node's current attempt.
            _ if attempt != self.attempts => Verdict::Needed,
            (Kind::Legacy { position, retry }, Some(task), _) => task.legacy_state().map_or(Verdict::Needed, |state| {
                by_attempt(retry, state.retries.get(position), by_task_phase(state.subtask_phases.get(position)))
                    .max(over_if(state.phase > LEGACY_CHECKING_SUBTASKS))
            }),
            (Kind::ArrayNode { index, attempt }, _, Some(array)) => {
                by_attempt(attempt, array.subattempts.get(index), by_node_phase(array.subphase.get(index)))
                    .max(over_if(matches!(array.phase, ARRAY_FAILING | ARRAY_SUCCEEDING)))
            }
            _ => Verdict::Needed,
        }
    }
}

impl TaskStatus {
    fn legacy_state(&self) -> Option<&LegacyState> {
        let decode = || gob::decode(&BASE64_STANDARD.decode(self.plugin_state.as_ref()?).ok()?).map(Box::new);
        self.decoded.get_or_init(decode).as_deref()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::Index, test_runner::RngSeed};
    use serde_json::Value;

    use super::*;

    fn vectors(kind: &str) -> Vec<Value> {
        let text = std::fs::read_to_string("tests/fixtures/flyte-states.json").unwrap();
        let vectors: Vec<Value> = serde_json::from_str(&text).unwrap();
        let vectors: Vec<_> = vectors.into_iter().filter(|vector| vector["kind"] == kind).collect();
        assert!(!vectors.is_empty());
        vectors
    }

    fn streams() -> Vec<Vec<u8>> {
        vectors("legacy")
            .iter()
            .map(|vector| BASE64_STANDARD.decode(vector["input"].as_str().unwrap()).unwrap())
            .collect()
    }

    fn unpacked(array: &Packed) -> Value {
        (0..u32::try_from(array.count).unwrap()).map(|index| array.get(index)).collect()
    }

    #[test]
    fn legacy_states_from_go_decode_to_their_values() {
        for (vector, stream) in vectors("legacy").iter().zip(streams()) {
            let (state, expected) = (gob::decode(&stream).unwrap(), &vector["expect"]);
            assert_eq!(state.phase, expected["arrayPhase"], "{}", vector["name"]);
            assert_eq!(unpacked(&state.subtask_phases), expected["phases"], "{}", vector["name"]);
            assert_eq!(unpacked(&state.retries), expected["attempts"], "{}", vector["name"]);
        }
    }

    #[test]
    fn array_node_states_from_go_decode_to_their_values() {
        for vector in vectors("arraynode") {
            let state = ArrayStatus::deserialize(&vector["input"]).unwrap();
            assert_eq!(unpacked(&state.subphase), vector["expect"]["phases"], "{}", vector["name"]);
            assert_eq!(unpacked(&state.subattempts), vector["expect"]["attempts"], "{}", vector["name"]);
        }
    }

    #[test]
    fn a_stream_cut_anywhere_is_unreadable() {
        let stream = &streams()[0];
        assert!((0..stream.len()).all(|length| gob::decode(&stream[..length]).is_none()));
    }

    #[test]
    fn a_damaged_stream_never_yields_more_than_it_holds() {
        let config = ProptestConfig { cases: 5000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() };
        let damage = prop::collection::vec((any::<Index>(), any::<u8>()), 1..6);
        proptest!(config, |(mut stream in prop::sample::select(streams()), damage in damage, index: u32)| {
            for (at, byte) in damage {
                *at.get_mut(&mut stream) = byte;
            }
            if let Some(LegacyState { subtask_phases, retries, .. }) = gob::decode(&stream) {
                for array in [subtask_phases, retries] {
                    prop_assert!(array.words.as_ref().map_or(0, Vec::len) <= stream.len());
                    prop_assert!(u64::from(index) < array.count || array.get(index) == 0);
                    prop_assert!(u64::from(array.get(0)) >> array.bits_per_item.min(32) == 0);
                }
            }
        });
    }
}
