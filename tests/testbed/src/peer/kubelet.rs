//! The kubelet and the task's own code, scripted: pods start, write their files and exit when a test says so.

use std::{
    fs,
    ops::Deref,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, mpsc},
    thread,
};

use crate::{
    Client, PATIENCE, items, merged,
    pod::{self, Pod},
    text, wait_for, wait_until,
};
use serde_json::{Value, json};

use super::{PODS, proto};

/// No such node exists.
pub const LOST_NODE: &str = "lost";
const EXIT_ON_STOP: &str = "testbed/exit-on-stop";

pub struct Kubelet {
    waiting: Arc<Mutex<Vec<Task>>>,
}

impl Kubelet {
    /// Collects new pods, and stops each running pod that is deleted.
    pub fn start(api: &Client, store: PathBuf) -> Self {
        let (api, waiting) = (api.clone(), Arc::<Mutex<Vec<Task>>>::default());
        let (arrivals, (deleted, to_stop)) = (waiting.clone(), mpsc::channel::<(Task, i32)>());
        thread::spawn(move || to_stop.iter().for_each(|(task, exit_code)| task.stop(exit_code)));
        let mut version = api.get(PODS).ok()["metadata"]["resourceVersion"].take();
        thread::spawn(move || {
            // A busy API server ends a watch that falls behind.
            while api.get("/version").status != 0 {
                for event in api.watch(&format!("{PODS}?"), text(&version)) {
                    assert_ne!(event["type"], "ERROR", "{event}");
                    let (object, metadata) = (&event["object"], &event["object"]["metadata"]);
                    let runs_here = object["status"]["phase"] == "Running" && object["spec"]["nodeName"] == pod::NODE;
                    if event["type"] == "ADDED" {
                        arrivals.lock().unwrap().push(Task::of(&api, object, &store));
                    } else if runs_here && metadata["deletionTimestamp"].is_string() {
                        let exit_code = text(&metadata["annotations"][EXIT_ON_STOP]).parse().unwrap_or(143);
                        deleted.send((Task::of(&api, object, &store), exit_code)).unwrap();
                    }
                    version = metadata["resourceVersion"].clone();
                }
            }
        });
        Self { waiting }
    }

    /// The pods that were made since the last call. They are not running yet.
    pub fn arrivals(&self) -> Vec<Task> {
        std::mem::take(&mut self.waiting.lock().unwrap())
    }

    /// So many new pods of a run, in the order of their indexes and names, if they have been made.
    pub fn take(&self, run: &str, count: usize) -> Option<Vec<Task>> {
        let mut waiting = self.waiting.lock().unwrap();
        if waiting.iter().filter(|task| task.run == run).count() < count {
            return None;
        }
        let mut tasks: Vec<_> = waiting.extract_if(.., |task| task.run == run).take(count).collect();
        tasks.sort_by_key(|task| (task.index, task.name.clone()));
        Some(tasks)
    }

    /// Waits for the next pods of a run, and starts them.
    #[track_caller]
    pub fn run_on<const N: usize>(&self, node: &str, run: &str) -> [Task; N] {
        let mut tasks = wait_for(&format!("{run} has {N} new pods"), PATIENCE, || self.take(run, N)).into_iter();
        std::array::from_fn(|_| tasks.next().unwrap().start_on(node).clone())
    }

    #[track_caller]
    pub fn run<const N: usize>(&self, run: &str) -> [Task; N] {
        self.run_on(pod::NODE, run)
    }
}

/// A pod that Flyte made. Its writes are pinned to its UID, since Flyte 2 uses a name again.
#[derive(Clone)]
pub struct Task {
    pod: Pod,
    api: Client,
    container: Value,
    folder: PathBuf,
    pub run: String,
    pub owner: String,
    pub index: Option<usize>,
}

impl Deref for Task {
    type Target = Pod;

    fn deref(&self) -> &Pod {
        &self.pod
    }
}

impl Task {
    fn of(api: &Client, object: &Value, store: &Path) -> Self {
        let (metadata, container) = (&object["metadata"], &object["spec"]["containers"][0]);
        let index = items(&container["env"]).iter().find(|variable| variable["name"] == "FLYTE_K8S_ARRAY_INDEX");
        let index = index.map(|variable| text(&variable["value"]));
        let mut folder = store.join(text(&container["args"][0]).split_once("://").unwrap().1);
        // Legacy subtasks are all given the map node's folder, and add their index themselves.
        if container["args"][1] == "legacy" {
            folder.push(index.unwrap());
        }
        let labels = &metadata["labels"];
        Self {
            pod: Pod::of(api, object),
            api: api.brief(),
            container: container["name"].clone(),
            folder,
            run: labels["flyte.org/run"].as_str().unwrap_or(text(&labels["execution-id"])).into(),
            owner: text(&metadata["ownerReferences"][0]["name"]).into(),
            index: index.map(|index| index.parse().unwrap()),
        }
    }

    /// False if the pod is gone. Conditions are merged, so that a disruption's stays.
    fn report(&self, mut status: Value) -> bool {
        if let Some(container) = status.pointer_mut("/containerStatuses/0") {
            container["name"] = self.container.clone();
        }
        let changes = json!({"metadata": {"uid": self.uid}, "status": status});
        self.api.strategic(&format!("{}/status?fieldManager=kubelet", self.path), &changes).is_ok()
    }

    pub fn exit(&self, code: i32) -> bool {
        let reason = if code == 0 { "Completed" } else { "Error" };
        self.report(pod::terminated(&json!({"exitCode": code, "reason": reason, "finishedAt": pod::stamp(0)})))
    }

    pub fn start_on(&self, node: &str) -> &Self {
        let binding = json!({"metadata": {"name": self.name, "uid": self.uid}, "target": {"name": node}});
        if self.api.post(&format!("{}/binding", self.path), &binding).is_ok() {
            self.report(pod::running());
        }
        self
    }

    pub fn write(&self, file: &str, content: &[u8]) {
        fs::create_dir_all(&self.folder).and_then(|()| fs::write(self.folder.join(file), content)).unwrap();
    }

    pub fn succeed(&self) -> bool {
        self.write("outputs.pb", b"");
        self.exit(0)
    }

    /// As flytekit does, it leaves the exception in a file and exits 0.
    pub fn raise(&self, exception: &str) -> bool {
        self.write("error.pb", &proto::error_document(exception));
        self.exit(0)
    }

    /// What the kubelet does with a pod that has been deleted.
    pub fn stop(&self, exit_code: i32) {
        self.exit(exit_code);
        self.remove();
    }

    /// A deletion with no grace period, as by PodGC or by the kubelet once the pod has stopped.
    pub fn remove(&self) {
        if self.api.get(&self.path).body["metadata"]["uid"] == *self.uid {
            self.api.delete(&format!("{}?gracePeriodSeconds=0", self.path));
        }
    }

    /// Through the eviction API. The task answers SIGTERM with this exit code.
    pub fn evict(&self, exit_code: i32) {
        self.edit(&json!({"annotations": {EXIT_ON_STOP: exit_code.to_string()}}));
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": self.name}});
        self.api.post(&format!("{}/eviction", self.path), &eviction).ok();
    }

    /// Waits until the kubelet has stopped the pod and podledger, if it is there, has let it go.
    pub fn await_stopped(&self) {
        wait_until(&format!("{} has stopped", self.name), || {
            let metadata = self.api.get(&self.path).body["metadata"].take();
            metadata["uid"] != *self.uid || metadata["deletionGracePeriodSeconds"] == 0
        });
        self.await_released();
    }

    /// What PodGC does to a pod whose node is gone, without its 40 s of waiting.
    pub fn lose(&self) {
        let condition = json!({"type": "DisruptionTarget", "status": "True", "reason": "DeletionByPodGC"});
        let condition = merged(condition, &json!({"lastTransitionTime": pod::stamp(0)}));
        self.report(json!({"phase": "Failed", "conditions": [condition]}));
        self.remove();
    }
}
