//! What `docs/jobs.md` says about the controllers that replace a deleted pod.

use serde_json::{Value, json};
use testbed::{
    merged,
    pod::{self, Pod},
    text, values, wait_for, wait_until,
};

use crate::{TEAM, assert_fields, installed, jobs::exited_now};

#[test]
fn only_a_stateful_set_cannot_replace_a_pod_that_podledger_holds() {
    let bed = installed(&values());
    let _controllers = bed.controllers("statefulset,daemonset,deployment,replicaset,job", &[]);
    let mut server = bed.serve();
    let pods_of = |label: &str| bed.api.list(&format!("/api/v1/namespaces/team/pods?labelSelector={label}"));
    let await_pod = |app: &str, unlike: &str| {
        let find = || pods_of(&format!("app%3D{app}")).into_iter().find(|it| it["metadata"]["uid"] != unlike);
        Pod::of(&bed.api, &wait_for(&format!("{app} has a new pod"), testbed::PATIENCE, find))
    };
    let [stateful, daemon, deployed] = ["statefulsets", "daemonsets", "deployments"].map(|kind| {
        let spec = merged(pod::plain("")["spec"].take(), &json!({"restartPolicy": "Always"}));
        let spec = merged(spec, &json!({"tolerations": [{"operator": "Exists"}]}));
        let template = json!({"metadata": {"labels": {"app": kind, "podledger.io/track": "true"}}, "spec": spec});
        let spec = json!({"selector": {"matchLabels": {"app": kind}}, "template": template});
        bed.api
            .post(&format!("/apis/apps/v1/namespaces/team/{kind}"), &json!({"metadata": {"name": kind}, "spec": spec}))
            .ok();
        await_pod(kind, "")
    });

    let page = std::fs::read_to_string("docs/jobs.md").unwrap();
    let example: Value = serde_saphyr::from_str(page.split("```").nth(1).unwrap().trim_start_matches("yaml")).unwrap();
    bed.api.post("/apis/batch/v1/namespaces/team/jobs", &example).ok();
    let run = format!("podledger.io/run%3D{}", text(&example["metadata"]["name"]));
    wait_until("the example's pods are tracked", || pods_of(&run).len() == 4);

    // The controller updates this count in the same pass in which it would replace a pod.
    let await_ready = |count: u64| {
        wait_until(&format!("the StatefulSet has {count} ready"), || {
            let set = bed.api.get("/apis/apps/v1/namespaces/team/statefulsets/statefulsets").ok();
            set["status"]["readyReplicas"].as_u64().unwrap_or_default() == count
        });
    };
    for pod in [&stateful, &daemon, &deployed] {
        pod.set_status(&pod::running());
    }
    await_ready(1);
    server.process.stop();
    for pod in [&stateful, &daemon, &deployed] {
        pod.delete_within(30).set_status(&exited_now(143)).delete();
    }
    await_pod("deployments", &deployed.uid);
    await_pod("daemonsets", &daemon.uid);
    await_ready(0);
    let left: Vec<_> = pods_of("app%3Dstatefulsets").iter().map(|it| it["metadata"]["uid"].clone()).collect();
    assert_eq!(left, [json!(stateful.uid)]);

    bed.podledger(&format!("release {} -n team", stateful.name)).success();
    assert_eq!(await_pod("statefulsets", &stateful.uid).name, stateful.name);
    server.restart(&bed.sandbox);
    let records = bed.api.await_records(TEAM, 3);
    assert_fields(
        stateful.record_in(&records),
        &json!({"run": "statefulsets", "outcome": "Aborted", "reason": "Deleted"}),
    );
    assert_fields(
        deployed.record_in(&records),
        &json!({"workflow": "deployments", "outcome": "Aborted", "reason": "Deleted"}),
    );
}
