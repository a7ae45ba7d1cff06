//! Pods whose endings are scripted, so that the right record for each is known.

use std::collections::HashMap;

use serde_json::{Value, json};
use strum::VariantArray;
use testbed::{
    Bed, Client, PATIENCE,
    flyte::{self, FINALIZERS, Kind, Run, Saved},
    in_parallel, merged,
    pod::{self, FINALIZER, Pod},
    text, wait_for,
};

use crate::TEAM;

pub const FOREIGN: &str = "example.com/keep";

#[derive(Debug, Clone, Copy, PartialEq, Eq, VariantArray)]
pub enum Script {
    Succeed,
    SucceedAndStay,
    Fail,
    RunOutOfMemory,
    Evicted,
    Deleted,
    LoseNode,
    /// Its node is unreachable for a while, and then it succeeds.
    SurviveOutage,
    /// Someone removes all of its labels first.
    LoseLabels,
    /// Someone labels it with another run first.
    ChangeRun,
    /// Someone removes our finalizer first. The pod is not deleted, since nothing would keep it for us.
    LoseFinalizer,
    KeptByAnother,
    /// Its name goes to a new pod as soon as it is gone.
    GiveUpName,
}

pub struct Life {
    pub pod: Pod,
    pub script: Script,
    pub is_flyte: bool,
}

impl Life {
    pub fn expected(&self) -> Value {
        let (outcome, reason, exit_code) = match self.script {
            Script::Fail => ("Failed", "Error", Some(3)),
            Script::RunOutOfMemory => ("Failed", "OOMKilled", Some(137)),
            Script::Evicted => ("Preempted", "EvictionByEvictionAPI", Some(137)),
            Script::Deleted => ("Aborted", "Deleted", Some(137)),
            Script::LoseNode => ("Preempted", "NodeLost", None),
            _ => ("Succeeded", "Completed", Some(0)),
        };
        json!({"pod": self.pod.name, "outcome": outcome, "reason": reason, "exitCode": exit_code})
    }

    /// Two janitors can first see it under different runs, and each then files it under its own.
    pub fn is_relabelled(&self) -> bool {
        matches!(self.script, Script::LoseLabels | Script::ChangeRun)
    }

    pub fn is_deleted(&self) -> bool {
        !matches!(self.script, Script::SucceedAndStay | Script::LoseFinalizer)
    }
}

pub struct Workload {
    api: Client,
    random: fastrand::Rng,
    rounds: usize,
    pub lives: HashMap<String, Life>,
}

pub struct Round {
    api: Client,
    run: Run,
    pub lives: Vec<Life>,
}

/// The control plane is among the things that break.
fn insist(what: &str, call: impl Fn() -> testbed::Reply) {
    wait_for(what, PATIENCE, || Some(call()).filter(|reply| reply.is_ok() || reply.status == 404));
}

impl Workload {
    pub fn new(bed: &Bed, seed: u64) -> Self {
        Self { api: bed.api.brief(), random: fastrand::Rng::with_seed(seed), rounds: 0, lives: HashMap::new() }
    }

    pub fn start_round(&mut self, count: usize) -> Round {
        self.rounds += 1;
        let name = format!("round{}", self.rounds);
        let run = Run::start(&self.api, TEAM, &name, [Kind::Legacy, Kind::ArrayNode][self.rounds % 2]);
        for node in ["lost", "flaky"] {
            pod::add_node(&self.api, &format!("{name}-{node}"));
        }
        let plans: Vec<_> = (0..count)
            .map(|_| (*self.random.choice(Script::VARIANTS).unwrap(), self.random.bool(), self.random.u8(..10)))
            .collect();
        let lives = in_parallel(plans.into_iter().zip(0..), |((script, is_flyte, die), index)| {
            let manifest = if is_flyte {
                run.manifest(index, 0)
            } else {
                pod::opted_in(&format!("{name}-job-{index}"), &format!("{name}-job{}", die % 3))
            };
            let node = match script {
                Script::LoseNode => format!("{name}-lost"),
                Script::SurviveOutage => format!("{name}-flaky"),
                _ => pod::NODE.into(),
            };
            let finalizers = [
                is_flyte.then_some(FINALIZERS[index as usize % 4]),
                (script == Script::KeptByAnother).then_some(FOREIGN),
            ];
            let labels = json!({"round": name, "picked-on": (die == 0).to_string()});
            let changes = json!({"metadata": {"labels": labels, "finalizers": finalizers.iter().flatten().collect::<Vec<_>>()}, "spec": {"nodeName": node}});
            Life {
                pod: Pod::create(&run.api, TEAM, &merged(manifest, &changes)).set_status(&pod::running()).clone(),
                script,
                is_flyte,
            }
        });
        Round { api: self.api.clone(), run, lives }
    }

    /// Reuses the names that were given up.
    pub fn finish_round(&mut self, round: Round) {
        for life in round.lives {
            if life.script == Script::GiveUpName {
                let successor = Pod::create(
                    &self.api,
                    TEAM,
                    &merged(
                        pod::opted_in(&life.pod.name, "successors"),
                        &json!({"metadata": {"finalizers": [FINALIZER]}}),
                    ),
                );
                successor.set_status(&pod::exited(3)).delete();
                self.lives
                    .insert(successor.uid.clone(), Life { pod: successor, script: Script::Fail, is_flyte: false });
            }
            self.lives.insert(life.pod.uid.clone(), life);
        }
    }
}

impl Round {
    pub fn end(&self) {
        let (api, name) = (&self.api, &self.run.name);
        let set_flaky = |ready| {
            insist("the node changes", || {
                api.merge(
                    &format!("/api/v1/nodes/{name}-flaky/status"),
                    &json!({"status": {"conditions": [{"type": "Ready", "status": ready}]}}),
                )
            });
        };
        set_flaky("Unknown");
        insist("the node goes", || api.delete(&format!("/api/v1/nodes/{name}-lost")));
        in_parallel(self.lives.iter().filter(|life| life.script != Script::SurviveOutage), |life| self.play(life));
        set_flaky("True");
        in_parallel(self.lives.iter().filter(|life| life.script == Script::SurviveOutage), |life| self.play(life));

        let saved =
            |life: &Life| if life.expected()["outcome"] == "Succeeded" { Saved::Succeeded } else { Saved::Failed };
        let node = flyte::node_status(self.run.kind, &self.lives.iter().map(saved).collect::<Vec<_>>());
        insist("the results are saved", || {
            api.merge(&self.run.path, &json!({"status": {"nodeStatus": {flyte::STEP: node}}}))
        });
    }

    fn play(&self, life: &Life) {
        let (api, path) = (&self.api, &life.pod.path);
        let status = |status: Value| {
            insist("the status is set", || api.merge(&format!("{path}/status"), &json!({"status": status})));
        };
        let edit =
            |metadata: Value| insist("the pod is edited", || api.strategic(path, &json!({"metadata": metadata})));
        let delete =
            |grace: u8| insist("the pod is deleted", || api.delete(&format!("{path}?gracePeriodSeconds={grace}")));
        let killed = || pod::terminated(&json!({"exitCode": 137, "reason": "Error", "finishedAt": pod::stamp(1)}));
        match life.script {
            Script::LoseLabels => edit(json!({"labels": null})),
            Script::ChangeRun => edit(json!({"labels": {"podledger.io/run": "another"}})),
            Script::LoseFinalizer => edit(json!({"$deleteFromPrimitiveList/finalizers": [FINALIZER]})),
            _ => {}
        }
        match life.script {
            Script::Fail => status(pod::exited(3)),
            Script::RunOutOfMemory => status(pod::terminated(&json!({"exitCode": 137, "reason": "OOMKilled"}))),
            Script::Evicted => {
                let condition = json!({"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI", "lastTransitionTime": pod::stamp(0)}]});
                status(condition.clone());
                delete(200);
                status(merged(killed(), &condition));
            }
            Script::Deleted => {
                delete(200);
                status(killed());
            }
            Script::LoseNode => {}
            _ => status(pod::exited(0)),
        }
        if life.is_deleted() {
            delete(0);
        }
    }

    /// The round's pods that podledger has yet to mark, or to free.
    pub fn unreleased(&self) -> usize {
        let pods = wait_for("pods can be listed", PATIENCE, || {
            Some(self.api.get_list("/api/v1/namespaces/team/pods?resourceVersion=0")).filter(testbed::Reply::is_ok)
        })
        .body;
        let is_waiting = |pod: &&Value| {
            let is_kept = pod["metadata"]["deletionTimestamp"].is_string()
                && pod::finalizers(pod).iter().any(|name| *name != FOREIGN);
            text(&pod["metadata"]["name"]).starts_with(&format!("{}-", self.run.name))
                && (is_kept || pod["metadata"]["labels"]["podledger.io/outcome"].is_null())
        };
        testbed::items(&pods["items"]).iter().filter(is_waiting).count()
    }
}
