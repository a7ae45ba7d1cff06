//! What podledger's own account and tenants can and cannot do.

use serde_json::json;
use testbed::{
    Client, NAMESPACE,
    pod::{self, FINALIZER, Pod},
    values, wait_until,
};

use crate::{TEAM, installed};

#[test]
fn our_account_can_change_only_our_finalizers_labels_and_bundle() {
    let bed = installed(&values());
    let us = Client::new(bed.api.url.clone(), bed.token(NAMESPACE, "podledger"));
    let metadata = json!({"metadata": {"finalizers": ["example.com/keep", "flyte/array"], "labels": {"app": "web"}}});
    let pod = Pod::create(&bed.api, TEAM, &testbed::merged(pod::plain("victim"), &metadata));
    let swap = json!({"spec": {"containers": [{"name": "main", "image": "other"}]}});
    wait_until("the policy is in force", || !us.strategic(&format!("{}?dryRun=All", pod.path), &swap).is_ok());

    let removing = |name: &str| json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [name]}});
    for (patch, is_allowed) in [
        (swap.clone(), false),
        (json!({"metadata": {"labels": {"app": "other"}}}), false),
        (json!({"metadata": {"labels": {"app": null}}}), false),
        (json!({"metadata": {"annotations": {"a": "b"}}}), false),
        (
            json!({"metadata": {"ownerReferences": [{"apiVersion": "v1", "kind": "Pod", "name": "gone", "uid": "1"}]}}),
            false,
        ),
        (json!({"metadata": {"finalizers": ["example.com/new"]}}), false),
        (removing("example.com/keep"), false),
        (json!({"metadata": {"finalizers": [FINALIZER], "labels": {"podledger.io/run": "run"}}}), true),
        (removing("flyte/array"), true),
    ] {
        let reply = us.strategic(&pod.path, &patch);
        assert!(
            if is_allowed { reply.is_ok() } else { reply.message().contains("podledger may") },
            "{patch}: {reply:?}"
        );
    }
    pod.delete();
    assert!(!us.strategic(&pod.path, &testbed::merged(swap, &removing(FINALIZER))).is_ok());

    let webhooks = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/podledger";
    for (change, is_allowed) in [
        (json!({"clientConfig": {"url": "https://127.0.0.1:1"}}), false),
        (json!({"failurePolicy": "Fail"}), false),
        (json!({"matchConditions": null}), false),
        (
            json!({"rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["secrets"], "operations": ["*"]}]}),
            false,
        ),
        (json!({"$patch": "delete"}), false),
        (json!({"clientConfig": {"caBundle": "AAAA"}}), true),
    ] {
        let mut webhook = change.clone();
        webhook["name"] = "inject.podledger.io".into();
        let reply = us.strategic(webhooks, &json!({"webhooks": [webhook]}));
        assert!(
            if is_allowed { reply.is_ok() } else { reply.message().contains("only the caBundle") },
            "{change}: {reply:?}"
        );
    }

    let run = testbed::flyte::Run::start(&bed.api, TEAM, "run", testbed::flyte::Kind::Legacy);
    for reply in [
        us.merge(&run.path, &json!({})),
        us.delete(&run.path),
        us.delete(&pod.path),
        us.post("/api/v1/namespaces/team/pods", &pod::plain("new")),
        us.merge(&format!("{}/status", pod.path), &json!({})),
        us.get("/api/v1/namespaces/podledger/secrets"),
        us.post("/api/v1/namespaces/podledger/secrets", &json!({"metadata": {"name": "other"}})),
    ] {
        assert_eq!(reply.status, 403, "{reply:?}");
    }
}

#[test]
fn tenant_roles_read_ledgers_and_cannot_write_them() {
    let bed = installed(&values());
    let _aggregator = bed.controllers("clusterrole-aggregation", &[]);
    for role in ["view", "edit", "admin"] {
        bed.run("kubectl", &["create", "rolebinding", role, "-n", TEAM, "--clusterrole", role, "--user", role])
            .success();
        let can = |verb, namespace| {
            bed.run("kubectl", &["auth", "can-i", verb, "podledgers", "-n", namespace, "--as", role]).code == Some(0)
        };
        wait_until("the role can list ledgers", || can("list", TEAM));
        assert!(
            !can("list", "default") && !["create", "update", "patch", "delete"].iter().any(|verb| can(verb, TEAM)),
            "{role}"
        );
    }
}
