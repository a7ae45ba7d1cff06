//! The kubelet, the engine and the people: each pod follows a script, so the right record for it is known.

use std::time::Duration;

use fastrand::Rng;
use podledger::{
    outcome::Outcome::{self, Aborted, Failed, Preempted, Succeeded},
    pod::wire,
};

use crate::{
    cluster::{DOOMED, Finalizers, Id, Labels, NAMESPACES, Pod, Workflow},
    objects,
    world::{Action, World},
};

pub const SHARED_NODES: usize = 3;
pub const GRACE: i64 = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Subtask { workflow: usize, index: u32 },
    OptedIn { run: usize },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Exit(i32),
    Delete { grace: i64 },
    Disrupt,
    WarnOfEviction,
    LoseNode,
    Save { has_succeeded: bool },
    Relabel,
    StripOurFinalizer,
    RemoveForeignFinalizer,
    Pause { seconds: u64 },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Plot {
    Succeed,
    /// It exits 0, and its engine saves a failure.
    Raise,
    Fail,
    /// It is evicted for its own disk and exits 0, which only an Event tells.
    FillDisk,
    /// Its engine never saves the result, so the hold runs to its cap.
    GoUnread,
    Abort,
    AbortAndExit0,
    AbortUnreported,
    AbortUnscheduled,
    Evict,
    LoseNode,
}

#[expect(clippy::struct_excessive_bools, reason = "each is a fact of its own")]
pub struct Life {
    pub manifest: wire::Pod,
    pub namespace: usize,
    pub place: Place,
    pub node: Option<usize>,
    pub plot: Plot,
    pub script: Vec<Step>,
    pub misses_webhook: bool,
    pub was_created: bool,
    /// Its engine has saved its result at some time, if only in a history that a restore undid.
    pub was_saved: bool,
    /// Its record has been logged or printed, which is all that is owed where none can be stored.
    pub was_printed: bool,
    /// Someone took our finalizer off before its record.
    pub was_unprotected: bool,
    /// While it existed a clock stepped, etcd was restored or `release` took it, so its times cannot be relied on.
    pub was_shaken: bool,
    pub owed_since: Option<Duration>,
}

pub struct Run {
    pub namespace: usize,
    pub lives: Vec<Id>,
    pub was_ended: bool,
}

impl Plot {
    pub fn outcome(self) -> Outcome {
        match self {
            Self::Succeed | Self::GoUnread => Succeeded,
            Self::Raise | Self::Fail | Self::FillDisk => Failed,
            Self::Evict | Self::LoseNode => Preempted,
            Self::Abort | Self::AbortAndExit0 | Self::AbortUnreported | Self::AbortUnscheduled => Aborted,
        }
    }

    fn draw(is_subtask: bool, random: &mut Rng) -> Self {
        match random.u8(..24) {
            0..4 if is_subtask => Self::Raise,
            4 if is_subtask => Self::GoUnread,
            5 | 6 => Self::Fail,
            7 | 8 => Self::Abort,
            9 => Self::AbortAndExit0,
            10 => Self::AbortUnreported,
            11 => Self::AbortUnscheduled,
            12 | 13 => Self::Evict,
            14 => Self::LoseNode,
            15 => Self::FillDisk,
            _ => Self::Succeed,
        }
    }

    fn script(self, random: &mut Rng) -> Vec<Step> {
        let (asked, removed) = (Step::Delete { grace: GRACE }, Step::Delete { grace: 0 });
        let mut saved = |code, has_succeeded| {
            let mut steps = vec![Step::Exit(code), Step::Save { has_succeeded }, removed];
            random.shuffle(&mut steps[1..]);
            steps
        };
        let given_up = Step::Save { has_succeeded: false };
        match self {
            Self::Succeed => saved(0, true),
            Self::Raise => saved(0, false),
            Self::Fail => saved(3, false),
            Self::FillDisk => [vec![Step::WarnOfEviction, Step::Pause { seconds: 1 }], saved(0, true)].concat(),
            Self::GoUnread => vec![Step::Exit(0), removed, Step::Pause { seconds: 70 }],
            Self::Abort => vec![asked, Step::Exit(137), removed, given_up],
            Self::AbortAndExit0 => vec![asked, Step::Exit(0), removed],
            Self::AbortUnreported => vec![asked, Step::Pause { seconds: random.u64(..50) }, removed],
            Self::AbortUnscheduled => vec![removed],
            Self::Evict => vec![Step::Disrupt, asked, Step::Exit(137), removed, given_up],
            Self::LoseNode => vec![Step::LoseNode, removed],
        }
    }
}

impl World {
    /// Schedules runs of all sizes, some in a burst and some as a trickle, until `span`.
    pub fn plan_workload(&mut self, span: Duration) {
        self.cluster.nodes.extend(0..SHARED_NODES);
        let wanted = self.random.usize(50..900);
        while self.lives.len() < wanted {
            let (is_workflow, namespace) = (self.random.bool(), self.random.usize(..5) % NAMESPACES.len());
            let size = self.random.choice([2, 8, 30, if is_workflow { 50 } else { 200 }]).unwrap();
            let (start, length) =
                (self.random_wait(span), self.random.choice([Duration::from_secs(1), span / 2]).unwrap());
            let (number, job) = (self.runs.len(), self.random.usize(..4));
            self.runs.push(Run { namespace, lives: Vec::new(), was_ended: false });
            for index in 0..self.random.u32(1..=size) {
                let place =
                    if is_workflow { Place::Subtask { workflow: number, index } } else { Place::OptedIn { run: job } };
                let (id, wait) = (self.add_life(namespace, place), self.random_wait(length));
                self.runs[number].lives.push(id);
                self.schedule(start + wait, Action::Create(id));
            }
            if is_workflow {
                self.cluster.workflows.insert(number, Workflow::default());
            }
        }
    }

    fn add_life(&mut self, namespace: usize, place: Place) -> Id {
        let (id, random) = (self.lives.len(), &mut self.random);
        let plot = Plot::draw(matches!(place, Place::Subtask { .. }), random);
        let node = match plot {
            Plot::AbortUnscheduled => None,
            Plot::LoseNode => Some(SHARED_NODES + id),
            _ => Some(random.usize(..SHARED_NODES)),
        };
        let mut script = plot.script(random);
        for meddling in [Step::Relabel, Step::StripOurFinalizer, Step::RemoveForeignFinalizer] {
            if random.u8(..30) == 0 {
                script.insert(random.usize(..=script.len()), meddling);
            }
        }
        self.lives.push(Life {
            manifest: objects::manifest(id, namespace, place, node),
            misses_webhook: random.u8(..20) == 0,
            was_created: false,
            was_saved: false,
            was_printed: false,
            was_unprotected: false,
            was_shaken: false,
            owed_since: None,
            namespace,
            place,
            node,
            plot,
            script,
        });
        id
    }

    pub fn create(&mut self, id: Id) {
        self.unborn -= 1;
        let life = &mut self.lives[id];
        if life.namespace == DOOMED && self.cluster.doomed_at.is_some() {
            return;
        }
        let finalizers = Finalizers {
            ours: !life.misses_webhook,
            engine: matches!(life.place, Place::Subtask { .. }) && self.random.bool(),
            foreign: life.script.contains(&Step::RemoveForeignFinalizer),
        };
        life.was_created = true;
        life.was_shaken = self.processes.iter().flatten().any(|process| process.skew_seconds != 0);
        let labels = Labels { ownership: !life.misses_webhook, ..Labels::default() };
        if let Some(node) = life.node.filter(|node| self.cluster.nodes.insert(*node)) {
            self.publish_node(node, true);
        }
        self.tally.note("lives");
        self.store_pod(id, Pod { created_at: self.second(), finalizers, labels, ..Pod::default() });
        self.schedule_step(id, Duration::ZERO);
    }

    pub fn schedule_step(&mut self, id: Id, least: Duration) {
        let longest = self.random.choice([5, 300, 4000]).unwrap();
        let wait = least + self.random_wait(Duration::from_millis(longest));
        self.schedule(wait, Action::Play { id, era: self.era });
    }

    pub fn play(&mut self, id: Id) {
        let (now, Some(mut pod)) = (self.second(), self.cluster.pods.get(&id).copied()) else { return };
        let Some(step) = self.lives[id].script.get(pod.progress).copied() else { return };
        self.trace(format_args!("pod {id} ({:?}): {step:?}", self.lives[id].plot));
        pod.progress += 1;
        self.cluster.pods.insert(id, pod);
        let pause = if let Step::Pause { seconds } = step { seconds } else { 0 };
        self.schedule_step(id, Duration::from_secs(pause));
        match step {
            Step::Exit(code) => pod.exit = Some((code, now)),
            Step::Delete { grace } => delete(&mut pod, grace, now),
            Step::Disrupt => pod.disrupted_at = Some(now),
            Step::WarnOfEviction => {
                self.cluster.pods.insert(id, Pod { evicted_at: Some(now), ..pod });
                return self.publish_eviction(id, now);
            }
            Step::Relabel => pod.labels.is_relabelled = true,
            Step::StripOurFinalizer => (pod.finalizers.ours, self.lives[id].was_unprotected) = (false, true),
            Step::RemoveForeignFinalizer => pod.finalizers.foreign = false,
            Step::LoseNode => {
                self.cluster.nodes.remove(&(SHARED_NODES + id));
                return self.publish_node(SHARED_NODES + id, false);
            }
            Step::Save { has_succeeded } => return self.save(id, has_succeeded),
            Step::Pause { .. } => return,
        }
        self.store_pod(id, pod);
    }

    /// An engine makes no progress in a namespace that is being deleted.
    fn save(&mut self, id: Id, has_succeeded: bool) {
        let (is_doomed, Place::Subtask { workflow: number, index }) = (self.is_doomed(id), self.lives[id].place) else {
            return;
        };
        if let Some(workflow) = self.cluster.workflows.get_mut(&number).filter(|_| !is_doomed) {
            workflow.saved.insert(index, has_succeeded);
            self.lives[id].was_saved = true;
            self.publish_workflow(number, true);
        }
    }

    /// Finishes each workflow whose scripts have all been played. One is deleted only when no pod still needs its word.
    pub fn end_workflows(&mut self) {
        for number in self.cluster.workflows.keys().copied().collect::<Vec<_>>() {
            let (run, pods) = (&self.runs[number], &self.cluster.pods);
            let is_played = |id: &Id| pods.get(id).is_none_or(|pod| pod.progress == self.lives[*id].script.len());
            if self.unborn > 0 || !run.lives.iter().all(is_played) || self.is_doomed(run.lives[0]) {
                continue;
            }
            let is_raising = |id: &Id| self.lives[*id].plot == Plot::Raise && pods.contains_key(id);
            let stays = run.lives.iter().any(is_raising) || self.random.bool();
            self.runs[number].was_ended = true;
            if !stays {
                self.publish_workflow(number, false);
                self.cluster.workflows.remove(&number);
            } else if !std::mem::replace(&mut self.cluster.workflows.get_mut(&number).unwrap().is_finished, true) {
                self.publish_workflow(number, true);
            }
        }
    }

    /// As the namespace controller does it: the pods go first.
    pub fn delete_namespace(&mut self) {
        let now = self.second();
        self.cluster.doomed_at.get_or_insert(now);
        self.was_doomed = true;
        self.publish_namespace(DOOMED);
        for (id, mut pod) in self.cluster.pods.clone() {
            if self.lives[id].namespace == DOOMED && pod.deletion.is_none() {
                let grace = if pod.exit.is_some() { 0 } else { GRACE };
                delete(&mut pod, grace, now);
                self.store_pod(id, pod);
            }
        }
    }

    pub fn is_doomed(&self, id: Id) -> bool {
        self.lives[id].namespace == DOOMED && self.cluster.doomed_at.is_some()
    }
}

fn delete(pod: &mut Pod, grace: i64, now: i64) {
    if pod.deletion.is_none_or(|(.., earlier)| grace < earlier) {
        pod.deletion = Some((pod.deletion.map_or(now, |(first, ..)| first), now + grace, grace));
    }
}
