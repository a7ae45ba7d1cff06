//! `explain` and `doctor`, and the refusals that they explain.

use serde_json::{Value, json};
use testbed::{
    Bed,
    flyte::{FINALIZERS, Kind, Run},
    items, merged, output,
    pod::{self, Pod},
    text, tools, values, wait_until,
};

use crate::{
    TEAM, bare,
    client::{assert_sentence, viewer},
    installed,
    ledger::{finish_and_delete, forbid_ledger_writes, start_pods},
};

/// Refuses podledger's writes to pods with the label `refused`, until the returned path is deleted.
pub fn refuse_releases(bed: &Bed) -> &'static str {
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["UPDATE"]});
    let constraints = json!({"resourceRules": [rule], "objectSelector": {"matchLabels": {"refused": "yes"}}});
    let validation =
        json!({"expression": "!request.userInfo.username.endsWith(':podledger')", "message": "images must be signed"});
    let base = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolic";
    bed.api.post(&format!("{base}ies"), &json!({"metadata": {"name": "strict"}, "spec": {"matchConstraints": constraints, "validations": [validation]}})).ok();
    bed.api
        .post(
            &format!("{base}ybindings"),
            &json!({"metadata": {"name": "strict"}, "spec": {"policyName": "strict", "validationActions": ["Deny"]}}),
        )
        .ok();
    "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings/strict"
}

/// A running pod that `refuse_releases` is known to cover: a new policy takes a moment to apply.
pub fn start_refused_pod(bed: &Bed, name: &str, run: &str) -> Pod {
    let manifest = merged(pod::opted_in(name, run), &json!({"metadata": {"labels": {"refused": "yes"}}}));
    let (pod, janitor) =
        (Pod::create(&bed.api, TEAM, &manifest), bed.api.as_user("system:serviceaccount:podledger:podledger"));
    wait_until("the policy applies", || {
        janitor.merge(&format!("{}?dryRun=All", pod.path), &json!({})).message().contains("images must be signed")
    });
    pod
}

/// What doctor found wrong, as `check: finding` lines.
pub fn problems(bed: &Bed) -> String {
    let done = bed.podledger("doctor -o json");
    let checks: Value = serde_json::from_str(&done.stdout).unwrap_or_else(|_| panic!("{done:?}"));
    let failed: Vec<_> = items(&checks).iter().filter(|check| check["ok"] == false).collect();
    assert!(failed.iter().all(|check| check["fix"].is_string()));
    assert_eq!(done.code, Some((!failed.is_empty()).into()));
    failed
        .iter()
        .map(|check| format!("{}: {}", text(&check["check"]), text(&check["found"])))
        .collect::<Vec<_>>()
        .join("\n")
}

#[track_caller]
fn await_problem(bed: &Bed, words: &str) {
    wait_until(&format!("doctor says {words}"), || problems(bed).contains(words));
}

#[test]
fn a_refused_release_is_explained_delays_no_other_pod_and_is_retried() {
    let bed = installed(&values());
    let (server, viewer, binding) = (bed.serve(), viewer(&bed), refuse_releases(&bed));
    let explain = |name: &str| bed.podledger(&format!("explain {name} --kubeconfig {}", viewer.display())).success();
    let refused = Pod::create(
        &bed.api,
        TEAM,
        &merged(pod::opted_in("refused", "run"), &json!({"metadata": {"labels": {"refused": "yes"}}})),
    );
    assert!(explain("refused").contains("waits for the pod's work to end"));
    await_problem(&bed, "policy: A dry-run release of team/refused was refused");

    refused
        .set_status(&pod::terminated(&json!({"exitCode": 137, "reason": "OOMKilled", "message": "out of memory"})))
        .delete();
    let others = start_pods(&bed, TEAM, "run", 30);
    finish_and_delete(&others);
    others.iter().for_each(Pod::await_gone);
    server.await_metric("podledger_errors_total{operation=\"release\"}", 4);
    assert_eq!(bed.api.count("/api/v1/namespaces/team/events"), 1);
    let stuck = explain("Refused");
    for words in [
        "still exists",
        "podledger.io/record (podledger)",
        "images must be signed",
        "podledger release refused -n team",
    ] {
        assert!(stuck.contains(words), "{stuck}");
    }
    assert!(
        !stuck.contains("doctor") && bed.podledger("explain refused -n team").success().contains("doctor"),
        "{stuck}"
    );
    assert_sentence(bed.podledger(&format!("doctor --kubeconfig {}", viewer.display())), "administrator's rights");
    await_problem(&bed, "stuck: 1 pod should have been released: team/refused");
    let advice = bed.podledger("doctor --only stuck").stdout;
    let commands: Vec<_> = advice.lines().filter_map(|line| line.trim().strip_prefix("podledger ")).collect();
    assert!(bed.podledger(commands[0]).success().contains("images must be signed"));
    assert!(bed.podledger(&format!("{} --dry-run", commands[1])).success().contains("team/refused"));

    bed.api.delete(binding).ok();
    refused.await_gone();
    let gone = explain("pod/refused");
    assert!(
        ["is gone", "Failed, OOMKilled", "exit code 137", "| out of memory"].iter().all(|words| gone.contains(words)),
        "{gone}"
    );

    let run = Run::start(&bed.api, TEAM, "flow", Kind::ArrayNode);
    let held = run.launch(0, &json!({})).set_status(&pod::exited(0)).delete().clone();
    let waiting = explain(&held.name);
    assert!(waiting.contains("waits for FlytePropeller") && waiting.contains("At most until"), "{waiting}");

    let foreign = Pod::create(
        &bed.api,
        TEAM,
        &merged(pod::plain("foreign"), &json!({"metadata": {"finalizers": ["example.com/keep"]}})),
    );
    foreign.delete();
    let advice = explain("foreign");
    assert!(advice.contains("does not track this pod") && advice.contains("lacks the label"), "{advice}");
    let fix = advice.lines().find(|line| line.contains("kubectl patch")).unwrap();
    output(bed.command("/bin/sh".as_ref()).args(["-c", fix]).env("PATH", tools::program("kubectl").parent().unwrap()))
        .success();
    foreign.await_gone();
}

#[test]
fn doctor_finds_each_fault_and_changes_nothing() {
    let bed = bare();
    let aborted = Run::without_workflow(&bed.api, TEAM, "aborted", Kind::Legacy);
    let pods = aborted.launch_all(3, &FINALIZERS[..1]);
    for pod in &pods[..2] {
        pod.delete().set_status(&pod::exited(137));
    }
    let before = bed.api.list("/api/v1/pods");
    let found = problems(&bed);
    for words in ["crd: ", "not installed", "2 pods that podledger would free", "left-running: 1 pod"] {
        assert!(found.contains(words), "{found}");
    }
    assert_eq!(bed.api.list("/api/v1/pods"), before);
    let early = bed.podledger(&format!("explain {} -n team", pods[2].name)).success();
    assert!(early.contains("is not installed") && !early.contains("webhook"), "{early}");

    bed.install(&json!({"ledger": {"maxSize": "8Ki"}}));
    let found = problems(&bed);
    assert!(["webhook: ", "certificate: ", "leader: "].iter().all(|check| found.contains(check)), "{found}");
    let mut server = bed.serve();
    let advice = bed.podledger("doctor --only left-running").stdout;
    let deletion = advice.lines().find_map(|line| line.trim().strip_prefix("kubectl ")).unwrap();
    bed.run("kubectl", &deletion.split(' ').chain(["--wait=false"]).collect::<Vec<_>>()).success();
    assert!(pods[2].get()["metadata"]["deletionTimestamp"].is_string());
    pods[2].delete().set_status(&pod::exited(137));
    bed.api.await_no_pods(TEAM);
    assert_eq!(problems(&bed), "");
    let flow = Run::start(&bed.api, TEAM, "flow", Kind::ArrayNode);
    flow.launch(0, &json!({}));
    assert!(!bed.podledger("doctor").success().contains("inject-finalizer"));
    flow.launch(1, &json!({"metadata": {"finalizers": [FINALIZERS[3]]}}));
    let advice = bed.podledger("doctor").success();
    let tip = advice.lines().find(|line| line.starts_with("Tip: ")).unwrap();
    assert!(tip.contains("inject-finalizer") && tip.contains("docs/flyte.md"), "{advice}");
    assert_eq!(problems(&bed), "");

    let propeller = json!({"spec": {"serviceAccountName": "renamed", "containers": [{"name": "main", "image": "flyteorg/flytepropeller:v1"}]}});
    Pod::create(&bed.api, "default", &merged(pod::plain("propeller"), &propeller));
    await_problem(&bed, "guard: Propeller runs as default:renamed");
    finish_and_delete(&start_pods(&bed, TEAM, "large", 100));
    await_problem(&bed, "ledger-size: ");
    let advice = bed.podledger("doctor --only ledger-size").stdout;
    assert!(advice.contains("--reset-then-reuse-values --set 'ledger.maxSize=2Mi'"), "{advice}");

    assert!(bed.podledger("doctor --only scope").success().contains("every namespace but kube-system and podledger"));
    bed.install(&json!({"trackNamespaces": ["team", "ingset"]}));
    assert!(problems(&bed).contains("team, ingset. Namespace ingset does not exist"));
    let outside = bed.podledger("doctor -n default --only scope,webhook");
    let failures = outside.stdout.lines().filter(|line| line.starts_with("FAIL") && line.contains("not tracked"));
    assert!(outside.code == Some(1) && failures.count() == 2, "{outside:?}");
    Pod::create(&bed.api, "default", &pod::plain("outside"));
    assert!(bed.podledger("explain outside -n default").success().contains("default is not in trackNamespaces"));

    let _restore = forbid_ledger_writes(&bed);
    await_problem(&bed, "rbac: podledger's account may not create podledgers");
    server.process.stop();
    await_problem(&bed, "leader: ");
}
