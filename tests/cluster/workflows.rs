//! Held pods whose workflow cannot be read, or will never save them.

use serde_json::json;
use testbed::{
    flyte::{FINALIZERS, Kind, Run, Saved},
    pod::{self, FINALIZER, Pod},
    proxy::{Fate, Proxy},
    values, wait_until,
};

use crate::{TEAM, assert_fields, installed};

fn is_workflow_read(_method: &str, path: &str) -> bool {
    path.contains("/flyteworkflows/")
}

/// A deleted subtask that exited 0, with Flyte's finalizer.
fn succeed_and_delete(run: &Run, index: u32) -> Pod {
    run.launch(index, &json!({"metadata": {"finalizers": &FINALIZERS[..1]}}))
        .set_status(&pod::exited(0))
        .delete()
        .clone()
}

#[test]
fn an_exit_0_waits_past_the_cap_until_its_workflow_is_read_and_needs_no_watch() {
    let bed = installed(&json!({"flyte": {"holdCap": "1s"}}));
    let run = Run::start(&bed.api, TEAM, "run", Kind::Legacy);
    run.save(&[Saved::Failed, Saved::Running]);
    let proxy = Proxy::start(&bed);
    proxy.inflict(Fate::Refuse(500), |_, path| path.contains("/flyteworkflows"));
    let server = bed.serve_behind(&proxy);

    let raised = succeed_and_delete(&run, 0);
    wait_until("the pod counts as blocked", || {
        assert_eq!(bed.api.records(TEAM).first(), None, "a failed read was taken for an answer");
        server.count("podledger_oldest_blocked_seconds") >= 3
    });
    assert!(pod::is_protected(&raised.get()));

    proxy
        .inflict(Fate::Refuse(403), |method, path| path.contains("/flyteworkflows") && !is_workflow_read(method, path));
    raised.await_gone();
    assert_fields(raised.record_in(&bed.api.records(TEAM)), &json!({"outcome": "Failed", "reason": "TaskError"}));
    server.await_pods("held", 0);

    // It is not deleted, so no cap ends its hold: only another read can.
    let held = run.launch(1, &json!({})).set_status(&pod::exited(0)).clone();
    server.await_pods("held", 1);
    run.save(&[Saved::Failed, Saved::Succeeded]);
    held.await_released();
    assert_eq!(held.record_in(&bed.api.records(TEAM))["outcome"], "Succeeded");
}

#[test]
fn a_proxys_404_does_not_mean_that_a_workflow_is_gone_but_a_deleted_crd_does() {
    let bed = installed(&values());
    let run = Run::start(&bed.api, TEAM, "run", Kind::Legacy);
    let proxy = Proxy::start(&bed);
    proxy.inflict(Fate::NoRoute, |_, path| path.contains("flyte.lyft.com"));
    let server = bed.serve_behind(&proxy);

    let unsaved = succeed_and_delete(&run, 0);
    let assert_kept = || {
        assert!(unsaved.exists(), "an unsaved pod was freed");
        assert_eq!(pod::finalizers(&unsaved.get()), [FINALIZERS[0], FINALIZER]);
    };
    wait_until("the read is tried again", || {
        assert_kept();
        proxy.arrivals(is_workflow_read).len() >= 3
    });
    proxy.pass_all();
    server.await_pods("held", 1);
    assert_kept();

    bed.run("kubectl", &["delete", "crd", "flyteworkflows.flyte.lyft.com"]).success();
    // No watch can tell of this one's workflow, and the API server's own 404 for it is now plain text too.
    let orphan = succeed_and_delete(&Run::without_workflow(&bed.api, TEAM, "orphan", Kind::Legacy), 0);
    for pod in [unsaved, orphan] {
        pod.await_gone();
        pod.record_in(&bed.api.records(TEAM));
    }
}

#[test]
fn deleting_a_namespace_ends_its_pods_holds_and_takes_flytes_finalizers_off() {
    let bed = installed(&values());
    let (server, _controllers) = (bed.serve(), bed.controllers("namespace", &[]));
    let run = Run::start(&bed.api, TEAM, "run", Kind::ArrayNode);
    let pods = [
        succeed_and_delete(&run, 0),
        run.launch(1, &json!({})).set_status(&pod::exited(0)).clone(),
        run.launch(2, &json!({"metadata": {"finalizers": [FINALIZERS[3]]}})).set_status(&pod::exited(3)).clone(),
    ];
    let elsewhere = succeed_and_delete(&Run::start(&bed.api, "other", "run", Kind::ArrayNode), 0);
    server.await_metric("podledger_pods", 4);
    server.await_metric("podledger_pods{state=\"held\"}", 3);

    // Kubernetes deletes a namespace's pods first, and the workflow only when they have gone.
    bed.api.delete("/api/v1/namespaces/team").ok();
    wait_until("the namespace is gone", || bed.api.get("/api/v1/namespaces/team").status == 404);
    let logged = server.logged_records();
    assert_eq!(pods.each_ref().map(|pod| pod.record_in(&logged)["exitCode"].clone()), [0, 0, 3]);
    assert_eq!(pod::finalizers(&elsewhere.get()), [FINALIZERS[0], FINALIZER]);
}
