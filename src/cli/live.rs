//! Reads live pods and learns what the janitor would know of them, as far as the user's role allows.

use std::collections::{HashMap, HashSet};

use futures::{StreamExt, stream};

use crate::{
    cluster::{
        Api, ApiError, Call,
        api::{PROTOBUF, found},
        collection, watch,
    },
    engine::flyte::{Verdict, Workflow},
    janitor::{nodes, tracked::Tracked},
    names::label,
    pod::{node::NodeState, wire},
    settings::Settings,
};

const PARALLEL_READS: usize = 8;

pub fn list(namespace: Option<&str>, selector: &str) -> Call {
    Call::get(format!("{}?labelSelector={selector}", collection("/api/v1", namespace, "pods"))).accept(PROTOBUF)
}

pub async fn tracked(
    api: &Api,
    list: Call,
    settings: &Settings,
    is_kept: impl Fn(&Tracked) -> bool,
) -> Result<Vec<Tracked>, ApiError> {
    let mut pods = Vec::new();
    watch::for_each(api, list, |pod: wire::Pod| pods.extend(Tracked::first_seen(&pod, settings).filter(&is_kept)))
        .await?;
    Ok(pods)
}

pub fn is_of_run(pod: &Tracked, run: &str) -> bool {
    pod.identity.run.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(run))
}

/// A run's pods. With the run's exact spelling, those of other runs need not be fetched.
pub async fn of_run(
    api: &Api,
    namespace: Option<&str>,
    run: &str,
    is_exact: bool,
    settings: &Settings,
) -> Result<Vec<Tracked>, ApiError> {
    let of = async |selector: &str| tracked(api, list(namespace, selector), settings, |pod| is_of_run(pod, run)).await;
    if !is_exact || !label::is_valid(run) {
        return of("").await;
    }
    // Observed pods carry no labels of ours.
    Ok([of(&format!("{}%3D{run}", label::RUN)).await?, of(&format!("!{}", label::RUN)).await?].concat())
}

/// What could not be read.
#[derive(Debug, Default)]
pub struct Unread {
    pub nodes: bool,
    pub workflows: bool,
}

/// Does the live reads that `decide` could ask for. A node that cannot be read counts as present.
pub async fn look_up(api: &Api, pods: &mut [Tracked]) -> Unread {
    let mut unread = Unread::default();

    let names: HashSet<_> =
        pods.iter().filter(|pod| pod.view.may_have_ended()).filter_map(|pod| pod.view.node.clone()).collect();
    let read_node = async |name: compact_str::CompactString| (name.clone(), nodes::read(api, &name).await);
    let nodes: HashMap<_, _> = stream::iter(names).map(read_node).buffer_unordered(PARALLEL_READS).collect().await;
    let mut by_workflow = HashMap::<_, Vec<_>>::new();
    for pod in pods {
        pod.is_confirmed = true;
        match pod.view.node.as_ref().and_then(|name| nodes.get(name)) {
            Some(Ok(node)) => pod.see_node(node.as_ref(), NodeState::Gone),
            failed => {
                unread.nodes |= failed.is_some();
                pod.see_node(None, NodeState::Present);
            }
        }
        if let Some(workflow) = pod.workflow() {
            by_workflow.entry(workflow).or_default().push(pod);
        }
    }

    let read_workflow = async |group: (crate::engine::flyte::WorkflowRef, _)| {
        (found(api.bytes(Call::get(group.0.path())).await), group)
    };
    let mut replies = stream::iter(by_workflow).map(read_workflow).buffer_unordered(PARALLEL_READS);
    while let Some((reply, (reference, mut pods))) = replies.next().await {
        let mut judge =
            |verdict: &dyn Fn(&mut Tracked) -> Verdict| pods.iter_mut().for_each(|pod| pod.verdict = verdict(pod));
        match reply.as_ref().map(|text| text.as_deref().map(serde_json::from_slice::<Workflow>)) {
            Ok(Some(Ok(workflow))) if workflow.reference() == reference => {
                workflow.read(|saved| judge(&|pod| saved.judge(&mut pod.identity)));
            }
            Ok(None | Some(Ok(_))) => judge(&|_| Verdict::Over),
            Err(_) | Ok(Some(Err(_))) => {
                unread.workflows = true;
                judge(&|_| Verdict::Needed);
            }
        }
    }
    unread
}
