//! The model's objects as the API server would send them.

use bytes::Bytes;
use podledger::pod::{Uid, wire};

use crate::{
    cluster::{Id, NAMESPACES, Pod, Workflow},
    workload::{Life, Place},
};

pub const OUR_FINALIZER: &str = "podledger.io/record";
pub const ENGINE_FINALIZER: &str = "flyte.org/finalizer-k8s";

pub fn uid(id: Id) -> Uid {
    Uid::from_u128(id as u128 + 1)
}

pub fn workflow_uid(number: usize) -> Uid {
    Uid::from_u64_pair(1, number as u64)
}

pub fn id_of(uid: Uid) -> Id {
    Id::try_from(uid.as_u128() - 1).unwrap()
}

/// The number at the end of a node's or a workflow's name.
pub fn number_in(name: &str) -> usize {
    name[1..].parse().unwrap()
}

fn pair(name: &'static str, value: impl Into<Bytes>) -> wire::Pair {
    wire::Pair { name: name.into(), value: value.into() }
}

#[expect(clippy::unnecessary_wraps, reason = "every time on the wire is optional")]
fn time(seconds: i64) -> Option<wire::Time> {
    Some(wire::Time { seconds })
}

/// The parts of a pod that never change.
pub fn manifest(id: Id, namespace: usize, place: Place, node: Option<usize>) -> wire::Pod {
    let mut pod = wire::Pod::default();
    let (meta, mut container) = (&mut pod.metadata, wire::Container { name: "main".into(), ..<_>::default() });
    (meta.namespace, meta.uid) = (NAMESPACES[namespace].into(), uid(id).to_string().into());
    match place {
        Place::Subtask { workflow, index } => {
            meta.name = format!("w{workflow}-n0-0-n{index}-0").into();
            meta.labels.push(pair("node-id", format!("n{index}")));
            meta.owner_references.push(wire::Owner {
                kind: "flyteworkflow".into(),
                api_version: "flyte.lyft.com/v1alpha1".into(),
                name: format!("w{workflow}").into(),
                uid: workflow_uid(workflow).to_string().into(),
                controller: true,
            });
            container.env.push(pair("FLYTE_K8S_ARRAY_INDEX", index.to_string()));
        }
        Place::OptedIn { run } => {
            meta.name = format!("pod-{id}").into();
            meta.labels.extend([pair("podledger.io/track", "true"), pair("podledger.io/run", format!("job{run}"))]);
        }
    }
    pod.spec.containers.push(container);
    pod.spec.restart_policy = "Never".into();
    pod.spec.node_name = node.map(|node| format!("n{node}")).unwrap_or_default().into();
    pod
}

pub fn pod(life: &Life, pod: &Pod) -> Box<wire::Pod> {
    let mut object = Box::new(life.manifest.clone());
    let (meta, status) = (&mut object.metadata, &mut object.status);
    (meta.resource_version, meta.creation_timestamp) = (pod.version.to_string().into(), time(pod.created_at));
    if let Some((_, deadline, grace)) = pod.deletion {
        (meta.deletion_timestamp, meta.deletion_grace_period_seconds) = (time(deadline), grace);
    }
    let (held, labels) = (pod.finalizers, pod.labels);
    let finalizers = [(held.ours, OUR_FINALIZER), (held.engine, ENGINE_FINALIZER), (held.foreign, "example.com/keep")];
    meta.finalizers.extend(finalizers.iter().filter(|(is_on, _)| *is_on).map(|(_, name)| Bytes::from(*name)));
    let engine = if matches!(life.place, Place::Subtask { .. }) { "flyte" } else { "generic" };
    meta.labels.extend(labels.ownership.then(|| pair("podledger.io/engine", engine)));
    meta.labels.extend(labels.is_relabelled.then(|| pair("podledger.io/run", "elsewhere")));
    meta.labels.extend(labels.released.then(|| pair("podledger.io/released", "true")));
    if let Some(outcome) = labels.outcome {
        meta.labels.push(pair("podledger.io/outcome", <&str>::from(outcome)));
        meta.managed_fields.push(wire::Manager { manager: "podledger".into() });
    }

    status.phase = match pod.exit {
        None => "Running",
        Some((0, _)) => "Succeeded",
        Some(_) => "Failed",
    }
    .into();
    status.conditions.extend(pod.disrupted_at.map(|at| wire::Condition {
        r#type: "DisruptionTarget".into(),
        status: "True".into(),
        last_transition_time: time(at),
        ..<_>::default()
    }));
    if let Some((exit_code, at)) = pod.exit {
        let state = wire::ContainerState {
            terminated: Some(wire::Terminated { exit_code, finished_at: time(at), ..<_>::default() }),
            ..<_>::default()
        };
        status.container_statuses.push(wire::ContainerStatus { name: "main".into(), state, ..<_>::default() });
    }
    object
}

pub fn eviction(life: &Life, at: i64) -> Box<wire::Event> {
    let (pod, mut event) = (&life.manifest.metadata, Box::<wire::Event>::default());
    (event.metadata.namespace, event.involved_object.uid) = (pod.namespace.clone(), pod.uid.clone());
    (event.reason, event.message, event.last_timestamp) = ("Evicted".into(), "It exceeds the limit".into(), time(at));
    event
}

pub fn node(number: usize) -> Box<wire::Node> {
    let mut node = Box::<wire::Node>::default();
    node.metadata.name = format!("n{number}").into();
    node
}

pub fn namespace(number: usize, deleted_at: Option<i64>) -> Box<wire::Object> {
    let metadata =
        wire::Meta { name: NAMESPACES[number].into(), deletion_timestamp: deleted_at.and_then(time), ..<_>::default() };
    Box::new(wire::Object { metadata })
}

/// A FlyteWorkflow with one ArrayNode, whose subtasks' phases take four bits each, the high bit first.
pub fn workflow(number: usize, namespace: usize, workflow: &Workflow) -> String {
    let mut words = [0_u32; 8];
    for (index, has_succeeded) in &workflow.saved {
        let phase: u32 = if *has_succeeded { 5 } else { 6 };
        words[*index as usize / 8] |= phase.reverse_bits() >> 28 << (index % 8 * 4);
    }
    format!(
        r#"{{"metadata":{{"namespace":"{}","name":"w{number}","uid":"{}"}},"status":{{"phase":{},"nodeStatus":{{"n0":{{"phase":2,"arrayNodeStatus":{{"phase":1,"subphase":{{"BitSet":{words:?},"item":4,"count":64}}}}}}}}}}}}"#,
        NAMESPACES[namespace],
        workflow_uid(number),
        if workflow.is_finished { 5 } else { 1 },
    )
}
