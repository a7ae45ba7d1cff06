//! A pod that was relabelled across a restart can have a record in two runs. Whoever reads both shows the earlier.

use jiff::Timestamp;

use super::record::Record;
use crate::pod::Uid;

/// What tells apart two records of one pod. The least one is shown.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Origin {
    uid: Uid,
    pub recorded_at: Timestamp,
    /// Times are in whole seconds. Within one, a record that saw the exit knows more.
    lacks_exit: bool,
}

impl Record {
    pub fn origin(&self) -> Origin {
        Origin { uid: self.pod_uid(), recorded_at: self.recorded_at, lacks_exit: self.exit_code.is_none() }
    }
}

/// Leaves one item for each pod, in no useful order.
pub fn keep_earliest<T>(items: &mut Vec<T>, origin: impl Fn(&T) -> Origin) {
    items.sort_by_cached_key(&origin);
    // A UID that was spoilt by hand reads as nil, and such records are no copies of each other.
    items.dedup_by(|later, earlier| origin(later).uid == origin(earlier).uid && !origin(later).uid.is_nil());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_pod_keeps_its_earliest_record_and_spoilt_ones_all_stay() {
        let record = |(uid, second, exit_code, pod): (_, _, _, &str)| Record {
            uid: Uid::from_u128(uid).to_string(),
            recorded_at: Timestamp::from_second(second).unwrap(),
            pod: pod.into(),
            exit_code,
            ..Record::default()
        };
        let rows = [
            (1, 9, Some(0), "a"),
            (2, 5, None, "b"),
            (1, 3, None, "c"),
            (2, 5, Some(0), "d"),
            (0, 1, None, "e"),
            (0, 1, None, "f"),
        ];
        let mut records = rows.map(record).to_vec();
        keep_earliest(&mut records, Record::origin);
        assert_eq!(records.into_iter().map(|record| record.pod).collect::<String>(), "efcd");
    }
}
