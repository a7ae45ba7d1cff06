//! Carries out one of the core's requests.

use serde_json::json;
use tracing::{Instrument, Span, debug_span};

use super::core::{LedgerReply, Reply, Request};
use crate::{
    cluster::{Api, ApiError, Call, NODES, api::METADATA_LIST, collection, found, list},
    engine::{OwnerKind, OwnerRef, owners_path},
    ledger::store::{self, Contents},
    names::FIELD_MANAGER,
    pod::{node::NodeView, wire},
    runs::summary,
    text,
};

pub async fn call(api: Api, request: Request) -> Reply {
    let span = span_of(&request);
    let result = answer(&api, &request).instrument(span.clone()).await;
    tracing::debug!(parent: &span, is_ok = result.is_ok(), "answered");
    result.unwrap_or_else(|error| request.failed(error))
}

fn span_of(request: &Request) -> Span {
    let kind: &str = request.into();
    match request {
        Request::ReadPod(pod) | Request::PatchPod(pod, _) | Request::Warn { pod, .. } => {
            debug_span!("request", kind, namespace = &*pod.namespace, pod = &*pod.name)
        }
        Request::ReadNode(name) => debug_span!("request", kind, node = &**name),
        Request::ReadOwner(owner) => debug_span!("request", kind, namespace = &*owner.namespace, owner = &*owner.name),
        Request::ListPages(run)
        | Request::ReadPages(run, _)
        | Request::WritePage(run, _)
        | Request::DeletePage(run, _)
        | Request::Summarize(run) => {
            debug_span!("request", kind, namespace = &*run.namespace, run = &*run.stem)
        }
        Request::ListRuns(_) | Request::ListAllPages => debug_span!("request", kind),
    }
}

async fn answer(api: &Api, request: &Request) -> Result<Reply, ApiError> {
    let ledger = |series: &crate::ledger::Series, reply| Reply::Ledger(series.clone(), Ok(reply));
    // The rarer calls are boxed, or every patch in flight would be as large as the largest of them.
    Ok(match request {
        Request::PatchPod(pod, write) => {
            Reply::Patch(pod.uid, Ok(api.protobuf::<wire::Versioned>(write.call(&pod.path())).await?.version()))
        }
        Request::ReadPod(pod) => Reply::Pod(pod.uid, Ok(found(api.protobuf(Call::get(pod.path())).await)?)),
        Request::ReadNode(name) => Reply::Node(name.clone(), Ok(read_node(api, name).await?)),
        Request::ReadOwner(owner) => Reply::Owner(owner.clone(), Ok(owner.read(api).await?)),
        Request::ListRuns(kind) => Reply::Runs(kind, Ok(Box::pin(list_runs(api, kind)).await?)),
        Request::ListPages(series) => {
            ledger(series, LedgerReply::Listed(Box::pin(store::heads_of(api, series)).await?))
        }
        Request::ReadPages(series, numbers) => {
            ledger(series, LedgerReply::Read(store::read(api, series, numbers).await?))
        }
        Request::WritePage(series, write) => {
            ledger(series, LedgerReply::Written(Box::pin(store::write(api, series, write)).await?))
        }
        Request::ListAllPages => Reply::AllPages(Ok(Box::pin(store::heads(api, None, "")).await?)),
        Request::DeletePage(series, page) => {
            Reply::Deletion(series.clone(), Ok(store::delete(api, series, *page).await?))
        }
        Request::Summarize(series) => {
            Reply::Summarized(series.clone(), Ok(Box::pin(summary::write(api, series)).await?))
        }
        Request::Warn { pod, reason, message } => {
            let now = format!("{:.0}", api.now());
            let event = json!({
                "metadata": {"generateName": "podledger-"},
                "involvedObject": {"apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid},
                "type": "Warning",
                "reason": reason,
                "message": message,
                "source": {"component": FIELD_MANAGER},
                "firstTimestamp": now,
                "lastTimestamp": now,
                "count": 1,
            });
            api.bytes(Call::create(&collection("/api/v1", Some(&pod.namespace), "events"), &event)).await?;
            Reply::Warned(Ok(()))
        }
    })
}

async fn list_runs(api: &Api, kind: &'static OwnerKind) -> Result<(Vec<OwnerRef>, Contents), ApiError> {
    let (call, mut owners) = (Call::get(format!("{}?resourceVersion=0", owners_path(kind, None))), Vec::new());
    let reference = |meta: &wire::Meta| {
        let name = text::shared(&meta.name).filter(|name| name.ends_with(kind.run_suffix))?;
        Some(OwnerRef { uid: meta.uid()?, namespace: text::name(&meta.namespace)?, name, kind })
    };
    list::for_each(api, call.accept(METADATA_LIST), |it: wire::Object| owners.extend(reference(&it.metadata))).await?;
    let contents = if owners.is_empty() { Contents::default() } else { store::contents(api).await? };
    Ok((owners, contents))
}

/// `None` if there is no such node.
pub async fn read_node(api: &Api, name: &str) -> Result<Option<NodeView>, ApiError> {
    Ok(found(api.protobuf(Call::get(format!("{NODES}/{name}"))).await)?.as_ref().map(NodeView::of))
}
