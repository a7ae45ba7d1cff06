//! Reads live pods and learns what the janitor would know of them, as far as the user's role allows.

use std::collections::{BTreeMap, BTreeSet};

use compact_str::CompactString;
use futures::{StreamExt, stream};

use crate::{
    cluster::{
        Api, ApiError, Call, NAMESPACES,
        api::{METADATA, PROTOBUF},
        collection, list, paths,
    },
    engine::OwnerRef,
    janitor::read_node,
    lifecycle::{Freshness, Tracked},
    names::label,
    outcome::{Verdict, Word},
    pod::{node::NodeState, warning::Warning, wire},
    settings::Settings,
};

const PARALLEL_READS: usize = 8;

pub fn list(namespace: Option<&str>, selector: &str) -> Call {
    Call::get(format!("{}?labelSelector={selector}", collection("/api/v1", namespace, "pods"))).accept(PROTOBUF)
}

pub async fn tracked(
    api: &Api,
    call: Call,
    settings: &Settings,
    is_kept: impl Fn(&Tracked) -> bool,
) -> Result<Vec<Tracked>, ApiError> {
    let mut pods = Vec::new();
    list::for_each(api, call, |pod: wire::Pod| pods.extend(Tracked::first_seen(&pod, settings).filter(&is_kept)))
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
    let mut pods = of(&format!("{}%3D{run}", label::RUN)).await?;
    pods.extend(of(&format!("!{}", label::RUN)).await?);
    Ok(pods)
}

async fn read_each<Key: Ord, T>(keys: impl Iterator<Item = Key>, read: impl AsyncFn(&Key) -> T) -> BTreeMap<Key, T> {
    let reads = stream::iter(keys.collect::<BTreeSet<_>>()).map(async |key| (read(&key).await, key));
    reads.buffer_unordered(PARALLEL_READS).map(|(reply, key)| (key, reply)).collect().await
}

/// Events only improve a record, so failing to read them fails nothing.
pub async fn read_warnings(api: &Api, pods: &mut [Tracked]) {
    let namespaces: BTreeSet<_> = pods.iter().map(|pod| pod.reference.namespace.clone()).collect();
    let Some(first) = namespaces.first() else { return };
    let call = Call::get(paths::warnings((namespaces.len() == 1).then_some(first))).accept(PROTOBUF);
    let mut by_uid: BTreeMap<_, _> = pods.iter_mut().map(|pod| (pod.reference.uid, pod)).collect();
    let _ = list::for_each(api, call, |event: wire::Event| {
        if let Some((about, warning)) = Warning::of(&event)
            && let Some(pod) = by_uid.get_mut(&about.uid).filter(|pod| about.is(&pod.reference))
        {
            pod.see_warning(warning);
        }
    })
    .await;
}

/// Does the live reads that a pod's phase could ask for, once. What cannot be read is marked as unreadable.
pub async fn look_up(api: &Api, pods: &mut [Tracked]) {
    read_warnings(api, pods).await;
    let ended = || pods.iter().filter(|pod| pod.view.may_have_ended());
    let nodes =
        read_each(ended().filter_map(|pod| pod.view.node.clone()), async |name| read_node(api, name).await).await;
    let is_ending = async |name: &CompactString| {
        let namespace = api.protobuf::<wire::Object>(Call::get(format!("{NAMESPACES}/{name}")).accept(METADATA)).await;
        namespace.is_ok_and(|namespace| namespace.metadata.deletion_timestamp.is_some())
    };
    let namespaces = read_each(ended().map(|pod| pod.reference.namespace.clone()), is_ending).await;

    let mut by_owner = BTreeMap::<_, Vec<_>>::new();
    for pod in pods {
        (pod.freshness, pod.owner_read_at) = (Freshness::Confirmed, jiff::Timestamp::MAX);
        pod.is_namespace_ending = namespaces.get(&pod.reference.namespace) == Some(&true);
        match pod.view.node.as_ref().and_then(|name| nodes.get(name)) {
            Some(Ok(Some(node))) => pod.see_node(node.state, Some(node)),
            Some(Ok(None)) => pod.see_node(NodeState::Gone, None),
            Some(Err(_)) => pod.see_node(NodeState::Unreadable, None),
            None => {}
        }
        if let Some(owner) = pod.owner() {
            by_owner.entry(owner).or_default().push(pod);
        }
    }

    // An owner can be over 1 MB, so each is judged as it arrives.
    let read_owner = async |(owner, pods): (OwnerRef, _)| (owner.read(api).await, owner, pods);
    let mut replies = stream::iter(by_owner).map(read_owner).buffer_unordered(PARALLEL_READS);
    while let Some((reply, owner, mut pods)) = replies.next().await {
        match reply.as_ref().map(|text| owner.parse(text.as_deref())) {
            Ok(Ok(Some(object))) => (owner.kind.read)(&object, &mut |judge| {
                for pod in &mut pods {
                    pod.word = judge(&mut pod.identity);
                }
            }),
            Ok(Ok(None)) => pods.into_iter().for_each(|pod| pod.word = Word::of_lost_owner(true)),
            _ => pods.into_iter().for_each(|pod| pod.word = Verdict::Unreadable.into()),
        }
    }
}
