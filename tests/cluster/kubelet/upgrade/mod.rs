//! From the first release to this one, back, and forward again, while pods start and end.

mod cast;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};
use testbed::{
    Bed, flyte, in_parallel, items, output,
    pod::{self, Pod},
    text, tools,
};

use self::cast::{Cast, Expected, delete_once_ended};
use super::{
    node::{Node, is_sealed, load_image, rerun_sealed},
    rollout::{await_takeover, helm, tracked, under_load, unscheduled},
    stage::await_state,
};
use crate::{
    TEAM,
    artifacts::release::{Release, build},
    assert_fields,
};

/// Where `first-release.sh` puts that commit's files and its binary.
const FIRST_RELEASE: &str = "target/first-release";

#[test]
#[ignore = "needs root, cgroup v1, containerd, micromamba and rustup"]
fn from_the_first_release_and_back_on_helm_3() {
    there_and_back(tools::HELM_3.program("helm"));
}

#[test]
#[ignore = "needs root, cgroup v1, containerd, micromamba and rustup"]
fn from_the_first_release_and_back_on_helm_4() {
    there_and_back(tools::program("helm"));
}

/// Every pod so far, and what has been read of their records.
struct History<'a> {
    bed: &'a Bed,
    old_client: PathBuf,
    pods: Vec<Expected>,
    read_before: Vec<Value>,
}

/// A real container that succeeds, fails or is deleted as it runs. Only the finalizer keeps its pod after that.
fn short_life(bed: &Bed, name: &str, number: usize) -> Expected {
    let (script, outcome) =
        [("true", "Succeeded"), ("exit 3", "Failed"), ("/busybox sleep 999; true", "Aborted")][number % 3];
    let pod = Pod::create(&bed.api, TEAM, &tracked(&format!("{name}-{number}"), "stream", script));
    if outcome == "Aborted" {
        await_state(&pod, "main", "running");
        pod.delete_within(1);
    } else {
        delete_once_ended(&pod);
    }
    (pod, outcome)
}

impl History<'_> {
    /// Fills more than one page, and has a pod change its run, which the first release filed in a way of its own.
    fn fill_old_ledgers(&mut self) {
        let create = |name: &str, run| Pod::create(&self.bed.api, TEAM, &unscheduled(name, run));
        let relabelled = create("relabelled", "first-name");
        relabelled.edit(&json!({"labels": {"podledger.io/run": "second-name"}}));
        let mut pods = in_parallel(0..70, |number| create(&format!("old-{number}"), "stream"));
        pods.push(relabelled);
        assert!(pods.iter().all(|pod| pod::is_protected(&pod.get())));
        self.pods.extend(in_parallel(pods, |pod| (pod.delete().clone(), "Aborted")));
        self.check();
    }

    /// Runs a Helm command that leads to `image`.
    fn change(&mut self, name: &str, command: &str, image: &str) {
        let bed = self.bed;
        let cast = Cast::start(bed, name, command.starts_with("rollback"));
        let roll_out = || {
            helm(bed, command);
            await_takeover(bed, image);
        };
        let stream = under_load(4, |number| short_life(bed, name, number), roll_out);
        println!("{name}: {} pods started and ended meanwhile", stream.len());
        self.pods.extend(stream);
        self.pods.extend(cast.finish());
        self.check();
    }

    /// Every pod goes and has one true record, which never changes, and which both clients read alike.
    fn check(&mut self) {
        let bed = self.bed;
        bed.api.await_no_pods(TEAM);
        let stored = bed.api.records(TEAM);
        let old = output(bed.command(&self.old_client).args(["outcomes", "-n", TEAM, "-o", "json"])).json();
        let new = bed.podledger("outcomes -n team -o json").json();
        let (old, new) = (items(&old), items(&new));
        assert_eq!([stored.len(), old.len(), new.len()], [self.pods.len(); 3]);
        for (pod, outcome) in &self.pods {
            assert_fields(pod.record_in(&stored), &json!({"outcome": outcome}));
            assert_fields(pod.record_in(new), pod.record_in(old));
        }
        assert_eq!(self.read_before.iter().find(|record| !old.contains(record)), None);
        self.read_before = old.to_vec();

        let mut sizes = BTreeMap::new();
        for record in &stored {
            *sizes.entry(text(&record["run"])).or_insert(0) += 1;
        }
        for (run, size) in sizes {
            assert_eq!(items(&bed.podledger(&format!("outcomes {run} -n team -o json")).json()).len(), size, "{run}");
            let status = bed.podledger(&format!("status {run} -n team -o json")).json();
            let total: u64 = items(&status["steps"]).iter().map(|step| step["total"].as_u64().unwrap()).sum();
            assert_eq!(total, size as u64, "{status}");
        }
    }
}

fn there_and_back(helm_program: PathBuf) {
    if !is_sealed() {
        build("release/binaries");
        build("tests/cluster/kubelet/first-release.sh");
        return rerun_sealed();
    }
    let mut node = Node::start();
    let release = Release::publish(&node.bed.sandbox);
    (node.bed.helm, node.bed.binary) = (helm_program, release.unpack("amd64"));
    let bed = &node.bed;
    let old_client = Path::new(FIRST_RELEASE).join("podledger").canonicalize().unwrap();
    let old_image = format!("{}:0.1.0", release.repository());
    load_image(bed, &old_image, &old_client, &json!({"User": "65532:65532"}));
    bed.api.namespace(TEAM);
    flyte::install(bed);
    flyte::action::install(bed);

    let own_image = format!("--set image.repository={}", release.repository());
    helm(bed, &format!("install podledger {FIRST_RELEASE}/charts/podledger --create-namespace --wait {own_image}"));
    await_takeover(bed, &old_image);
    bed.await_admission();
    let mut history = History { bed, old_client, pods: Vec::new(), read_before: Vec::new() };
    history.fill_old_ledgers();

    let upgrade = format!("upgrade podledger {} --reset-then-reuse-values --wait", release.chart());
    history.change("up", &upgrade, &release.image());
    helm(bed, "test podledger");
    history.change("back", "rollback podledger --wait", &old_image);
    history.change("again", &upgrade, &release.image());

    // The old CRD hid this field, but the first release wrote nothing to the run's page.
    assert_eq!(bed.podledger("outcomes back -n team -o json").json()[0]["container"], "main");
    println!("{} pods have one record each", history.pods.len());
}
