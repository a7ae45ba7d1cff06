//! The faults. Each begins at a drawn time, and all have ended by a known one.

use std::time::Duration;

use podledger::janitor::core::Request;

use crate::{
    cluster::{Cluster, Id, Pod},
    objects,
    process::{FEEDS, Feed, Pid},
    world::{Action, World},
};

/// What the network and the API server do with one request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Pass,
    /// It is acted on, and the reply is lost.
    LoseReply,
    Vanish,
    Refuse(u16),
    Throttle,
    ProxyNotFound,
    ProxyJunk,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Target {
    Anything,
    Nodes,
    Workflows,
    Ledgers,
    LedgerWrites,
    Pods,
    SomePods,
}

/// A fault that lasts for a while.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Spell {
    /// One in so many of the target's requests meets this fate.
    Requests(Target, Fate, u8),
    /// Requests and replies take up to this many seconds, and so overtake each other.
    Slow(u64),
    Lag(Feed),
}

#[derive(Debug)]
pub enum Fault {
    /// Draws one of the faults below, or a spell.
    Any,
    StartJanitor,
    MendClock(Pid),
    Restore(Box<Snapshot>),
    AnswerPrompt(Vec<(Id, Pod)>),
    DeleteNamespace,
}

pub struct Snapshot(Cluster);

impl std::fmt::Debug for Snapshot {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "revision {}", self.0.revision)
    }
}

#[derive(Default)]
pub struct Weather {
    /// No fault ever strikes in a calm world, so there every record is exact and every wait is short.
    pub is_calm: bool,
    pub outage_until: Duration,
    /// When the last fault that has been drawn so far ends.
    pub clear_at: Duration,
    spells: Vec<(Duration, Spell)>,
}

impl Target {
    fn covers(self, request: &Request) -> bool {
        match (self, request) {
            (Self::SomePods, Request::PatchPod(pod, _)) => objects::id_of(pod.uid).is_multiple_of(5),
            (Self::Anything, _)
            | (Self::Nodes, Request::ReadNode(_))
            | (Self::Workflows, Request::ReadOwner(_))
            | (Self::Ledgers, Request::ListPages(_) | Request::ReadPages(..))
            | (Self::Ledgers | Self::LedgerWrites, Request::WritePage(..) | Request::DeletePage(..))
            | (Self::Pods, Request::ReadPod(_) | Request::PatchPod(..)) => true,
            _ => false,
        }
    }
}

impl World {
    pub fn plan_weather(&mut self, span: Duration) {
        self.weather.is_calm = self.random.u8(..5) == 0;
        let faults = if self.weather.is_calm { 0 } else { self.random.usize(1..25) };
        let deletion = (self.random.u8(..4) == 0).then_some(Fault::DeleteNamespace);
        for fault in std::iter::repeat_with(|| Fault::Any).take(faults).chain(deletion) {
            let wait = self.random_wait(span + span / 2);
            self.follow_up(wait, fault);
        }
    }

    fn follow_up(&mut self, wait: Duration, fault: Fault) {
        self.lasts(wait);
        self.schedule(wait, Action::Strike(fault));
    }

    fn lasts(&mut self, length: Duration) -> Duration {
        self.weather.clear_at = self.weather.clear_at.max(self.time + length);
        length
    }

    pub fn strike(&mut self, fault: Fault) {
        self.trace(format_args!("fault: {fault:?}"));
        match fault {
            Fault::Any => self.draw_fault(),
            Fault::StartJanitor => self.start_janitor(),
            Fault::MendClock(pid) => self.processes[pid].iter_mut().for_each(|process| process.skew_seconds = 0),
            Fault::Restore(snapshot) => self.restore(snapshot.0),
            Fault::AnswerPrompt(listed) => {
                let mark = self.random.bool();
                self.start_release(&listed, mark);
            }
            Fault::DeleteNamespace => self.delete_namespace(),
        }
    }

    fn draw_fault(&mut self) {
        let longest = self.random.choice([1, 10, 60, 200]).unwrap();
        let length = self.random_wait(Duration::from_secs(longest));
        let janitors: Vec<_> = self.janitors().map(|(pid, _)| pid).collect();
        let (janitor, feed) = (self.random.choice(janitors), self.random.choice(FEEDS).unwrap());
        let random = &mut self.random;
        let spell = match (random.u8(..24), janitor) {
            (0..3, Some(pid)) => {
                self.processes[pid] = None;
                self.trace(format_args!("fault: process {pid} is killed"));
                return self.follow_up(length / 4, Fault::StartJanitor);
            }
            (3..7, Some(pid)) => {
                let (resumes, downtime) = (random.bool(), self.lasts(length));
                return self.break_watch(pid, feed, resumes, downtime);
            }
            (7, Some(pid)) => {
                self.processes[pid].as_mut().unwrap().skew_seconds = random.i64(-600..600);
                self.shake();
                return self.follow_up(length / 20, Fault::MendClock(pid));
            }
            (8, _) => {
                self.clock_step += random.i64(-20..120);
                return self.shake();
            }
            (9, _) => return self.follow_up(length / 4, Fault::Restore(Box::new(Snapshot(self.cluster.clone())))),
            (10, _) => {
                let listed =
                    self.cluster.pods.iter().filter(|(_, pod)| pod.finalizers.ours).map(|(id, pod)| (*id, *pod));
                return self.follow_up(length / 10, Fault::AnswerPrompt(listed.collect()));
            }
            (11 | 12, _) => Spell::Slow(random.choice([1, 5, 30]).unwrap()),
            (13 | 14, _) => Spell::Lag(feed),
            _ => {
                use Target::{Anything, LedgerWrites, Ledgers, Nodes, Pods, SomePods, Workflows};
                let target =
                    random.choice([Anything, Anything, Nodes, Workflows, Ledgers, LedgerWrites, Pods, SomePods]);
                let fates = [
                    Fate::LoseReply,
                    Fate::Vanish,
                    Fate::Refuse(403),
                    Fate::Refuse(500),
                    Fate::Throttle,
                    Fate::ProxyNotFound,
                    Fate::ProxyJunk,
                ];
                Spell::Requests(target.unwrap(), random.choice(fates).unwrap(), random.choice([1, 1, 2, 5]).unwrap())
            }
        };
        self.trace(format_args!("fault: {spell:?} for {length:?}"));
        let until = self.time + self.lasts(length);
        self.weather.spells.push((until, spell));
    }

    fn shake(&mut self) {
        self.cluster.pods.keys().for_each(|id| self.lives[*id].was_shaken = true);
    }

    /// With or without a bump of the revision. The kubelet and the engine then go on from where the snapshot was.
    fn restore(&mut self, snapshot: Cluster) {
        self.tally.note("restores");
        let bumped = self.cluster.revision + 1000;
        // A janitor that is behind may still know a pod that is in neither history any more.
        for life in self.lives.iter_mut().filter(|life| life.was_created) {
            life.was_shaken = true;
        }
        (self.cluster, self.era) = (snapshot, self.era + 1);
        if self.random.bool() {
            self.cluster.revision = bumped;
        }
        let outage = Duration::from_secs(1) + self.random_wait(Duration::from_secs(10));
        self.weather.outage_until = self.time + self.lasts(outage);
        for pid in self.janitors().map(|(pid, _)| pid).collect::<Vec<_>>() {
            for feed in FEEDS {
                self.break_watch(pid, feed, false, outage);
            }
        }
        // `release` has no watch to tell it, so whoever restores etcd has to stop it.
        self.processes
            .iter_mut()
            .for_each(|slot| drop(slot.take_if(|it| it.policy != podledger::lifecycle::Policy::Wait)));
        for id in self.cluster.pods.keys().copied().collect::<Vec<_>>() {
            self.lives[id].owed_since = None;
            self.schedule_step(id, outage);
        }
    }

    pub fn end_spells(&mut self) {
        self.weather.spells.retain(|(until, _)| *until > self.time);
    }

    pub fn fate(&mut self, request: &Request) -> Fate {
        let strikes = self.weather.spells.iter().find_map(|(_, spell)| match spell {
            Spell::Requests(target, fate, one_in) if target.covers(request) && self.random.u8(..*one_in) == 0 => {
                Some(*fate)
            }
            _ => None,
        });
        strikes.unwrap_or(Fate::Pass)
    }

    pub fn latency(&mut self) -> Duration {
        let slow = self
            .weather
            .spells
            .iter()
            .find_map(|(_, spell)| if let Spell::Slow(seconds) = spell { Some(*seconds) } else { None });
        Duration::from_millis(1) + self.random_wait(slow.map_or(Duration::from_millis(15), Duration::from_secs))
    }

    pub fn watch_lag(&mut self, feed: Feed) -> Duration {
        let lags = self.weather.spells.iter().any(|(_, spell)| *spell == Spell::Lag(feed));
        self.random_wait(if lags { Duration::from_secs(20) } else { Duration::from_millis(15) })
    }
}
