//! The janitor's only async part: it carries out the core's requests, and feeds it replies, changes and the time.

use std::{
    hash::{BuildHasher, RandomState},
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use prost::Message;
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{sleep, sleep_until, timeout},
};

use super::{
    calls,
    core::{Core, Effect, Event, Now, Reply, Report},
    reports,
};
use crate::{
    cluster::{
        Api, NAMESPACES, NODES, PODS, paths,
        watch::{Change, Feed, follow},
    },
    engine::{self, OwnerKind, owners_path},
    lifecycle::{Policy, Tracked},
    metrics::{Metrics, Operation},
    pod::wire,
    settings::Settings,
};

const STOP_PATIENCE: Duration = Duration::from_millis(500);
const GAUGES_EVERY: Duration = Duration::from_secs(1);
const QUEUED_CHANGES: usize = 32;
/// In a backlog, replies and changes are left to pile up for this share of a request's latency, and at most for so
/// long. Taking several in together costs less than waking for each with cold caches.
const SHARE_OF_LATENCY: u32 = 4;
const LONGEST_GATHERING: Duration = Duration::from_millis(25);

/// A change as its watch delivers it.
enum Input {
    Pod(Change<Bytes>),
    Node(Change<Bytes>),
    Namespace(Change<Bytes>),
    Warning(Change<Bytes>),
    Owner(&'static OwnerKind, Change<Bytes>),
}

struct Driver {
    api: Api,
    core: Core,
    /// These run only while the driver waits for them.
    replies: FuturesUnordered<BoxFuture<'static, Reply>>,
}

fn now(api: &Api) -> Now {
    Now { instant: Instant::now(), cluster: api.now() }
}

impl Driver {
    fn new(api: Api, settings: Arc<Settings>, policy: Policy) -> Self {
        let core = Core::new(settings, policy, RandomState::new().hash_one(()), now(&api));
        Self { api, core, replies: FuturesUnordered::new() }
    }

    fn handle(&mut self, event: Event) {
        self.core.handle(event, now(&self.api));
    }

    fn decode(&self, input: Input) -> Result<Event, prost::DecodeError> {
        if let Input::Pod(Change::Deleted(object)) = &input
            && let Some(uid) = wire::uid_of(object.clone()).filter(|uid| self.core.has_recorded(*uid))
        {
            return Ok(Event::RecordedPodGone(uid));
        }
        match input {
            Input::Pod(change) => decoded(change).map(Event::Pod),
            Input::Node(change) => decoded(change).map(Event::Node),
            Input::Namespace(change) => decoded(change).map(Event::Namespace),
            Input::Warning(change) => decoded(change).map(Event::Warning),
            Input::Owner(kind, change) => Ok(Event::Owner(kind, change)),
        }
    }

    /// Takes in the replies that have come, and carries out what the core then asks for, in its order.
    fn turn(&mut self, mut report: impl FnMut(Report)) {
        while let Some(reply) = self.replies.next().now_or_never().flatten() {
            self.handle(Event::Reply(reply));
        }
        for effect in self.core.poll(now(&self.api)) {
            match effect {
                Effect::Send(request, patience) => {
                    self.replies.push(calls::call(self.api.for_one_try(patience), request).boxed());
                }
                Effect::Report(it) => report(it),
            }
        }
    }

    /// Waits for a reply, the core's next timer, or `latest`.
    async fn wait(&mut self, latest: Instant) {
        tokio::select! {
            Some(reply) = self.replies.next() => self.handle(Event::Reply(reply)),
            () = sleep_until(self.core.next_wake().min(latest).into()) => {}
        }
    }
}

fn decoded<T: Message + Default>(change: Change<Bytes>) -> Result<Change<Box<T>>, prost::DecodeError> {
    change.try_map(|object| T::decode(object).map(Box::new))
}

/// Runs the janitor until `stop`.
pub async fn run(api: Api, settings: Arc<Settings>, metrics: Metrics, stop: impl Future<Output = ()>) {
    let mut watches = JoinSet::new();
    let (object_sender, mut objects) = mpsc::channel(QUEUED_CHANGES);
    // An owner can be over 1 MB, so these do not queue.
    let (owner_sender, mut owners) = mpsc::channel(1);
    for (path, wrap) in [(NODES, Input::Node as fn(_) -> _), (NAMESPACES, Input::Namespace), (PODS, Input::Pod)] {
        watches.spawn(follow(api.clone(), Feed::Objects(path), object_sender.clone(), wrap, metrics.clone()));
    }
    for kind in engine::owner_kinds() {
        let (feed, wrap) = (Feed::Changes(owners_path(kind, None)), move |change| Input::Owner(kind, change));
        watches.spawn(follow(api.clone(), feed, owner_sender.clone(), wrap, metrics.clone()));
    }

    // Events are kept only for known pods, so they are listed after each list of those.
    let (feed, follower) = (Feed::Uncached(paths::warnings(None)), api.clone());
    let follow_warnings =
        || follow(follower.clone(), feed.clone(), object_sender.clone(), Input::Warning, metrics.clone());
    let mut warnings = JoinSet::new();

    let (mut driver, mut stop) = (Driver::new(api, settings, Policy::Wait), pin!(stop));
    let publish = |report| reports::publish(report, &metrics);
    metrics.is_leader.set(1);
    let mut is_flooded = false;
    loop {
        // A list fills the queue as fast as it is emptied, and must not be slowed down.
        let gathering = driver.core.backlog_latency().filter(|_| !is_flooded);
        let first = tokio::select! {
            () = &mut stop => break,
            Some(change) = objects.recv(), if gathering.is_none() => Some(change),
            Some(change) = owners.recv() => Some(change),
            () = driver.wait(Instant::now() + gathering.map_or(GAUGES_EVERY, |_| LONGEST_GATHERING)) => {
                if let Some(latency) = gathering {
                    sleep((latency / SHARE_OF_LATENCY).min(LONGEST_GATHERING)).await;
                }
                None
            }
        };
        is_flooded = objects.len() >= QUEUED_CHANGES / 2;
        for change in first.into_iter().chain(std::iter::from_fn(|| objects.try_recv().ok())) {
            if matches!(change, Input::Pod(Change::Listed)) {
                warnings = JoinSet::from_iter([follow_warnings()]);
            }
            match driver.decode(change) {
                Ok(event) => driver.handle(event),
                Err(error) => metrics.error(Operation::Parse, &error),
            }
        }
        driver.turn(publish);
        reports::publish_gauges(&driver.core, &metrics, Instant::now());
    }

    drop((watches, warnings));
    driver.handle(Event::Stopping);
    let flush = async {
        loop {
            driver.turn(publish);
            if driver.core.can_stop() {
                break;
            }
            driver.wait(Instant::now() + STOP_PATIENCE).await;
        }
    };
    let _ = timeout(STOP_PATIENCE, flush).await;
    for effect in driver.core.stop() {
        if let Effect::Report(report) = effect {
            publish(report);
        }
    }
    metrics.clear_janitor_gauges();
}

/// Records the pods that have ended and takes our finalizer off all, without waiting for kubelets or engines. It stops
/// at the first error of `report`, before any pod that the report was about is released.
pub async fn let_go<E>(
    api: Api,
    settings: Arc<Settings>,
    pods: Vec<Tracked>,
    mark: bool,
    mut report: impl FnMut(Report) -> Result<(), E>,
) -> Result<(), E> {
    let mut driver = Driver::new(api, settings, Policy::LetGo { mark });
    for pod in pods {
        driver.handle(Event::Chosen(Box::new(pod)));
    }
    loop {
        let mut result = Ok(());
        // No request starts before the next wait.
        driver.turn(|it| result = std::mem::replace(&mut result, Ok(())).and_then(|()| report(it)));
        if result.is_err() || !driver.core.has_pods() {
            return result;
        }
        driver.wait(Instant::now() + GAUGES_EVERY).await;
    }
}
