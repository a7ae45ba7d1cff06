//! Endings that a real kubelet, containerd, the Job controller and flytekit produce. The answers are model-labelled.

use std::{fs, slice};

use serde_json::{Value, json};
use testbed::{
    in_parallel, merged,
    pod::{self, Pod},
};

use super::{
    flytekit::{self, Task},
    node::{BUSYBOX, is_sealed, rerun_sealed, start_containerd, start_kubelet},
    stage::{Stage, await_pod, await_state, container, container_id, running, status_of},
};
use crate::jobs::{QUEUE, ending};

/// A container's first process ignores SIGTERM unless it asks for it.
const IGNORES_SIGTERM: &str = "sleep 999; true";
const EXITS_0_ON_SIGTERM: &str = "trap 'exit 0' TERM; sleep 999 & wait";
const EXITS_143_ON_SIGTERM: &str = "trap 'sleep 2; exit 143' TERM; sleep 999 & wait";
const MIB: u64 = 1 << 20;

#[test]
#[ignore = "needs root, cgroup v1, containerd and FLYTEKIT_VENV"]
fn every_real_ending_gets_its_true_cause() {
    if !is_sealed() {
        assert!(flytekit::venv().join("bin/pyflyte-fast-execute").exists());
        return rerun_sealed();
    }
    let mut stage = Stage::start();
    let on_a_healthy_node: [fn(&Stage); 12] = [
        flytekit_tasks,
        restarts,
        own_restart_policies,
        own_disk,
        own_exits,
        sidecars,
        helpers,
        rejections,
        never_started,
        marks_of_queues,
        failed_jobs,
        stopped_jobs,
    ];
    stage.play(|stage| _ = in_parallel(on_a_healthy_node, |scene| scene(stage)));
    // Each of these changes the whole node.
    stage.play(|stage| rebalance_taint(stage));
    stage.play(|stage| removal_taint(stage));
    stage.play(lost_containers);
    stage.play(memory_pressure);
    stage.assert_every_record_was_right();
}

fn alone(script: &str) -> Value {
    running(&[container("main", script)], &json!({}))
}

fn exit(outcome: &str, reason: &str, code: i32) -> Value {
    merged(ending(outcome, reason), &json!({"exitCode": code}))
}

/// After so many seconds it asks for twice its limit, and no more than that even if the limit should not hold.
fn hog(name: &str, seconds: u32) -> Value {
    let script = format!("sleep {seconds}; exec dd if=/dev/zero of=/dev/null bs=64M count=1");
    merged(container(name, &script), &json!({"resources": {"limits": {"memory": "32Mi"}}}))
}

/// A pod whose `main` runs `script` with the number of its earlier starts in `$starts`.
fn counting(script: &str, main: &Value, policy: &str) -> Value {
    let script = format!("starts=$(ls /starts | wc -l); touch /starts/$starts; sleep 1; {script}");
    let mount = json!({"volumeMounts": [{"name": "starts", "mountPath": "/starts"}]});
    let spec = json!({"restartPolicy": policy, "volumes": [{"name": "starts", "emptyDir": {}}]});
    running(&[merged(merged(container("main", &script), &mount), main)], &spec)
}

fn annotated(pod: Value, key: &str) -> Value {
    merged(pod, &json!({"metadata": {"annotations": {key: "main"}}}))
}

fn own_exits(stage: &Stage) {
    let gpus = json!({"nvidia.com/gpu": "2"});
    stage
        .node
        .bed
        .api
        .merge("/api/v1/nodes/sealed/status", &json!({"status": {"capacity": gpus, "allocatable": gpus}}))
        .ok();
    let out_of_memory = stage.create("oom-killed", &running(&[hog("main", 2)], &json!({})));
    let killed = stage.run("killed-on-healthy-node", &alone(IGNORES_SIGTERM));
    stage.signal(&killed, "main", "KILL");
    let resources = json!({"resources": {"requests": {"cpu": "250m", "memory": "16Mi"}, "limits": {"memory": "64Mi", "nvidia.com/gpu": 2}}});
    let sized = stage.create("sized", &running(&[merged(container("main", "sleep 1"), &resources)], &json!({})));

    stage.expect(&killed, merged(exit("Failed", "Error", 137), &json!({"container": "main", "restarts": 0})));
    stage.expect(&out_of_memory, merged(exit("Failed", "OOMKilled", 137), &json!({"oomLimit": 32 * MIB})));
    let asked = json!({"image": BUSYBOX, "cpu": 0.25, "gpu": 2, "memoryRequest": 16 * MIB, "memoryLimit": 64 * MIB});
    stage.expect(&sized, merged(exit("Succeeded", "Completed", 0), &asked));
}

fn own_disk(stage: &Stage) {
    let script = format!("dd if=/dev/zero of=/scratch/file bs=1M count=2; {EXITS_0_ON_SIGTERM}");
    let main =
        merged(container("main", &script), &json!({"volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}]}));
    let volumes = json!({"volumes": [{"name": "scratch", "emptyDir": {"sizeLimit": "1Mi"}}]});
    let pod = stage.create("evicted-for-own-disk-exits-0", &running(&[main], &volumes));
    await_pod(&pod, "looks like a success", |pod| pod["status"]["phase"] == "Succeeded");
    // A busy kubelet first reports the pod as Failed, with no exit.
    stage.expect(&pod, ending("Failed", "StorageLimit"));
}

fn sidecars(stage: &Stage) {
    let succeeded = || merged(exit("Succeeded", "Completed", 0), &json!({"container": "main"}));
    let start = |name, work, proxy| {
        let pod = stage.create(name, &running(&[container("istio-proxy", proxy), container("main", work)], &json!({})));
        await_state(&pod, "main", "terminated");
        pod
    };
    let stopped = start("sidecar-stopped", "sleep 1", EXITS_143_ON_SIGTERM);
    stage.signal(&stopped, "istio-proxy", "TERM");
    let deleted = start("sidecar-dies-with-deletion", "sleep 1", IGNORES_SIGTERM);
    deleted.delete_within(3);
    let failed = start("sidecar-lingers-after-failure", "sleep 1; exit 3", IGNORES_SIGTERM);
    // A sidecar may never end, so the record must not wait for it.
    failed.await_released();
    failed.delete_within(3);

    stage.expect(&stopped, succeeded());
    stage.expect(&deleted, succeeded());
    stage.expect(&failed, merged(exit("Failed", "Error", 3), &json!({"container": "main"})));
}

fn helpers(stage: &Stage) {
    let start = |name, helper| {
        let pod = running(&[helper, container("main", "sleep 1")], &json!({}));
        let pod = stage.create(name, &annotated(pod, "kubectl.kubernetes.io/default-container"));
        await_state(&pod, "main", "terminated");
        pod
    };
    let out_of_memory = start("helper-oom-killed", hog("helper", 6));
    let failed = start("helper-fails", container("helper", "sleep 6; exit 2"));
    let stopped = start("helper-stopped", container("helper", EXITS_143_ON_SIGTERM));
    stage.signal(&stopped, "helper", "TERM");
    let deleted = start("helper-dies-with-deletion", container("helper", IGNORES_SIGTERM));
    deleted.delete_within(3);

    stage.expect(
        &out_of_memory,
        merged(exit("Failed", "OOMKilled", 137), &json!({"container": "helper", "oomLimit": 32 * MIB})),
    );
    stage.expect(&failed, merged(exit("Failed", "Error", 2), &json!({"container": "helper"})));
    for pod in [stopped, deleted] {
        stage.expect(&pod, merged(exit("Succeeded", "Completed", 0), &json!({"container": "main"})));
    }
}

fn restarts(stage: &Stage) {
    let cases = [
        ("deleted-between-restarts", "exit 3", "terminated", 1, exit("Failed", "Error", 3)),
        ("deleted-in-back-off", "exit 3", "waiting", 1, exit("Failed", "Error", 3)),
        (
            "deleted-while-running-again",
            "[ $starts = 0 ] && exit 3; sleep 999; true",
            "running",
            1,
            exit("Aborted", "Deleted", 137),
        ),
    ];
    in_parallel(cases, |(name, script, state, restarts, expected)| {
        let pod = stage.create(name, &counting(script, &json!({}), "OnFailure"));
        await_pod(&pod, &format!("is {state} after a restart"), |object| {
            let main = status_of(object, "main");
            if state == "waiting" && main["state"]["terminated"].is_object() {
                // The kubelet reports a back-off only at its next look at the pod, which any change brings about.
                pod.edit(&json!({"annotations": {"example.com/look": pod::stamp(0)}}));
            }
            // A container reads `terminated` for only a second or so, which a busy machine can miss.
            let is_past_it = state == "terminated" && main["state"]["waiting"].is_object();
            main["restartCount"] == restarts && (main["state"][state].is_object() || is_past_it)
        });
        stage.expect(pod.delete_within(3), merged(expected, &json!({"restarts": restarts})));
    });
}

fn own_restart_policies(stage: &Stage) {
    let rule = json!({"action": "Restart", "exitCodes": {"operator": "In", "values": [42]}});
    let cases = [
        (
            "container-restarts-on-failure",
            "[ $starts = 2 ]",
            json!({"restartPolicy": "OnFailure"}),
            "Never",
            exit("Succeeded", "Completed", 0),
            2,
        ),
        (
            "container-restarts-by-rule",
            "[ $starts = 2 ] && exit 3; exit 42",
            json!({"restartPolicy": "Never", "restartPolicyRules": [rule]}),
            "Never",
            exit("Failed", "Error", 3),
            2,
        ),
        (
            "container-never-restarts",
            "exit 3",
            json!({"restartPolicy": "Never"}),
            "OnFailure",
            exit("Failed", "Error", 3),
            0,
        ),
    ];
    in_parallel(cases, |(name, script, own, policy, expected, restarts)| {
        // The primary container's exit counts at once, unless it is to be restarted.
        let pod = stage.create(name, &annotated(counting(script, &own, policy), "primary_container_name"));
        stage.expect(&pod, merged(expected, &json!({"restarts": restarts})));
    });
}

fn rejections(stage: &Stage) {
    let huge = merged(container("main", "true"), &json!({"resources": {"requests": {"cpu": "9999"}}}));
    let sysctls = json!([{"name": "net.core.somaxconn", "value": "1024"}]);
    let profile = json!({"type": "Localhost", "localhostProfile": "absent"});
    let mut cases = vec![
        ("rejected-for-sysctl", json!({"securityContext": {"sysctls": sysctls}}), "Failed", "SysctlForbidden"),
        ("rejected-for-os", json!({"os": {"name": "windows"}}), "Failed", "PodOSNotSupported"),
        ("rejected-for-cpu", json!({"containers": [huge]}), "Preempted", "OutOfcpu"),
        ("rejected-for-affinity", json!({"nodeSelector": {"pool": "other"}}), "Preempted", "NodeAffinity"),
    ];
    // Only a machine without AppArmor rejects a profile.
    if !fs::exists("/sys/kernel/security/apparmor").unwrap() {
        cases.push((
            "rejected-for-apparmor",
            json!({"securityContext": {"appArmorProfile": profile}}),
            "Failed",
            "AppArmor",
        ));
    }
    for (name, spec, outcome, reason) in cases {
        let pod = stage.create(name, &running(&[container("main", "true")], &spec));
        stage.expect(&pod, json!({"outcome": outcome, "reason": reason, "exitCode": null}));
    }
}

/// This node has no cluster DNS, so a pod that asks for it also gets a Warning that explains nothing.
fn never_started(stage: &Stage) {
    let class = json!({"metadata": {"name": "absent"}, "handler": "absent"});
    stage.node.bed.api.post("/apis/node.k8s.io/v1/runtimeclasses", &class).ok();
    let main =
        merged(container("main", "true"), &json!({"volumeMounts": [{"name": "settings", "mountPath": "/settings"}]}));
    let volumes = json!({"containers": [main], "volumes": [{"name": "settings", "configMap": {"name": "absent"}}]});
    for (name, spec, reason) in [
        ("volume-never-mounts", volumes, "FailedMount"),
        (
            "sandbox-never-starts",
            json!({"runtimeClassName": "absent", "dnsPolicy": "ClusterFirst"}),
            "FailedCreatePodSandBox",
        ),
    ] {
        let pod = stage.create(name, &running(&[container("main", "true")], &spec));
        let message = &stage.await_warning(&pod, reason)["message"];
        stage.expect(
            pod.delete_within(3),
            json!({"outcome": "Aborted", "reason": reason, "message": message, "exitCode": null}),
        );
    }
}

/// The test writes the marks as Volcano and Kueue do, and the real kubelet does with them what it will.
fn marks_of_queues(stage: &Stage) {
    let mark_and_delete = |name, kind: &str, status: &str, reason: &str| {
        let pod = stage.run(name, &alone(EXITS_0_ON_SIGTERM));
        let condition = json!({"type": kind, "status": status, "reason": reason, "lastTransitionTime": pod::stamp(0)});
        stage
            .node
            .bed
            .api
            .strategic(&format!("{}/status", pod.path), &json!({"status": {"conditions": [condition]}}))
            .ok();
        pod.delete_within(3).clone()
    };
    let evicted = mark_and_delete("marked-by-volcano", "Ready", "False", "Evict");
    stage.expect_or_cold(&evicted, exit("Preempted", "Evict", 0), &["Aborted", "Succeeded"]);
    let withdrawn = mark_and_delete("marked-by-kueue", "TerminationTarget", "True", "WorkloadDeleted");
    stage.expect(&withdrawn, exit("Aborted", "WorkloadDeleted", 0));
}

fn failed_jobs(stage: &Stage) {
    let pair = |more: Value| json!({"spec": merged(json!({"completionMode": "Indexed", "completions": 2, "parallelism": 2, "backoffLimit": 0}), &more)});
    let late = stage.job("job-deadline", &json!({"spec": {"activeDeadlineSeconds": 25}}), &alone(IGNORES_SIGTERM));
    let on_failure = running(&[hog("main", 8)], &json!({"restartPolicy": "OnFailure"}));
    let hungry = stage.job("job-oom-until-backoff-limit", &json!({"spec": {"backoffLimit": 1}}), &on_failure);
    let success_policy = json!({"successPolicy": {"rules": [{"succeededIndexes": "0"}]}});
    for (name, spec, script, reason) in [
        ("job-sibling-fails", json!({}), IGNORES_SIGTERM, "SiblingFailed"),
        ("job-success-policy", success_policy, "trap 'exit 0' USR1; sleep 999 & wait", "RunEnded"),
    ] {
        let pods = stage.job(name, &pair(spec), &alone(script)).pods(2);
        for pod in &pods {
            await_state(pod, "main", "running");
        }
        stage.signal(&pods[0], "main", if reason == "RunEnded" { "USR1" } else { "KILL" });
        stage.expect(&pods[1], merged(exit("Aborted", reason, 137), &json!({"index": 1})));
    }
    stage.expect(&late.pod(), ending("Failed", "DeadlineExceeded"));
    stage
        .expect(&hungry.pod(), merged(exit("Failed", "OOMKilled", 137), &json!({"restarts": 1, "oomLimit": 32 * MIB})));
}

fn stopped_jobs(stage: &Stage) {
    type Stop = fn(&crate::jobs::Job, &Pod);
    let cases: [(_, _, Stop, _, _); 5] = [
        ("job-suspended", json!({}), |job, _| job.suspend(), "Aborted", "Suspended"),
        (
            "job-suspended-by-kueue",
            json!({"metadata": {"labels": {QUEUE: "gpus"}}}),
            |job, _| job.suspend(),
            "Preempted",
            "SuspendedByKueue",
        ),
        ("job-deleted", json!({}), |job, _| job.delete("Background"), "Aborted", "RunAborted"),
        ("job-deleted-in-foreground", json!({}), |job, _| job.delete("Foreground"), "Aborted", "RunAborted"),
        (
            "job-loses-its-only-pod",
            json!({"spec": {"backoffLimit": 0}}),
            |_, pod| _ = pod.delete_within(3),
            "Aborted",
            "Deleted",
        ),
    ];
    in_parallel(cases, |(name, job, stop, outcome, reason)| {
        let job = stage.job(name, &job, &alone(IGNORES_SIGTERM));
        let pod = job.pod();
        await_state(&pod, "main", "running");
        stop(&job, &pod);
        stage.expect(&pod, exit(outcome, reason, 137));
    });
}

/// flytekit tells of an exception only in a file, so without Flyte's word the pod has succeeded.
fn flytekit_tasks(stage: &Stage) {
    let raises = Task::create(stage, "flytekit-raises", "raises");
    stage.expect(&raises.pod, exit("Succeeded", "Completed", 0));
    assert!(raises.output("error.pb").unwrap().contains("no such shard"));
    assert_eq!(raises.output("outputs.pb"), None);

    let [deleted, killed] = ["flytekit-deleted", "flytekit-killed"].map(|name| Task::waiting(stage, name));
    deleted.pod.delete_within(20);
    killed.kill(stage);
    for (task, expected) in [(deleted, exit("Aborted", "Deleted", 241)), (killed, exit("Failed", "Error", 247))] {
        stage.expect(&task.pod, expected);
        assert_eq!([task.output("error.pb"), task.output("outputs.pb")], [None, None]);
    }
}

fn rebalance_taint(stage: &Stage) {
    let [deleted, killed] = ["deleted-after-rebalance-taint", "killed-after-rebalance-taint"]
        .map(|name| stage.run(name, &alone(IGNORES_SIGTERM)));
    pod::taint_node(&stage.node.bed.api, "sealed", "aws-node-termination-handler/rebalance-recommendation");
    stage.signal(&killed, "main", "KILL");
    stage.expect(&killed, exit("Failed", "Error", 137));
    stage.expect(deleted.delete_within(3), exit("Aborted", "Deleted", 137));
}

fn removal_taint(stage: &Stage) {
    let tasks = in_parallel(["flytekit-stopped-on-leaving-node", "flytekit-killed-on-leaving-node"], |name| {
        Task::waiting(stage, name)
    });
    let [earlier, killed, drained] =
        ["deleted-before-removal-taint", "killed-on-leaving-node", "deleted-on-leaving-node"]
            .map(|name| stage.run(name, &alone(IGNORES_SIGTERM)));
    let failing = stage.run("fails-on-leaving-node", &alone("trap 'exit 3' USR1; sleep 999 & wait"));

    // The taint comes well after the deletion, and well before the end of its grace period.
    let asked = pod::stamp(2);
    earlier.delete_within(10);
    testbed::wait_until("the deletion is in the past", || pod::stamp(0) > asked);
    pod::taint_node(&stage.node.bed.api, "sealed", "karpenter.sh/disrupted");
    stage.expect_or_cold(&earlier, exit("Aborted", "Deleted", 137), &["Preempted"]);

    stage.signal(&killed, "main", "KILL");
    stage.signal(&failing, "main", "USR1");
    stage.signal(&tasks[0].pod, "main", "TERM");
    tasks[1].kill(stage);
    drained.delete_within(3);
    for (pod, code) in [(&killed, 137), (&drained, 137), (&tasks[0].pod, 241), (&tasks[1].pod, 247)] {
        stage.expect(pod, exit("Preempted", "NodeRemoval", code));
    }
    stage.expect(&failing, exit("Failed", "Error", 3));
}

/// As at a reboot, the containers end while neither the kubelet nor containerd runs. One is also lost from
/// containerd's store, as when a machine returns with a new disk.
fn lost_containers(stage: &mut Stage) {
    let [unseen, forgotten] =
        ["exit-unseen", "container-forgotten"].map(|name| stage.run(name, &alone(IGNORES_SIGTERM)));
    let processes = [&unseen, &forgotten].map(|pod| stage.process_of(pod, "main"));
    stage.node.kubelet.kill();
    stage.node.containerd.kill();
    for process in processes {
        let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
        let shim = status.lines().find_map(|line| line.strip_prefix("PPid:")).unwrap().trim();
        stage.signal_process(shim, "KILL");
        stage.signal_process(&process, "KILL");
    }
    stage.node.containerd = start_containerd(&stage.node.bed);
    stage.ctr(&["containers", "delete", &container_id(&forgotten, "main")]);
    // containerd reads its store only when it starts.
    stage.node.containerd.kill();
    stage.node.containerd = start_containerd(&stage.node.bed);
    stage.node.kubelet = start_kubelet(&stage.node.bed, &json!({}));
    stage.expect(&unseen, exit("Preempted", "ContainerLost", 255));
    stage.expect(&forgotten, ending("Preempted", "ContainerLost"));
}

/// The kubelet is told to want more free memory than any machine has, so nothing has to be filled.
fn memory_pressure(stage: &mut Stage) {
    // A kubelet that starts under pressure rejects the pods that ask for nothing, where it should evict them.
    let main = merged(container("main", EXITS_0_ON_SIGTERM), &json!({"resources": {"requests": {"memory": "1Mi"}}}));
    let slow = container("istio-proxy", EXITS_143_ON_SIGTERM);
    let quick = container("istio-proxy", "trap 'exit 143' TERM; sleep 999 & wait");
    let native = json!({"initContainers": [merged(quick.clone(), &json!({"restartPolicy": "Always"}))]});
    let pods = [
        stage.run("pressure-native-sidecar", &running(slice::from_ref(&main), &native)),
        stage.run("pressure-quick-sidecar", &running(&[quick, main.clone()], &json!({}))),
        stage.run("pressure-slow-sidecar", &annotated(running(&[slow, main], &json!({})), "primary_container_name")),
    ];
    let pressure = json!({"evictionSoft": {"memory.available": "1Pi"}, "evictionSoftGracePeriod": {"memory.available": "1s"}, "evictionMaxPodGracePeriod": 10});
    stage.node.kubelet.kill();
    stage.node.kubelet = start_kubelet(&stage.node.bed, &pressure);
    // The work exits 0, but the kubelet loses that exit if it removes the container while the sidecar still runs.
    for pod in &pods {
        stage.expect(pod, ending("Preempted", "Evicted"));
    }
}
