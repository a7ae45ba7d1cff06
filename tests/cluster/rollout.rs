//! The commands in the docs and in doctor's fixes, run as they are written, on Helm 3 and 4.

use std::{fs, path::PathBuf};

use serde_json::{Value, json};
use testbed::{
    Bed, Output, Server, items, merged, output,
    pod::{self, Pod},
    text, tools, wait_until,
};

use crate::{
    TEAM, bare,
    diagnosis::problems,
    ledger::{finish_and_delete, forbid_ledger_writes, start_pods},
};

const DEPLOYMENT: &str = "/apis/apps/v1/namespaces/podledger/deployments/podledger";
const CRD: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/podledgers.podledger.io";
const WEBHOOKS: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/podledger";
const IMAGE: &str = concat!("registry.example.com/podledger:", env!("CARGO_PKG_VERSION"));

/// There is no kubelet here, so the server runs beside the cluster. The kubelet tier covers `--wait` and `helm test`.
const SHELL: &str = r#"
helm() {
  case $1 in test) return ;; install) set -- "$@" --set "webhook.url=$WEBHOOK" ;; esac
  local kept=(); for word; do [[ $word == --wait ]] || kept+=("$word"); done
  "$HELM" "${kept[@]}"
}
kubectl() { "$KUBECTL" "$@" && if [[ $1 == logs ]]; then cat "$HOME"/podledger-*.log; fi; }
podledger() { "$PODLEDGER" "$@" <<< y; }
"#;

/// Someone at a terminal, with the docs open.
struct Reader {
    bed: Bed,
    server: Option<Server>,
    major: u8,
    /// The headings of the sections whose commands have been run.
    followed: Vec<String>,
}

/// The shell commands under each heading of the two pages.
fn sections() -> Vec<(String, String)> {
    let pages = ["install", "monitoring"].map(|page| fs::read_to_string(format!("docs/{page}.md")).unwrap()).concat();
    let section = |section: &str| {
        let heading = section.lines().next().unwrap().trim_start_matches(['#', ' ']).to_owned();
        (heading, section.split("```").filter_map(|block| block.strip_prefix("sh\n")).collect())
    };
    pages.split("\n##").map(section).collect()
}

impl Reader {
    fn run(&self, script: &str) -> Output {
        let bed = &self.bed;
        let mut shell = bed.command("bash".as_ref());
        shell.envs([("HELM", &bed.helm), ("KUBECTL", &tools::program("kubectl")), ("PODLEDGER", &bed.binary)]);
        shell.envs([("REGISTRY", "registry.example.com"), ("DOCS_URL", "https://git.example.com/main")]);
        shell.envs([("POD", "stuck-0"), ("NAMESPACE", TEAM), ("WEBHOOK", &format!("https://{}", bed.webhook))]);
        output(shell.args(["-ec", &format!("{SHELL}{script}")]))
    }

    /// Runs a section's commands. After each that changes the server's flags, it is restarted as a kubelet would.
    fn follow(&mut self, heading: &str) -> String {
        self.followed.push(heading.into());
        let (_, script) = sections().into_iter().find(|(it, _)| it == heading).unwrap();
        let (mut printed, other_helm) = (String::new(), format!("# Helm {}", 7 - self.major));
        for command in script.replace("\\\n", "").lines().filter(|line| !line.ends_with(&other_helm)) {
            printed += &self.type_in(command);
        }
        printed
    }

    fn type_in(&mut self, command: &str) -> String {
        let before = self.container();
        let done = self.run(command);
        let found_nothing = command.contains("| grep") && done.code == Some(1) && !done.stderr.contains("error");
        assert!(done.code == Some(0) || found_nothing, "{command}: {done:?}");
        let after = self.container();
        if after != before {
            if let Some(mut server) = self.server.take() {
                server.process.stop();
            }
            if !after.is_null() {
                assert_eq!(after["image"], IMAGE, "after {command}");
                self.bed.renew_token();
                self.server = Some(self.bed.serve());
            }
        }
        done.stdout
    }

    fn container(&self) -> Value {
        self.bed.api.get(DEPLOYMENT).body["spec"]["template"]["spec"]["containers"][0].clone()
    }

    fn has_flag(&self, flag: &str) -> bool {
        items(&self.container()["args"]).contains(&flag.into())
    }

    #[track_caller]
    fn await_protection(&self, expected: [bool; 2]) {
        let is_protected = |namespace| {
            let pods = format!("/api/v1/namespaces/{namespace}/pods?dryRun=All");
            pod::is_protected(&self.bed.api.post(&pods, &pod::opted_in("new", "run")).ok())
        };
        wait_until("the scope is as the docs say", || ["ingest-dev", TEAM].map(is_protected) == expected);
    }

    /// Runs the command that doctor gives for this Helm, after which the check must pass.
    fn take_advice(&mut self, arguments: &str) {
        let doctor = format!("doctor {arguments}");
        wait_until("doctor finds the fault", || self.bed.podledger(&doctor).code == Some(1));
        let advice = self.bed.podledger(&doctor).stdout;
        let advice = advice.split_once(&format!("With Helm {}:", self.major)).map_or(&*advice, |(_, rest)| rest);
        self.type_in(command_in(advice, "helm "));
        wait_until("the fault is gone", || self.bed.podledger(&doctor).code == Some(0));
    }
}

#[track_caller]
fn command_in<'a>(message: &'a str, start: &str) -> &'a str {
    message.lines().map(str::trim).find(|line| line.starts_with(start)).unwrap_or_else(|| panic!("{message}"))
}

fn roll_out(reader: &mut Reader) {
    reader.bed.api.namespace("ingest-dev");
    let notes = reader.follow("1. Observe");
    assert!(notes.contains("podledger observes every namespace") && !notes.contains("kubectl get"), "{notes}");
    reader.await_protection([false, false]);
    let running = start_pods(&reader.bed, TEAM, "running", 1).remove(0);

    let refusal = reader.run("helm upgrade podledger charts/podledger -n podledger --set mode=protect").failure();
    assert!(refusal.contains(IMAGE) && refusal.contains("--reset-then-reuse-values"), "{refusal}");

    reader.follow("2. Protect one namespace");
    reader.await_protection([true, false]);
    reader.take_advice("--only scope -n default");
    assert!(reader.has_flag("--track-namespaces=ingest-dev,default"));
    assert!(!pod::is_protected(&running.get()));

    assert!(reader.follow("3. Protect every namespace").contains("tracks every namespace but"));
    reader.await_protection([true, true]);
    running.await_protected();

    reader.follow("Go back");
    reader.await_protection([false, false]);
    running.await_released();
    reader.follow("Roll back");
    running.await_protected();
}

/// The server must come up and release a pod with the least and the most that the chart accepts.
fn try_extreme_values(reader: &mut Reader) {
    for (run, duration, validity, size) in [("least", "1ms", "10s", "1k"), ("most", "100y", "100y", "1000Ti")] {
        let durations = ["flyte.holdCap", "ledger.retention", "ledger.batchDelay", "ledger.pruneInterval"];
        let durations = durations.map(|key| format!("{key}={duration}")).join(",");
        let values = format!("{durations},certificate.validity={validity},ledger.maxSize={size}");
        reader.type_in(&format!("helm upgrade podledger charts/podledger -n podledger --reuse-values --set {values}"));
        let pods = start_pods(&reader.bed, "ingest-dev", run, 1);
        finish_and_delete(&pods);
        pods[0].await_gone();
    }
}

fn repair(reader: &mut Reader) {
    let _ = forbid_ledger_writes(&reader.bed);
    let stuck = start_pods(&reader.bed, TEAM, "stuck", 1);
    finish_and_delete(&stuck);
    wait_until("the failure is logged", || {
        reader.server.as_ref().unwrap().log().iter().any(|line| line["operation"] == "record")
    });
    assert!(reader.follow("PodledgerPodsBlocked").contains("still exists"));
    assert!(reader.follow("PodledgerRecordsFailing").contains("forbidden"));
    stuck[0].await_gone();

    // What `podledger uninstall` leaves, and a role that someone has edited.
    reader.bed.api.delete(WEBHOOKS).ok();
    reader.bed.api.merge(&format!("{DEPLOYMENT}/scale"), &json!({"spec": {"replicas": 0}})).ok();
    let _ = forbid_ledger_writes(&reader.bed);
    reader.take_advice("--only rbac");
    assert!(reader.bed.api.get(WEBHOOKS).is_ok() && reader.bed.api.get(DEPLOYMENT).ok()["spec"]["replicas"] == 2);

    let spec = json!({"serviceAccountName": "renamed", "containers": [{"name": "main", "image": "flyteorg/flytepropeller:v1"}]});
    Pod::create(&reader.bed.api, "default", &merged(pod::plain("propeller"), &json!({"spec": spec})));
    reader.take_advice("--only guard");
    assert!(reader.has_flag("--flyte-service-accounts=flytepropeller,*flyte-binary*,default:renamed"));

    for alert in ["CannotWatch", "ResultsUnread", "WebhookMissed", "GuardNotMatching", "CertificateExpiring"] {
        reader.follow(&format!("Podledger{alert}"));
    }
    assert!(reader.run("podledger status -A --since 3M").failure().contains("minutes or months"));
    reader.follow("PodledgerHistoryShort");
    assert!(reader.has_flag("--ledger-max-size=128Mi"));
    assert_eq!(problems(&reader.bed), "");

    reader.server.take().unwrap().process.stop();
    let advice = reader.bed.podledger("doctor --only leader").stdout;
    reader.run(&["kubectl get", "kubectl logs"].map(|start| command_in(&advice, start)).join("\n")).success();
    reader.follow("PodledgerNoJanitor");
    assert!(!reader.bed.api.list("/api/v1/pods").iter().any(pod::is_protected));
}

fn add_monitoring_and_a_certificate(reader: &mut Reader) {
    let group = "monitoring.coreos.com";
    for kind in ["ServiceMonitor", "PrometheusRule"] {
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let plural = format!("{}s", kind.to_lowercase());
        let versions = json!([{"name": "v1", "served": true, "storage": true, "schema": schema}]);
        let spec = json!({"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": versions});
        reader.bed.define(&json!({"metadata": {"name": format!("{plural}.{group}")}, "spec": spec}));
    }
    reader.follow("Alerts and dashboard");
    let rules = reader.bed.api.get(&format!("/apis/{group}/v1/namespaces/podledger/prometheusrules/podledger")).ok();
    let link = text(&rules["spec"]["groups"][0]["rules"][0]["annotations"]["runbook_url"]);
    assert_eq!(link, "https://git.example.com/main/docs/monitoring.md#podledgerpodsblocked");

    let secrets = "/api/v1/namespaces/podledger/secrets";
    let pair = reader.bed.api.get(&format!("{secrets}/podledger-tls")).ok()["data"].clone();
    reader.bed.api.post(secrets, &json!({"metadata": {"name": "podledger-cert"}, "data": pair})).ok();
    reader.follow("Certificates");
    reader.follow("Upgrade");
    assert!(reader.has_flag("--cert-secret=podledger-cert") && reader.has_flag("--ledger-max-size=128Mi"));
}

fn install_under_another_name(reader: &mut Reader) {
    let (install, upgrade) =
        ("helm install next charts/podledger -n default", "helm upgrade next charts/podledger -n default");
    let refusal = reader.run(install).failure();
    assert_eq!(command_in(&refusal, "helm "), "helm uninstall podledger -n podledger");
    reader.follow("Uninstall");
    reader.run(install).success();

    // As if the CRD had been left by a version with a field less.
    let field = "/spec/versions/0/schema/openAPIV3Schema/properties/status/properties/records/items/properties/zone";
    reader.bed.api.json_patch(&format!("{CRD}?fieldManager=helm"), &json!([{"op": "remove", "path": field}])).ok();
    let refusal = reader.run(upgrade).failure();
    reader.run(command_in(&refusal, "kubectl ")).success();
    let added_flags = refusal.split_once("again, with").map_or("", |(_, flags)| flags);
    reader.run(&format!("{upgrade}{added_flags}")).success();
    assert!(reader.bed.api.get(CRD).ok().pointer(field).is_some());
    assert_eq!(reader.bed.api.records(TEAM).len(), 1);
}

fn follow_the_docs(helm: PathBuf, major: u8) {
    let mut reader = Reader { bed: bare(), server: None, major, followed: Vec::new() };
    reader.bed.helm = helm;
    roll_out(&mut reader);
    if major == 4 {
        try_extreme_values(&mut reader);
    }
    repair(&mut reader);
    add_monitoring_and_a_certificate(&mut reader);
    install_under_another_name(&mut reader);
    for (heading, script) in sections() {
        assert!(!script.contains("helm ") || reader.followed.contains(&heading), "nothing tests {heading}");
    }
}

#[test]
fn the_commands_work_on_helm_3() {
    follow_the_docs(tools::HELM_3.program("helm"), 3);
}

#[test]
fn the_commands_work_on_helm_4() {
    follow_the_docs(tools::program("helm"), 4);
}
