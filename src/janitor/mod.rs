//! The janitor: one task that owns what is known of every tracked pod and acts on `decide`.
//!
//! Events and replies change a pod's entry and then call `advance`, which puts the pod where its next step will be
//! taken. Queues hold only UIDs, and the step is decided again when a pod's turn comes, so nothing acts on old news.

pub mod decide;
mod entry;
mod intake;
pub mod nodes;
pub mod patch;
mod pruner;
mod queue;
mod recorder;
pub mod refusals;
mod requests;
pub mod rest;
mod searches;
pub mod tracked;
mod workflows;

use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap, HashMap},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use compact_str::CompactString;
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{Instant, MissedTickBehavior, interval, sleep_until, timeout},
};

use self::entry::Entry;
use crate::{
    cluster::{
        Api, NODES, PODS,
        watch::{Feed, follow},
    },
    engine::flyte::{WORKFLOWS, WorkflowRef},
    ledger::Series,
    metrics::Metrics,
    pod::Uid,
    settings::Settings,
};

/// Records are richer with their node's labels, but a node list that fails must not keep pods waiting.
const NODE_LIST_PATIENCE: Duration = Duration::from_secs(2);
const STOP_PATIENCE: Duration = Duration::from_millis(500);

/// What is left to do, in the janitor's own task, once a request has been answered.
type Reply = Box<dyn FnOnce(&mut Janitor) + Send>;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Alarm {
    Pod(Uid),
    Batch(Box<Series>),
    Node(Box<CompactString>),
    Search(Box<CompactString>),
    Workflow(Box<WorkflowRef>),
}

pub struct Janitor {
    api: Api,
    settings: Arc<Settings>,
    metrics: Metrics,
    pods: HashMap<Uid, Box<Entry>>,
    listing: intake::Listing,
    nodes: nodes::Nodes,
    workflows: workflows::Workflows,
    recorder: recorder::Recorder,
    requests: requests::Requests,
    searches: searches::Searches,
    pruner: pruner::Pruner,
    refusals: refusals::Refusals,
    /// The pods that wait for podledger alone, longest first.
    blocked: BTreeSet<(Instant, Uid)>,
    /// An alarm that is no longer needed stays, and finds nothing to do.
    alarms: BinaryHeap<Reverse<(Instant, Alarm)>>,
    replies: JoinSet<Reply>,
}

impl Janitor {
    pub fn new(api: Api, settings: Arc<Settings>, metrics: Metrics) -> Self {
        Self {
            api,
            settings,
            metrics,
            pods: HashMap::new(),
            listing: intake::Listing::default(),
            nodes: nodes::Nodes::default(),
            workflows: workflows::Workflows::default(),
            recorder: recorder::Recorder::default(),
            requests: requests::Requests::default(),
            searches: searches::Searches::default(),
            pruner: pruner::Pruner::default(),
            refusals: refusals::Refusals::default(),
            blocked: BTreeSet::new(),
            alarms: BinaryHeap::new(),
            replies: JoinSet::new(),
        }
    }

    pub async fn run(mut self, stop: impl Future<Output = ()>) {
        let mut watches = JoinSet::new();
        let mut watch = |feed, capacity| {
            let (sender, receiver) = mpsc::channel(capacity);
            watches.spawn(follow(self.api.clone(), feed, sender, self.metrics.clone()));
            receiver
        };
        let mut nodes = watch(Feed::Objects(NODES), 16);
        let mut pods = watch(Feed::Objects(PODS), 16);
        let mut workflows = watch(Feed::CustomChanges(WORKFLOWS), 1);

        let began = Instant::now();
        let mut stop = pin!(stop);
        let mut alarm = pin!(sleep_until(began));
        let mut each_second = interval(Duration::from_secs(1));
        each_second.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.metrics.is_leader.set(1);
        loop {
            let next_alarm = self.alarms.peek().map(|Reverse((at, _))| *at);
            if let Some(at) = next_alarm.filter(|at| *at != alarm.deadline()) {
                alarm.as_mut().reset(at);
            }
            let takes_pods = self.nodes.has_listed() || began.elapsed() > NODE_LIST_PATIENCE;
            tokio::select! {
                () = &mut stop => break,
                Some(change) = nodes.recv() => self.on_node(change),
                Some(change) = pods.recv(), if takes_pods => self.on_pod(change),
                Some(change) = workflows.recv() => self.on_workflow(change),
                Some(reply) = self.replies.join_next() => self.on_reply(reply),
                () = &mut alarm, if next_alarm.is_some() => self.on_alarms(),
                _ = each_second.tick() => self.on_second(),
            }
            self.send_searches();
            self.send_records();
            self.send_workflow_reads();
            self.send_requests();
        }
        self.wind_down().await;
        self.metrics.clear_janitor_gauges();
    }

    /// Runs a request in the background, and `then` here with its result.
    fn request<T: Send + 'static>(
        &mut self,
        request: impl Future<Output = T> + Send + 'static,
        then: impl FnOnce(&mut Self, T) + Send + 'static,
    ) {
        self.replies.spawn(async move {
            let result = request.await;
            Box::new(move |janitor: &mut Self| then(janitor, result)) as Reply
        });
    }

    fn on_reply(&mut self, reply: Result<Reply, tokio::task::JoinError>) {
        match reply {
            Ok(reply) => reply(self),
            // Going on would leave that request's pods waiting for ever.
            Err(error) => std::panic::resume_unwind(error.into_panic()),
        }
    }

    fn set_alarm(&mut self, at: Instant, alarm: Alarm) {
        self.alarms.push(Reverse((at, alarm)));
    }

    fn on_alarms(&mut self) {
        let now = Instant::now();
        while self.alarms.peek().is_some_and(|Reverse((at, _))| *at <= now)
            && let Some(Reverse((at, alarm))) = self.alarms.pop()
        {
            match alarm {
                Alarm::Pod(uid) => self.wake(uid, at),
                Alarm::Batch(series) => self.recorder.wake(&series, now),
                Alarm::Node(name) => self.retry_node(&name),
                Alarm::Search(namespace) => self.searches.allow(&namespace),
                Alarm::Workflow(workflow) => self.forget_verdicts(&workflow),
            }
        }
    }

    fn on_second(&mut self) {
        let oldest = self.blocked.first().map(|(since, _)| since.elapsed());
        self.metrics.oldest_blocked_seconds.set(oldest.unwrap_or_default().as_secs_f64());
        self.recorder.forget_idle_runs();
        self.prune_when_due();
    }

    /// The next janitor will find every pod that still exists. Those that are gone are known only here.
    async fn wind_down(&mut self) {
        let flush = async {
            loop {
                self.recorder.hurry();
                self.send_searches();
                self.send_records();
                let has_vanished = || self.pods.values().any(|entry| entry.pod.history.vanished);
                if !self.recorder.is_writing() && !has_vanished() {
                    break;
                }
                let Some(reply) = self.replies.join_next().await else { break };
                self.on_reply(reply);
            }
        };
        let _ = timeout(STOP_PATIENCE, flush).await;
        for entry in self.pods.values().filter(|entry| entry.pod.history.vanished) {
            entry.pod.log_unstored("podledger stopped before it could be stored", self.api.now());
        }
    }
}
