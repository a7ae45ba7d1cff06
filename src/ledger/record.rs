//! One pod's ending, as it is stored, logged and printed.

use jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    engine::Family,
    outcome::{Loss, Outcome},
    pod::{Uid, amount::Cores, status::Phase},
};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    /// Not stored: it is the page's own.
    #[serde(default)]
    #[schemars(skip)]
    pub namespace: String,
    /// The pod's name.
    pub pod: String,
    /// The pod's UID. It has one record.
    pub uid: String,
    /// What ran the pod: flyte or generic.
    #[schemars(with = "String")]
    pub engine: Family,
    /// The Flyte execution, or the pod's owner.
    pub run: Option<String>,
    /// The path of the node in its workflow.
    pub step: Option<String>,
    /// The subtask's index in the map task's input, or the Job index.
    pub index: Option<u32>,
    /// The attempt at this index, from 0.
    pub attempt: Option<u32>,
    /// The Flyte workflow, the CronJob or the Deployment.
    pub workflow: Option<String>,
    /// The Flyte task's name.
    pub task: Option<String>,
    /// Succeeded, Failed, Preempted or Aborted.
    #[schemars(with = "String")]
    pub outcome: Outcome,
    /// The cause in one word.
    pub reason: String,
    /// The termination message, or the words that came with the reason. At most 1 KiB.
    pub message: Option<String>,
    /// The pod's own phase, which can disagree with the outcome.
    #[schemars(with = "Option<String>")]
    pub phase: Option<Phase>,
    /// The exit code of the container that decides the result.
    pub exit_code: Option<i32>,
    /// The node's name.
    pub node: Option<String>,
    /// The node's instance type.
    pub instance_type: Option<String>,
    /// Whether the node was spot capacity.
    pub spot: Option<bool>,
    /// When the work started.
    #[schemars(with = "Option<String>")]
    pub started_at: Option<Timestamp>,
    /// When the deciding container exited.
    #[schemars(with = "Option<String>")]
    pub finished_at: Option<Timestamp>,
    /// When the pod was deleted, for one whose exit was never reported.
    #[schemars(with = "Option<String>")]
    pub deleted_at: Option<Timestamp>,
    /// When the record was made.
    #[schemars(with = "String")]
    pub recorded_at: Timestamp,
    /// The container that decides the result.
    pub container: Option<String>,
    /// How often that container was restarted.
    pub restarts: Option<u32>,
    /// That container's image.
    pub image: Option<String>,
    /// The node's zone.
    pub zone: Option<String>,
    /// The UID of the pod's owner.
    pub owner_uid: Option<String>,
    /// The cores that the work asked for.
    #[schemars(with = "Option<f64>")]
    pub cpu: Option<Cores>,
    /// The GPUs that the work asked for.
    pub gpu: Option<u64>,
    /// The bytes of memory that the work asked for.
    pub memory_request: Option<u64>,
    /// The work's memory limit, in bytes.
    pub memory_limit: Option<u64>,
    /// For an OOM kill, the limit of the container that was killed, in bytes.
    pub oom_limit: Option<u64>,
    /// The name of the rule that decided the outcome.
    pub rule: Option<String>,
    /// Whether the owner is the run, so that runs of one name can be told apart by ownerUid.
    pub owner_is_run: Option<bool>,
    /// Whether the owner's pods are attempts at one piece of work.
    pub owner_is_subtask: Option<bool>,
}

impl Record {
    /// Nil for a UID that was spoilt by hand.
    pub fn pod_uid(&self) -> Uid {
        self.uid.parse().unwrap_or_default()
    }

    /// The best that is known of when the work stopped.
    pub fn ended_at(&self) -> Timestamp {
        self.finished_at.or(self.deleted_at).unwrap_or(self.recorded_at)
    }

    pub fn duration(&self) -> Option<SignedDuration> {
        Some(self.ended_at().duration_since(self.started_at?).max(SignedDuration::ZERO))
    }

    /// The running time that a preemption threw away.
    pub fn lost_seconds(&self) -> u64 {
        let lost = self.duration().filter(|_| self.outcome == Outcome::Preempted);
        lost.map_or(0, |lost| lost.as_secs().unsigned_abs())
    }

    /// Who took the pod, if it was preempted.
    pub fn loss(&self) -> Option<Loss> {
        (self.outcome == Outcome::Preempted).then(|| Loss::of(&self.reason))
    }

    /// One line for those who keep years. The message stays out, since logs travel further than ledgers.
    pub fn log(&self, note: Option<&str>) {
        let time = |time: Option<Timestamp>| time.map(tracing::field::display);
        tracing::info!(
            namespace = self.namespace,
            pod = self.pod,
            uid = self.uid,
            engine = <&str>::from(self.engine),
            run = self.run,
            step = self.step,
            index = self.index,
            attempt = self.attempt,
            workflow = self.workflow,
            task = self.task,
            outcome = <&str>::from(self.outcome),
            reason = self.reason,
            phase = self.phase.map(<&str>::from),
            exitCode = self.exit_code,
            node = self.node,
            instanceType = self.instance_type,
            spot = self.spot,
            startedAt = time(self.started_at),
            finishedAt = time(self.finished_at),
            deletedAt = time(self.deleted_at),
            recordedAt = %self.recorded_at,
            container = self.container,
            restarts = self.restarts,
            image = self.image,
            zone = self.zone,
            ownerUid = self.owner_uid,
            cpu = self.cpu.map(Cores::count),
            gpu = self.gpu,
            memoryRequest = self.memory_request,
            memoryLimit = self.memory_limit,
            oomLimit = self.oom_limit,
            rule = self.rule,
            note,
            event = "record",
        );
    }
}
