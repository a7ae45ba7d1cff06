//! Whoever can create a pod controls its labels, owners, annotations and message.

use serde_json::{Value, json};
use testbed::{
    flyte::{FINALIZERS, Kind, Run},
    items, merged,
    pod::{self, Pod},
    proxy::{Fate, Proxy},
    text, values, wait_until,
};

use crate::{TEAM, installed};

#[test]
fn nothing_that_a_pods_author_writes_skips_a_record_or_spoils_another() {
    let bed = installed(&values());
    let mut server = bed.serve();
    let victim = Run::start(&bed.api, "victim", "run", Kind::Legacy);
    let needed = victim
        .launch(0, &json!({"metadata": {"finalizers": &FINALIZERS[..1]}}))
        .set_status(&pod::exited(0))
        .delete()
        .clone();

    let owner = |name: &str, uid: &str| json!({"ownerReferences": [{"apiVersion": "flyte.lyft.com/v1alpha1", "kind": "FlyteWorkflow", "name": name, "uid": uid, "controller": true}]});
    let label = |key: &str, value: &str| json!({"labels": {key: value}});
    let mut forged_release = label("podledger.io/outcome", "Succeeded");
    forged_release["managedFields"] = json!([{"manager": "podledger", "operation": "Update", "apiVersion": "v1", "fieldsType": "FieldsV1", "fieldsV1": {"f:spec": {}}}]);
    let metadata = [
        json!({}),
        label("podledger.io/index", "99999999999999999999"),
        label("podledger.io/run", "RUN"),
        label("podledger.io/run", "run-0"),
        label("podledger.io/run", ""),
        label("podledger.io/run", &"A_".repeat(31)[..61]),
        label("podledger.io/engine", "flyte"),
        forged_release,
        owner("../../victim/flyteworkflows/run", &victim.uid),
        owner("run", &victim.uid),
        owner("run?watch=1 \n", "not a uid"),
        owner(&"é".repeat(100_000), &"u".repeat(100_000)),
        json!({"annotations": {"primary_container_name": "absent", "batch.kubernetes.io/job-completion-index": "-1"}}),
        json!({"finalizers": ["example.com/keep"]}),
    ];
    let exit = json!({"exitCode": i32::MIN, "reason": "\"\n{}".repeat(9000), "message": "\0\x1b".repeat(100_000), "finishedAt": "9999-12-31T23:59:59Z", "startedAt": "0001-01-01T00:00:01Z"});
    let hostile = |(number, metadata): (usize, &Value)| {
        let manifest =
            merged(pod::opted_in(&format!("{number}.{}", "n".repeat(240)), "run"), &json!({"metadata": metadata}));
        Pod::create(&bed.api, TEAM, &manifest)
    };
    let mut pods: Vec<_> = metadata.iter().enumerate().map(hostile).collect();
    server.await_pods("running", pods.len().try_into().unwrap());
    pods[0].edit(&json!({"labels": {"podledger.io/run": "renamed", "podledger.io/outcome": "Succeeded"}}));
    pods[1].edit(&json!({"labels": null}));
    pods[2].delete_within(i64::MAX);

    let (stripped, reused) =
        (Pod::create(&bed.api, TEAM, &pod::opted_in("reused", "run")), pod::opted_in("reused", "run"));
    stripped.set_status(&pod::running()).edit(&json!({"finalizers": null})).delete();
    pods.push(Pod::create(&bed.api, TEAM, &reused));
    for pod in &pods {
        pod.set_status(&pod::terminated(&exit));
    }
    pods.iter().for_each(Pod::await_released);
    assert_eq!(stripped.record_in(&bed.api.await_records(TEAM, pods.len() + 1))["outcome"], "Aborted");
    assert_eq!(server.count("podledger_lost_finalizers_total"), 1);
    assert_eq!(
        server.count(
            "podledger_outcomes_total{namespace=\"team\",engine=\"generic\",outcome=\"Failed\",reason=\"Other\"}"
        ),
        10
    );

    // Taking the marks off a released pod gets it a second record only in another run, and readers show one.
    server.process.kill();
    pods[3].edit(&json!({"labels": {"podledger.io/outcome": null}}));
    pods[4].edit(&json!({"labels": {"podledger.io/run": "elsewhere"}}));
    pods[5].edit(&json!({"labels": {"podledger.io/run": "elsewhere", "podledger.io/outcome": null}}));
    pods[9].edit(&json!({"ownerReferences": null, "labels": {"podledger.io/run": null, "podledger.io/outcome": null}}));
    server.restart(&bed.sandbox);
    server.await_pods("done", pods.len().try_into().unwrap());

    let (stored, shown) = (bed.api.records(""), bed.podledger("outcomes -A -o json").json());
    assert_eq!(items(&shown).len(), pods.len() + 1);
    for (number, pod) in pods.iter().enumerate() {
        pod.record_in(items(&shown));
        let own: Vec<_> = stored.iter().filter(|record| record["uid"] == *pod.uid).collect();
        let is_in_two_runs = [5, 9].contains(&number) && own.len() == 2 && own[0]["run"] != own[1]["run"];
        assert!(own.len() == 1 || is_in_two_runs, "{own:?}");
    }
    for record in &stored {
        assert!(
            record["outcome"] != "Succeeded" && record["namespace"] == TEAM && record.to_string().len() < 8 << 10,
            "{record}"
        );
    }
    let of_run = bed.podledger("outcomes -n team --run run -o json").json();
    for relabelled in &pods[..2] {
        relabelled.record_in(items(&of_run));
    }
    assert_eq!(pod::finalizers(&pods[13].get()), ["example.com/keep"]);
    assert_eq!(pod::finalizers(&needed.get()).len(), 2);
    assert_eq!(server.logged_errors(), [] as [Value; 0]);
    for command in
        ["outcomes -n team -o wide", "status -A", "status run -n team", &format!("explain {} -n team", pods[2].name)]
    {
        bed.podledger(command).success();
    }
}

#[test]
fn a_pod_that_is_relabelled_recorded_and_gone_while_the_watch_is_down_is_shown_with_its_true_ending() {
    let bed = installed(&values());
    let proxy = Proxy::start(&bed);
    let server = bed.serve_behind(&proxy);
    let pod = Pod::create(&bed.api, TEAM, &pod::opted_in("moved", "first"));
    server.await_pods("running", 1);

    proxy.set_rule(|_, path| if path.starts_with("/api/v1/pods") { Fate::Refuse(410) } else { Fate::Pass });
    proxy.cut_watches();
    pod.edit(&json!({"labels": {"podledger.io/run": "second"}})).set_status(&pod::exited(0)).delete();
    bed.podledger("release moved -n team").success();
    pod.await_gone();
    let first = pod.record_in(&bed.api.records(TEAM)).clone();
    // Records are stamped in whole seconds.
    wait_until("a new record would be later", || *pod::stamp(-1) > *text(&first["recordedAt"]));
    proxy.pass_all();

    wait_until("the janitor is done with the pod", || server.count("podledger_pods") == 0);
    assert_eq!(pod.record_in(items(&bed.podledger("outcomes -n team -o json").json()))["outcome"], "Succeeded");
}
