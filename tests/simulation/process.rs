//! A running core and its watches, in place of the driver.

use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use podledger::{
    cluster::{ApiError, watch::Change},
    janitor::core::{Core, Effect, Event, Now, Reply, Report, Written},
    lifecycle::{Policy, Tracked},
};

use crate::{
    cluster::{DOOMED, Id, Pod},
    objects,
    world::{Action, World},
};

/// A process's number. A restart makes a new process.
pub type Pid = usize;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Feed {
    Pods,
    Nodes,
    Namespaces,
    Workflows,
    Warnings,
}

pub const FEEDS: [Feed; 5] = [Feed::Pods, Feed::Nodes, Feed::Namespaces, Feed::Workflows, Feed::Warnings];

pub struct Process {
    pub core: Core,
    pub policy: Policy,
    pub started: Duration,
    pub skew_seconds: i64,
    pub in_flight: usize,
    pub paused_until: Duration,
    wakes_at: Option<Duration>,
    watches: [Watch; FEEDS.len()],
}

#[derive(Clone, Copy, Default)]
struct Watch {
    is_open: bool,
    /// Events from an earlier connection never arrive.
    connection: u32,
    /// The events of one watch keep their order.
    last_delivery: Duration,
}

impl World {
    pub fn start_janitor(&mut self) {
        let pid = self.start(Policy::Wait);
        for feed in FEEDS.into_iter().filter(|feed| *feed != Feed::Warnings) {
            let wait = self.latency();
            self.schedule(wait, Action::List { pid, feed, connection: 0 });
        }
    }

    /// `podledger release`, on pods that were listed before its prompt was answered.
    pub fn start_release(&mut self, listed: &[(Id, Pod)], mark: bool) {
        let pid = self.start(Policy::LetGo { mark });
        for (id, pod) in listed {
            let (now, life) = (self.now_of(pid), &mut self.lives[*id]);
            life.was_shaken = true;
            let pod = Tracked::first_seen(&objects::pod(life, pod), &self.settings).unwrap();
            self.processes[pid].as_mut().unwrap().core.handle(Event::Chosen(Box::new(pod)), now);
        }
        self.poll(pid);
    }

    fn start(&mut self, policy: Policy) -> Pid {
        let now = self.now_with(0);
        self.processes.push(Some(Process {
            core: Core::new(self.settings.clone(), policy, self.random.u64(..), now),
            policy,
            started: self.time,
            skew_seconds: 0,
            in_flight: 0,
            paused_until: Duration::ZERO,
            wakes_at: None,
            watches: <_>::default(),
        }));
        self.processes.len() - 1
    }

    pub fn janitors(&self) -> impl Iterator<Item = (Pid, &Process)> {
        self.processes
            .iter()
            .enumerate()
            .filter_map(|(pid, it)| Some((pid, it.as_ref().filter(|it| it.policy == Policy::Wait)?)))
    }

    fn now_with(&self, skew_seconds: i64) -> Now {
        let cluster = Timestamp::new(self.second() + skew_seconds, self.time.subsec_nanos().cast_signed()).unwrap();
        Now { instant: self.origin + self.time, cluster }
    }

    pub fn now_of(&self, pid: Pid) -> Now {
        self.now_with(self.processes[pid].as_ref().map_or(0, |process| process.skew_seconds))
    }

    pub fn deliver(&mut self, pid: Pid, event: Event) {
        let (now, Some(process)) = (self.now_of(pid), &mut self.processes[pid]) else { return };
        if let Event::Reply(reply) = &event {
            process.in_flight -= 1;
            if let Reply::Patch(_, Err(ApiError::Throttled(pause)))
            | Reply::Ledger(_, Err(ApiError::Throttled(pause))) = reply
            {
                process.paused_until = process.paused_until.max(self.time + *pause);
            }
        }
        let gone = if let Event::Pod(Change::Deleted(pod)) = &event { pod.metadata.uid() } else { None };
        let event = gone.filter(|uid| process.core.has_recorded(*uid)).map_or(event, Event::RecordedPodGone);
        process.core.handle(event, now);
        self.poll(pid);
    }

    pub fn deliver_change(&mut self, pid: Pid, feed: Feed, connection: u32, event: Event) {
        if self.watch(pid, feed).is_some_and(|watch| watch.connection == connection) {
            self.trace(format_args!("process {pid} sees {}", describe(&event)));
            if matches!(event, Event::Pod(Change::Listed))
                && let (wait, Some(watch)) = (self.latency(), self.watch(pid, Feed::Warnings))
            {
                *watch = Watch { connection: watch.connection + 1, ..Watch::default() };
                let connection = watch.connection;
                self.schedule(wait, Action::List { pid, feed: Feed::Warnings, connection });
            }
            self.deliver(pid, event);
        }
    }

    pub fn wake(&mut self, pid: Pid) {
        if self.processes[pid].as_mut().is_some_and(|process| process.wakes_at.take_if(|at| *at <= self.time).is_some())
        {
            self.poll(pid);
        }
    }

    fn poll(&mut self, pid: Pid) {
        let (now, Some(process)) = (self.now_of(pid), &mut self.processes[pid]) else { return };
        let effects = process.core.poll(now);
        let wait = process.core.next_wake().checked_duration_since(now.instant).filter(|wait| !wait.is_zero());
        let at = self.time + wait.expect("the core would spin");
        let is_over = process.policy != Policy::Wait && !process.core.has_pods();
        if process.wakes_at.is_none_or(|set| at < set) {
            process.wakes_at = Some(at);
            self.schedule(at - self.time, Action::Wake(pid));
        }
        for effect in effects {
            self.trace(format_args!("process {pid}: {effect:?}"));
            match effect {
                Effect::Send(request, patience) => self.send(pid, request, patience),
                Effect::Report(Report::Recorded(record, written)) => {
                    let life = &mut self.lives[objects::id_of(record.pod_uid())];
                    life.was_printed |= life.namespace == DOOMED;
                    self.tally.note_many("records written again", (written == Written::Again).into());
                }
                Effect::Report(Report::Unstored(record, _)) => {
                    self.lives[objects::id_of(record.pod_uid())].was_printed = true;
                    self.tally.note("pods printed");
                }
                Effect::Report(_) => {}
            }
        }
        if is_over {
            self.processes[pid] = None;
        }
    }

    fn watch(&mut self, pid: Pid, feed: Feed) -> Option<&mut Watch> {
        Some(&mut self.processes[pid].as_mut()?.watches[feed as usize])
    }

    /// The janitor hears of it at once. A watch that resumes still brings its events, late; one that has expired loses
    /// them. Either way a list follows.
    pub fn break_watch(&mut self, pid: Pid, feed: Feed, resumes: bool, downtime: Duration) {
        let back_at = self.time + downtime;
        let Some(watch) = self.watch(pid, feed) else { return };
        if !resumes {
            (watch.connection, watch.is_open) = (watch.connection + 1, false);
        }
        watch.last_delivery = watch.last_delivery.max(back_at);
        let connection = watch.connection;
        self.deliver_change(pid, feed, connection, self.marker(feed, || Change::Lost));
        self.schedule(downtime, Action::List { pid, feed, connection });
    }

    fn marker(&self, feed: Feed, change: fn() -> Change<()>) -> Event {
        fn of<T>(change: Change<()>) -> Change<T> {
            change.try_map(Err).unwrap()
        }
        match feed {
            Feed::Pods => Event::Pod(of(change())),
            Feed::Nodes => Event::Node(of(change())),
            Feed::Namespaces => Event::Namespace(of(change())),
            Feed::Warnings => Event::Warning(of(change())),
            Feed::Workflows => Event::Owner(self.workflow_kind, of(change())),
        }
    }

    pub fn list(&mut self, pid: Pid, feed: Feed, connection: u32) {
        if self.time < self.weather.outage_until {
            return self.schedule(self.weather.outage_until - self.time, Action::List { pid, feed, connection });
        }
        let Some(watch) = self.watch(pid, feed).filter(|watch| watch.connection == connection) else { return };
        watch.is_open = true;
        let cluster = &self.cluster;
        let items: Vec<_> = match feed {
            Feed::Pods => cluster
                .pods
                .iter()
                .map(|(id, pod)| Event::Pod(Change::Applied(objects::pod(&self.lives[*id], pod))))
                .collect(),
            Feed::Nodes => {
                cluster.nodes.iter().map(|node| Event::Node(Change::Applied(objects::node(*node)))).collect()
            }
            Feed::Namespaces => vec![Event::Namespace(Change::Applied(objects::namespace(DOOMED, cluster.doomed_at)))],
            Feed::Workflows => Vec::new(),
            Feed::Warnings => {
                let events = cluster
                    .pods
                    .iter()
                    .filter_map(|(id, pod)| Some(objects::eviction(&self.lives[*id], pod.evicted_at?)));
                events.map(|event| Event::Warning(Change::Applied(event))).collect()
            }
        };
        for event in [self.marker(feed, || Change::Listing)]
            .into_iter()
            .chain(items)
            .chain([self.marker(feed, || Change::Listed)])
        {
            self.enqueue(pid, feed, event);
        }
    }

    fn enqueue(&mut self, pid: Pid, feed: Feed, event: Event) {
        let (now, lag) = (self.time, self.watch_lag(feed));
        let Some(watch) = self.watch(pid, feed) else { return };
        watch.last_delivery = watch.last_delivery.max(now + lag);
        let (wait, connection) = (watch.last_delivery - now, watch.connection);
        self.schedule(wait, Action::Change { pid, feed, connection, event });
    }

    fn publish(&mut self, feed: Feed, event: impl Fn(&Self) -> Event) {
        for pid in 0..self.processes.len() {
            if self.watch(pid, feed).is_some_and(|watch| watch.is_open) {
                self.enqueue(pid, feed, event(self));
            }
        }
    }

    /// Writes the pod, or deletes it if nothing keeps it any more. Returns its version.
    pub fn store_pod(&mut self, id: Id, mut pod: Pod) -> u64 {
        let before = self.cluster.pods.get(&id).copied().unwrap_or(pod);
        pod.version = self.cluster.next_revision();
        if !pod.is_due_to_vanish() {
            self.cluster.pods.insert(id, pod);
            self.publish(Feed::Pods, |world| Event::Pod(Change::Applied(objects::pod(&world.lives[id], &pod))));
            return pod.version;
        }
        self.cluster.pods.remove(&id);
        // The event still lists the finalizers whose removal caused it, and the write's reply has the old version.
        let last = Pod { finalizers: before.finalizers, labels: before.labels, ..pod };
        self.publish(Feed::Pods, |world| Event::Pod(Change::Deleted(objects::pod(&world.lives[id], &last))));
        before.version
    }

    pub fn publish_node(&mut self, node: usize, exists: bool) {
        self.publish(Feed::Nodes, |_| Event::Node(change(objects::node(node), exists)));
    }

    pub fn publish_eviction(&mut self, id: Id, at: i64) {
        self.publish(Feed::Warnings, |world| Event::Warning(Change::Applied(objects::eviction(&world.lives[id], at))));
    }

    pub fn publish_namespace(&mut self, number: usize) {
        self.publish(Feed::Namespaces, |world| {
            Event::Namespace(Change::Applied(objects::namespace(number, world.cluster.doomed_at)))
        });
    }

    pub fn publish_workflow(&mut self, number: usize, exists: bool) {
        let object = objects::workflow(number, self.runs[number].namespace, &self.cluster.workflows[&number]);
        let line = Bytes::from(format!(r#"{{"object":{object}}}"#));
        self.publish(Feed::Workflows, |world| Event::Owner(world.workflow_kind, change(line.clone(), exists)));
    }
}

fn change<T>(object: T, exists: bool) -> Change<T> {
    if exists { Change::Applied(object) } else { Change::Deleted(object) }
}

/// A pod's event in one line. It is worked out only for a trace.
fn describe(event: &Event) -> impl std::fmt::Display {
    std::fmt::from_fn(move |out| match event {
        Event::Pod(change @ (Change::Applied(pod) | Change::Deleted(pod))) => {
            let (meta, is_gone) = (&pod.metadata, matches!(change, Change::Deleted(_)));
            write!(out, "{:?} at {} with {:?}, gone: {is_gone}", meta.uid, meta.version(), meta.finalizers)
        }
        other => write!(out, "{other:?}"),
    })
}
