//! Map tasks of 500 with everything going wrong at once.

use std::time::Instant;

use testbed::PATIENCE;

use super::{
    stage,
    workflow::{Kind, SUCCEEDED, Workflow, attempts},
};
use crate::peer::{
    Setup, isolated,
    trouble::{self, Fate},
};

fn fate(index: usize) -> Fate {
    match index % 25 {
        7 => Fate::LosesItsNode,
        13 => Fate::IsEvicted,
        _ => Fate::Succeeds,
    }
}

#[test]
#[ignore = "needs FLYTEPROPELLER_BIN"]
fn map_tasks_of_500_succeed_through_edits_pod_gc_eviction_and_node_loss() {
    isolated(|| {
        for (kind, setup) in [(Kind::Legacy, Setup::BOTH), (Kind::ArrayNode, Setup::PLAIN)] {
            let stage = &stage(setup);
            let (_collectors, began) = (stage.collectors("podgc,garbagecollector"), Instant::now());
            let workflow = Workflow::of(stage, "run", &kind.nodes("n0", 500, &attempts(3)));
            let tally = trouble::run(stage, fate, || workflow.final_phase().is_some());
            println!("{kind:?}, {setup:?}: {} pods in {:.0?}", tally.pod_count(), began.elapsed());
            assert_eq!((workflow.final_phase(), tally.run_twice, stage.conflicts()), (Some(SUCCEEDED), 0, 0));
            workflow.abort();
            assert!(stage.is_emptied_within(PATIENCE));
            tally.assert_records(stage);
        }
    });
}
