//! Whose settings `release` takes, what it records, and which of its pods a janitor protects again.

use std::{
    io::{BufRead, BufReader, Write},
    process::Stdio,
};

use serde_json::{Value, json};
use testbed::{
    flyte::{Kind, Run},
    merged, output,
    pod::{self, FINALIZER, Pod},
    proxy::{Fate, Proxy},
    values,
};

use crate::{
    TEAM, assert_fields, installed,
    ledger::{finish_and_delete, start_pods},
};

const RELEASED: &str = "podledger.io/released";

#[test]
fn a_tenants_deployment_cannot_give_the_client_its_settings() {
    let bed = installed(&values());
    // It is listed before podledger's namespace, and one of its accounts has a cluster role, as many do.
    bed.api.namespace("acme");
    bed.run("kubectl", &["create", "clusterrolebinding", "acme", "--clusterrole=view", "--serviceaccount=acme:ci"])
        .success();
    let labels = json!({"app.kubernetes.io/name": "podledger", "app.kubernetes.io/component": "server"});
    let arguments =
        ["serve", "--namespace=acme", "--name=acme", "--track-namespaces=nowhere", "--ledger-messages=false"];
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": "app", "args": arguments}]}});
    let impostor = json!({"metadata": {"name": "acme", "labels": labels}, "spec": {"selector": {"matchLabels": labels}, "template": template}});
    bed.api.post("/apis/apps/v1/namespaces/acme/deployments", &impostor).ok();
    let pod = Pod::create(&bed.api, TEAM, &pod::protected("ended", "run"));
    pod.set_status(&pod::terminated(&json!({"exitCode": 3, "message": "no such shard"}))).delete();

    bed.podledger("release --all -A --yes").success();
    assert!(!pod.exists());
    // A client that had found no settings at all would have left the message out.
    assert_fields(pod.record_in(&bed.api.records(TEAM)), &json!({"outcome": "Failed", "message": "no such shard"}));
}

#[test]
fn release_records_pods_that_end_during_its_prompt_and_stores_no_guess() {
    let bed = installed(&values());
    let [failing, forced, running] = ["failing", "forced", "running"]
        .map(|name| Pod::create(&bed.api, TEAM, &pod::protected(name, "run")).set_status(&pod::running()).clone());
    let mut command = bed.client(&bed.api.url, "release --all -n team");
    let mut release = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let (mut stderr, mut prompt) = (BufReader::new(release.stderr.take().unwrap()), Vec::new());
    while !prompt.ends_with(b"[y/N]") {
        assert_ne!(stderr.read_until(b']', &mut prompt).unwrap(), 0, "no prompt: {}", prompt.escape_ascii());
    }

    failing.set_status(&pod::exited(3)).delete();
    forced.delete();
    release.stdin.take().unwrap().write_all(b"y\n").unwrap();
    let complaints = std::io::read_to_string(stderr).unwrap();
    assert!(release.wait().unwrap().success(), "{complaints}");
    assert!(!failing.exists() && !forced.exists() && !pod::is_protected(&running.get()));
    let records = bed.api.records(TEAM);
    assert_fields(failing.record_in(&records), &json!({"outcome": "Failed", "exitCode": 3}));
    assert_fields(forced.record_in(&records), &json!({"outcome": "Aborted", "exitCode": null}));
    assert_eq!(records.len(), 2);

    // Only its workflow can say whether this task raised an exception.
    let run = Run::start(&bed.api, TEAM, "flow", Kind::Legacy);
    let unjudged = run.launch(0, &json!({"metadata": {"finalizers": [FINALIZER]}}));
    unjudged.set_status(&pod::exited(0)).delete();
    let proxy = Proxy::start(&bed);
    proxy.inflict(Fate::Refuse(500), |_, path| path.contains("/flyteworkflows"));
    let done = output(&mut bed.client(&proxy.url, "release --all -n team --yes"));
    assert!(done.stdout.contains(&unjudged.uid) && !unjudged.exists(), "{done:?}");
    assert_eq!(bed.api.records(TEAM), records);
}

#[test]
fn a_janitor_that_starts_protects_every_unfinished_pod_but_those_released_by_name_or_run() {
    let bed = installed(&values());
    let mut server = bed.serve();
    let [by_name, by_run, other] = ["named", "chosen", "other"].map(|run| start_pods(&bed, TEAM, run, 1).remove(0));
    let mark = |pod: &Pod| pod.get()["metadata"]["labels"][RELEASED].clone();
    let assert_only_the_other_is_protected_again = || {
        other.await_protected();
        // A whole life later, the janitor has had its chance to adopt the rest.
        let witness = start_pods(&bed, TEAM, "witness", 1);
        finish_and_delete(&witness);
        witness[0].await_gone();
        assert!(!pod::is_protected(&by_name.get()) && !pod::is_protected(&by_run.get()));
    };

    server.process.stop();
    for which in ["named-0", "--run chosen --yes", "--all --yes"] {
        bed.podledger(&format!("release {which} -n team")).success();
    }
    assert!(!bed.api.list("/api/v1/pods").iter().any(pod::is_protected));
    server = bed.serve();
    assert_only_the_other_is_protected_again();
    assert_eq!([&by_name, &by_run, &other].map(mark), [json!("true"), json!("true"), Value::Null]);

    let mut change = |values| {
        server.process.stop();
        bed.install(&values);
        server = bed.serve();
    };
    change(json!({"mode": "observe"}));
    other.await_released();
    change(json!({"mode": "protect"}));
    assert_only_the_other_is_protected_again();

    let copied = merged(pod::opted_in("copy", "named"), &json!({"metadata": {"labels": {RELEASED: "true"}}}));
    let copy = Pod::create(&bed.api, TEAM, &copied);
    assert!(pod::is_protected(&copy.get()) && mark(&copy).is_null());
}
