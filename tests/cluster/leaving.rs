//! The ways out: `release`, `uninstall`, and kubectl alone.

use std::{fs::File, thread, time::Duration};

use serde_json::json;
use testbed::{
    merged, output,
    pod::{self, Pod},
    proxy::{Fate, Proxy, is_pod_list, is_pod_patch},
    tools, values, wait_until,
};

use crate::{
    TEAM, installed,
    ledger::{finish_and_delete, start_pods},
};

#[test]
fn release_records_ended_pods_and_touches_only_our_finalizer_with_the_server_down() {
    let bed = installed(&values());
    let mut server = bed.serve();
    let (first, second, elsewhere) = (
        start_pods(&bed, TEAM, "first", 4),
        start_pods(&bed, TEAM, "second", 2),
        start_pods(&bed, "other", "third", 2),
    );
    let shared = Pod::create(
        &bed.api,
        TEAM,
        &merged(pod::opted_in("shared", "first"), &json!({"metadata": {"finalizers": ["flyte/array"]}})),
    );
    server.process.stop();
    for pod in [&first[0], &first[1], &shared, &elsewhere[0]] {
        pod.set_status(&pod::exited(3)).delete();
    }

    let plan = bed.podledger("release --run FIRST -n team --dry-run").success();
    assert!(plan.contains("team/first-0 (recorded as Failed)") && plan.contains("team/first-2 (no record)"), "{plan}");
    assert!(bed.podledger("release --all -A").failure().contains("--yes"));
    assert!(bed.podledger("release first-0 typo -n team").failure().contains("no pod named typo"));
    assert!(bed.podledger("release --run typo -n team").failure().contains("No run named"));
    assert!(bed.api.records("").is_empty() && first.iter().all(|pod| pod::is_protected(&pod.get())));

    bed.podledger("release pod/first-0 -n team").success();
    assert!(!first[0].exists() && first[1].exists());
    let labels = shared.get()["metadata"]["labels"].clone();
    let answer = File::open(bed.sandbox.write("answer", "Y\r\n")).unwrap();
    output(bed.command(&bed.binary).args(["release", "--run", "first", "-n", TEAM]).stdin(answer)).success();
    crate::assert_fields(&shared.get()["metadata"], &json!({"finalizers": ["flyte/array"], "labels": labels}));
    assert!(!pod::is_protected(&first[3].get()) && pod::is_protected(&second[0].get()));
    assert_eq!(bed.api.records("").len(), 3);

    server.restart(&bed.sandbox);
    elsewhere[0].await_gone();
    server.await_pods("done", 1);
    assert_eq!(bed.api.records("").len(), 4);
    assert!(!pod::is_protected(&first[3].get()), "a released pod was adopted");
    server.process.stop();

    let page = std::fs::read_to_string("docs/install.md").unwrap();
    let recipe =
        page.split("```").find(|block| block.contains("deleteFromPrimitiveList")).unwrap().trim_start_matches("sh");
    let path = format!("{}:{}", tools::program("kubectl").parent().unwrap().display(), std::env::var("PATH").unwrap());
    let stripped = Pod::create(
        &bed.api,
        TEAM,
        &merged(pod::plain("stripped"), &json!({"metadata": {"finalizers": [pod::FINALIZER, "example.com/keep"]}})),
    );
    output(bed.command("bash".as_ref()).args(["-ec", recipe]).env("PATH", path)).success();
    assert!(!bed.api.list("/api/v1/pods").iter().any(pod::is_protected));
    assert_eq!(pod::finalizers(&stripped.get()), ["example.com/keep"]);
}

#[test]
fn release_prints_the_records_that_it_cannot_store() {
    let bed = installed(&values());
    let pod = Pod::create(
        &bed.api,
        TEAM,
        &merged(pod::opted_in("ended", "run"), &json!({"metadata": {"finalizers": [pod::FINALIZER]}})),
    );
    pod.set_status(&pod::exited(3)).delete();
    bed.run("kubectl", &["delete", "crd", "podledgers.podledger.io"]).success();
    let done = bed.podledger("release --all -A --yes");
    assert!(done.stderr.contains("cannot be stored") && done.success().contains(&pod.uid));
    assert!(!pod.exists());
}

#[test]
fn after_an_uninstall_under_load_no_pod_has_our_finalizer_and_the_ledgers_stay() {
    let bed = installed(&values());
    let mut server = bed.serve();
    let pods = start_pods(&bed, TEAM, "run", 50);
    let (ended_before, ended_during) = (&pods[..10], &pods[10..20]);
    finish_and_delete(ended_before);
    ended_before.iter().for_each(Pod::await_gone);
    let earlier = bed.api.records(TEAM);
    let assert_records_stay = || {
        let records = bed.api.records(TEAM);
        assert!(ended_before.iter().all(|pod| pod.record_in(&records) == pod.record_in(&earlier)));
        assert!(ended_during.iter().all(|pod| pod.record_in(&records)["outcome"] == "Succeeded"));
    };
    // The hook's account and roles, as Helm would make them.
    let hook = bed
        .run(
            "helm",
            &["template", "podledger", "charts/podledger", "-n", "podledger", "-s", "templates/hooks/uninstall.yaml"],
        )
        .success();
    bed.run("kubectl", &["apply", "-f", bed.sandbox.write("hook.yaml", hook).to_str().unwrap()]).success();
    let kubeconfig =
        bed.write_kubeconfig("hook", &bed.api.url, &json!({"token": bed.token("podledger", "podledger-uninstall")}));

    thread::scope(|scope| {
        let uninstall = scope.spawn(|| {
            bed.podledger(&format!("uninstall --yes -n podledger --kubeconfig {}", kubeconfig.display())).success()
        });
        let mut created = 0;
        wait_until("the Deployment is scaled down", || {
            created += 1;
            start_pods(&bed, TEAM, &format!("during-{created}"), 5);
            bed.api.get("/apis/apps/v1/namespaces/podledger/deployments/podledger").ok()["spec"]["replicas"] == 0
        });
        // The uninstall waits out a killed janitor's Lease, so these pods have ended by the time that it releases them.
        server.process.kill();
        finish_and_delete(ended_during);
        pods[49].await_released();
        // A create that was admitted before the webhooks went, and lands late.
        Pod::create(
            &bed.api,
            TEAM,
            &merged(pod::opted_in("late", "run"), &json!({"metadata": {"finalizers": [pod::FINALIZER]}})),
        );
        uninstall.join().unwrap();
    });
    bed.run("kubectl", &["delete", "-f", bed.sandbox.directory.join("hook.yaml").to_str().unwrap()]).success();
    bed.run("helm", &["uninstall", "podledger", "-n", "podledger"]).success();
    assert!(!bed.api.list("/api/v1/pods").iter().any(pod::is_protected));
    assert_records_stay();

    bed.install(&values());
    let _server = bed.serve();
    finish_and_delete(&start_pods(&bed, TEAM, "again", 1));
    wait_until("the new install records", || bed.api.records(TEAM).iter().any(|record| record["run"] == "again"));
    assert_records_stay();
    pods[20..].iter().for_each(Pod::await_protected);
}

#[test]
fn uninstall_pauses_between_passes_when_the_finalizer_keeps_coming_back() {
    let bed = installed(&values());
    Pod::create(&bed.api, TEAM, &pod::protected("stubborn", "run"));
    let proxy = Proxy::start(&bed);
    proxy.inflict(Fate::Undo, is_pod_patch);
    let _uninstall = bed.sandbox.spawn("uninstall", &mut bed.client(&proxy.url, "uninstall --yes -n podledger"));

    wait_until("it has made three passes", || proxy.arrivals(is_pod_list).len() >= 3);
    let lists = proxy.arrivals(is_pod_list);
    assert!(!proxy.arrivals(is_pod_patch).is_empty(), "it never tried to release the pod");
    assert!(lists[2] - lists[0] >= Duration::from_secs(3), "three passes took {:?}", lists[2] - lists[0]);
}
