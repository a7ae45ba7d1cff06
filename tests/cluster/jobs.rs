//! Jobs run by the real Job controller, with a scripted kubelet.

use serde_json::{Value, json};
use testbed::{
    Client, PATIENCE, in_parallel, items, merged,
    pod::{self, Pod},
    text, values, wait_for, wait_until,
};

use crate::{assert_fields, installed};

/// Kueue's label on a Job that it manages.
pub const QUEUE: &str = "kueue.x-k8s.io/queue-name";

pub struct Job {
    api: Client,
    pub path: String,
    pub name: String,
    pub uid: String,
}

impl Job {
    /// Its pods are opted in. `changes` are merged into the Job.
    pub fn create(api: &Client, name: &str, changes: &Value) -> Self {
        const JOBS: &str = "/apis/batch/v1/namespaces/team/jobs";
        let template = json!({"metadata": {"labels": {"podledger.io/track": "true"}}, "spec": pod::plain("")["spec"]});
        let job =
            api.post(JOBS, &merged(json!({"metadata": {"name": name}, "spec": {"template": template}}), changes)).ok();
        Self {
            api: api.clone(),
            path: format!("{JOBS}/{name}"),
            name: name.into(),
            uid: text(&job["metadata"]["uid"]).into(),
        }
    }

    /// For a pod that is made by hand, where no controller runs.
    pub fn as_owner(&self) -> Value {
        let owner =
            json!({"apiVersion": "batch/v1", "kind": "Job", "name": self.name, "uid": self.uid, "controller": true});
        json!({"metadata": {"ownerReferences": [owner], "labels": {"podledger.io/run": null}}})
    }

    /// Waits for so many, and gives them in the order of their indexes.
    pub fn pods(&self, count: usize) -> Vec<Pod> {
        let path = format!("/api/v1/namespaces/team/pods?labelSelector=job-name%3D{}", self.name);
        let listed = || Some(self.api.brief().list(&path)).filter(|pods| pods.len() >= count);
        wait_for(&format!("{} has {count} pods", self.name), PATIENCE, listed)
            .iter()
            .map(|it| Pod::of(&self.api, it))
            .collect()
    }

    pub fn pod(&self) -> Pod {
        self.pods(1).remove(0)
    }

    pub fn suspend(&self) {
        self.api.merge(&self.path, &json!({"spec": {"suspend": true}})).ok();
    }

    pub fn delete(&self, propagation: &str) {
        self.api.delete(&format!("{}?propagationPolicy={propagation}", self.path)).ok();
    }

    fn await_condition(&self, kind: &str) {
        wait_until(&format!("{} is {kind}", self.name), || {
            items(&self.api.get(&self.path).ok()["status"]["conditions"]).iter().any(|it| it["type"] == kind)
        });
    }
}

pub fn ending(outcome: &str, reason: &str) -> Value {
    json!({"outcome": outcome, "reason": reason})
}

/// Does what a kubelet does once the pod is deleted: reports this status, and deletes it for good.
pub fn stop_when_deleted(pod: &Pod, status: impl Fn() -> Value) {
    wait_until(&format!("{} is deleted", pod.name), || pod.get()["metadata"]["deletionTimestamp"].is_string());
    pod.set_status(&status());
    pod.delete_if_present();
}

pub fn exited_now(code: i32) -> Value {
    let reason = if code == 0 { "Completed" } else { "Error" };
    pod::terminated(&json!({"exitCode": code, "reason": reason, "finishedAt": pod::stamp(0)}))
}

/// A container that ran out of memory and has been restarted once. It is now in this state.
fn restarted(phase: &str, state: &Value) -> Value {
    let killed = json!({"terminated": {"exitCode": 137, "reason": "OOMKilled", "startedAt": pod::stamp(-9), "finishedAt": pod::stamp(-3)}});
    json!({"phase": phase, "containerStatuses": [{"name": "main", "restartCount": 1, "state": state, "lastState": killed}]})
}

/// Something done to a Job and its running pods, which gets the last of them deleted.
type Cause = fn(&Job, &[Pod]);

fn cases() -> Vec<(&'static str, Value, Cause, Value)> {
    let pair = json!({"spec": {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "backoffLimit": 0}});
    let first_wins = merged(pair.clone(), &json!({"spec": {"successPolicy": {"rules": [{"succeededIndexes": "0"}]}}}));
    let main = json!({"name": "main", "image": "app", "resources": {"limits": {"memory": "1Gi"}}});
    let on_failure = json!({"spec": {"backoffLimit": 1, "template": {"spec": {"restartPolicy": "OnFailure", "containers": [main]}}}});
    let out_of_memory =
        json!({"outcome": "Failed", "reason": "OOMKilled", "exitCode": 137, "restarts": 1, "oomLimit": 1 << 30});
    let backs_off: Cause =
        |_, pods| _ = pods[0].set_status(&restarted("Running", &json!({"waiting": {"reason": "CrashLoopBackOff"}})));
    let runs_again: Cause =
        |_, pods| _ = pods[0].set_status(&restarted("Running", &json!({"running": {"startedAt": pod::stamp(-1)}})));
    let by_hand: Cause = |job, pods| {
        pods[0].delete_within(30);
        job.await_condition("FailureTarget");
    };
    vec![
        ("deadline", json!({"spec": {"activeDeadlineSeconds": 2}}), |_, _| {}, ending("Failed", "DeadlineExceeded")),
        ("oom-in-back-off", on_failure.clone(), backs_off, out_of_memory.clone()),
        ("oom-running-again", on_failure, runs_again, out_of_memory),
        ("suspended", json!({}), |job, _| job.suspend(), ending("Aborted", "Suspended")),
        (
            "queued",
            json!({"metadata": {"labels": {QUEUE: "gpus"}}}),
            |job, _| job.suspend(),
            ending("Preempted", "SuspendedByKueue"),
        ),
        ("deleted", json!({}), |job, _| job.delete("Background"), ending("Aborted", "RunAborted")),
        ("deleted-in-foreground", json!({}), |job, _| job.delete("Foreground"), ending("Aborted", "RunAborted")),
        ("sibling", pair, |_, pods| _ = pods[0].set_status(&exited_now(1)), ending("Aborted", "SiblingFailed")),
        ("first-wins", first_wins, |_, pods| _ = pods[0].set_status(&exited_now(0)), ending("Aborted", "RunEnded")),
        ("by-hand", json!({"spec": {"backoffLimit": 0}}), by_hand, ending("Aborted", "Deleted")),
    ]
}

/// Returns each case's stopped pod, and what its record should say.
fn run_cases(api: &Client, prefix: &str, finalizers: &[&str]) -> Vec<(Pod, Value)> {
    in_parallel(cases(), |(name, changes, cause, expected)| {
        let changes = merged(changes, &json!({"spec": {"template": {"metadata": {"finalizers": finalizers}}}}));
        let job = Job::create(api, &format!("{prefix}-{name}"), &changes);
        let mut pods = job.pods(if changes["spec"]["parallelism"] == 2 { 2 } else { 1 });
        for pod in &pods {
            pod.set_status(&pod::running());
        }
        cause(&job, &pods);
        let stopped = pods.pop().unwrap();
        stop_when_deleted(&stopped, || {
            let killed = exited_now(137);
            match name {
                "oom-in-back-off" => {
                    restarted("Failed", &restarted("", &Value::Null)["containerStatuses"][0]["lastState"])
                }
                "oom-running-again" => restarted("Failed", &killed["containerStatuses"][0]["state"]),
                _ => killed,
            }
        });
        (stopped, merged(expected, &json!({"engine": "generic", "run": job.name, "ownerUid": job.uid})))
    })
}

#[test]
fn a_pod_that_its_job_stops_gets_the_jobs_reason_whether_watched_or_found_after_a_cold_start() {
    let bed = installed(&values());
    let _controllers = bed.controllers("job,garbagecollector", &[]);
    let cold = run_cases(&bed.api, "cold", &[pod::FINALIZER]);
    let server = bed.serve();
    let watched = run_cases(&bed.api, "watched", &[]);

    cold.iter().chain(&watched).for_each(|(pod, _)| pod.await_gone());
    let records = bed.podledger("outcomes -n team -o json").json();
    for (pod, expected) in cold.iter().chain(&watched) {
        assert_fields(pod.record_in(items(&records)), expected);
    }
    let out_of_memory = watched.iter().find(|(_, expected)| expected["reason"] == "OOMKilled").unwrap();
    let explained = bed.podledger(&format!("explain {} -n team", out_of_memory.0.name)).success();
    assert!(explained.contains("rule DownAfterFailure") && explained.contains("at a limit of 1Gi"), "{explained}");
    assert_eq!(server.logged_errors(), [] as [Value; 0]);
}
