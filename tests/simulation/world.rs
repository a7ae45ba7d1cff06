//! One seed's world: its clock, and everything that is yet to happen in it.

use std::{
    collections::BTreeMap,
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use fastrand::Rng;
use podledger::{
    engine::{self, OwnerKind},
    janitor::core::{Event, Reply, Request},
    ledger::Series,
    settings::Settings,
};

use crate::{
    cluster::{Cluster, Id},
    process::{Feed, Pid, Process},
    rules::Tally,
    server::Call,
    weather::{Fault, Weather},
    workload::{Life, Run},
};

pub const HOLD_CAP: i64 = 60;
const EPOCH: i64 = 1_800_000_000;
/// After the last fault, this covers the longest script, request and backoff.
const RECOVERY: Duration = Duration::from_mins(5);
/// After the last pod, this covers the time for which the pruner takes a run for busy.
const AFTERMATH: Duration = Duration::from_mins(9);

pub enum Action {
    Create(Id),
    Play {
        id: Id,
        era: u32,
    },
    Strike(Fault),
    List {
        pid: Pid,
        feed: Feed,
        connection: u32,
    },
    Change {
        pid: Pid,
        feed: Feed,
        connection: u32,
        event: Event,
    },
    Land(Box<Call>),
    /// `lost` is the request, in case a restore cuts its reply off.
    Reply {
        pid: Pid,
        era: u32,
        reply: Reply,
        lost: Option<Box<Request>>,
    },
    Wake(Pid),
    Look,
}

pub struct World {
    pub random: Rng,
    pub settings: Arc<Settings>,
    pub workflow_kind: &'static OwnerKind,
    pub origin: Instant,
    pub time: Duration,
    /// How far the cluster's clock has stepped, in seconds.
    pub clock_step: i64,
    /// Counts restores.
    pub era: u32,
    pub cluster: Cluster,
    pub lives: Vec<Life>,
    pub unborn: usize,
    pub runs: Vec<Run>,
    pub was_doomed: bool,
    pub pruned_at: BTreeMap<Series, Duration>,
    pub processes: Vec<Option<Process>>,
    pub weather: Weather,
    pub tally: Tally,
    /// By their time, and then in the order in which they were scheduled.
    agenda: BTreeMap<(Duration, u64), Box<Action>>,
    scheduled: u64,
    is_traced: bool,
}

impl World {
    pub fn new(seed: u64, is_traced: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut flag = |name: &str, values: &[&str]| format!("--{name}={}", random.choice(values).unwrap());
        let flags = [
            format!("--flyte-hold-cap={HOLD_CAP}s"),
            flag("ledger-page-records", &["16", "64"]),
            flag("ledger-max-size", &["12Ki", "40Ki", "64Mi"]),
            flag("ledger-retention", &["90s", "7d"]),
            flag("ledger-prune-interval", &["7s", "1m"]),
        ];
        let settings = Arc::new(Settings::parse(flags).unwrap());
        let workflow_kind = engine::owner_kinds().find(|kind| kind.kind == "FlyteWorkflow").unwrap();
        Self {
            random,
            settings,
            workflow_kind,
            origin: Instant::now(),
            time: Duration::ZERO,
            clock_step: 0,
            era: 0,
            cluster: Cluster::default(),
            lives: Vec::new(),
            unborn: 0,
            runs: Vec::new(),
            was_doomed: false,
            pruned_at: BTreeMap::new(),
            processes: Vec::new(),
            weather: Weather::default(),
            tally: Tally::default(),
            agenda: BTreeMap::new(),
            scheduled: 0,
            is_traced,
        }
    }

    /// Panics at the first broken rule.
    pub fn run(mut self) -> Tally {
        for _ in 0..self.random.u8(1..=2) {
            self.start_janitor();
        }
        self.advance_to(Duration::from_secs(1));
        let span = Duration::from_secs(self.random.choice([20, 60, 240]).unwrap());
        self.plan_workload(span);
        self.unborn = self.lives.len();
        self.plan_weather(span);
        self.schedule(Duration::ZERO, Action::Look);
        self.advance_to(2 * span);
        while self.time < self.weather.clear_at.max(2 * span) + RECOVERY {
            self.advance_to(self.time + Duration::from_secs(10));
        }
        assert!(self.cluster.pods.is_empty(), "pods are stranded: {:?}", self.cluster.pods);
        self.advance_to(self.time + AFTERMATH);
        self.check_end();
        self.tally
    }

    fn advance_to(&mut self, end: Duration) {
        let mut digest = 0_u64;
        while let Some(next) = self.agenda.first_entry().filter(|next| next.key().0 <= end) {
            let ((time, number), action) = next.remove_entry();
            self.time = time;
            digest = digest.wrapping_mul(31).wrapping_add(number ^ u64::from(time.subsec_nanos()));
            self.act(*action);
        }
        self.time = end;
        self.tally.note_many("digest", digest);
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Create(id) => self.create(id),
            Action::Play { id, era } if era == self.era => self.play(id),
            Action::Play { .. } => {}
            Action::Strike(fault) => self.strike(fault),
            Action::List { pid, feed, connection } => self.list(pid, feed, connection),
            Action::Change { pid, feed, connection, event } => self.deliver_change(pid, feed, connection, event),
            Action::Land(call) => self.land(*call),
            Action::Reply { pid, era, reply, lost } => self.reply(pid, era, reply, lost),
            Action::Wake(pid) => self.wake(pid),
            Action::Look => {
                self.end_spells();
                self.end_workflows();
                self.check_waits();
                self.schedule(Duration::from_secs(1), Action::Look);
            }
        }
    }

    pub fn schedule(&mut self, wait: Duration, action: Action) {
        self.scheduled += 1;
        self.agenda.insert((self.time + wait, self.scheduled), Box::new(action));
    }

    /// The cluster's clock.
    pub fn second(&self) -> i64 {
        EPOCH + self.time.as_secs().cast_signed() + self.clock_step
    }

    pub fn random_wait(&mut self, longest: Duration) -> Duration {
        Duration::from_micros(self.random.u64(..=u64::try_from(longest.as_micros()).unwrap()))
    }

    pub fn trace(&self, line: fmt::Arguments) {
        if self.is_traced {
            println!("{:9.3} {line}", self.time.as_secs_f64());
        }
    }
}
