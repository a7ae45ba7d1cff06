//! Which pods are attempts at the same work, and which of them came last.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::attempt::{Attempt, State};
use crate::{engine::Family, outcome, pod::Uid};

/// What the attempts of one subtask have in common, beside their step.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Index(u32),
    Owner(Uid),
    Step,
    /// Nothing says what this pod is an attempt at.
    Alone(usize),
}

pub struct Subtask<'a, T> {
    /// In the order in which they were made.
    pub earlier: Vec<&'a Attempt<T>>,
    pub last: &'a Attempt<T>,
    /// Another pod may have done its work, as in a Job that wants several completions and has no indexes.
    pub is_replaceable: bool,
}

impl<'a, T> Subtask<'a, T> {
    pub fn attempts(&self) -> impl DoubleEndedIterator<Item = &'a Attempt<T>> {
        self.earlier.iter().copied().chain([self.last])
    }

    pub fn is_cured(&self) -> bool {
        matches!(self.last.state, State::Held | State::SUCCEEDED)
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Counts {
    #[serde(flatten)]
    pub ended: outcome::Counts,
    pub running: usize,
    pub held: usize,
}

impl Counts {
    /// By each subtask's last attempt.
    pub fn of<T>(subtasks: &[Subtask<T>]) -> Self {
        let mut counts = Self::default();
        for subtask in subtasks {
            match subtask.last.state {
                State::Ended(outcome) => counts.ended.add(outcome),
                State::Running => counts.running += 1,
                State::Held => counts.held += 1,
            }
        }
        counts
    }
}

/// Ordered by step and index.
pub fn subtasks<T>(attempts: &[Attempt<T>]) -> Vec<Subtask<'_, T>> {
    let owners: BTreeSet<_> = attempts.iter().filter(|it| it.owner_is_subtask).filter_map(|it| it.owner).collect();
    let mut by_key = BTreeMap::<_, Vec<_>>::new();
    for (position, attempt) in attempts.iter().enumerate() {
        let key = match (attempt.index, attempt.owner.filter(|owner| owners.contains(owner))) {
            (Some(index), _) => Key::Index(index),
            (None, Some(owner)) => Key::Owner(owner),
            (None, None) if attempt.engine != Family::Generic && attempt.step.is_some() => Key::Step,
            (None, None) => Key::Alone(position),
        };
        by_key.entry((attempt.step.as_deref(), key)).or_default().push(attempt);
    }
    let subtask = |((_, key), mut earlier): (_, Vec<_>)| {
        put_in_order(&mut earlier);
        Some(Subtask { last: earlier.pop()?, earlier, is_replaceable: matches!(key, Key::Alone(_)) })
    };
    by_key.into_iter().filter_map(subtask).collect()
}

/// Attempt numbers repeat where a whole map node was retried or a retry was free, and Jobs often have none. Then time
/// decides, and the start comes first, since a pod can outlast its replacement while it shuts down.
fn put_in_order<T>(attempts: &mut [&Attempt<T>]) {
    let by_number = attempts.iter().filter_map(|it| it.number).collect::<BTreeSet<_>>().len() == attempts.len();
    attempts.sort_by_key(|it| {
        let (is_running, has_succeeded) = (it.state == State::Running, !it.state.is_unsuccessful());
        (it.number.filter(|_| by_number), is_running, it.began_at, it.ended_at, has_succeeded, it.number, it.sequence)
    });
}
