//! A pod's phase over arbitrary orders of what can happen to a pod, with the janitor's steps and restarts in between.

use jiff::{SignedDuration, Timestamp};
use podledger::{
    lifecycle::{Freshness, Lookup, Patch, Phase, Policy, Tracked},
    outcome::{Outcome, Verdict},
    pod::node::NodeState,
};
use proptest::{prelude::*, sample::select};
use serde_json::{Value, json};
use testbed::{merged, pod};

use crate::{first_seen, flyte_pod, parsed, seeded, settings};

const FLYTES: &str = "flyte/array";

#[derive(Debug, Clone, Copy)]
enum Event {
    Exit(i32),
    Delete {
        grace: i64,
    },
    Disrupt,
    Node(NodeState),
    Save(Verdict),
    Pass {
        seconds: i64,
    },
    StripLabels,
    StripFinalizer,
    Restart,
    /// The janitor takes one step.
    Work,
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        2 => select(vec![0, 1, 137]).prop_map(Event::Exit),
        2 => select(vec![0, 30]).prop_map(|grace| Event::Delete { grace }),
        1 => select(vec![NodeState::Present, NodeState::Draining, NodeState::Unreachable, NodeState::Gone]).prop_map(Event::Node),
        1 => select(vec![Verdict::Over, Verdict::Failed, Verdict::Succeeded]).prop_map(Event::Save),
        1 => select(vec![1, 40, 700]).prop_map(|seconds| Event::Pass { seconds }),
        3 => select(vec![Event::Disrupt, Event::StripLabels, Event::StripFinalizer, Event::Restart]),
        8 => Just(Event::Work),
    ]
}

/// The cluster's truth beside what the janitor knows. It asserts the rules as each step is taken.
struct World {
    object: Value,
    node: NodeState,
    saved: Verdict,
    now: Timestamp,
    deleted_at: Option<Timestamp>,
    has_exited: bool,
    /// The outcomes that are right, given what came first. Empty while the pod has not ended.
    right: Vec<Outcome>,
    is_disturbed: bool,
    stored: Option<Outcome>,
    known: Tracked,
}

impl World {
    fn new(finalizers: &[&str]) -> Self {
        let changes = json!({"metadata": {"finalizers": finalizers}, "status": pod::running()});
        let object = merged(flyte_pod("r-n0-0-1", "n0", Some(1), 0), &changes);
        Self {
            known: first_seen(&object),
            object,
            node: NodeState::Present,
            saved: Verdict::Pending,
            now: Timestamp::now(),
            deleted_at: None,
            has_exited: false,
            right: Vec::new(),
            is_disturbed: false,
            stored: None,
        }
    }

    fn change(&mut self, changes: &Value) {
        self.object = merged(self.object.take(), changes);
        self.known.update(&parsed(&self.object), settings());
    }

    fn remove_finalizers(&mut self, names: &[&str]) {
        let kept: Vec<_> = pod::finalizers(&self.object).into_iter().filter(|name| !names.contains(name)).collect();
        self.change(&json!({"metadata": {"finalizers": kept}}));
    }

    fn stamp(&self, offset: i64) -> String {
        format!("{:.0}", self.now + SignedDuration::from_secs(offset))
    }

    fn exit(&mut self, code: i32) {
        self.has_exited = true;
        if self.right.is_empty() {
            self.right = vec![if code == 0 { Outcome::Succeeded } else { Outcome::Failed }];
            self.right.extend((self.is_disturbed && code != 0).then_some(Outcome::Preempted));
        }
        let status = pod::terminated(&json!({"exitCode": code, "finishedAt": self.stamp(0)}));
        self.change(&json!({"status": merged(status, &json!({"conditions": null}))}));
    }

    fn delete(&mut self, grace: i64) {
        self.deleted_at.get_or_insert(self.now);
        if self.right.is_empty() {
            self.right = vec![Outcome::Aborted, Outcome::Preempted];
        }
        let grace = if self.has_exited { 0 } else { grace };
        self.change(
            &json!({"metadata": {"deletionTimestamp": self.stamp(grace), "deletionGracePeriodSeconds": grace}}),
        );
    }

    fn restart(&mut self) {
        self.known = first_seen(&self.object);
        // The last state alone does not show the order.
        if self.has_exited && (self.deleted_at.is_some() || self.is_disturbed) {
            self.right = vec![Outcome::Succeeded, Outcome::Failed, Outcome::Preempted, Outcome::Aborted];
        }
    }

    fn happen(&mut self, event: Event) {
        match event {
            Event::Exit(code) if !self.has_exited => self.exit(code),
            Event::Delete { grace } if self.deleted_at.is_none() => self.delete(grace),

            Event::Disrupt => {
                self.is_disturbed = true;
                let condition =
                    json!({"type": "DisruptionTarget", "status": "True", "lastTransitionTime": self.stamp(0)});
                self.change(&json!({"status": {"conditions": [condition]}}));
            }
            Event::Node(state) => (self.node, self.known.node) = (state, NodeState::Unread),
            Event::Save(verdict) if !self.saved.is_done() => (self.saved, self.known.word) = (verdict, verdict.into()),
            Event::Exit(_) | Event::Delete { .. } | Event::Save(_) => {}
            Event::Pass { seconds } => self.now += SignedDuration::from_secs(seconds),
            Event::StripLabels => self.change(&json!({"metadata": {"labels": null}})),
            Event::StripFinalizer => self.remove_finalizers(&[pod::FINALIZER]),
            Event::Restart => self.restart(),
            Event::Work => drop(self.work()),
        }
    }

    fn is_hold_over(&self) -> bool {
        self.saved.is_done()
            || self.deleted_at.is_some_and(|at| self.now.duration_since(at) >= SignedDuration::from_mins(10))
    }

    fn record(&mut self, outcome: Outcome) {
        if self.stored.is_none() {
            let is_task_error = self.saved == Verdict::Failed && self.right.contains(&Outcome::Succeeded);
            let is_right = self.right.contains(&outcome) || (is_task_error && outcome == Outcome::Failed);
            assert!(is_right, "{outcome} is not among {:?}", self.right);
            assert!(self.saved != Verdict::Failed || outcome != Outcome::Succeeded, "propeller failed it");
            assert!(outcome != Outcome::Succeeded || self.is_hold_over(), "it was recorded before it was read");
        }
        self.known.recorded = Some(*self.stored.get_or_insert(outcome));
    }

    fn patch(&mut self, patch: Patch) {
        if patch == Patch::Adopt {
            assert!(self.right.is_empty(), "a pod that has ended was adopted");
            let labels = json!({"podledger.io/engine": "flyte"});
            self.remove_finalizers(&[pod::FINALIZER]);
            let finalizers = [pod::finalizers(&self.object), vec![pod::FINALIZER]].concat();
            return self.change(&json!({"metadata": {"labels": labels, "finalizers": finalizers}}));
        }
        let stored = self.stored.expect("released before it was recorded");
        assert!(!stored.has_own_result() || !pod::is_protected(&self.object) || self.is_hold_over(), "it was not held");
        if patch.frees_from_engine() {
            let is_lost = !stored.has_own_result() && matches!(self.node, NodeState::Gone | NodeState::Unreachable);
            assert!(self.deleted_at.is_some() && (self.saved.is_done() || is_lost), "propeller still needs the pod");
        }
        let removed = patch.write(&self.known).removed_finalizers;
        patch.apply(true, &mut self.known);
        self.remove_finalizers(&removed);
        let labels = json!({"podledger.io/outcome": stored});
        self.change(&json!({"metadata": {"labels": labels, "managedFields": [{"manager": "podledger"}]}}));
    }

    fn work(&mut self) -> Phase {
        let phase = Phase::of(&self.known, Policy::Wait, settings(), self.now);
        self.known.update(&parsed(&self.object), settings());
        assert_eq!(
            Phase::of(&self.known, Policy::Wait, settings(), self.now),
            phase,
            "a replayed event changed the phase"
        );
        match &phase {
            Phase::Reading(Lookup::Node) => self.known.node = self.node,
            Phase::Reading(Lookup::Owner) => {
                (self.known.word, self.known.owner_read_at) = (self.saved.into(), self.now);
            }
            Phase::Reading(Lookup::Pod) => self.known.freshness = Freshness::Confirmed,
            Phase::Recording(ending) => self.record(ending.outcome),
            _ => phase.patch().into_iter().for_each(|patch| self.patch(patch)),
        }
        phase
    }

    fn settle(&mut self) -> Option<Phase> {
        (0..8)
            .map(|_| self.work())
            .find(|phase| !matches!(phase, Phase::Reading(_) | Phase::Recording(_)) && phase.patch().is_none())
    }
}

proptest! {
    #![proptest_config(seeded(1500))]

    #[test]
    fn in_any_order_a_pod_is_recorded_rightly_and_then_freed(
        finalizers in select(vec![vec![], vec![pod::FINALIZER], vec![FLYTES, pod::FINALIZER]]),
        events in prop::collection::vec(event(), 0..25),
    ) {
        let mut world = World::new(&finalizers);
        for event in events.into_iter().chain([Event::Delete { grace: 30 }, Event::Pass { seconds: 700 }]) {
            world.happen(event);
        }
        prop_assert!(matches!(world.settle(), Some(Phase::Done | Phase::LeftToEngine)));
        prop_assert!(world.stored.is_some() && !pod::is_protected(&world.object));
        world.happen(Event::Save(Verdict::Over));
        prop_assert_eq!(world.settle(), Some(Phase::Done));
        prop_assert!(pod::finalizers(&world.object).is_empty());
    }
}
