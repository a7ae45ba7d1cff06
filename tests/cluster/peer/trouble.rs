//! Takes hundreds of pods to their ends while another controller edits them and PodGC deletes them.

use std::{
    collections::{HashMap, HashSet},
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use testbed::{in_parallel, pod};

use super::{LOST_NODE, Stage, Task};
use crate::{TEAM, assert_fields};

const EXCEPTION: &str = "ValueError: bad row";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Succeeds,
    Raises,
    IsEvicted,
    LosesItsNode,
    RunsUntilAborted,
}

impl Fate {
    /// Model-labelled.
    fn record(self) -> Value {
        match self {
            Self::Succeeds => json!({"outcome": "Succeeded"}),
            Self::Raises => json!({"outcome": "Failed", "reason": "TaskError", "message": EXCEPTION}),
            Self::IsEvicted | Self::LosesItsNode => json!({"outcome": "Preempted"}),
            Self::RunsUntilAborted => json!({"outcome": "Aborted", "reason": "RunAborted"}),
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

/// `fate` is that of each first pod, and later ones succeed. It ends when the run `is_done`, or has long stood still.
pub fn run(stage: &Stage, fate: impl Fn(usize) -> Fate, is_done: impl Fn() -> bool) -> Tally {
    let (api, mut random) = (stage.bed.api.brief(), fastrand::Rng::with_seed(1));
    let (mut tally, mut running, mut ended) = (Tally::default(), Vec::new(), Vec::<Task>::new());
    let (mut launched, mut succeeded, mut disrupted) = (HashSet::new(), HashSet::new(), HashMap::<_, Instant>::new());
    let mut last_change = Instant::now();
    while !running.is_empty() || last_change.elapsed() < stage.patience() && !is_done() {
        let with_fate = |task: Task| {
            let is_first = launched.insert(number(&task));
            (if is_first { fate(number(&task)) } else { Fate::Succeeds }, is_first, task)
        };
        let arrivals: Vec<_> = stage.kubelet.arrivals().into_iter().map(with_fate).collect();
        in_parallel(&arrivals, |(fate, _, task)| {
            task.start_on(if *fate == Fate::LosesItsNode { LOST_NODE } else { pod::NODE });
        });
        for (fate, is_first, task) in arrivals {
            tally.run_twice += usize::from(succeeded.contains(&number(&task)));
            tally.slowest_retry =
                disrupted.remove(&number(&task)).map_or(Duration::ZERO, |at| at.elapsed()).max(tally.slowest_retry);
            // The first pods last long enough for PodGC, which passes every 20 s, to meet some as they end.
            let lasts = Duration::from_millis(random.u64(1000..if is_first { 25_000 } else { 2000 }));
            running.extend((fate != Fate::RunsUntilAborted).then(|| (task.clone(), fate, Instant::now() + lasts)));
            tally.pods.push((task, fate));
        }
        for (task, fate, _) in running.extract_if(.., |(.., ends_at)| *ends_at < Instant::now()) {
            last_change = Instant::now();
            match fate {
                Fate::Succeeds => succeeded.extend(task.succeed().then(|| number(&task))),
                Fate::Raises => drop(task.raise(EXCEPTION)),
                Fate::IsEvicted => task.evict(143),
                Fate::LosesItsNode | Fate::RunsUntilAborted => task.lose(),
            }
            disrupted
                .extend(matches!(fate, Fate::IsEvicted | Fate::LosesItsNode).then(|| (number(&task), last_change)));
            ended.push(task);
        }
        for task in ended.iter().rev().take(5).chain(random.choice(&ended)) {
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
