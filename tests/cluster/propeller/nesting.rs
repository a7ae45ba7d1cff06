//! Pods that are hard to find in their workflow: in branches, sub-workflows, dynamic nodes and mapped launch plans.

use serde_json::json;
use testbed::{in_parallel, pod};

use super::{
    stage,
    workflow::{Kind, SUCCEEDED, Workflow, attempts, spec},
};
use crate::{
    assert_fields,
    peer::{
        Setup, Stage, Task, isolated,
        proto::{bytes, message, number, task_id, task_template},
    },
};

const EXCEPTION: &str = "ValueError: bad row";

/// The first is saved and let go while its siblings still run. The second raises, which stops the third.
fn end_one_by_one(stage: &Stage, workflow: &Workflow, step: &str, [first, second, third]: &[Task; 3]) {
    first.succeed();
    first.await_released();
    assert_fields(&stage.record_of(first), &json!({"outcome": "Succeeded", "index": 0, "step": step}));
    assert!(workflow.final_phase().is_none() && pod::is_protected(&second.get()));

    second.raise(EXCEPTION);
    assert_fields(&stage.record_of(second), &json!({"outcome": "Failed", "reason": "TaskError", "index": 1}));
    third.await_gone();
    assert_fields(&stage.record_of(third), &json!({"outcome": "Aborted", "reason": "SiblingFailed", "step": step}));
}

fn in_a_sub_workflow_in_a_branch(stage: &Stage, kind: Kind, name: &str) {
    let inner = spec("inner", &kind.nodes("a-rather-long-map-node", 3, &attempts(1)));
    let one = json!({"primitive": {"integer": 1}});
    let condition = json!({"comparison": {"operator": "EQ", "leftValue": one, "rightValue": one}});
    let branch = json!({"id": "choice", "kind": "branch", "branch": {"if": {"condition": condition, "then": "sub"}}});
    let mut top = spec("flow", &[branch]);
    top["nodes"]["sub"] = json!({"id": "sub", "kind": "workflow", "workflow": {"subWorkflowRef": "inner"}});
    let workflow = Workflow::submit(stage, name, &json!({"spec": top, "subWorkflows": {"inner": inner}}));
    end_one_by_one(stage, &workflow, "choice-0-sub-0-a-rather-long-map-node", &stage.kubelet.run(name));
}

/// A `DynamicJobSpec` with an ordinary task `dn0`, and an ArrayNode `dn1` over three integers.
fn futures() -> Vec<u8> {
    let integers = message(1, &[message(3, &[number(1, 1)])]);
    let takes_integers = message(1, &[message(1, &[bytes(1, "x"), message(2, &[integers])])]);
    let items = [0, 1, 2].map(|value| message(1, &[message(1, &[message(1, &[number(1, value)])])]));
    let inputs = message(3, &[bytes(1, "x"), message(2, &[message(2, &items)])]);
    let runs = |task: &str| message(6, &[bytes(1, task_id(task))]);
    let array = message(10, &[message(1, &[bytes(1, "dn1"), inputs.clone(), runs("item")]), number(2, 3)]);
    [
        message(1, &[bytes(1, "dn0"), runs("single")]),
        message(1, &[bytes(1, "dn1"), inputs, array]),
        bytes(4, task_template("single", 0, b"")),
        bytes(4, task_template("item", 0, &takes_integers)),
    ]
    .concat()
}

fn in_a_dynamic_node(stage: &Stage) {
    let workflow = Workflow::of(stage, "dynamic", &Kind::Ordinary.nodes("n0", 1, &attempts(1)));
    let [parent] = stage.kubelet.run("dynamic");
    parent.write("futures.pb", &futures());
    parent.exit(0);
    let [single, subtasks @ ..] = stage.kubelet.run::<4>("dynamic");
    assert_fields(&stage.record_of(&parent), &json!({"outcome": "Succeeded", "step": "n0"}));
    single.succeed();
    assert_fields(&stage.record_of(&single), &json!({"outcome": "Succeeded", "step": "n0-0-dn0", "index": null}));
    end_one_by_one(stage, &workflow, "n0-0-dn1", &subtasks);
}

/// The workflow that FlyteAdmin would start for one item. Its index equals a node's number, as in an ArrayNode.
fn in_a_mapped_launch_plan(stage: &Stage, name: &str, index: u32) {
    let env =
        json!({"FLYTE_K8S_ARRAY_INDEX": index.to_string(), "BATCH_JOB_ARRAY_INDEX_VAR_NAME": "FLYTE_K8S_ARRAY_INDEX"});
    let parts = json!({"spec": spec("flow", &Kind::Ordinary.nodes("n0", 2, &attempts(1))), "executionConfig": {"EnvironmentVariables": env}});
    let workflow = Workflow::submit(stage, name, &parts);
    let [first, second] = stage.kubelet.run(name);
    assert!(first.index.is_some(), "the pod did not inherit the index");
    first.succeed();
    assert_fields(&stage.record_of(&first), &json!({"outcome": "Succeeded", "step": "n0", "index": null}));
    second.raise(EXCEPTION);
    assert_fields(
        &stage.record_of(&second),
        &json!({"outcome": "Failed", "reason": "TaskError", "message": EXCEPTION, "step": "n1", "index": null}),
    );
    assert_ne!(workflow.await_end(), SUCCEEDED);
}

#[test]
#[ignore = "needs FLYTEPROPELLER_BIN"]
fn nested_hashed_dynamic_and_launch_plan_pods_are_placed_and_judged() {
    let cases: [fn(&Stage); 5] = [
        |stage| in_a_sub_workflow_in_a_branch(stage, Kind::Legacy, "legacy"),
        |stage| {
            in_a_sub_workflow_in_a_branch(
                stage,
                Kind::ArrayNode,
                "array-with-a-name-so-long-that-pod-names-are-hashes",
            );
        },
        in_a_dynamic_node,
        |stage| in_a_mapped_launch_plan(stage, "item-one", 1),
        |stage| in_a_mapped_launch_plan(stage, "item-seven", 7),
    ];
    isolated(|| {
        let stage = stage(Setup::BOTH);
        in_parallel(cases, |case| case(&stage));
    });
}
