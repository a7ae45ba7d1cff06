//! etcd and kube-apiserver, and the controllers that a test asks for.

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Command,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::{Client, Output, Process, Sandbox, Signal, output, tools, wait_until};

/// Where pods find the API server, when there is a kubelet.
const IN_CLUSTER_IP: &str = "10.96.0.1";

pub struct Cluster {
    pub api: Client,
    pub kubeconfig: PathBuf,
    pub apiserver: Process,
    pub etcd: Process,
    etcd_command: Command,
    apiserver_command: Command,
    etcd_address: SocketAddr,
    // Last, so that the logs are still there when a process is dropped in a panic.
    pub sandbox: Sandbox,
}

impl Cluster {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    pub fn start_with(apiserver_flags: &[&str]) -> Self {
        let sandbox = Sandbox::default();
        let (etcd_address, address, directory) = (sandbox.address(), sandbox.address(), sandbox.directory.display());
        let token = format!("{:x}", fastrand::u128(..));
        sandbox.write("tokens", format!("{token},admin,1,system:masters\n"));
        let accounts = rcgen::KeyPair::generate().unwrap();
        sandbox.write("accounts.key", accounts.serialize_pem());
        sandbox.write("accounts.pub", accounts.public_key_pem());
        // Real API servers have RSA-2048 or P-256 keys, which are far cheaper to check than the library's default.
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let names = rcgen::CertificateParams::new([sandbox.ip.to_string(), IN_CLUSTER_IP.into()]).unwrap();
        sandbox.write("apiserver.crt", names.self_signed(&key).unwrap().pem());
        sandbox.write("apiserver.key", key.serialize_pem());

        let mut etcd_command = sandbox.command(tools::program("etcd"));
        etcd_command.args([
            format!("--data-dir={directory}/etcd"),
            format!("--listen-client-urls=http://{etcd_address}"),
            format!("--advertise-client-urls=http://{etcd_address}"),
            format!("--listen-peer-urls=http://{}", sandbox.address()),
            // The disk is not under test.
            "--unsafe-no-fsync".into(),
            "--quota-backend-bytes=8000000000".into(),
        ]);
        let mut apiserver_command = sandbox.command(tools::program("kube-apiserver"));
        apiserver_command.args([
            format!("--etcd-servers=http://{etcd_address}"),
            format!("--bind-address={}", address.ip()),
            format!("--advertise-address={}", address.ip()),
            format!("--secure-port={}", address.port()),
            format!("--tls-cert-file={directory}/apiserver.crt"),
            format!("--tls-private-key-file={directory}/apiserver.key"),
            format!("--token-auth-file={directory}/tokens"),
            format!("--service-account-key-file={directory}/accounts.pub"),
            format!("--service-account-signing-key-file={directory}/accounts.key"),
        ]);
        apiserver_command.args([
            "--endpoint-reconciler-type=none",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://localhost",
            "--service-cluster-ip-range=127.200.0.0/16",
        ]);
        // That plugin needs a controller to make each namespace's account.
        if !apiserver_flags.contains(&"--enable-admission-plugins=ServiceAccount") {
            apiserver_command.arg("--disable-admission-plugins=ServiceAccount");
        }
        apiserver_command.args(apiserver_flags);

        let mut cluster = Self {
            api: Client::new(format!("https://{address}"), token.clone()),
            kubeconfig: PathBuf::new(),
            etcd: sandbox.spawn("etcd", &mut etcd_command),
            apiserver: sandbox.spawn("apiserver", &mut apiserver_command),
            etcd_command,
            apiserver_command,
            etcd_address,
            sandbox,
        };
        cluster.kubeconfig = cluster.write_kubeconfig("admin", &cluster.api.url, &json!({"token": token}));
        cluster.await_ready();
        cluster
    }

    fn await_ready(&mut self) {
        wait_until("the API server is ready", || {
            assert!(self.apiserver.exit_status().or(self.etcd.exit_status()).is_none(), "the control plane has exited");
            self.api.get("/readyz").is_ok() && self.api.get("/api/v1/namespaces/default").is_ok()
        });
    }

    pub fn restart_apiserver(&mut self, added_flags: &[&str]) {
        self.apiserver.kill();
        self.apiserver = self.sandbox.spawn("apiserver", self.apiserver_command.args(added_flags));
        self.await_ready();
    }

    pub fn restart_etcd(&mut self) {
        self.etcd.stop();
        self.etcd = self.sandbox.spawn("etcd", &mut self.etcd_command);
        self.await_ready();
    }

    pub fn etcd_client(&self) -> Client {
        Client::new(format!("http://{}", self.etcd_address), String::new())
    }

    /// Writes a key that Kubernetes does not use, and returns etcd's new revision.
    fn advance_revision(etcd: &Client) -> u64 {
        let reply = etcd.post("/v3/kv/put", &json!({"key": BASE64_STANDARD.encode("filler")})).ok();
        crate::text(&reply["header"]["revision"]).parse().unwrap()
    }

    /// Writes until etcd has passed this revision, and returns the one that it has reached.
    fn advance_past(&self, revision: u64) -> u64 {
        let etcd = self.etcd_client();
        std::iter::repeat_with(|| Self::advance_revision(&etcd)).find(|reached| *reached > revision).unwrap()
    }

    /// Copies etcd's data. The revision then runs on, as in a busy cluster, so a restore takes it a long way back.
    pub fn take_snapshot(&self) {
        let revision = self.advance_past(0);
        self.etcd.signal(Signal::STOP);
        self.copy_directory("etcd", "snapshot");
        self.etcd.signal(Signal::CONT);
        self.advance_past(revision + 500);
    }

    /// Restarts the control plane from the last snapshot. `is_bumped` does what etcdutl's `--bump-revision` and
    /// `--mark-compacted` do: no revision is used twice, and every watch from before has expired.
    pub fn restore_snapshot(&mut self, is_bumped: bool) {
        self.apiserver.kill();
        let last_revision = self.advance_past(0);
        self.etcd.kill();
        self.copy_directory("snapshot", "etcd");
        self.etcd = self.sandbox.spawn("etcd", &mut self.etcd_command);
        let etcd = self.etcd_client();
        wait_until("etcd is healthy", || etcd.get("/health").is_ok());
        if is_bumped {
            etcd.post("/v3/kv/compaction", &json!({"revision": self.advance_past(last_revision)})).ok();
        }
        self.restart_apiserver(&[]);
    }

    fn copy_directory(&self, from: &str, to: &str) {
        let _ = fs::remove_dir_all(self.sandbox.directory.join(to));
        output(self.sandbox.command("cp").args(["-a", from, to]).current_dir(&self.sandbox.directory)).success();
    }

    /// Raises or clears the alarm with which etcd refuses writes when it is out of space.
    pub fn set_etcd_full(&self, is_full: bool) {
        let etcd = self.etcd_client();
        let member = etcd.post("/v3/maintenance/status", &json!({})).ok()["header"]["member_id"].clone();
        let action = if is_full { "ACTIVATE" } else { "DEACTIVATE" };
        etcd.post("/v3/maintenance/alarm", &json!({"action": action, "alarm": "NOSPACE", "memberID": member})).ok();
    }

    pub fn write_kubeconfig(&self, name: &str, server: &str, user: &Value) -> PathBuf {
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "testbed",
            "clusters": [{"name": "testbed", "cluster": {"server": server, "certificate-authority": self.sandbox.directory.join("apiserver.crt")}}],
            "users": [{"name": "testbed", "user": user}],
            "contexts": [{"name": "testbed", "context": {"cluster": "testbed", "user": "testbed"}}],
        });
        self.sandbox.write(&format!("{name}.kubeconfig"), config.to_string())
    }

    pub fn token(&self, namespace: &str, account: &str) -> String {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
        crate::text(&self.api.post(&path, &json!({"spec": {"expirationSeconds": 86_400}})).ok()["status"]["token"])
            .into()
    }

    /// Runs kube-controller-manager with only these controllers.
    pub fn controllers(&self, names: &str, flags: &[&str]) -> Process {
        let mut command = self.command(&tools::program("kube-controller-manager"));
        command.arg(format!("--controllers={names}")).arg("--kubeconfig").arg(&self.kubeconfig);
        self.sandbox.spawn("controllers", command.args(["--secure-port=0", "--leader-elect=false"]).args(flags))
    }

    /// A program that acts as this cluster's administrator.
    pub fn command(&self, program: &Path) -> Command {
        let mut command = self.sandbox.command(program);
        command.env("KUBECONFIG", &self.kubeconfig);
        command
    }

    /// Runs helm or kubectl.
    pub fn run(&self, tool: &str, arguments: &[&str]) -> Output {
        output(self.command(&tools::program(tool)).args(arguments))
    }

    /// Creates a resource definition and waits until it is served.
    pub fn define(&self, definition: &Value) {
        self.api.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition).ok();
        let spec = &definition["spec"];
        let [group, version, plural] =
            [&spec["group"], &spec["versions"][0]["name"], &spec["names"]["plural"]].map(crate::text);
        wait_until("the resource is served", || self.api.get(&format!("/apis/{group}/{version}/{plural}")).is_ok());
    }

    pub fn fixture(name: &str) -> Value {
        serde_json::from_slice(&fs::read(crate::repository().join("tests/fixtures").join(name)).unwrap()).unwrap()
    }
}
