//! A real Flyte controller on the testbed. Only the kubelet's part is scripted.

pub mod executor;
mod kubelet;
pub mod propeller;
pub mod proto;

use std::{
    env, fs,
    path::PathBuf,
    process::Command,
    sync::Mutex,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

pub use self::kubelet::{Kubelet, LOST_NODE, Task};
use crate::{Bed, Cluster, Process, Server, pod, text, tools, values, wait_for};

const TEAM: &str = "team";
pub const PODS: &str = "/api/v1/namespaces/team/pods";
const OUTER_NETWORK: &str = "PODLEDGER_TEST_OUTER_NETWORK";

/// Does the work in a network namespace of its own, since Flyte's controllers listen on all addresses. To get there it
/// runs this program again, with arguments that lead back to this call.
pub fn isolated(arguments: &[&str], work: impl FnOnce()) {
    let network = fs::read_link("/proc/self/ns/net").unwrap();
    if let Some(outer) = env::var_os(OUTER_NETWORK) {
        assert_ne!(network, outer, "the test is still on the machine's network");
        return work();
    }
    // Nothing can be downloaded from inside.
    assert!(["etcd", "helm", "kube-apiserver"].iter().all(|name| tools::program(name).exists()));
    let mut inside = Command::new("unshare");
    inside.args(["--net", "--map-root-user", "sh", "-ec", r#"ip link set lo up; exec "$@""#, "sh"]);
    inside.arg(env::current_exe().unwrap()).args(arguments).env(OUTER_NETWORK, network);
    assert!(inside.status().unwrap().success());
}

/// Whether `holds` comes true in time, for faults whose sign is that something never happens.
pub fn within(patience: Duration, mut holds: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    wait_for("the time is up", patience * 10, || {
        let has_held = holds();
        (has_held || began.elapsed() > patience).then_some(has_held)
    })
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Setup {
    pub has_podledger: bool,
    /// Flyte's `inject-finalizer`.
    pub has_finalizer: bool,
}

impl Setup {
    pub const PLAIN: Self = Self { has_podledger: true, has_finalizer: false };
    pub const BOTH: Self = Self { has_podledger: true, has_finalizer: true };
    /// In the order of the columns in docs/flyte.md.
    pub const ALL: [Self; 4] = [
        Self { has_podledger: false, has_finalizer: false },
        Self { has_podledger: false, has_finalizer: true },
        Self::PLAIN,
        Self::BOTH,
    ];
}

pub struct Stage {
    controller: Mutex<Option<(Process, Command)>>,
    pub server: Option<Server>,
    pub setup: Setup,
    pub kubelet: Kubelet,
    pub bed: Bed,
}

impl Stage {
    /// The controller is not running yet.
    fn new(setup: Setup, binary: &str) -> Self {
        let bed = Bed::new(Cluster::start(), binary);
        bed.api.namespace(TEAM);
        pod::add_node(&bed.api, pod::NODE);
        let store = bed.sandbox.directory.join("store");
        fs::create_dir_all(store.join("data")).unwrap();
        let kubelet = Kubelet::start(&bed.api, store);
        let mut stage = Self { controller: Mutex::default(), server: None, setup, kubelet, bed };
        if setup.has_podledger {
            stage.install_podledger();
        }
        stage
    }

    pub fn install_podledger(&mut self) {
        self.bed.install(&values());
        self.server = Some(self.bed.serve());
    }

    pub fn has_podledger(&self) -> bool {
        self.server.is_some()
    }

    /// A kubeconfig for an account of this name, which may do anything.
    fn kubeconfig(&self, account: &str) -> PathBuf {
        let api = &self.bed.api;
        api.namespace("flyte");
        api.post("/api/v1/namespaces/flyte/serviceaccounts", &json!({"metadata": {"name": account}})).ok();
        let binding = json!({
            "metadata": {"name": account}, "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
            "subjects": [{"kind": "ServiceAccount", "namespace": "flyte", "name": account}],
        });
        api.post("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", &binding).ok();
        self.bed.write_kubeconfig(account, &api.url, &json!({"token": self.bed.token("flyte", account)}))
    }

    /// The program that `variable` names, with these settings and those that both versions share.
    fn command(&self, variable: &str, config: Value) -> Command {
        let binary = env::var_os(variable).unwrap_or_else(|| panic!("{variable} must name the controller's binary"));
        let stow = json!({"kind": "local", "config": {"path": self.bed.sandbox.directory.join("store")}});
        let shared = json!({
            "storage": {"type": "stow", "stow": stow, "container": "data"}, "logger": {"level": 3},
            "plugins": {"k8s": {"inject-finalizer": self.setup.has_finalizer}},
        });
        let mut command = self.bed.sandbox.command(binary);
        let config = self.bed.sandbox.write("flyte.yaml", crate::merged(config, &shared).to_string());
        command.arg("--config").arg(config).current_dir(&self.bed.sandbox.directory);
        command
    }

    fn start_controller(&self, mut command: Command) {
        *self.controller.lock().unwrap() = Some((self.bed.sandbox.spawn("flyte", &mut command), command));
    }

    /// Kills the controller, and starts it again afterwards.
    pub fn during_outage(&self, meanwhile: impl FnOnce()) {
        let (process, command) = self.controller.lock().unwrap().take().unwrap();
        drop(process);
        meanwhile();
        self.start_controller(command);
    }

    /// The real garbage collector, and PodGC set to delete every ended pod but one.
    pub fn collectors(&self, names: &str) -> Process {
        self.bed.controllers(names, &["--terminated-pod-gc-threshold=1", "--kube-api-qps=200", "--kube-api-burst=200"])
    }

    /// Whether the pods all go in this time.
    pub fn is_emptied_within(&self, patience: Duration) -> bool {
        within(patience, || self.bed.api.count(PODS) == 0)
    }

    /// How long to wait for a cure, which without podledger is not expected.
    pub fn patience(&self) -> Duration {
        if self.has_podledger() { crate::PATIENCE } else { Duration::from_secs(12) }
    }

    /// How many writes of a whole pod the API server has answered with 409.
    pub fn conflicts(&self) -> u64 {
        let marks = ["apiserver_request_total{code=\"409\"", "resource=\"pods\"", "verb=\"PUT\""];
        let page = self.bed.api.get("/metrics").ok();
        let lines = text(&page).lines().filter(|line| marks.iter().all(|mark| line.contains(mark)));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    }

    #[track_caller]
    pub fn record_of(&self, task: &Task) -> Value {
        wait_for(&format!("{} is recorded", task.name), crate::PATIENCE, || {
            let records = self.bed.api.records(TEAM);
            records.iter().any(|record| record["uid"] == *task.uid).then(|| task.record_in(&records).clone())
        })
    }
}
