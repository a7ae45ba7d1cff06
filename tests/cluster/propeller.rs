//! Beside a real FlytePropeller, whose binary `FLYTEPROPELLER_BIN` names. Only the kubelet's part is scripted.

use std::{
    collections::{HashMap, HashSet},
    env, fs,
    path::PathBuf,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use testbed::{
    Bed, Cluster, Process,
    flyte::{self, Kind},
    in_parallel, items, merged,
    pod::{self, Pod},
    text, values, wait_for, wait_until,
};

use crate::{BINARY, TEAM, assert_fields};

const PODS: &str = "/api/v1/namespaces/team/pods";
const RUN_PATIENCE: Duration = Duration::from_mins(3);
const SUCCEEDED: u64 = 3;

struct Stage {
    _propeller: Process,
    _server: Option<testbed::Server>,
    bed: Bed,
}

fn stage(has_podledger: bool) -> Stage {
    let binary: PathBuf =
        env::var_os("FLYTEPROPELLER_BIN").expect("FLYTEPROPELLER_BIN names propeller's binary").into();
    let bed = Bed::new(Cluster::start(), BINARY);
    let api = &bed.api;
    for namespace in [TEAM, "flyte"] {
        api.namespace(namespace);
    }
    pod::add_node(api, pod::NODE);
    api.post("/api/v1/namespaces/flyte/serviceaccounts", &json!({"metadata": {"name": "flytepropeller"}})).ok();
    bed.run(
        "kubectl",
        &[
            "create",
            "clusterrolebinding",
            "flyte",
            "--clusterrole=cluster-admin",
            "--serviceaccount=flyte:flytepropeller",
        ],
    )
    .success();
    let server = has_podledger.then(|| {
        bed.install(&values());
        bed.serve()
    });

    let store = bed.sandbox.directory.join("store");
    fs::create_dir_all(store.join("data")).unwrap();
    let config = json!({
        "propeller": {
            "kube-config": bed.write_kubeconfig("propeller", &api.url, &json!({"token": bed.token("flyte", "flytepropeller")})),
            "create-flyteworkflow-crd": true, "enable-admin-launcher": false, "rawoutput-prefix": "file://data/raw", "prof-port": 0,
            "workflow-reeval-duration": "2s", "downstream-eval-duration": "2s", "max-workflow-retries": 30,
            "kube-client-config": {"qps": 100, "burst": 25},
        },
        "event": {"type": "log"}, "catalog-cache": {"type": "noop"}, "logger": {"level": 3},
        "admin": {"endpoint": format!("dns:///{}", bed.sandbox.address()), "insecure": true},
        "storage": {"type": "stow", "stow": {"kind": "local", "config": {"path": store}}, "container": "data"},
        "tasks": {"task-plugins": {
            "enabled-plugins": ["container", "sidecar", "k8s-array"],
            "default-for-task-types": {"container": "container", "container_array": "k8s-array"},
        }},
        "plugins": {"k8s": {"inject-finalizer": true}},
    });
    let mut command = bed.sandbox.command(binary);
    let mut propeller = bed
        .sandbox
        .spawn("propeller", command.arg("--config").arg(bed.sandbox.write("propeller.yaml", config.to_string())));
    wait_until("propeller has made its resource", || {
        assert!(propeller.exit_status().is_none(), "propeller has exited");
        api.get(&flyte::workflows(TEAM)).is_ok()
    });
    Stage { _propeller: propeller, _server: server, bed }
}

fn map_node(kind: Kind, id: &str, size: usize, attempts: u32) -> Value {
    let inputs: Vec<_> = (0..size).map(|number| json!({"scalar": {"primitive": {"integer": number}}})).collect();
    let bindings = json!([{"var": "x", "binding": {"collection": {"bindings": inputs}}}]);
    let task = json!({"id": id, "kind": "task", "task": "task", "resources": {}, "retry": {"minAttempts": attempts}, "inputBindings": bindings});
    match kind {
        Kind::Legacy => task,
        Kind::ArrayNode => {
            json!({"id": id, "kind": "array", "inputBindings": bindings, "array": {"SubNodeSpec": task, "parallelism": size}})
        }
    }
}

/// A workflow of one node.
fn spec(id: &str, node: &Value) -> Value {
    let only = text(&node["id"]);
    json!({
        "id": id,
        "nodes": {"start-node": {"id": "start-node", "kind": "start"}, only: node, "end-node": {"id": "end-node", "kind": "end"}},
        "edges": {"downstream": {"start-node": [only], only: ["end-node"]}, "upstream": {only: ["start-node"], "end-node": [only]}},
    })
}

fn submit(bed: &Bed, name: &str, kind: Kind, parts: &Value) -> String {
    let id = json!({"resourceType": "TASK", "project": "project", "domain": "domain", "name": "parse", "version": "1"});
    let task = json!({"id": id, "type": "container", "metadata": {}, "interface": {}, "container": {"image": "app", "args": ["run"]}});
    let legacy = json!({"type": "container_array", "taskTypeVersion": 1, "custom": {"minSuccessRatio": 1}});
    let workflow = json!({
        "apiVersion": "flyte.lyft.com/v1alpha1", "kind": "FlyteWorkflow", "metadata": {"name": name, "labels": {"execution-id": name}},
        "executionId": {"project": "project", "domain": "domain", "name": name}, "workflowMeta": {"eventVersion": 2},
        "tasks": {"task": if kind == Kind::Legacy { merged(task, &legacy) } else { task }},
    });
    bed.api.post(&flyte::workflows(TEAM), &merged(workflow, parts)).ok();
    format!("{}/{name}", flyte::workflows(TEAM))
}

fn index_of(pod: &Value) -> usize {
    let env = items(&pod["spec"]["containers"][0]["env"]);
    text(&env.iter().find(|variable| variable["name"] == "FLYTE_K8S_ARRAY_INDEX").unwrap()["value"]).parse().unwrap()
}

/// Each pod as it is created.
fn arrivals(bed: &Bed) -> Arc<Mutex<Vec<Value>>> {
    let (api, arrivals) = (bed.api.clone(), Arc::<Mutex<Vec<Value>>>::default());
    let (seen, version) = (arrivals.clone(), text(&api.get(PODS).ok()["metadata"]["resourceVersion"]).to_owned());
    thread::spawn(move || {
        for mut event in api.watch(&format!("{PODS}?"), &version).filter(|event| event["type"] == "ADDED") {
            seen.lock().unwrap().push(event["object"].take());
        }
    });
    arrivals
}

fn final_phase(bed: &Bed, workflow: &str) -> Option<u64> {
    bed.api.get(workflow).body["status"]["phase"].as_u64().filter(|phase| matches!(phase, 3 | 5 | 6))
}

#[derive(Debug, Default)]
struct Tally {
    phase: Option<u64>,
    seconds: u64,
    /// Subtasks that succeeded and were launched again.
    run_twice: usize,
    conflicts: u64,
    pods_left: u64,
}

/// With trouble, another controller edits the pods, a collector deletes those that end, and one node in 25 is lost.
fn map_task(kind: Kind, has_podledger: bool, has_trouble: bool) -> Tally {
    let Stage { bed, .. } = &stage(has_podledger);
    let (api, arrivals) = (bed.api.brief(), arrivals(bed));
    let _collector =
        has_trouble.then(|| bed.controllers("podgc", &["--terminated-pod-gc-threshold=1", "--kube-api-qps=200"]));
    let (began, workflow) =
        (Instant::now(), submit(bed, "run", kind, &json!({"spec": spec("flow", &map_node(kind, "n0", 500, 3))})));
    let (mut tally, mut succeeded, mut launches) = (Tally::default(), HashSet::new(), HashMap::<usize, u32>::new());
    let (mut running, mut ended) = (Vec::<(Pod, usize, Instant)>::new(), Vec::<Pod>::new());
    let mut random = fastrand::Rng::with_seed(1);
    while tally.phase.is_none() && began.elapsed() < RUN_PATIENCE {
        for object in std::mem::take(&mut *arrivals.lock().unwrap()) {
            let (pod, index) = (Pod::of(&bed.api, &object), index_of(&object));
            tally.run_twice += usize::from(succeeded.contains(&index));
            let is_doomed = has_trouble && index % 25 == 7 && !launches.contains_key(&index);
            *launches.entry(index).or_default() += 1;
            api.post(&format!("{}/binding", pod.path), &json!({"metadata": {"name": pod.name}, "target": {"name": if is_doomed { "lost" } else { pod::NODE }}}));
            api.merge(&format!("{}/status", pod.path), &json!({"status": pod::running()}));
            if is_doomed {
                api.delete(&format!("{}?gracePeriodSeconds=0", pod.path));
            } else {
                running.push((pod, index, Instant::now() + Duration::from_millis(random.u64(1000..25_000))));
            }
        }
        for (pod, index, _) in running.extract_if(.., |(.., ends_at)| *ends_at < Instant::now()) {
            // The legacy plugin leaves an error file for a lost pod, and only an output file outweighs it.
            if kind == Kind::Legacy && launches[&index] > 1 {
                write_output(bed, "run", "n0", &format!("0/{index}/outputs.pb"), b"");
            }
            if api.merge(&format!("{}/status", pod.path), &json!({"status": pod::exited(0)})).is_ok() {
                succeeded.insert(index);
                ended.push(pod);
            }
        }
        if has_trouble {
            for pod in ended.iter().rev().take(10).chain(random.choice(&ended)) {
                api.merge(&pod.path, &json!({"metadata": {"annotations": {"edited": random.u32(..).to_string()}}}));
            }
        }
        // This is the scripted kubelet's beat.
        thread::sleep(Duration::from_millis(100));
        tally.phase = final_phase(bed, &workflow);
    }
    tally.seconds = began.elapsed().as_secs();
    let is_conflict = |line: &&str| {
        line.starts_with("apiserver_request_total{code=\"409\"")
            && line.contains("resource=\"pods\"")
            && line.contains("verb=\"PUT\"")
    };
    tally.conflicts = text(&bed.api.get("/metrics").ok())
        .lines()
        .filter(is_conflict)
        .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
        .sum();

    // What Flyte's own clean-up and the garbage collector do in the end.
    api.delete(&workflow).ok();
    in_parallel(api.list(PODS), |pod| {
        api.delete(&format!("{PODS}/{}?gracePeriodSeconds=0", text(&pod["metadata"]["name"])))
    });
    let cleaned = Instant::now();
    tally.pods_left = wait_for("the clean-up settles", RUN_PATIENCE, || {
        Some(api.count(PODS)).filter(|left| *left == 0 || cleaned.elapsed().as_secs() > 10)
    });
    println!("{kind:?}, podledger {has_podledger}, trouble {has_trouble}: {tally:?}");
    tally
}

/// The runs without podledger are there to be printed beside those with it.
fn compare(has_trouble: bool) {
    for kind in [Kind::Legacy, Kind::ArrayNode] {
        map_task(kind, false, has_trouble);
        let tally = map_task(kind, true, has_trouble);
        assert_eq!((tally.phase, tally.run_twice, tally.conflicts, tally.pods_left), (Some(SUCCEEDED), 0, 0, 0));
    }
}

#[test]
#[ignore = "needs FLYTEPROPELLER_BIN"]
fn map_tasks_of_500_succeed_through_edits_pod_gc_and_node_loss() {
    compare(true);
}

#[test]
#[ignore = "needs FLYTEPROPELLER_BIN"]
fn quiet_map_tasks_of_500_succeed() {
    compare(false);
}

#[test]
#[ignore = "needs FLYTEPROPELLER_BIN"]
fn nested_and_hashed_subtasks_are_placed_and_an_exception_is_a_task_error() {
    let Stage { bed, .. } = &stage(true);
    let arrivals = arrivals(bed);
    for (kind, name) in
        [(Kind::Legacy, "legacy"), (Kind::ArrayNode, "array-with-a-name-so-long-that-pod-names-are-hashes")]
    {
        let inner = spec("inner", &map_node(kind, "a-rather-long-map-node", 3, 1));
        let outer = json!({"id": "sub", "kind": "workflow", "workflow": {"subWorkflowRef": "inner"}});
        let condition = json!({"comparison": {"operator": "EQ", "leftValue": {"primitive": {"integer": 1}}, "rightValue": {"primitive": {"integer": 1}}}});
        let mut top = spec(
            "flow",
            &json!({"id": "choice", "kind": "branch", "branch": {"if": {"condition": condition, "then": "sub"}}}),
        );
        top["nodes"]["sub"] = outer;
        let workflow = submit(bed, name, kind, &json!({"spec": top, "subWorkflows": {"inner": inner}}));
        let mut pods = wait_for("the subtasks are launched", RUN_PATIENCE, || {
            Some(arrivals.lock().unwrap()).filter(|pods| pods.len() == 3).map(|mut pods| std::mem::take(&mut *pods))
        });
        pods.sort_by_key(index_of);
        let pods: Vec<_> = pods.iter().map(|object| Pod::of(&bed.api, object)).collect();

        // The first is saved and let go while its siblings still run.
        pods[0].set_status(&pod::exited(0)).await_released();
        assert_fields(
            pods[0].record_in(&bed.api.records(TEAM)),
            &json!({"outcome": "Succeeded", "index": 0, "step": "choice-0-sub-0-a-rather-long-map-node"}),
        );
        assert!(final_phase(bed, &workflow).is_none() && pod::is_protected(&pods[1].get()));

        // flytekit's error file: an ErrorDocument whose ContainerError has the code "E".
        let file = if kind == Kind::Legacy { "0/1/error.pb" } else { "0/1/0/error.pb" };
        write_output(bed, name, "a-rather-long-map-node", file, b"\x0a\x03\x0a\x01E");
        pods[1].set_status(&pod::exited(0)).await_released();
        assert_fields(
            pods[1].record_in(&bed.api.records(TEAM)),
            &json!({"outcome": "Failed", "reason": "TaskError", "exitCode": 0}),
        );
        wait_until("propeller has aborted the last one", || !pods[2].exists());
        assert_eq!(pods[2].record_in(&bed.api.records(TEAM))["outcome"], "Aborted");
    }
}

/// Under the map node's own directory, wherever propeller has put that.
fn write_output(bed: &Bed, run: &str, node: &str, file: &str, content: &[u8]) {
    let mut find = bed.sandbox.command("find");
    find.arg(bed.sandbox.directory.join("store")).args([
        "-path",
        &format!("*{run}*"),
        "-name",
        node,
        "-print",
        "-quit",
    ]);
    let node = PathBuf::from(testbed::output(&mut find).success().trim_end());
    let path = (if node.join("data").exists() { node.join("data") } else { node }).join(file);
    fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, content)).unwrap();
}
