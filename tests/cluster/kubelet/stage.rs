//! Real containers on the sealed node, and the records that they should get.

use std::{env, fs, path::Path, sync::Mutex, time::Duration};

use serde_json::{Value, json};
use testbed::{
    Server, items, merged, output,
    pod::{self, Pod},
    text, values, wait_for,
};

use super::{
    capture::Capture,
    node::{BUSYBOX, INSTANCE_TYPE, Node, ZONE},
};
use crate::{TEAM, jobs::Job};

/// A kubelet that starts dozens of pods at once is slow.
const PATIENCE: Duration = Duration::from_mins(3);
/// Keeps each pod to the end of its life, whenever podledger lets it go.
const KEEP: &str = "example.com/keep";

/// What one pod's record should say.
struct Expectation {
    pod: Pod,
    fields: Value,
    cold_outcomes: Vec<&'static str>,
}

pub struct Stage {
    expectations: Mutex<Vec<Expectation>>,
    wrong: Vec<String>,
    capture: Capture,
    server: Server,
    pub node: Node,
}

pub fn container(name: &str, script: &str) -> Value {
    json!({"name": name, "image": BUSYBOX, "command": ["/busybox", "sh", "-c", script]})
}

/// A change to a pod that gives it these containers, and then these fields of its spec.
pub fn running(containers: &[Value], spec: &Value) -> Value {
    json!({"spec": merged(json!({"containers": containers}), spec)})
}

pub fn status_of(pod: &Value, container: &str) -> Value {
    items(&pod["status"]["containerStatuses"]).iter().find(|it| it["name"] == container).cloned().unwrap_or_default()
}

#[track_caller]
pub fn await_pod(pod: &Pod, what: &str, holds: impl Fn(&Value) -> bool) {
    wait_for(&format!("{} {what}", pod.name), PATIENCE, || holds(&pod.get()).then_some(()));
}

/// `state` is `running`, `terminated` or `waiting`.
#[track_caller]
pub fn await_state(pod: &Pod, container: &str, state: &str) {
    await_pod(pod, &format!("has {container} {state}"), |pod| status_of(pod, container)["state"][state].is_object());
}

pub fn container_id(pod: &Pod, container: &str) -> String {
    text(&status_of(&pod.get(), container)["containerID"]).trim_start_matches("containerd://").into()
}

fn template(changes: &Value) -> Value {
    let spec = json!({"nodeName": "sealed", "restartPolicy": "Never", "terminationGracePeriodSeconds": 3, "automountServiceAccountToken": false, "dnsPolicy": "Default"});
    merged(json!({"metadata": {"labels": {"podledger.io/track": "true"}, "finalizers": [KEEP]}, "spec": spec}), changes)
}

impl Stage {
    /// The binary runs beside the kubelet as a plain process, so the chart's own pods are not wanted.
    pub fn start() -> Self {
        let node = Node::start();
        let (bed, api) = (&node.bed, &node.bed.api);
        api.namespace(TEAM);
        bed.install(&values());
        api.merge("/apis/apps/v1/namespaces/podledger/deployments/podledger", &json!({"spec": {"replicas": 0}})).ok();
        for namespace in ["default", TEAM] {
            let account = format!("/api/v1/namespaces/{namespace}/serviceaccounts/default");
            wait_for("pods have an account", PATIENCE, || api.get(&account).is_ok().then_some(()));
        }
        wait_for("the node has no taint", PATIENCE, || {
            api.get("/api/v1/nodes/sealed").ok()["spec"]["taints"].is_null().then_some(())
        });
        Self {
            expectations: Mutex::default(),
            wrong: Vec::new(),
            capture: Capture::start(api),
            server: bed.serve(),
            node,
        }
    }

    pub fn create(&self, name: &str, changes: &Value) -> Pod {
        let metadata = json!({"metadata": {"name": name, "labels": {"podledger.io/run": "real"}}});
        Pod::create(&self.node.bed.api, TEAM, &merged(template(changes), &metadata))
    }

    /// Returns once its container `main` runs.
    #[track_caller]
    pub fn run(&self, name: &str, changes: &Value) -> Pod {
        let pod = self.create(name, changes);
        await_state(&pod, "main", "running");
        pod
    }

    pub fn job(&self, name: &str, job: &Value, pod: &Value) -> Job {
        Job::create(&self.node.bed.api, name, &merged(job.clone(), &json!({"spec": {"template": template(pod)}})))
    }

    pub fn ctr(&self, arguments: &[&str]) -> String {
        output(self.node.bed.sandbox.command("ctr").args(["--namespace", "k8s.io"]).args(arguments)).success()
    }

    /// The id of the container's first process, as the seal numbers them.
    pub fn process_of(&self, pod: &Pod, container: &str) -> String {
        let (id, tasks) = (container_id(pod, container), self.ctr(&["tasks", "list"]));
        tasks.lines().find(|line| line.starts_with(&id)).unwrap().split_whitespace().nth(1).unwrap().into()
    }

    pub fn signal_process(&self, process: &str, signal: &str) {
        output(self.node.bed.sandbox.command("/bin/busybox").args(["kill", "-s", signal, process])).success();
    }

    /// Behind the kubelet's back.
    pub fn signal(&self, pod: &Pod, container: &str, signal: &str) {
        self.signal_process(&self.process_of(pod, container), signal);
    }

    #[track_caller]
    pub fn await_warning(&self, pod: &Pod, reason: &str) -> Value {
        let events =
            format!("/api/v1/namespaces/team/events?fieldSelector=involvedObject.uid%3D{},reason%3D{reason}", pod.uid);
        wait_for(&format!("{} has a {reason} Event", pod.name), PATIENCE, || self.node.bed.api.list(&events).pop())
    }

    /// Waits until the kubelet and podledger are done with the pod, and notes what its record should say.
    #[track_caller]
    pub fn expect(&self, pod: &Pod, fields: Value) {
        self.expect_or_cold(pod, fields, &[]);
    }

    /// The same, for a pod whose last state alone also fits the `others`.
    #[track_caller]
    pub fn expect_or_cold(&self, pod: &Pod, fields: Value, others: &[&'static str]) {
        await_pod(pod, "has ended and is released", |pod| {
            let has_grace = pod["metadata"]["deletionGracePeriodSeconds"].as_i64().is_some_and(|grace| grace > 0);
            ["Succeeded", "Failed"].contains(&text(&pod["status"]["phase"])) && !has_grace && !pod::is_protected(pod)
        });
        let own = ["Succeeded", "Failed", "Preempted", "Aborted"].into_iter().filter(|it| fields["outcome"] == *it);
        let cold_outcomes = own.chain(others.iter().copied()).collect();
        self.expectations.lock().unwrap().push(Expectation { pod: pod.clone(), fields, cold_outcomes });
    }

    /// Runs a scene, and compares the records of its pods before the next one changes their node.
    pub fn play(&mut self, scene: impl FnOnce(&mut Self)) {
        scene(self);
        let records = self.node.bed.podledger("outcomes -n team -o json").json();
        for Expectation { pod, fields, cold_outcomes } in self.expectations.get_mut().unwrap().drain(..) {
            let owner = &pod.get()["metadata"]["ownerReferences"][0];
            let name = owner["name"].as_str().unwrap_or(&pod.name);
            if let Some(directory) = env::var_os("CAPTURE_ENDINGS") {
                let fixture = self.capture.fixture(&pod.uid, &fields, &cold_outcomes);
                fs::write(Path::new(&directory).join(format!("real-{name}.json")), fixture).unwrap();
            }
            let place =
                json!({"node": "sealed", "instanceType": INSTANCE_TYPE, "zone": ZONE, "ownerUid": owner["uid"]});
            let record = pod.record_in(items(&records));
            println!("{name}: {} {} by the rule {}", record["outcome"], record["reason"], record["rule"]);
            let expected = fields.as_object().into_iter().chain(place.as_object()).flatten();
            let misses = expected.filter(|(key, value)| record[key] != **value);
            self.wrong.extend(misses.map(|(key, value)| format!("{name}: {key} is {}, not {value}", record[key])));
            self.wrong.extend(record["rule"].is_null().then(|| format!("{name}: no rule is named")));
        }
        self.node.bed.api.merge("/api/v1/nodes/sealed", &json!({"spec": {"taints": null}})).ok();
    }

    /// Names all the wrong records at once, since a run takes minutes.
    pub fn assert_every_record_was_right(&self) {
        assert!(self.wrong.is_empty(), "{}", self.wrong.join("\n"));
        assert_eq!(self.server.logged_errors(), [] as [Value; 0]);
    }
}
