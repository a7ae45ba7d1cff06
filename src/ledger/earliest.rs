//! A pod that was relabelled across a restart can have a record in two runs. Whoever reads both shows the earlier.

use jiff::Timestamp;

use crate::pod::Uid;

/// Leaves one item for each pod, in no useful order. `key` gives an item's pod and when it was recorded.
pub fn keep_earliest<T>(items: &mut Vec<T>, key: impl Fn(&T) -> (Uid, Timestamp)) {
    // The sort is stable, so of two records from the same second every reader keeps the one that it read first.
    items.sort_by_key(&key);
    // A UID that was spoilt by hand reads as nil, and such records are no copies of each other.
    items.dedup_by(|later, earlier| key(later).0 == key(earlier).0 && !key(later).0.is_nil());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_pod_keeps_its_earliest_record_and_spoilt_ones_all_stay() {
        let mut records = vec![(1, 9, 'a'), (2, 5, 'b'), (1, 3, 'c'), (2, 5, 'd'), (0, 1, 'e'), (0, 1, 'f')];
        keep_earliest(&mut records, |&(uid, second, _)| (Uid::from_u128(uid), Timestamp::from_second(second).unwrap()));
        assert_eq!(records.iter().map(|record| record.2).collect::<String>(), "efcb");
    }
}
