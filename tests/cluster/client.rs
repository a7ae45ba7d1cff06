//! `outcomes` and `status`, as someone with only the `view` role in one namespace uses them.

use std::{path::PathBuf, process::Stdio};

use serde_json::{Value, json};
use testbed::{
    Bed, Cluster, Output,
    flyte::{Kind, Run, Saved},
    in_parallel, items, output,
    pod::{self, Pod},
    text, tools, values, wait_until,
};

use crate::{
    BINARY, TEAM, assert_fields, installed,
    ledger::{finish_and_delete, start_pods},
};

const HOSTILE: &str = "=cmd|' /C calc'!A0\n\x1b[2J\u{9b}31m\u{202e}, \"quoted\"";

/// A kubeconfig whose context is the team's namespace, where it has the `view` role.
pub fn viewer(bed: &Bed) -> PathBuf {
    let _aggregator = bed.controllers("clusterrole-aggregation", &[]);
    bed.api.post("/api/v1/namespaces/team/serviceaccounts", &json!({"metadata": {"name": "viewer"}})).ok();
    bed.run(
        "kubectl",
        &["create", "rolebinding", "viewer", "-n", TEAM, "--clusterrole=view", "--serviceaccount=team:viewer"],
    )
    .success();
    let kubeconfig = bed.write_kubeconfig("viewer", &bed.api.url, &json!({"token": bed.token(TEAM, "viewer")}));
    let path = kubeconfig.to_str().unwrap();
    bed.run("kubectl", &["--kubeconfig", path, "config", "set-context", "testbed", "--namespace", TEAM]).success();
    wait_until("the role is aggregated", || {
        bed.run("kubectl", &["--kubeconfig", path, "get", "podledgers,pods,events"]).code == Some(0)
    });
    kubeconfig
}

/// Twelve subtasks: 3, 7 and 8 failed, 5 was lost and retried, 10 is held and 11 runs.
fn run_a_map_task(bed: &Bed) {
    let run = Run::start(&bed.api, TEAM, "a8m2", Kind::Legacy);
    pod::add_node(&bed.api, "spot-7");
    let lost = run.launch(5, &json!({"spec": {"nodeName": "spot-7"}}));
    lost.set_status(&pod::running());
    let mut saved = [Saved::Succeeded; 12];
    for index in 0..12 {
        let pod = Pod::create(&run.api, TEAM, &run.manifest(index, (index == 5).into()));
        let (status, result) = match index {
            7 => (
                pod::terminated(
                    &json!({"exitCode": 1, "reason": "Error", "message": HOSTILE, "finishedAt": pod::stamp(-30)}),
                ),
                Saved::Failed,
            ),
            3 | 8 => (
                pod::terminated(&json!({"exitCode": 137, "reason": "OOMKilled", "message": "x".repeat(4000)})),
                Saved::Failed,
            ),
            2 => (pod::terminated(&json!({"exitCode": 0, "startedAt": pod::stamp(-555)})), Saved::Succeeded),
            5 | 10 => (pod::exited(0), Saved::Retrying),
            11 => (pod::running(), Saved::Running),
            _ => (pod::exited(0), Saved::Succeeded),
        };
        pod.set_status(&status);
        saved[index as usize] = if index == 10 { Saved::Running } else { result };
    }
    bed.api.delete("/api/v1/nodes/spot-7").ok();
    lost.delete().await_gone();
    run.save(&saved);
    bed.api.await_records(TEAM, 10);
}

#[test]
fn a_viewer_gets_answers_in_every_format_and_pods_text_stays_text() {
    let bed = installed(&values());
    let (server, viewer) = (bed.serve(), viewer(&bed));
    run_a_map_task(&bed);
    finish_and_delete(&start_pods(&bed, TEAM, "other", 1));
    bed.api.await_records(TEAM, 11);
    let ask = |arguments: &str| output(bed.command(&bed.binary).env("KUBECONFIG", &viewer).args(arguments.split(' ')));
    let indexes = |filter: &str| {
        items(&ask(&format!("outcomes -o JSON {filter}")).json())
            .iter()
            .map(|it| it["index"].as_u64().unwrap())
            .collect::<Vec<_>>()
    };

    assert_eq!(indexes("--run A8M2"), [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]);
    assert_eq!(indexes("--outcome failed,PREEMPTED --step N2"), [3, 5, 7, 8]);
    assert_eq!(indexes("--node Spot-7"), [5]);
    assert_eq!(indexes("--since 1H --outcome failed"), [3, 7, 8]);
    assert!(!indexes("--since 25s --outcome failed").contains(&7));
    let failed = ask("outcomes --outcome failed -o json").json();
    assert!(failed[1]["message"] == HOSTILE && text(&failed[0]["message"]).len() <= 1024);
    assert_eq!(failed[0].as_object().unwrap().len(), 35);

    let is_inert = |shown: &str| !shown.contains(|it: char| (it.is_control() && it != '\n') || it == '\u{202e}');
    for command in [
        "outcomes",
        "outcomes -o wide",
        "outcomes -o csv",
        "outcomes -o json",
        "outcomes -o yaml",
        "outcomes a8m2 --latest -o name",
        "status a8m2 -o yaml",
        "explain a8m2-n2-0-7 -o yaml",
        "status a8m2",
        "status a8m2 -o json",
        "explain a8m2-n2-0-7",
    ] {
        assert!(is_inert(&ask(command).success()), "{command}");
    }
    let sheet = ask("outcomes --run a8m2 -o csv").success();
    let rows: Vec<_> = csv::Reader::from_reader(sheet.as_bytes())
        .deserialize::<std::collections::HashMap<String, String>>()
        .map(Result::unwrap)
        .collect();
    assert!(rows.len() == 10 && sheet.lines().count() == 11 && rows[7]["message"].starts_with("'=cmd"), "{sheet}");
    assert!(!server.process.log().contains("calc") && !server.process.log().contains("module.path"));

    let summary = ask("status A8M2 -o json").json();
    assert_eq!(summary["firstFailure"]["index"], 7);
    let counts = json!({"succeeded": 6, "failed": 3, "preempted": 0, "aborted": 0, "running": 1, "held": 2});
    assert_fields(
        &summary["steps"][0],
        &json!({"step": "n2", "counts": counts, "failedIndexes": "3,7-8", "lostByNode": [{"name": "spot-7", "pods": 1}]}),
    );
    assert!(summary["steps"][0]["lostSeconds"].as_u64() >= Some(60) && summary["steps"][0]["slowest"][0]["index"] == 2);
    let shown = ask("status a8m2").success();
    assert!(
        shown.starts_with("Run a8m2 of ingest-wf in team: Running\n")
            && shown.contains("First failure: a8m2-n2-0-7")
            && shown.contains("...F.h.FF. hr")
            && shown.lines().all(|line| line.len() <= 80),
        "{shown}"
    );
    let recent = ask("status -o json").json();
    assert_fields(
        items(&recent).iter().find(|line| line["run"] == "a8m2").unwrap(),
        &json!({"result": "Running", "succeeded": 6, "failed": 3, "preempted": 0, "live": 3}),
    );
    // The lost subtask has a live retry, which has no record yet.
    for run in ["a8m2 -o indexes", "--run a8m2 -o indexes"] {
        assert_eq!(ask(&format!("outcomes {run} --latest --outcome failed,preempted")).success(), "3\n7\n8\n");
    }
    assert_eq!(indexes("--latest --outcome failed,preempted"), [3, 7, 8]);
    assert_eq!(serde_saphyr::from_str::<Value>(&ask("outcomes --outcome failed -o yaml").success()).unwrap(), failed);
    assert_eq!(ask("status").success().lines().count(), 3);

    let plugin = bed.sandbox.directory.join("kubectl-podledger");
    std::os::unix::fs::symlink(BINARY, &plugin).unwrap();
    let mut kubectl = bed.command(&tools::program("kubectl"));
    let table = output(kubectl.args(["podledger", "outcomes", "-A"]).env("PATH", &bed.sandbox.directory)).success();
    assert!(table.starts_with("NAMESPACE") && table.lines().count() == 12, "{table}");

    for command in [&["outcomes", "-A"][..], &["completion", "bash"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let closed = output(bed.command(&bed.binary).args(command).stdout(Stdio::from(writer)));
        assert_eq!((closed.code, closed.stderr.as_str()), (Some(0), ""));
    }
    assert_sentence(ask("outcomes -n default"), "Permission denied");
    assert_sentence(ask("status nothing"), "No run named \"nothing\"");
    assert_sentence(ask("outcomes --run nothing"), "No run named");
    assert_sentence(ask("explain nothing"), "no pod named nothing");
}

#[track_caller]
pub fn assert_sentence(output: Output, cause: &str) {
    let complaint = output.failure();
    assert!(complaint.lines().count() == 1 && complaint.contains(cause) && complaint.contains(". "), "{complaint}");
}

#[test]
fn a_missing_crd_or_cluster_gets_one_sentence_and_a_next_step() {
    let bed = Bed::new(Cluster::start(), BINARY);
    let silent = std::net::TcpListener::bind(bed.sandbox.address()).unwrap();
    let at = |name, address| {
        bed.write_kubeconfig(name, &format!("https://{address}"), &json!({"token": "x"})).display().to_string()
    };
    let wrong_token = bed.write_kubeconfig("wrong", &bed.api.url, &json!({"token": "wrong"}));
    for command in ["outcomes", "status", "status run", "report", "explain pod"] {
        assert_sentence(bed.podledger(command), "CRD is not installed");
    }
    for (flags, cause) in [
        (format!("--kubeconfig {}", at("closed", bed.sandbox.address())), "Cannot reach the cluster"),
        (format!("--kubeconfig {}", at("silent", silent.local_addr().unwrap())), "Cannot reach the cluster"),
        (format!("--kubeconfig {}", wrong_token.display()), "credentials"),
        ("--kubeconfig missing".into(), "No cluster is configured"),
        ("--context missing".into(), "missing"),
    ] {
        in_parallel(["outcomes", "doctor", "release --all"], |command| {
            assert_sentence(bed.podledger(&format!("{command} {flags}")), cause);
        });
    }
}

#[test]
fn with_messages_off_none_is_stored_by_the_server_or_by_release() {
    let bed = installed(&json!({"ledger": {"messages": false}}));
    let mut server = bed.serve();
    let pods = start_pods(&bed, TEAM, "run", 2);
    let status = pod::terminated(&json!({"exitCode": 1, "message": "a log tail"}));
    pods[0].set_status(&status).await_released();
    server.process.stop();
    pods[1].set_status(&status);
    bed.podledger("release run-1 -n team").success();
    let messages: Vec<_> = bed.api.records(TEAM).iter().map(|record| record["message"].clone()).collect();
    assert_eq!(messages, [Value::Null, Value::Null]);
}
