//! What one node's saved status says about one of its pods.

use std::{cell::OnceCell, collections::BTreeMap};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use serde::Deserialize;

use super::{
    errors::{self, Error},
    gob::{self, LegacyState},
    packed::Packed,
    task::Kind,
};
use crate::{
    outcome::{Stop, StopCause, Verdict, Word},
    text,
};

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
/// The phases in which it goes on to gather its subtasks' errors, and those after them.
const LEGACY_GATHERING_ERRORS: [u64; 3] = [7, 9, 12];
const LEGACY_FAILED: [u64; 2] = [10, 11];
const ARRAY_FAILING: u32 = 2;
const ARRAY_SUCCEEDING: u32 = 3;

pub type Nodes = BTreeMap<String, Option<NodeStatus>>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    phase: u32,
    pub attempts: u32,
    error: Option<Box<Error>>,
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
    #[serde(rename = "executionError")]
    error: Option<Error>,
}

fn by_node_phase(phase: u32) -> Verdict {
    use node_phase::{
        DYNAMIC, FAILED, FAILING, RECOVERED, SKIPPED, SUCCEEDED, SUCCEEDING, TIMED_OUT, TIMING_OUT, TO_RETRY,
    };
    match phase {
        SUCCEEDING | SUCCEEDED | DYNAMIC => Verdict::Succeeded,
        FAILING | FAILED | TO_RETRY => Verdict::Failed,
        SKIPPED | TIMING_OUT | TIMED_OUT | RECOVERED => Verdict::Over,
        _ => Verdict::Pending,
    }
}

fn by_task_phase(phase: u32) -> Verdict {
    match phase {
        6 => Verdict::Succeeded,
        7 | 8 => Verdict::Failed,
        _ => Verdict::Pending,
    }
}

/// Only a failure makes propeller start another attempt. The saved phase is that of the saved attempt.
fn by_attempt(pods_attempt: u32, saved_attempt: u32, by_phase: Verdict) -> Verdict {
    match saved_attempt.cmp(&pods_attempt) {
        std::cmp::Ordering::Greater => Verdict::Failed,
        std::cmp::Ordering::Equal => by_phase,
        std::cmp::Ordering::Less => Verdict::Pending,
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

    pub fn is_array(&self) -> bool {
        self.array.is_some()
    }

    fn is_failing(&self) -> bool {
        use node_phase::{FAILED, FAILING, TIMED_OUT, TIMING_OUT, TO_RETRY};
        matches!(self.phase, FAILING | FAILED | TO_RETRY | TIMING_OUT | TIMED_OUT)
    }

    /// An error stays on the node through the next attempt, until that one fails too.
    fn error_of(&self, attempt: u32) -> Option<&Error> {
        let failed_attempt = if self.is_failing() { Some(self.attempts) } else { self.attempts.checked_sub(1) };
        self.error.as_deref().filter(|_| failed_attempt == Some(attempt))
    }

    fn timeout(&self, attempt: u32) -> Option<Box<Stop>> {
        let by_phase = attempt == self.attempts && matches!(self.phase, node_phase::TIMING_OUT | node_phase::TIMED_OUT);
        let error = self.error_of(attempt).filter(|error| error.is_timeout());
        (by_phase || error.is_some())
            .then(|| Stop::new(StopCause::TimedOut, None, error.map_or("", |it| errors::bare(&it.message))))
    }

    fn legacy_phase(&self) -> Option<u64> {
        Some(self.task.as_ref()?.legacy_state()?.phase)
    }

    /// Why propeller stops whatever still runs under this attempt of a map node or of a node with children.
    pub fn stop_of_others(&self, attempt: u32, has_children: bool) -> Option<Box<Stop>> {
        // A node takes over the error of a child that has timed out, and its end wipes the child.
        let may_be_a_childs = has_children
            && self.phase != node_phase::TIMING_OUT
            && self.phase != node_phase::TIMED_OUT
            && self.children.as_ref().is_none_or(has_failed_node);
        let has_failed = attempt < self.attempts
            || self.is_failing()
            || self.array.as_ref().is_some_and(|array| array.phase == ARRAY_FAILING)
            || self
                .legacy_phase()
                .is_some_and(|it| LEGACY_GATHERING_ERRORS.contains(&it) || LEGACY_FAILED.contains(&it));
        let by_sibling = || has_failed.then(|| Stop::new(StopCause::SiblingFailed, None, ""));
        self.timeout(attempt).filter(|_| !may_be_a_childs).or_else(by_sibling)
    }

    /// What this node alone says of a pod of its `attempt`. `version` is the workflow's.
    pub fn word(&self, kind: Kind, index: Option<u32>, attempt: u32, version: u64) -> Word {
        let mut word = Word::from(self.verdict(kind, attempt));
        match kind {
            _ if word.verdict == Verdict::Succeeded => return word,
            Kind::Plain | Kind::Unplaced => {
                word.error =
                    self.error_of(attempt).and_then(|error| text::message(errors::bare(&error.message).as_bytes()));
                word.stop = self.timeout(attempt);
                return word;
            }
            Kind::Legacy { .. } => {
                let text = self.error_of(attempt).zip(index).and_then(|(error, index)| error.text_for(index));
                // The node's end wipes its subtasks' phases, and keeps their errors.
                word.verdict = word.verdict.max(if text.is_some() { Verdict::Failed } else { Verdict::Pending });
                word.error = text.and_then(|text| text::message(errors::message_in(text).as_bytes()));
                word.is_error_coming = word.verdict == Verdict::Failed
                    && !self.is_failing()
                    && self.legacy_phase().is_some_and(|phase| {
                        LEGACY_GATHERING_ERRORS.contains(&phase) || LEGACY_FAILED.contains(&phase)
                    });
            }
            Kind::ArrayNode { index, attempt: own_attempt } => {
                let array = self
                    .array
                    .as_ref()
                    .filter(|it| attempt == self.attempts && it.subattempts.get(index) == own_attempt);
                if let Some(array) = array {
                    array.explain(index, version, &mut word);
                }
            }
        }
        if word.verdict != Verdict::Failed {
            word.stop = word.stop.or_else(|| self.stop_of_others(attempt, false));
        }
        word
    }

    fn verdict(&self, kind: Kind, attempt: u32) -> Verdict {
        let over_if = |is_over| if is_over { Verdict::Over } else { Verdict::Pending };
        match (kind, &self.task, &self.array) {
            (Kind::Plain, task, _) => {
                let by_task = task.as_ref().map_or(Verdict::Pending, |task| by_task_phase(task.phase));
                by_attempt(attempt, self.attempts, by_task.max(by_node_phase(self.phase)))
            }
            // What is saved about subtasks belongs to the map node's current attempt.
            _ if attempt != self.attempts => Verdict::Pending,
            (Kind::Legacy { position, retry }, Some(task), _) => {
                task.legacy_state().map_or(Verdict::Pending, |state| {
                    by_attempt(retry, state.retries.get(position), by_task_phase(state.subtask_phases.get(position)))
                        .max(over_if(state.phase > LEGACY_CHECKING_SUBTASKS))
                })
            }
            (Kind::ArrayNode { index, attempt }, _, Some(array)) => {
                by_attempt(attempt, array.subattempts.get(index), by_node_phase(array.subphase.get(index)))
                    .max(over_if(matches!(array.phase, ARRAY_FAILING | ARRAY_SUCCEEDING)))
            }
            _ => Verdict::Pending,
        }
    }
}

fn has_failed_node(nodes: &Nodes) -> bool {
    nodes.values().flatten().any(|node| node.is_failing() || node.children.as_ref().is_some_and(has_failed_node))
}

impl ArrayStatus {
    /// Adds what is saved about the current attempt of this subtask.
    fn explain(&self, index: u32, version: u64, word: &mut Word) {
        use node_phase::{FAILED, FAILING, TIMED_OUT, TIMING_OUT, TO_RETRY};
        match self.subphase.get(index) {
            FAILING | FAILED => {
                let text = self.error.as_ref().and_then(|error| error.text_for(index)).unwrap_or_default();
                word.error = text::message(text.as_bytes());
                word.stop = errors::tells_of_timeout(text).then(|| Stop::new(StopCause::TimedOut, None, text));
            }
            TIMING_OUT | TIMED_OUT => word.stop = Some(Stop::new(StopCause::TimedOut, None, "")),
            TO_RETRY => word.stop = Some(Stop::new(StopCause::GivenUp { version }, None, "")),
            _ => {}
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
