//! A queue that serves its lanes in turn, so that one run's backlog does not delay another run.

use std::collections::{BTreeMap, VecDeque};

pub struct FairQueue<Lane, Item> {
    lanes: BTreeMap<Lane, VecDeque<Item>>,
    turns: VecDeque<Lane>,
}

impl<Lane, Item> Default for FairQueue<Lane, Item> {
    fn default() -> Self {
        Self { lanes: BTreeMap::new(), turns: VecDeque::new() }
    }
}

impl<Lane: Copy + Ord, Item> FairQueue<Lane, Item> {
    pub fn push(&mut self, lane: Lane, item: Item) {
        let items = self.lanes.entry(lane).or_default();
        if items.is_empty() {
            self.turns.push_back(lane);
        }
        items.push_back(item);
    }

    /// The next item from a lane that `has_room`.
    pub fn pop(&mut self, has_room: impl Fn(Lane) -> bool) -> Option<(Lane, Item)> {
        let lane = self.turns.remove(self.turns.iter().position(|lane| has_room(*lane))?)?;
        let items = self.lanes.get_mut(&lane)?;
        let item = items.pop_front()?;
        if items.is_empty() {
            self.lanes.remove(&lane);
        } else {
            self.turns.push_back(lane);
        }
        Some((lane, item))
    }

    pub fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lanes_take_turns_and_a_full_lane_is_passed_over() {
        let mut queue = FairQueue::default();
        for (lane, item) in [('a', 1), ('a', 2), ('a', 3), ('b', 4), ('c', 5)] {
            queue.push(lane, item);
        }
        let served: Vec<_> = std::iter::from_fn(|| queue.pop(|lane| lane != 'c')).map(|(_, item)| item).collect();
        assert_eq!(served, [1, 4, 2, 3]);
        assert_eq!(queue.pop(|_| true), Some(('c', 5)));
        assert!(queue.is_empty());
    }
}
