//! A one-node cluster with containerd and a kubelet. It is only ever started inside `seal.sh`.

use std::{env, fs, path::Path, process::Command, thread};

use serde_json::{Value, json};
use testbed::{Bed, Cluster, Process, merged, output, tools, wait_until};

use crate::BINARY;

const NODE_IP: &str = "10.244.0.1";
pub const INSTANCE_TYPE: &str = "m7i.large";
pub const ZONE: &str = "zone-a";
/// Off by default before 1.35.
const GATE: &str = "--feature-gates=ContainerRestartRules=true";
const PROGRAMS: [&str; 9] = [
    "etcd",
    "helm",
    "kubectl",
    "kubelet",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-proxy",
    "kube-scheduler",
    "prometheus",
];
pub const BUSYBOX: &str = "local/busybox:1";

pub struct Node {
    _processes: Vec<Process>,
    pub kubelet: Process,
    pub containerd: Process,
    pub bed: Bed,
}

pub fn is_sealed() -> bool {
    env::var_os("PODLEDGER_TEST_SEALED").is_some() && gethostname::gethostname() == "sealed"
}

/// Runs the calling test again, inside the seal.
pub fn rerun_sealed() {
    // Nothing can be downloaded from inside.
    assert!(PROGRAMS.iter().all(|name| tools::program(name).exists()));
    let mut sealed = Command::new("tests/cluster/kubelet/seal.sh");
    sealed.arg(env::current_exe().unwrap()).args(["--ignored", "--nocapture", "--exact"]);
    assert!(sealed.arg(thread::current().name().unwrap()).status().unwrap().success());
}

/// An image of one file, as an archive that containerd imports.
pub fn load_image(cluster: &Cluster, name: &str, file: &Path, config: &Value) {
    let directory = tempfile::tempdir().unwrap();
    let run = |script: &str| {
        output(cluster.command("sh".as_ref()).args(["-ec", script]).arg(file).current_dir(&directory)).success()
    };
    let digest = run(r#"tar -cf layer.tar -C "$(dirname "$0")" "$(basename "$0")"; sha256sum layer.tar"#);
    let rootfs = json!({"type": "layers", "diff_ids": [format!("sha256:{}", &digest[..64])]});
    let config = json!({"architecture": "amd64", "os": "linux", "config": config, "rootfs": rootfs});
    let manifest = json!([{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]);
    for (name, content) in [("config.json", config), ("manifest.json", manifest)] {
        fs::write(directory.path().join(name), content.to_string()).unwrap();
    }
    run("tar -c * | ctr --namespace k8s.io images import -");
}

fn start_program(cluster: &Cluster, name: &str, flags: &[&str]) -> Process {
    let mut command = cluster.command(&tools::program(name));
    cluster.sandbox.spawn(name, command.arg("--kubeconfig").arg(&cluster.kubeconfig).args(flags))
}

pub fn start_containerd(cluster: &Cluster) -> Process {
    assert!(is_sealed(), "containerd would change this machine");
    let (sandbox, directory) = (&cluster.sandbox, cluster.sandbox.directory.display());
    let bridge = json!({"type": "bridge", "bridge": "pods", "isDefaultGateway": true, "hairpinMode": true, "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}});
    fs::create_dir_all(sandbox.directory.join("cni")).unwrap();
    sandbox.write("cni/pods.conflist", json!({"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}).to_string());
    let runtime = [
        "version = 2".into(),
        "disabled_plugins = ['io.containerd.internal.v1.opt']".into(),
        // tmpfs cannot hold an overlay's upper layer on every kernel.
        format!("root = '{directory}/containerd'"),
        "[plugins.'io.containerd.grpc.v1.cri']".into(),
        format!("sandbox_image = '{BUSYBOX}'"),
        format!("cni = {{ bin_dir = '/usr/lib/cni', conf_dir = '{directory}/cni' }}"),
        ["restrict_oom_score_adj", "disable_hugetlb_controller", "disable_apparmor"]
            .map(|key| format!("{key} = true\n"))
            .concat(),
    ];
    let containerd = sandbox.spawn(
        "containerd",
        sandbox.command("containerd").arg("--config").arg(sandbox.write("containerd.toml", runtime.join("\n"))),
    );
    wait_until("containerd answers", || output(sandbox.command("ctr").arg("version")).code == Some(0));
    containerd
}

/// `changes` are merged into its configuration.
pub fn start_kubelet(cluster: &Cluster, changes: &Value) -> Process {
    assert!(is_sealed(), "a kubelet would change this machine");
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "cgroupsPerQOS": false, "enforceNodeAllocatable": [], "failSwapOn": false, "oomScoreAdj": 0, "resolvConf": "",
        "imageGCHighThresholdPercent": 100, "evictionHard": {"memory.available": "100Mi"},
        "volumePluginDir": "/run/volumes", "volumeStatsAggPeriod": "3s",
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}}, "authorization": {"mode": "AlwaysAllow"},
    });
    let config = cluster.sandbox.write("kubelet.json", merged(config, changes).to_string());
    let labels =
        format!("--node-labels=node.kubernetes.io/instance-type={INSTANCE_TYPE},topology.kubernetes.io/zone={ZONE}");
    start_program(
        cluster,
        "kubelet",
        &[&format!("--config={}", config.display()), &format!("--node-ip={NODE_IP}"), &labels, GATE],
    )
}

impl Node {
    pub fn start() -> Self {
        assert!(is_sealed(), "a kubelet would change this machine");
        let cluster = Cluster::start_with(&[
            "--bind-address=0.0.0.0",
            &format!("--advertise-address={NODE_IP}"),
            "--endpoint-reconciler-type=lease",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--enable-admission-plugins=ServiceAccount",
            "--kubelet-preferred-address-types=InternalIP",
            GATE,
        ]);
        let containerd = start_containerd(&cluster);
        load_image(
            &cluster,
            BUSYBOX,
            "/bin/busybox".as_ref(),
            &json!({"Entrypoint": ["/busybox", "sleep", "infinity"]}),
        );

        let (kubelet, directory) = (start_kubelet(&cluster, &json!({})), cluster.sandbox.directory.display());
        // The connection tracker's limits belong to the whole machine.
        let untouched = [
            "--conntrack-max-per-core=0",
            "--conntrack-tcp-timeout-established=0",
            "--conntrack-tcp-timeout-close-wait=0",
            "--oom-score-adj=0",
        ];
        let processes = vec![
            start_program(&cluster, "kube-proxy", &[&untouched[..], &["--cluster-cidr=10.244.0.0/24"]].concat()),
            start_program(&cluster, "kube-scheduler", &["--leader-elect=false", "--secure-port=0"]),
            cluster.controllers(
                "*",
                &[
                    &format!("--root-ca-file={directory}/apiserver.crt"),
                    &format!("--service-account-private-key-file={directory}/accounts.key"),
                ],
            ),
        ];
        wait_until("the node is ready", || {
            cluster.run("kubectl", &["wait", "--for=condition=Ready", "node/sealed", "--timeout=1s"]).code == Some(0)
        });
        Self { _processes: processes, kubelet, containerd, bed: Bed::new(cluster, BINARY) }
    }
}
