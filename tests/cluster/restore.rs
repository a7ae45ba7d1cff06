//! etcd goes back to a snapshot under a janitor that keeps running.

use testbed::{
    in_parallel,
    pod::{self, Pod},
    values, wait_until,
};

use crate::{
    TEAM,
    diagnosis::{refuse_releases, start_refused_pod},
    installed,
    ledger::{finish_and_delete, start_pods},
};

#[test]
fn records_that_a_restore_takes_away_are_written_again_with_or_without_a_revision_bump() {
    let mut bed = installed(&values());
    let _server = bed.serve();
    refuse_releases(&bed);
    for (run, is_bumped) in [("bumped", true), ("rewound", false)] {
        // At the restore the janitor knows them as gone, as released, and as recorded but not yet released.
        let (pods, refused) =
            (start_pods(&bed, TEAM, run, 10), start_refused_pod(&bed, &format!("{run}-refused"), run));
        let (deleted, kept) = pods.split_at(5);
        let end_all = |bed: &testbed::Bed| {
            finish_and_delete(deleted);
            in_parallel(kept.iter().chain([&refused]), |pod| pod.set_status(&pod::exited(0)));
            pods.iter().for_each(Pod::await_released);
            let records = bed.api.records(TEAM);
            assert!(pods.iter().all(|pod| pod.record_in(&records)["outcome"] == "Succeeded"));
            wait_until(&format!("{} is recorded", refused.name), || {
                bed.api.records(TEAM).iter().any(|record| record["uid"] == *refused.uid)
            });
        };
        bed.take_snapshot();
        end_all(&bed);

        bed.restore_snapshot(is_bumped);
        assert!(pods.iter().all(Pod::exists), "the snapshot was not restored");
        end_all(&bed);

        bed.await_admission();
        let new = start_pods(&bed, TEAM, &format!("after-{run}"), 1);
        finish_and_delete(&new);
        new[0].await_gone();
        let records = bed.api.records(TEAM);
        assert!(pods.iter().chain([&refused, &new[0]]).all(|pod| pod.record_in(&records)["outcome"] == "Succeeded"));
    }
}
