//! Each run's own result, as the janitor stores it.

use serde_json::{Value, json};
use testbed::{
    Bed, PATIENCE,
    flyte::{
        Kind, Run, Saved,
        action::{self, Action},
    },
    items, merged,
    pod::{self, Pod},
    proxy::Proxy,
    text, values, wait_for,
};

use crate::{TEAM, assert_fields, installed, jobs::Job};

/// In the order of their runs' names.
fn await_results(bed: &Bed, count: usize) -> Vec<Value> {
    let mut results = wait_for(&format!("{count} results are stored"), PATIENCE, || {
        let pages = bed.api.list("/apis/podledger.io/v1alpha1/podledgers");
        let results: Vec<_> = pages.iter().flat_map(|page| items(&page["status"]["runs"])).cloned().collect();
        (results.len() >= count).then_some(results)
    });
    results.sort_by_key(|result| text(&result["run"]).to_owned());
    assert_eq!(results.len(), count, "{results:?}");
    results
}

/// A workflow, a root action and a Job, each with a pod that is recorded and gone.
fn start_runs(bed: &Bed, prefix: &str) -> (Run, Action, Job) {
    let workflow = Run::start(&bed.api, TEAM, &format!("{prefix}-1"), Kind::ArrayNode);
    let root = Action::root(&bed.api, TEAM, &format!("{prefix}-2"), &json!({"shortName": "main"}));
    let cron = json!({"apiVersion": "batch/v1", "kind": "CronJob", "name": "nightly", "uid": workflow.uid});
    let job = Job::create(&bed.api, &format!("{prefix}-3"), &json!({"metadata": {"ownerReferences": [cron]}}));
    let child = root.child("a1", &json!({}));
    let pods = [
        workflow.launch(0, &json!({})),
        child.launch(0, &[]),
        Pod::create(&bed.api, TEAM, &merged(pod::opted_in(prefix, ""), &job.as_owner())),
    ];
    for pod in &pods {
        pod.set_status(&pod::exited(0)).delete();
    }
    workflow.save(&[Saved::Succeeded]);
    child.set_status(&action::status(&[("Completed", 0)]));
    pods.iter().for_each(Pod::await_gone);
    (workflow, root, job)
}

fn fail(bed: &Bed, (workflow, root, job): &(Run, Action, Job)) {
    workflow.set_status(&json!({"phase": 5, "error": {"message": "no data"}, "stoppedAt": pod::stamp(0)}));
    root.set_status(&merged(
        action::status(&[("PermanentFailure", 0)]),
        &json!({"errorState": {"message": "no data"}}),
    ));
    let condition = |kind| json!({"type": kind, "status": "True", "reason": "DeadlineExceeded", "message": "late", "lastTransitionTime": pod::stamp(0)});
    let status = json!({"startTime": pod::stamp(-9), "conditions": (["FailureTarget", "Failed"].map(condition))});
    bed.api.merge(&format!("{}/status", job.path), &json!({"status": status})).ok();
}

#[test]
fn a_run_gets_one_result_for_one_write_also_if_it_ends_while_podledger_is_down() {
    let bed = installed(&values());
    action::install(&bed);
    let proxy = Proxy::start(&bed);
    let mut server = bed.serve_behind(&proxy);
    let writes = || proxy.arrivals(|method, path| method != "GET" && path.contains("/podledgers")).len();
    let (aborted, failed, unseen) =
        (start_runs(&bed, "aborted"), start_runs(&bed, "failed"), start_runs(&bed, "unseen"));
    let stranger = Job::create(&bed.api, "not-tracked", &json!({"spec": {"template": {"metadata": null}}}));

    let before = writes();
    fail(&bed, &failed);
    for path in [&aborted.0.path, &aborted.1.path, &aborted.2.path, &stranger.path] {
        bed.api.delete(&format!("{path}?propagationPolicy=Background")).ok();
    }
    await_results(&bed, 6);
    assert_eq!(writes() - before, 6);

    server.process.stop();
    fail(&bed, &unseen);
    server.restart(&bed.sandbox);
    let results = await_results(&bed, 9);
    assert_eq!(writes() - before, 9);
    for (results, result, (workflow, root, job)) in
        [(&results[..3], "Aborted", &aborted), (&results[3..6], "Failed", &failed), (&results[6..], "Failed", &unseen)]
    {
        let error = |text| (result == "Failed").then_some(text);
        let expected = [
            json!({"uid": workflow.uid, "engine": "flyte", "error": error("no data")}),
            json!({"uid": root.uid, "engine": "flyte", "error": error("no data"), "workflow": "main"}),
            json!({"uid": job.uid, "engine": "generic", "error": error("DeadlineExceeded: late"), "workflow": "nightly"}),
        ];
        for (stored, expected) in results.iter().zip(expected) {
            assert_fields(stored, &merged(json!({"result": result}), &expected));
            assert!(stored["startedAt"].is_string() && stored["finishedAt"].is_string(), "{stored}");
        }
    }

    server.process.stop();
    bed.install(&merged(values(), &json!({"ledger": {"messages": false}})));
    let _server = bed.serve();
    fail(&bed, &start_runs(&bed, "withheld"));
    assert!(await_results(&bed, 12)[9..].iter().all(|it| it["result"] == "Failed" && it["error"].is_null()));
}
