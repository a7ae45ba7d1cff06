//! Flyte's faults, each shown without podledger and then cured. Propeller's part is scripted.

use serde_json::{Value, json};
use testbed::{
    Bed, Cluster, Reply,
    flyte::{self, FINALIZERS, Kind, Run, Saved},
    merged,
    pod::{self, FINALIZER, Pod},
    proxy::{Fate, Proxy},
    values, wait_until,
};

use crate::{BINARY, TEAM, assert_fields, bare, installed};

const KINDS: [(Kind, &str); 2] = [(Kind::Legacy, "legacy"), (Kind::ArrayNode, "array")];
const FOREIGN: &str = "example.com/keep";

fn with_finalizers(finalizers: &[&str]) -> Value {
    json!({"metadata": {"finalizers": finalizers}})
}

/// Each way in which a propeller drops its finalizer, starting from its cached copy.
fn finalize(run: &Run, pod: &Pod, cached: Value, way: &str) -> Reply {
    let others: Vec<_> = pod::finalizers(&cached).into_iter().filter(|name| !FINALIZERS.contains(name)).collect();
    let without_own = with_finalizers(&others);
    match way {
        "clear-all" => run.api.put(&pod.path, &merged(cached, &with_finalizers(&[]))),
        "remove-own" => run.api.put(&pod.path, &merged(cached, &without_own)),
        "old-client" => {
            run.api.put(&pod.path, &merged(merged(cached, &with_finalizers(&[])), &json!({"spec": {"os": null}})))
        }
        _ => run.api.merge(&pod.path, &without_own),
    }
}

#[test]
fn propellers_stale_write_lands_and_keeps_everyone_elses_changes() {
    let bed = bare();
    let run = Run::start(&bed.api, TEAM, "run", Kind::Legacy);
    let edited_behind_its_back = |index| {
        let pod = run.launch(
            index,
            &merged(with_finalizers(&[FINALIZERS[0], FOREIGN]), &json!({"spec": {"os": {"name": "linux"}}})),
        );
        let cached = pod.get();
        bed.api
            .strategic(
                &pod.path,
                &json!({"metadata": {"labels": {"edited": "yes"}, "finalizers": ["example.com/late"]}}),
            )
            .ok();
        (pod, cached)
    };
    let (pod, cached) = edited_behind_its_back(99);
    assert_eq!(finalize(&run, &pod, cached, "clear-all").status, 409, "the fault did not happen without podledger");

    bed.install(&values());
    let server = bed.serve();
    for (index, way) in (0..).zip(["clear-all", "remove-own", "merge-patch", "old-client"]) {
        let (pod, cached) = edited_behind_its_back(index);
        let before = pod.get();
        assert_eq!(
            bed.api.put(&pod.path, &merged(cached.clone(), &with_finalizers(&[]))).status,
            409,
            "another's stale write"
        );
        let after = finalize(&run, &pod, cached, way).ok();
        let expected: Vec<_> = pod::finalizers(&before).into_iter().filter(|name| *name != FINALIZERS[0]).collect();
        assert!(expected.len() == 3 && expected.contains(&FINALIZER));
        assert_eq!(pod::finalizers(&after), expected, "{way}");
        assert_eq!(
            (&after["metadata"]["labels"], &after["spec"]),
            (&before["metadata"]["labels"], &before["spec"]),
            "{way}"
        );

        assert!(
            !pod::is_protected(&bed.api.merge(&pod.path, &with_finalizers(&[FOREIGN])).ok()),
            "a person could not remove ours"
        );
    }
    assert_eq!(server.count("podledger_unguarded_pods_total"), 0);
    Pod::create(&bed.api.as_user("system:serviceaccount:flyte:renamed"), TEAM, &run.manifest(50, 0));
    assert_eq!(server.count("podledger_unguarded_pods_total"), 1);
}

#[test]
fn a_succeeded_pod_outlives_pod_gc_until_its_result_is_saved() {
    let bed = bare();
    let _collector = bed.controllers("podgc", &["--terminated-pod-gc-threshold=1"]);
    let succeed = |run: &Run, count| {
        let pods = run.launch_all(count, &FINALIZERS[..1]);
        for pod in &pods {
            finalize(run, pod, pod.set_status(&pod::exited(0)).get(), "clear-all").ok();
        }
        pods
    };
    let unprotected = succeed(&Run::start(&bed.api, TEAM, "before", Kind::Legacy), 2);
    wait_until("PodGC has taken an unsaved result", || unprotected.iter().any(|pod| !pod.exists()));

    bed.install(&values());
    let server = bed.serve();
    let runs = KINDS.map(|(kind, name)| Run::start(&bed.api, TEAM, name, kind)).map(|run| (succeed(&run, 4), run));
    // PodGC spares the newest ended pod.
    wait_until("PodGC has deleted the subtasks", || {
        let _ = bed.api.post("/api/v1/namespaces/default/pods", &pod::plain("newest"));
        bed.api.merge("/api/v1/namespaces/default/pods/newest/status", &json!({"status": pod::exited(0)}));
        runs.iter().flat_map(|(pods, _)| pods).all(|pod| pod.get()["metadata"]["deletionTimestamp"].is_string())
    });
    for (pods, run) in &runs {
        assert!(pods.iter().all(|pod| pod.get()["status"]["phase"] == "Succeeded"));
        run.save(&[Saved::Succeeded, Saved::Failed, Saved::Retrying, Saved::Running]);
        pods[..3].iter().for_each(Pod::await_gone);
        assert!(pod::is_protected(&pods[3].get()));
        let records = bed.api.records(TEAM);
        assert_fields(
            pods[0].record_in(&records),
            &json!({"outcome": "Succeeded", "step": "n2", "index": 0, "workflow": "ingest-wf", "task": "ingest-parse"}),
        );
        for raised in &pods[1..3] {
            assert_fields(
                raised.record_in(&records),
                &json!({"outcome": "Failed", "reason": "TaskError", "exitCode": 0, "phase": "Succeeded"}),
            );
        }
    }
    assert_eq!(server.count("podledger_expired_holds_total"), 0);

    drop(server);
    bed.install(&json!({"flyte": {"holdCap": "2s"}}));
    let server = bed.serve();
    for (pods, _) in &runs {
        pods[3].await_gone();
    }
    server.await_metric("podledger_expired_holds_total", 2);
}

#[test]
fn an_abort_leaves_no_pod_terminating_even_those_stuck_before_the_install() {
    let bed = bare();
    let stick = |run: &Run, finalizer| {
        let pods = run.launch_all(25, &[finalizer]);
        testbed::in_parallel(&pods, |pod| pod.delete().set_status(&pod::exited(137)));
        pods
    };
    let early = Run::start(&bed.api, TEAM, "early", Kind::Legacy);
    let mut pods = stick(&early, FINALIZERS[0]);
    early.abort();
    assert!(pods.iter().all(Pod::exists), "the fault did not happen without podledger");

    bed.install(&values());
    let server = bed.serve();
    let alive = Run::start(&bed.api, TEAM, "alive", Kind::ArrayNode);
    let needed = stick(&alive, FINALIZERS[3]);
    for (number, finalizer) in FINALIZERS.into_iter().enumerate() {
        let run = Run::start(&bed.api, TEAM, &format!("run{number}"), KINDS[number % 2].0);
        pods.extend(stick(&run, finalizer));
        if number < 2 { run.abort() } else { run.set_status(&json!({"phase": 5})) }
    }

    let finished = Run::start(&bed.api, TEAM, "finished", Kind::Legacy);
    let released = finished.launch(0, &with_finalizers(&[FINALIZERS[2], FOREIGN]));
    released.set_status(&pod::exited(0));
    finished.set_status(&json!({"phase": 3}));
    released.await_released();
    assert_eq!(pod::finalizers(&released.get()), [FINALIZERS[2], FOREIGN]);
    released.delete();
    wait_until("only the foreign finalizer is left", || pod::finalizers(&released.get()) == [FOREIGN]);

    pods.iter().for_each(Pod::await_gone);
    let records = bed.api.await_records(TEAM, 151);
    assert!(pods.iter().all(|pod| pod.record_in(&records)["outcome"] == "Aborted"));
    server.await_pods("left_to_flyte", 25);
    assert!(needed.iter().all(|pod| pod::finalizers(&pod.get()) == [FINALIZERS[3]]));
}

#[test]
fn a_needed_pod_keeps_flytes_finalizer_when_the_cache_is_behind_or_the_read_fails() {
    let bed = installed(&values());
    let proxy = Proxy::start(&bed);
    let server = bed.launch(&proxy.url, bed.webhook);
    bed.await_admission();
    let ended =
        |run: &Run| run.launch(0, &with_finalizers(&FINALIZERS[..1])).set_status(&pod::exited(0)).delete().clone();

    proxy.hold_watches(Some("flyteworkflows"));
    let unseen = Run::start(&bed.api, TEAM, "unseen", Kind::Legacy);
    let first = ended(&unseen);
    server.await_pods("held", 1);
    proxy.hold_watches(None);

    proxy.set_rule(|_, path| if path.contains("/flyteworkflows/") { Fate::Refuse(500) } else { Fate::Pass });
    let second = ended(&Run::without_workflow(&bed.api, TEAM, "unreadable", Kind::Legacy));
    unseen.set_status(&json!({"nodeStatus": {"n2": {"TaskNodeStatus": {"pState": "AAAA"}}}}));
    server.await_metric("podledger_errors_total{operation=\"read\"}", 3);
    for pod in [&first, &second] {
        assert_eq!(pod::finalizers(&pod.get()), [FINALIZERS[0], FINALIZER]);
    }

    proxy.pass_all();
    second.await_gone();
    unseen.abort();
    Run::start(&bed.api, TEAM, "unseen", Kind::Legacy);
    first.await_gone();
}

#[test]
fn a_pod_on_a_vanished_spot_node_is_preempted_and_freed_while_its_workflow_runs() {
    let bed = bare();
    let run = Run::start(&bed.api, TEAM, "run", Kind::Legacy);
    let lose = |index, node: &str| {
        pod::add_node(&bed.api, node);
        let pod = run.launch(index, &merged(with_finalizers(&FINALIZERS[..1]), &json!({"spec": {"nodeName": node}})));
        pod.set_status(&pod::running());
        bed.api.delete(&format!("/api/v1/nodes/{node}")).ok();
        pod.delete().clone()
    };
    let stuck = lose(0, "spot-0");
    assert_eq!(stuck.get()["status"]["phase"], "Running", "the fault did not happen without podledger");

    bed.install(&values());
    let _server = bed.serve();
    for pod in [stuck, lose(1, "spot-1")] {
        pod.await_gone();
        assert_fields(
            pod.record_in(&bed.api.records(TEAM)),
            &json!({"outcome": "Preempted", "reason": "NodeLost", "phase": "Running", "exitCode": null}),
        );
    }
}

#[test]
fn replayed_events_cause_no_write_and_no_error() {
    let bed = installed(&values());
    let proxy = Proxy::start(&bed);
    let server = bed.launch(&proxy.url, bed.webhook);
    bed.await_admission();
    let run = Run::start(&bed.api, TEAM, "run", Kind::ArrayNode);
    let pods = run.launch_all(20, &[]);
    for pod in &pods {
        pod.set_status(&pod::exited(0));
    }
    run.save(&[Saved::Succeeded; 20]);
    server.await_pods("done", 20);

    let (sender, requests) = std::sync::mpsc::channel();
    let mut has_expired = false;
    proxy.set_rule(move |method, path| {
        sender.send((method.to_owned(), path.to_owned())).unwrap();
        if path.contains("/pods?watch") && !std::mem::replace(&mut has_expired, true) {
            Fate::Refuse(410)
        } else {
            Fate::Pass
        }
    });
    proxy.cut_watches();
    run.save(&[Saved::Running; 20]);
    pods[0].edit(&json!({"labels": {"touched": "yes"}}));
    let mut watches = 0;
    for (method, path) in &requests {
        assert!(method == "GET" || path.contains("/leases/"), "{method} {path}");
        watches += usize::from(path.contains("/pods?watch"));
        if watches == 2 && path.contains("/leases/") {
            break;
        }
    }
    proxy.pass_all();
    assert_eq!((server.logged_errors(), bed.api.records(TEAM).len()), (vec![], 20));
}

#[test]
fn flyte_can_be_installed_later_and_ordinary_tasks_are_tracked_unless_left_out() {
    let bed = Bed::new(Cluster::start(), BINARY);
    bed.install(&values());
    let server = bed.serve();
    crate::ledger::finish_and_delete(&crate::ledger::start_pods(&bed, TEAM, "generic", 1));
    bed.api.await_no_pods(TEAM);

    flyte::install(&bed);
    let run = Run::start(&bed.api, TEAM, "run", Kind::Legacy);
    let ordinary =
        json!({"metadata": {"name": "run-n2-0", "finalizers": [FINALIZERS[1]]}, "spec": pod::plain("")["spec"]});
    let task = run.launch(0, &ordinary);
    task.set_status(&pod::exited(0)).delete();
    server.await_pods("held", 1);
    run.set_status(&json!({"nodeStatus": {"n2": {"phase": 3}}}));
    task.await_gone();
    assert_fields(
        task.record_in(&bed.api.records(TEAM)),
        &json!({"step": "n2", "index": null, "attempt": 0, "reason": "TaskError"}),
    );
    assert_eq!(server.logged_errors(), [] as [Value; 0]);

    drop(server);
    bed.install(&json!({"flyte": {"plainTasks": false}}));
    let _server = bed.serve();
    assert!(!pod::is_protected(&run.launch(0, &ordinary).get()) && pod::is_protected(&run.launch(1, &json!({})).get()));
}
