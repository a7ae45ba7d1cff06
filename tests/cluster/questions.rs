//! A team's questions about its runs, asked with the `view` role. The expected answers are model-labelled.

use std::{
    io::{BufRead, BufReader},
    path::PathBuf,
    process::{Command, Stdio},
    sync::atomic::{AtomicU32, Ordering},
};

use serde_json::{Value, json};
use testbed::{
    Bed, Output,
    flyte::{
        Kind, Run, Saved,
        action::{self, Action},
    },
    items, merged, output,
    pod::{self, Pod},
    text, values, wait_until,
};

use crate::{
    TEAM, assert_fields,
    client::{assert_sentence, viewer},
    installed,
};

const HOUR: i64 = 3600;
const JOBS: &str = "/apis/batch/v1/namespaces/team/jobs";

struct Asker<'a> {
    bed: &'a Bed,
    kubeconfig: PathBuf,
}

impl Asker<'_> {
    fn command(&self, arguments: &str) -> Command {
        let mut command = self.bed.command(&self.bed.binary);
        command.env("KUBECONFIG", &self.kubeconfig).args(arguments.split(' '));
        command
    }

    fn ask(&self, arguments: &str) -> Output {
        output(&mut self.command(arguments))
    }

    #[track_caller]
    fn json(&self, arguments: &str) -> Value {
        self.ask(&format!("{arguments} -o json")).json()
    }

    /// Asserts what the answer has and lacks, and returns it.
    #[track_caller]
    fn reads(&self, arguments: &str, has: &[&str], lacks: &[&str]) -> String {
        let shown = self.ask(arguments).success();
        assert!(has.iter().all(|it| shown.contains(it)) && !lacks.iter().any(|it| shown.contains(it)), "{shown}");
        shown
    }
}

fn uid(number: u32) -> String {
    format!("{number:08x}-0000-4000-8000-000000000000")
}

/// A pod that ran for an hour and ended ten minutes ago, unless `fields` say otherwise.
fn record(outcome: &str, reason: &str, fields: &Value) -> Value {
    static PODS: AtomicU32 = AtomicU32::new(0x1000);
    let (number, now) = (PODS.fetch_add(1, Ordering::Relaxed), jiff::Timestamp::now());
    let ago = |seconds| format!("{:.0}", now - jiff::SignedDuration::from_secs(seconds));
    let times = json!({"startedAt": ago(HOUR + 600), "finishedAt": ago(600), "recordedAt": ago(599)});
    let own = json!({"pod": format!("pod-{number}"), "uid": uid(number), "outcome": outcome, "reason": reason, "rule": "rule"});
    merged(merged(times, &own), fields)
}

fn subtask(index: u32, attempt: u32, outcome: &str, reason: &str) -> Value {
    record(outcome, reason, &json!({"step": "n2", "index": index, "attempt": attempt}))
}

fn result(run: &str, owner: u32, result: &str, hours_ago: i64, minutes: i64) -> Value {
    let start = jiff::Timestamp::now();
    let [start, end] =
        [0, minutes].map(|it| format!("{:.0}", start + jiff::SignedDuration::from_mins(it - hours_ago * 60)));
    json!({"run": run, "uid": uid(owner), "engine": "flyte", "workflow": "ingest-wf", "result": result, "startedAt": start, "finishedAt": end})
}

fn store(bed: &Bed, page: &str, shared: &Value, records: &[Value], results: &[Value]) {
    let run = page.rsplit_once('-').unwrap().0;
    let shared = merged(json!({"run": run, "engine": "generic"}), shared);
    let page = json!({
        "apiVersion": "podledger.io/v1alpha1", "kind": "PodLedger", "metadata": {"name": page, "labels": {"podledger.io/run": run}},
        "status": {"shared": shared, "records": records, "runs": results},
    });
    bed.api.brief().post("/apis/podledger.io/v1alpha1/namespaces/team/podledgers", &page).ok();
}

fn of_workflow(owner: u32) -> Value {
    json!({"engine": "flyte", "workflow": "ingest-wf", "ownerUid": uid(owner), "ownerIsRun": true})
}

fn a_run_that_succeeded_after_retries_reads_as_a_success(team: &Asker) {
    let retried =
        (0..112).flat_map(|index| [subtask(index, 0, "Failed", "Error"), subtask(index, 1, "Succeeded", "Completed")]);
    let records: Vec<_> = retried.chain((112..1000).map(|index| subtask(index, 0, "Succeeded", "Completed"))).collect();
    for (number, page) in records.chunks(128).enumerate() {
        store(team.bed, &format!("cured-{number}"), &of_workflow(1), page, &[]);
    }
    store(team.bed, "cured-9", &json!({}), &[], &[result("cured", 1, "Succeeded", 5, 30)]);
    let shown =
        team.reads("status cured --exit-status", &["1000 succeeded"], &["failure", "....", "Slowest", "Warning"]);
    assert!(shown.starts_with("Run cured of ingest-wf in team: Succeeded\n"), "{shown}");
    let line = &team.json("status ingest-wf")[0];
    assert_fields(line, &json!({"run": "cured", "result": "Succeeded", "succeeded": 1000, "failed": 0}));
    assert!(team.ask("status --no-headers").success().ends_with(" 5h\n"));
    assert_eq!(team.ask("outcomes cured --latest --outcome failed -o indexes").success(), "");
}

fn a_failed_run_says_why_and_what_to_run_again(team: &Asker) {
    let records = [
        record("Failed", "Error", &json!({"step": "n0", "attempt": 0})),
        record("Succeeded", "Completed", &json!({"step": "n0", "attempt": 1})),
        subtask(0, 0, "Succeeded", "Completed"),
        merged(subtask(2, 0, "Failed", "OOMKilled"), &json!({"oomLimit": 2_u64 << 30})),
        merged(
            subtask(2, 1, "Failed", "TaskError"),
            &json!({"pod": "raised", "message": "KeyError: 2", "exitCode": 0}),
        ),
        subtask(3, 0, "Preempted", "NodeLost"),
        subtask(10, 0, "Aborted", "SiblingFailed"),
        merged(
            subtask(2, 9, "Succeeded", "Completed"),
            &json!({"engine": "generic", "ownerIsRun": false, "uid": uid(0xf0)}),
        ),
    ];
    let failed = merged(result("broke", 2, "Failed", 3, 45), &json!({"error": "[2]: KeyError: 2\n\u{1b}[2J"}));
    store(team.bed, "broke-0", &of_workflow(2), &records, &[failed]);
    let has = [
        "Run broke of ingest-wf in team: Failed\n  | [2]: KeyError: 2\n  | \\u{1b}[2J\n",
        "45m; the previous run, cured, took 30m",
        "Ended by: raised",
        "Step n0: 1 subtask in 2 pods",
        "1 at a limit of 2Gi",
        "--uid 000000f0",
    ];
    team.reads("status BROKE", &has, &["First failure"]);
    assert_eq!(team.ask("status broke --exit-status --watch").code, Some(1));
    assert_fields(&team.json("status broke --uid 000000f0"), &json!({"engine": "generic", "result": null}));

    let again = "--latest --outcome failed,preempted,aborted -o indexes";
    assert_eq!(team.ask(&format!("outcomes broke {again}")).success(), "2\n3\n10\n");
    assert_sentence(team.ask(&format!("outcomes broke {again} --step n0")), "Step n0 of run broke has no indexes");
    assert_sentence(team.ask(&format!("outcomes broke {again} --step n9")), "has no step n9");
    assert_sentence(team.ask(&format!("outcomes ingest-wf {again}")), "is a workflow");
    assert_eq!(team.ask("outcomes broke --index 1-2 --reason taskerror -o name").success(), "pod/raised\n");
    assert_eq!(items(&team.json("outcomes ingest-wf --index 10")).len(), 3);
    assert_eq!(team.ask("status ingest-wf --since 4h --limit 1 -o name").success(), "broke\n");

    let of_steps = ["n1", "n2"].map(|step| merged(subtask(1, 0, "Failed", "Error"), &json!({"step": step})));
    store(team.bed, "steps-0", &json!({}), &of_steps, &[]);
    assert_sentence(team.ask(&format!("outcomes steps {again}")), "several steps: n1, n2");
    store(team.bed, "pruned-1", &json!({}), &[subtask(1, 0, "Failed", "Error")], &[]);
    assert_sentence(team.ask(&format!("outcomes pruned {again}")), "pruned");
}

fn work_that_a_successful_run_lost_comes_first(team: &Asker) {
    let evicted = merged(subtask(1, 0, "Preempted", "EvictionByEvictionAPI"), &json!({"exitCode": 0}));
    let records = [subtask(0, 0, "Succeeded", "Completed"), evicted];
    store(team.bed, "hollow-0", &of_workflow(3), &records, &[result("hollow", 3, "Succeeded", 2, 5)]);
    let shown = team.reads("status hollow", &["exit code 0, index 1", "broke, took 45m (Failed)"], &[]);
    assert!(shown.starts_with("Warning: the run succeeded, but the last attempt of 1 subtask did not."), "{shown}");
    store(team.bed, "podless-0", &json!({}), &[], &[result("podless", 4, "Aborted", 1, 1)]);
    assert_fields(&team.json("status podless"), &json!({"result": "Aborted", "steps": []}));
}

fn a_report_blames_a_machine_only_for_its_own_losses(team: &Asker) {
    let gpu = json!({"instanceType": "g5.xlarge", "cpu": 4, "gpu": 1});
    let cpu = json!({"instanceType": "m5.large", "cpu": 0.5});
    let records = [
        record("Succeeded", "Completed", &gpu),
        record("Preempted", "NodeLost", &gpu),
        record("Preempted", "Evicted", &gpu),
        record("Preempted", "PreemptionByScheduler", &gpu),
        record("Failed", "OOMKilled", &cpu),
        merged(record("Aborted", "Deleted", &cpu), &json!({"startedAt": null})),
        record("Preempted", "NodeLost", &merged(cpu, &json!({"finishedAt": pod::stamp(-72 * HOUR)}))),
    ];
    let shared = json!({"task": "train", "zone": "=a\u{202e}"});
    store(team.bed, "spot-0", &shared, &records, &[]);
    store(team.bed, "copy-0", &shared, &[merged(records[1].clone(), &json!({"recordedAt": pod::stamp(0)}))], &[]);

    let rows = team.json("report --since 1d --task train");
    let expected = json!({
        "name": "g5.xlarge", "pods": 4, "succeeded": 1, "preempted": 1, "evictedForPressure": 1, "preemptedByScheduler": 1,
        "cpuHours": 16.0, "gpuHours": 4.0, "lostCpuHours": 4.0, "lostGpuHours": 1.0, "preemptionRate": 0.25,
    });
    assert_fields(&rows[0], &expected);
    assert_fields(&rows[1], &json!({"name": "m5.large", "pods": 2, "oomKilled": 1, "preempted": 0, "cpuHours": 0.5}));
    let expected = json!({"name": "train", "preempted": 3, "evictedForPressure": 1, "lostGpuHours": 3.0});
    assert_fields(&team.json("report --since 1d --by task")[0], &expected);
    team.reads("report", &["███░░░░░░░", "Not counted as preempted: 1 evicted", "(3d ago), not 7d"], &[]);
    team.reads("report --since 2d", &["25.0%"], &["reach back"]);
    for command in ["report --by zone", "report --by zone -o name", "report --by zone -o yaml"] {
        team.reads(command, &["202e"], &["\u{202e}"]);
    }
    team.reads("outcomes spot -o csv --no-headers", &[",'=a\\u{202e},"], &["namespace"]);
}

fn kubectls_habits_hold(team: &Asker) {
    for command in ["status", "status broke", "outcomes broke", "report", "explain raised"] {
        let shown = output(team.command(command).env("COLUMNS", "44")).success();
        assert!(shown.lines().all(|line| line.chars().count() <= 44), "{shown}");
    }
    let in_tokyo = |arguments| output(team.command(arguments).env("TZ", "JST-9")).success();
    assert!(in_tokyo("status broke").contains(" JST (3h ago)") && in_tokyo("explain raised").contains(" JST "));
    assert_eq!(in_tokyo("outcomes broke -o csv"), team.ask("outcomes broke -o csv").success());
    for command in ["status", "status broke", "report"] {
        let yaml = team.ask(&format!("{command} -o yaml")).success();
        assert_eq!(serde_saphyr::from_str::<Value>(&yaml).unwrap(), team.json(command), "{yaml}");
    }
    team.reads("version", &[env!("CARGO_PKG_VERSION")], &["Server"]);
    assert!(team.bed.podledger("version").success().contains("Server Image: "));

    // This is what bash does with the script when Tab is pressed after the last word.
    let complete = |words: &str| {
        let script = format!(
            "source <(podledger completion bash); COMP_WORDS=(podledger {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); \
             _clap_complete_podledger podledger \"${{COMP_WORDS[-1]}}\"; echo \"${{COMPREPLY[@]}}\""
        );
        output(
            team.bed.command("/bin/bash".as_ref()).args(["-c", &script]).env("PATH", team.bed.binary.parent().unwrap()),
        )
        .success()
    };
    assert_eq!(complete("status -n team c"), "copy cured\n");
    assert_eq!(complete("outcomes --namespace team --run b"), "broke\n");
    assert_eq!(complete("status -n te"), "team\n");
    for command in ["status", "outcomes", "report", "status broke", "explain raised"] {
        assert_sentence(team.bed.podledger(&format!("{command} -n taem")), "Namespace taem does not exist");
    }
    assert!(team.bed.podledger("status -n kube-system").stderr.contains("kube-system is never tracked"));
}

#[test]
fn the_ledgers_alone_answer_why_a_run_failed_what_to_run_again_and_what_spot_cost() {
    let bed = installed(&values());
    let team = Asker { bed: &bed, kubeconfig: viewer(&bed) };
    a_run_that_succeeded_after_retries_reads_as_a_success(&team);
    a_failed_run_says_why_and_what_to_run_again(&team);
    work_that_a_successful_run_lost_comes_first(&team);
    a_report_blames_a_machine_only_for_its_own_losses(&team);
    kubectls_habits_hold(&team);
}

/// A Job of the CronJob `nightly`, with no controller: its pods and its status are scripted. Returns its UID.
fn start_job(bed: &Bed, name: &str) -> String {
    let owner =
        json!({"apiVersion": "batch/v1", "kind": "CronJob", "name": "nightly", "uid": uid(9), "controller": true});
    let template = json!({"metadata": {"labels": {"podledger.io/track": "true"}}, "spec": pod::plain("")["spec"]});
    let job = json!({"metadata": {"name": name, "ownerReferences": [owner]}, "spec": {"template": template}});
    text(&bed.api.post(JOBS, &job).ok()["metadata"]["uid"]).into()
}

fn start_pod_of(bed: &Bed, job: &str, uid: &str, name: &str) -> Pod {
    let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": job, "uid": uid, "controller": true});
    let metadata = json!({"labels": {"podledger.io/track": "true"}, "ownerReferences": [owner]});
    Pod::create(&bed.api, TEAM, &merged(pod::plain(name), &json!({"metadata": metadata})))
}

fn end_job(team: &Asker, name: &str, result: &str) {
    let condition = |kind| json!({"type": kind, "status": "True", "reason": "BackoffLimitExceeded", "message": "too many failures", "lastTransitionTime": pod::stamp(0)});
    let status = if result == "Failed" {
        json!({"startTime": pod::stamp(-60), "conditions": (["FailureTarget", "Failed"].map(condition))})
    } else {
        json!({"startTime": pod::stamp(-60), "completionTime": pod::stamp(0), "conditions": (["SuccessCriteriaMet", "Complete"].map(condition))})
    };
    let uid = team.bed.api.merge(&format!("{JOBS}/{name}/status"), &json!({"status": status})).ok()["metadata"]["uid"]
        .clone();
    wait_until("the result is stored", || {
        let pages = team.bed.api.list("/apis/podledger.io/v1alpha1/namespaces/team/podledgers");
        pages.iter().flat_map(|page| items(&page["status"]["runs"])).any(|stored| stored["uid"] == uid)
    });
    team.bed.api.delete(&format!("{JOBS}/{name}?propagationPolicy=Background")).ok();
}

fn an_actions_pods_are_attempts_of_the_roots_workflow(team: &Asker) {
    let root = Action::root(&team.bed.api, TEAM, "second", &json!({}));
    let (driver, child) = (root.launch(0, &[]), root.child("a1", &json!({})));
    let attempts = [0, 1, 2, 3].map(|attempt| child.launch(attempt, &[]).set_status(&pod::exited(1)).clone());
    driver.set_status(&pod::exited(1));
    let error = json!({"errorState": {"code": "USER", "message": "a1 failed"}});
    child.set_status(&merged(action::status(&[("Failed", 0)]), &json!({"attempts": 4})));
    root.set_status(&merged(action::status(&[("Executing", -60), ("Failed", 0)]), &error));
    attempts.iter().chain([&driver]).for_each(|pod| pod.delete().await_gone());
    wait_until("the result is stored", || team.json("status second")["result"] == "Failed");
    team.reads("status second", &["a1 failed", "2 subtasks in 5 pods", "2 failed"], &[]);
    assert_eq!(items(&team.json(&format!("outcomes --workflow {}", action::TASK))).len(), 5);
    assert_eq!(team.json(&format!("report --by workflow --workflow {}", action::TASK))[0]["pods"], 5);
}

#[test]
fn runs_that_the_janitor_recorded_are_told_apart_and_can_be_watched_to_their_end() {
    let bed = installed(&values());
    action::install(&bed);
    let (_server, team) = (bed.serve(), Asker { bed: &bed, kubeconfig: viewer(&bed) });
    let run_job = |exits: &[i32], result| {
        let uid = start_job(&bed, "nightly-29000000");
        for (number, code) in exits.iter().enumerate() {
            let pod = start_pod_of(&bed, "nightly-29000000", &uid, &format!("try-{number}"));
            pod.set_status(&pod::exited(*code)).delete().await_gone();
        }
        assert_fields(&team.json("status nightly-29000000"), &json!({"uid": uid, "result": "Running"}));
        end_job(&team, "nightly-29000000", result);
        uid
    };
    let first = run_job(&[1], "Failed");
    run_job(&[1, 0], "Succeeded");
    let has =
        ["of nightly in team: Succeeded", "1 subtask in 2 pods", "the previous run", &format!("--uid {}", &first[..8])];
    team.reads("status nightly-29000000 --exit-status", &has, &["1 failed", "Warning"]);
    team.reads(&format!("status nightly-29000000 --uid {first}"), &["too many failures", "Ended by: try-0"], &[]);
    assert_eq!(items(&team.json(&format!("outcomes nightly-29000000 --uid {first}"))).len(), 1);
    let counts = ["", "--run "].map(|flag| items(&team.json(&format!("outcomes {flag}nightly-29000000"))).len());
    assert_eq!(counts, [2, 3]);
    let results: Vec<_> = items(&team.json("status nightly")).iter().map(|line| line["result"].clone()).collect();
    assert_eq!(results, ["Succeeded", "Failed"]);

    an_actions_pods_are_attempts_of_the_roots_workflow(&team);

    // A viewer cannot read the workflow, so between its pods nothing tells that it still runs.
    let run = Run::start(&bed.api, TEAM, "flow", Kind::ArrayNode);
    let pod = run.launch(0, &json!({})).set_status(&pod::running()).clone();
    let mut watch = team.command("status flow --watch --exit-status").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.ends_with("Running: 1 running")));
    let labels = merged(
        pod.get()["metadata"]["labels"].clone(),
        &json!({"podledger.io/track": "true", "podledger.io/attempt": "9"}),
    );
    let copy = merged(run.manifest(0, 9), &json!({"metadata": {"labels": labels, "ownerReferences": null}}));
    Pod::create(&bed.api, TEAM, &copy).set_status(&pod::exited(0)).delete().await_gone();
    run.save(&[Saved::Failed]);
    pod.set_status(&pod::exited(1)).delete().await_gone();
    assert!(lines.any(|line| line.ends_with("No result yet: 1 failed")));
    run.set_status(&json!({"phase": 5, "error": {"code": "USER:Error", "message": "shard 0 is empty"}}));
    let rest = lines.collect::<Vec<_>>().join("\n");
    assert!(rest.contains("in team: Failed") && rest.contains("shard 0 is empty"), "{rest}");
    assert_eq!(watch.wait().unwrap().code(), Some(1));
}
