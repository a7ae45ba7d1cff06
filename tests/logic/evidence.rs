//! Endings that take several containers, restarts, the node's history, Events or a Job to tell.

use jiff::Timestamp;
use podledger::{
    lifecycle::Tracked,
    pod::{
        node::{NodeView, Removal},
        warning::Warning,
    },
};
use serde_json::{Value, json};
use testbed::{merged, pod::stamp};

use crate::{UID, first_seen, parsed, settings};

/// One pod of the Job `j`, seen through each change.
struct Life {
    object: Value,
    pod: Option<Tracked>,
    version: u64,
}

fn life(containers: &[&str]) -> Life {
    let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": UID, "controller": true});
    let metadata = json!({"namespace": "team", "name": "p", "uid": UID, "labels": {"podledger.io/track": "true"}, "ownerReferences": [owner]});
    let containers: Vec<_> = containers.iter().map(|name| json!({"name": name})).collect();
    let spec = json!({"nodeName": "n", "restartPolicy": "Never", "containers": containers});
    Life { object: json!({"metadata": metadata, "spec": spec}), pod: None, version: 0 }
}

fn runs() -> Value {
    json!({"state": {"running": {"startedAt": stamp(-999)}}})
}

fn waits(reason: &str) -> Value {
    json!({"state": {"waiting": {"reason": reason}}})
}

fn exit(code: i32, reason: &str, seconds_ago: i64) -> Value {
    json!({"state": {"terminated": {"exitCode": code, "reason": reason, "startedAt": stamp(-999), "finishedAt": stamp(-seconds_ago)}}})
}

fn unseen() -> Value {
    json!({"state": {"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown"}}})
}

fn after(earlier: &Value, now: Value) -> Value {
    merged(now, &json!({"lastState": earlier["state"], "restartCount": 2}))
}

impl Life {
    /// A change that no janitor sees until the next one.
    fn with(mut self, change: &Value) -> Self {
        self.object = merged(self.object, change);
        self
    }

    fn see(mut self, change: &Value) -> Self {
        self.version += 10;
        self = self.with(change);
        self.object["metadata"]["resourceVersion"] = self.version.to_string().into();
        match &mut self.pod {
            Some(pod) => pod.update(&parsed(&self.object), settings()),
            None => self.pod = Some(first_seen(&self.object)),
        }
        self
    }

    fn is(self, phase: &str, states: &[Value]) -> Self {
        let specs = self.object["spec"]["containers"].as_array().unwrap();
        let named = |(state, spec): (&Value, &Value)| merged(state.clone(), &json!({"name": spec["name"]}));
        let statuses: Vec<_> = states.iter().zip(specs).map(named).collect();
        self.see(&json!({"status": {"phase": phase, "containerStatuses": statuses}}))
    }

    fn running(self) -> Self {
        self.is("Running", &[runs(), runs(), runs()])
    }

    /// Twenty seconds ago.
    fn deleted(self) -> Self {
        self.see(&json!({"metadata": {"deletionTimestamp": stamp(10), "deletionGracePeriodSeconds": 30}}))
    }

    fn killed(self) -> Self {
        self.is("Failed", &[exit(137, "Error", 1)])
    }

    fn policy(self, policy: &str) -> Self {
        self.with(&json!({"spec": {"restartPolicy": policy}}))
    }

    fn led_by(self, name: &str) -> Self {
        self.with(&json!({"metadata": {"annotations": {"kubectl.kubernetes.io/default-container": name}}}))
    }

    fn marked(self, kind: &str, reason: &str, seconds_ago: i64) -> Self {
        let status = if kind == "Ready" { "False" } else { "True" };
        let condition =
            json!({"type": kind, "status": status, "reason": reason, "lastTransitionTime": stamp(-seconds_ago)});
        self.with(&json!({"status": {"conditions": [condition]}}))
    }

    fn unmarked(self) -> Self {
        self.see(&json!({"status": {"conditions": null}}))
    }

    /// The janitor restarts, and finds the pod as it is now.
    fn cold(self) -> Self {
        Self { pod: None, ..self }.see(&json!({}))
    }

    /// The node was tainted at this version. The pod's are 10, 20 and so on.
    fn tainted(mut self, taint: &Value, version: u64) -> Self {
        let mut node = NodeView::of(&serde_json::from_str(&json!({"spec": {"taints": [taint]}}).to_string()).unwrap());
        node.removal = node.removal.map(|removal| Removal { version, ..removal });
        self.pod.as_mut().unwrap().see_node(node.state, Some(&node));
        self
    }

    fn warned(mut self, reason: &str, message: &str, seconds_ago: i64) -> Self {
        let event = json!({"metadata": {"namespace": "team"}, "involvedObject": {"uid": UID}, "reason": reason, "message": message, "lastTimestamp": stamp(-seconds_ago)});
        if let Some((_, warning)) = Warning::of(&serde_json::from_str(&event.to_string()).unwrap()) {
            self.pod.as_mut().unwrap().see_warning(warning);
        }
        self
    }

    fn job(mut self, job: &Value) -> Self {
        let text = merged(json!({"metadata": {"name": "j"}, "spec": {"parallelism": 2}}), job).to_string();
        let pod = self.pod.as_mut().unwrap();
        (pod.identity.engine.owner.unwrap().read)(&serde_json::from_str(&text).unwrap(), &mut |judge| {
            let word = judge(&mut pod.identity);
            pod.hear(word, Timestamp::now());
        });
        self
    }

    fn failed_job(self, reason: &str, seconds_ago: i64) -> Self {
        let condition = json!({"type": "FailureTarget", "status": "True", "reason": reason, "lastTransitionTime": stamp(-seconds_ago)});
        self.job(&json!({"status": {"conditions": [condition]}}))
    }

    fn record(&self) -> Option<podledger::ledger::Record> {
        let (pod, now) = (self.pod.as_ref().unwrap(), Timestamp::now());
        Some(pod.record(&pod.ending_so_far(now)?, true, now))
    }
}

#[track_caller]
fn check(cases: Vec<(Life, &str)>) {
    for (number, (life, expected)) in cases.into_iter().enumerate() {
        let found =
            life.record().map_or("none".into(), |it| format!("{} {} {:?}", it.outcome, it.reason, it.exit_code));
        assert_eq!(found.replace("Some(", "").replace(')', ""), expected, "case {number}: {}", life.object);
    }
}

#[test]
fn work_that_has_ended_keeps_its_result_whatever_becomes_of_its_sidecars() {
    let done = || exit(0, "Completed", 30);
    let meshed = || life(&["app", "linkerd-proxy"]).running().is("Running", &[done(), runs()]);
    let helped = || life(&["app", "saver"]).led_by("app").running().is("Running", &[done(), runs()]);
    let shut_down = |seconds_ago| {
        let pod = life(&["app", "istio-proxy"]).marked("DisruptionTarget", "TerminationByKubelet", 0);
        pod.is("Failed", &[exit(0, "Completed", seconds_ago), exit(143, "Error", 1)])
    };
    check(vec![
        (meshed(), "Succeeded Completed 0"),
        (meshed().is("Failed", &[done(), exit(137, "OOMKilled", 1)]).cold(), "Succeeded Completed 0"),
        (life(&["a", "b"]).is("Running", &[done(), runs()]), "none"),
        (life(&["vault-agent"]).is("Failed", &[exit(1, "Error", 1)]), "Failed Error 1"),
        (helped(), "none"),
        (helped().deleted(), "Succeeded Completed 0"),
        (helped().is("Failed", &[done(), exit(143, "Error", 1)]), "Succeeded Completed 0"),
        (helped().is("Failed", &[done(), exit(64, "Error", 1)]), "Failed Error 64"),
        (
            life(&["a", "b"])
                .is("Running", &[exit(2, "Error", 30), runs()])
                .deleted()
                .is("Failed", &[exit(2, "Error", 30), exit(137, "Error", 1)]),
            "Failed Error 2",
        ),
        (shut_down(20), "Preempted TerminationByKubelet 0"),
        (shut_down(600), "Succeeded Completed 0"),
    ]);
}

#[test]
fn restarts_count() {
    let oom = exit(137, "OOMKilled", 40);
    let looping =
        || life(&["app"]).policy("OnFailure").running().is("Running", &[after(&oom, waits("CrashLoopBackOff"))]);
    let restarted = || looping().is("Running", &[after(&oom, runs())]);
    let ruled = |code| {
        let rule = json!({"action": "Restart", "exitCodes": {"operator": "In", "values": [42]}});
        let app = json!({"name": "app", "restartPolicy": "Never", "restartPolicyRules": [rule]});
        let pod =
            life(&["app"]).policy("Always").with(&json!({"spec": {"containers": [app, {"name": "istio-proxy"}]}}));
        pod.is("Running", &[exit(code, "Error", 30), runs()])
    };
    check(vec![
        (looping(), "none"),
        (looping().deleted().is("Failed", &[unseen()]), "Failed OOMKilled 137"),
        (looping().deleted().is("Failed", &[after(&oom, unseen())]).cold(), "Failed OOMKilled 137"),
        (restarted().deleted().killed(), "Aborted Deleted 137"),
        (restarted().deleted().killed().failed_job("BackoffLimitExceeded", 20), "Failed OOMKilled 137"),
        (ruled(42), "none"),
        (ruled(1), "Failed Error 1"),
    ]);
    assert_eq!(looping().deleted().is("Failed", &[unseen()]).record().unwrap().restarts, Some(2));
}

#[test]
fn a_node_counts_only_if_it_was_being_removed_first() {
    let (karpenter, advice) = (
        json!({"key": "karpenter.sh/disrupted"}),
        json!({"key": "aws-node-termination-handler/rebalance-recommendation"}),
    );
    let autoscaler = |seconds_ago: i64| json!({"key": "ToBeDeletedByClusterAutoscaler", "value": (Timestamp::now().as_second() - seconds_ago).to_string()});
    let (running, aborted) = (|| life(&["app"]).running(), || life(&["app"]).running().deleted().killed());
    check(vec![
        (aborted().tainted(&karpenter, 15), "Preempted NodeRemoval 137"),
        (aborted().tainted(&karpenter, 25), "Aborted Deleted 137"),
        (aborted().tainted(&advice, 15), "Aborted Deleted 137"),
        (aborted().cold().tainted(&autoscaler(60), 0), "Preempted NodeRemoval 137"),
        (aborted().cold().tainted(&autoscaler(5), 0), "Aborted Deleted 137"),
        (running().is("Failed", &[exit(247, "Error", 1)]).tainted(&karpenter, 15), "Preempted NodeRemoval 247"),
        (running().killed().tainted(&karpenter, 25), "Failed Error 137"),
        (running().is("Failed", &[exit(137, "OOMKilled", 1)]).tainted(&karpenter, 15), "Failed OOMKilled 137"),
        (running().is("Failed", &[exit(1, "Error", 1)]).tainted(&karpenter, 15), "Failed Error 1"),
    ]);
}

#[test]
fn an_exit_that_nobody_saw_is_the_clusters_doing_unless_there_is_a_better_reason() {
    let (running, pending) =
        (|| life(&["app"]).running(), || life(&["app"]).is("Pending", &[waits("ContainerCreating")]));
    let timed_out = json!({"status": {"reason": "DeadlineExceeded"}});
    check(vec![
        (running().is("Failed", &[unseen()]), "Preempted ContainerLost 137"),
        (running().is("Failed", &[unseen()]).cold(), "Preempted ContainerLost 137"),
        (running().is("Failed", &[after(&unseen(), waits("ContainerCreating"))]), "Preempted ContainerLost 137"),
        (running().is("Failed", &[exit(-137, "NotFound", 30)]).deleted().cold(), "Preempted ContainerLost -137"),
        (running().with(&timed_out).is("Failed", &[unseen()]), "Failed DeadlineExceeded 137"),
        (running().deleted().is("Failed", &[unseen()]), "Aborted Deleted 137"),
        (pending().deleted().is("Failed", &[unseen()]), "Aborted Deleted None"),
    ]);
}

#[test]
fn marks_mean_what_their_makers_mean_and_only_before_the_deletion() {
    let by_kueue = |reason| life(&["app"]).running().marked("TerminationTarget", reason, 20).deleted().killed();
    let by_volcano =
        |seconds_ago| life(&["app"]).marked("Ready", "Evict", seconds_ago).running().unmarked().deleted().killed();
    check(vec![
        (by_kueue("WorkloadEvictedDueToPreempted"), "Preempted WorkloadEvictedDueToPreempted 137"),
        (by_kueue("WorkloadEvictedDueToDeactivated"), "Aborted WorkloadEvictedDueToDeactivated 137"),
        (by_kueue("WorkloadEvictedDueToDeactivatedDueToMaximumExecutionTimeExceeded"), "Failed DeadlineExceeded 137"),
        (by_volcano(20), "Preempted Evict 137"),
        (by_volcano(300), "Aborted Deleted 137"),
        (
            life(&["app"]).running().deleted().marked("DisruptionTarget", "DeletionByTaintManager", 5).killed(),
            "Aborted Deleted 137",
        ),
    ]);
}

#[test]
fn an_event_counts_only_for_work_that_it_stopped_or_that_never_started() {
    const FULL: &str = "Usage of EmptyDir volume \"d\" exceeds the limit \"1Mi\". ";
    let succeeded = || life(&["app"]).running().is("Succeeded", &[exit(0, "Completed", 5)]);
    let lingering = || life(&["app", "istio-proxy"]).is("Running", &[exit(0, "Completed", 30), runs()]);
    let never_started =
        || life(&["app"]).is("Pending", &[waits("ContainerCreating")]).deleted().is("Failed", &[unseen()]);
    check(vec![
        (succeeded().warned("Evicted", FULL, 6), "Failed StorageLimit 0"),
        (succeeded().warned("Evicted", "The node was low on resource: memory.", 6), "Preempted Evicted 0"),
        (lingering().warned("Evicted", FULL, 6), "Succeeded Completed 0"),
        (
            never_started().warned("FailedMount", "", 60).warned("FailedCreatePodSandBox", "", 30),
            "Aborted FailedCreatePodSandBox None",
        ),
        (never_started().warned("MissingClusterDNS", "", 30), "Aborted Deleted None"),
        (
            life(&["app"]).is("Pending", &[]).warned("FailedMount", "", 60).running().deleted().killed(),
            "Aborted Deleted 137",
        ),
    ]);
    let twice = never_started().warned("FailedMount", "no secret", 60).warned("FailedMount", "x not registered", 20);
    assert_eq!(twice.record().unwrap().message.unwrap(), "no secret");
}

#[test]
fn a_job_explains_only_the_deletions_that_it_made() {
    let stopped = || life(&["app"]).running().deleted().killed();
    let found_after_clean_stop = || {
        let removed = json!({"metadata": {"deletionTimestamp": stamp(-1), "deletionGracePeriodSeconds": 0}});
        life(&["app"]).with(&removed).is("Succeeded", &[exit(0, "Completed", 2)])
    };
    let expiring = |seconds| json!({"spec": {"activeDeadlineSeconds": seconds}, "status": {"startTime": stamp(-100)}});
    let suspended = |labels| json!({"metadata": {"labels": labels}, "spec": {"suspend": true}});
    check(vec![
        (stopped().failed_job("DeadlineExceeded", 19), "Failed DeadlineExceeded 137"),
        (stopped().job(&expiring(70)), "Failed DeadlineExceeded 137"),
        (found_after_clean_stop().job(&expiring(70)), "Failed DeadlineExceeded 0"),
        (found_after_clean_stop().job(&expiring(99)), "Succeeded Completed 0"),
        (stopped().job(&expiring(90)), "Aborted Deleted 137"),
        (stopped().failed_job("BackoffLimitExceeded", 21), "Aborted SiblingFailed 137"),
        (stopped().failed_job("BackoffLimitExceeded", 18), "Aborted Deleted 137"),
        (stopped().job(&suspended(json!({}))).job(&json!({})), "Aborted Suspended 137"),
        (life(&["app"]).running().job(&suspended(json!({}))).job(&json!({})).deleted().killed(), "Aborted Deleted 137"),
        (stopped().job(&suspended(json!({"kueue.x-k8s.io/queue-name": "q"}))), "Preempted SuspendedByKueue 137"),
        (stopped().job(&json!({"metadata": {"deletionTimestamp": stamp(-20)}})), "Aborted RunAborted 137"),
        (stopped().job(&json!({"metadata": {"deletionTimestamp": stamp(-2)}})), "Aborted Deleted 137"),
    ]);
}

#[test]
fn a_record_sums_what_the_work_asked_for_and_names_the_limit_that_was_hit() {
    let sized = |name, memory| {
        let (requests, limits) =
            (json!({"cpu": "750m", "memory": "1Gi"}), json!({"memory": memory, "nvidia.com/gpu": "1"}));
        json!({"name": name, "image": name, "resources": {"requests": requests, "limits": limits}})
    };
    let containers =
        json!({"spec": {"containers": [sized("a", "2Gi"), sized("b", "3Gi"), sized("istio-proxy", "9Gi")]}});
    let pod = life(&[]).with(&containers).is("Failed", &[exit(0, "Completed", 1), exit(137, "OOMKilled", 2), runs()]);
    let record = serde_json::to_value(pod.record()).unwrap();
    let fields = ["container", "image", "cpu", "gpu", "memoryRequest", "memoryLimit", "oomLimit", "ownerUid", "rule"];
    let expected = json!(["b", "b", 1.5, 2, 2_u64 << 30, 5_u64 << 30, 3_u64 << 30, UID, "OwnResult"]);
    assert_eq!(json!(fields.map(|field| &record[field])), expected);
}
