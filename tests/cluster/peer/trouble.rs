//! Takes hundreds of pods to their ends while another controller edits them and PodGC deletes them.

use std::{
    collections::{HashMap, HashSet},
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use testbed::{PATIENCE, in_parallel, pod};

use super::{Stage, Task};
use crate::{TEAM, assert_fields};

pub const SIZE: usize = 500;
const ENDINGS_PER_BEAT: usize = 2;
const EXCEPTION: &str = "ValueError: bad row";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Succeeds,
    Raises,
    IsEvicted,
    LosesItsNode,
    RunsUntilAborted,
    /// Flyte takes a new pod that is not yet in its cache for lost, and makes another.
    IsReplaced,
}

impl Fate {
    /// Model-labelled.
    fn record(self) -> Value {
        match self {
            Self::Succeeds => json!({"outcome": "Succeeded"}),
            Self::Raises => json!({"outcome": "Failed", "reason": "TaskError", "message": EXCEPTION}),
            Self::IsEvicted | Self::LosesItsNode => json!({"outcome": "Preempted"}),
            Self::RunsUntilAborted => json!({"outcome": "Aborted", "reason": "RunAborted"}),
            Self::IsReplaced => json!({"attempt": 0}),
        }
    }
}

#[derive(Default)]
pub struct Tally {
    pods: Vec<(Task, Fate)>,
    /// Pieces of work that succeeded and were launched again.
    pub run_twice: usize,
    /// The longest time from a pod's disruption until the next pod for its work was running.
    pub slowest_retry: Duration,
}

/// Its index in a map task, or the number in its action's name.
fn number(task: &Task) -> usize {
    task.index.unwrap_or_else(|| task.owner.rsplit_once("-a").unwrap().1.parse().unwrap())
}

/// `fate` is each piece of work's first ending, and then it succeeds. It ends when the run `is_done`, or has long stood still.
pub fn run(stage: &Stage, fate: impl Fn(usize) -> Fate, is_done: impl Fn() -> bool) -> Tally {
    let (api, mut random) = (stage.bed.api.brief(), fastrand::Rng::with_seed(1));
    let (mut tally, mut running, mut ended) = (Tally::default(), Vec::<(Task, Fate)>::new(), Vec::<Task>::new());
    let (mut launched, mut succeeded, mut disrupted) = (HashSet::new(), HashSet::new(), HashMap::<_, Instant>::new());
    let (mut has_ended, mut last_change) = (HashSet::new(), Instant::now());
    while launched.len() < SIZE || !running.is_empty() || last_change.elapsed() < stage.patience() && !is_done() {
        assert!(last_change.elapsed() < PATIENCE * 2, "only {} pods were launched", launched.len());
        let with_fate = |task: Task| {
            launched.insert(number(&task));
            (if has_ended.contains(&number(&task)) { Fate::Succeeds } else { fate(number(&task)) }, task)
        };
        let arrivals: Vec<_> = stage.kubelet.arrivals().into_iter().map(with_fate).collect();
        in_parallel(&arrivals, |(fate, task)| {
            // A doomed pod has a node of its own, named after it. PodGC would not wait for its turn if it had none.
            let is_doomed = *fate == Fate::LosesItsNode;
            if is_doomed {
                pod::add_node(&api, &task.uid);
            }
            task.start_on(if is_doomed { &task.uid } else { pod::NODE });
        });
        for (fate, task) in arrivals {
            running.retain(|(earlier, _)| number(earlier) != number(&task));
            for (_, earlier_fate) in tally.pods.iter_mut().filter(|(earlier, _)| number(earlier) == number(&task)) {
                if !has_ended.contains(&number(&task)) {
                    *earlier_fate = Fate::IsReplaced;
                }
            }
            tally.run_twice += usize::from(succeeded.contains(&number(&task)));
            tally.slowest_retry =
                disrupted.remove(&number(&task)).map_or(Duration::ZERO, |at| at.elapsed()).max(tally.slowest_retry);
            running.extend((fate != Fate::RunsUntilAborted).then(|| (task.clone(), fate)));
            tally.pods.push((task, fate));
            last_change = Instant::now();
        }
        // Endings keep step with the beat, so a busy machine slows them too. PodGC, which passes every 20 s, meets some.
        for _ in 0..running.len().min(if launched.len() < SIZE { 0 } else { ENDINGS_PER_BEAT }) {
            let (task, fate) = running.swap_remove(random.usize(..running.len()));
            last_change = Instant::now();
            let live = api.get(&task.path).body["metadata"].take();
            if live["uid"] != *task.uid || live["deletionTimestamp"].is_string() {
                // Its replacement is on its way, and takes over its fate.
                continue;
            }
            match fate {
                Fate::Succeeds => succeeded.extend(task.succeed().then(|| number(&task))),
                Fate::Raises => drop(task.raise(EXCEPTION)),
                Fate::IsEvicted => task.evict(143),
                Fate::LosesItsNode => {
                    api.delete(&format!("/api/v1/nodes/{}", task.uid)).ok();
                    task.lose();
                }
                Fate::RunsUntilAborted | Fate::IsReplaced => unreachable!(),
            }
            disrupted
                .extend(matches!(fate, Fate::IsEvicted | Fate::LosesItsNode).then(|| (number(&task), last_change)));
            has_ended.insert(number(&task));
            ended.push(task);
        }
        for task in ended.iter().rev().take(ENDINGS_PER_BEAT).chain(random.choice(&ended)) {
            api.merge(&task.path, &json!({"metadata": {"annotations": {"edited": random.u32(..).to_string()}}}));
        }
        // This is the scripted kubelet's beat.
        thread::sleep(Duration::from_millis(if running.is_empty() { 500 } else { 100 }));
    }
    tally
}

impl Tally {
    pub fn pod_count(&self) -> usize {
        self.pods.len()
    }

    /// Every pod has one record, and it tells its fate.
    pub fn assert_records(&self, stage: &Stage) {
        let records = stage.bed.api.await_records(TEAM, self.pods.len());
        for (task, fate) in &self.pods {
            assert_fields(task.record_in(&records), &fate.record());
        }
    }
}
