//! The webhook, as the API server and as anyone else calls it.

use std::{io::Write, net::TcpStream};

use serde_json::{Value, json};
use testbed::{
    flyte::{Kind, Run},
    in_parallel, merged,
    pod::{self, FINALIZER, Pod},
    values, wait_until,
};

use crate::{TEAM, assert_fields, installed};

#[test]
fn only_our_pods_are_changed_and_only_in_what_we_name() {
    let bed = installed(&values());
    let mut server = bed.serve();
    let create = |namespace: &str, manifest: &Value| {
        bed.api.post(&format!("/api/v1/namespaces/{namespace}/pods?dryRun=All"), manifest).ok()
    };
    let (legacy, array) =
        (Run::start(&bed.api, TEAM, "old", Kind::Legacy), Run::start(&bed.api, TEAM, "new", Kind::ArrayNode));
    let labelled = |manifest, labels: Value| merged(manifest, &json!({"metadata": {"labels": labels}}));

    let calls = server.count("podledger_admission_seconds_count");
    for (namespace, manifest) in [
        (TEAM, pod::plain("plain")),
        (TEAM, merged(legacy.manifest(0, 0), &json!({"metadata": {"ownerReferences": null}}))),
        (TEAM, labelled(legacy.manifest(0, 0), json!({"podledger.io/track": "False"}))),
        ("kube-system", pod::opted_in("system", "run")),
        ("podledger", pod::opted_in("own", "run")),
    ] {
        let metadata = &create(namespace, &manifest)["metadata"];
        assert_fields(metadata, &json!({"labels": manifest["metadata"]["labels"], "finalizers": null}));
    }
    assert_eq!(server.count("podledger_admission_seconds_count"), calls, "an untracked pod waited for the webhook");

    let ordinary =
        merged(legacy.manifest(0, 0), &json!({"metadata": {"name": "old-n2-0"}, "spec": pod::plain("")["spec"]}));
    assert_eq!(pod::finalizers(&create(TEAM, &ordinary)), [FINALIZER]);
    for run in [&legacy, &array] {
        let unknown_to_us = json!({"metadata": {"finalizers": ["example.com/keep"]}, "spec": {"schedulerName": "other", "hostname": "kept"}});
        let manifest = merged(run.manifest(27, 1), &unknown_to_us);
        let created = create(TEAM, &manifest);
        assert_eq!(pod::finalizers(&created), ["example.com/keep", FINALIZER]);
        let ours = json!({
            "podledger.io/engine": "flyte", "podledger.io/run": run.name, "podledger.io/step": "n2",
            "podledger.io/index": "27", "podledger.io/attempt": "1", "podledger.io/owner-uid": run.uid,
        });
        assert_eq!(created["metadata"]["labels"], merged(manifest["metadata"]["labels"].clone(), &ours));
        assert_eq!(created["spec"], create("kube-system", &manifest)["spec"]);
    }

    let long_owner =
        json!([{"apiVersion": "batch/v1", "kind": "Job", "name": "x".repeat(80), "uid": "1", "controller": true}]);
    let metadata =
        json!({"name": null, "generateName": "a-", "ownerReferences": long_owner, "finalizers": [FINALIZER]});
    let copied = json!({"podledger.io/track": "TRUE", "podledger.io/outcome": "Failed"});
    let created = create(TEAM, &labelled(merged(pod::plain(""), &json!({"metadata": metadata})), copied));
    assert_eq!(pod::finalizers(&created), [FINALIZER]);
    assert_fields(
        &created["metadata"]["labels"],
        &json!({"podledger.io/engine": "generic", "podledger.io/run": null, "podledger.io/outcome": null}),
    );

    assert!(server.process.stop().success());
    let missed = Pod::create(&bed.api, TEAM, &pod::opted_in("missed", "run"));
    let ended = Pod::create(&bed.api, TEAM, &pod::opted_in("ended", "run"));
    ended.set_status(&pod::exited(0));
    assert!(!pod::is_protected(&missed.get()));
    server.restart(&bed.sandbox);
    wait_until("the pod is adopted", || pod::is_protected(&missed.get()));
    wait_until("the ended pod is marked", || ended.get()["metadata"]["labels"]["podledger.io/outcome"] == "Succeeded");
    server.await_metric("podledger_adopted_pods_total", 1);
    assert_eq!((server.count("podledger_adopted_pods_total"), bed.api.records(TEAM).len()), (1, 1));
}

#[test]
fn bad_slow_and_huge_requests_get_a_clear_refusal_and_harm_nothing() {
    let bed = installed(&values());
    let server = bed.serve();
    let url = format!("https://{}/", server.webhook);
    let send = |body: &str| {
        testbed::agent()
            .post(&url)
            .header("expect", "100-continue")
            .send(body)
            .map(|mut reply| (reply.status().as_u16(), reply.body_mut().read_to_string().unwrap()))
    };
    let review = |object: Value| {
        json!({"request": {"uid": "1", "operation": "CREATE", "namespace": TEAM, "object": object}}).to_string()
    };

    for (body, status, cause) in [
        (String::new(), 400, "EOF"),
        ("{}".into(), 400, "missing field `request`"),
        (review(Value::Null), 400, "missing field `object`"),
        (review(json!({"metadata": {"finalizers": "hunter2"}, "spec": {}})), 400, "wrong type"),
        ("[".repeat(100_000), 400, "not an AdmissionReview"),
        (format!("[{}0]", "{},".repeat(1_000_000)), 413, "JSON elements"),
        (" ".repeat(9 << 20), 413, "over the limit of 8 MiB"),
    ] {
        let reply = send(&body).unwrap();
        assert!(reply.0 == status && reply.1.contains(cause), "{reply:?}");
    }
    let large = review(merged(
        pod::opted_in("large", "run"),
        &json!({"metadata": {"annotations": {"a": "x".repeat(6 << 20)}}}),
    ));
    assert!(send(&large).unwrap().1.contains("JSONPatch"));

    let stalled: Vec<_> = (0..300).map(|_| TcpStream::connect(server.webhook).unwrap()).collect();
    for mut stream in &stalled {
        stream.write_all(&[0x16, 3, 1]).unwrap();
    }
    in_parallel(0..48, |_| send(&large).is_ok());
    assert!(pod::is_protected(&Pod::create(&bed.api, TEAM, &pod::opted_in("real", "run")).get()));
    assert!(server.process.peak_mib() < 200.0, "{} MiB is near the chart's limit", server.process.peak_mib());
    assert!(server.answers("/healthz") && !server.process.log().contains("hunter2"));
}
