//! `podledger explain`: how a pod ended, or why it is still there.

mod ending;
mod scope;
mod search;
mod waiting;

use std::io::Write;

use anyhow::{Result, bail};
use clap::Args;
use jiff::Timestamp;
use serde::Serialize;

pub use self::ending::size;
use self::{ending::evidence, scope::Scope, search::records_named, waiting::Waiting};
use super::{
    live,
    output::{Format, field, moment, paragraph, program},
    session::Session,
};
use crate::{
    cluster::{Call, api::PROTOBUF, collection, list, served},
    ledger::{Record, read},
    lifecycle::Tracked,
    pod::wire,
    values::object_name,
};

#[derive(Args)]
pub struct Options {
    /// The pod's name
    #[arg(value_parser = pod_name)]
    pod: String,
    /// The output format
    #[arg(short, long, value_enum, ignore_case = true, default_value_t = Format::Text)]
    output: Format,
}

/// `kubectl get -o name` puts the kind in front.
pub fn pod_name(text: &str) -> Result<String, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    object_name(["pod/", "pods/"].iter().find_map(|kind| text.strip_prefix(kind)).unwrap_or(&text))
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Explanation {
    namespace: String,
    pod: String,
    /// For an ended pod that has no record yet, what its record would say now.
    ending: Option<Record>,
    is_recorded: bool,
    evidence: Option<String>,
    /// `None` once the pod is gone.
    present: Option<Waiting>,
    /// The records of other pods that had this name.
    namesakes: Vec<Record>,
}

pub async fn run(session: &Session, options: &Options, out: &mut dyn Write) -> Result<()> {
    let explanation = explain(session, &options.pod).await?;
    options.output.print(out, &explanation, |out| print(out, &explanation, session.api.now()))
}

async fn explain(session: &Session, name: &str) -> Result<Explanation> {
    let api = &session.api;
    let mut pods = Vec::new();
    let by_name =
        format!("{}?fieldSelector=metadata.name%3D{name}", collection("/api/v1", session.namespace(), "pods"));
    list::for_each(api, Call::get(by_name).accept(PROTOBUF), |pod: wire::Pod| pods.push(pod)).await?;
    if pods.len() > 1 {
        bail!("{} namespaces have a pod named {name}. Choose one with -n.", pods.len());
    }
    let Some(pod) = pods.pop() else {
        session.require_namespace().await?;
        let mut namesakes = records_named(api, session.namespace(), name).await?;
        let Some(record) = namesakes.pop() else {
            bail!(
                "There is no pod named {name} in {}, and no record of one. Run `{} outcomes` to list records.",
                session.place(),
                program()
            );
        };
        let (namespace, evidence) = (record.namespace.clone(), Some(evidence(&record)));
        return Ok(Explanation {
            namespace,
            pod: name.into(),
            ending: Some(record),
            is_recorded: true,
            evidence,
            present: None,
            namesakes,
        });
    };

    let namespace = wire::lossy(&pod.metadata.namespace).into_owned();
    let scope = Scope::find(api).await?;
    let mut tracked = Tracked::first_seen(&pod, &scope.settings);
    live::look_up(api, tracked.as_mut_slice()).await;
    let (mut namesakes, mut record) = (Vec::new(), None);
    // A stuck pod can be explained without the CRD, as before an install.
    if let Some(tracked) = tracked.as_mut().filter(|_| scope.has_ledgers) {
        served(read::series(api, &tracked.series, |it| namesakes.extend((it.pod == name).then_some(it))).await)?;
        let is_own = |record: &Record| record.pod_uid() == tracked.reference.uid;
        // A pod that was relabelled is filed under the run that it had before.
        if tracked.recorded.is_some() && !namesakes.iter().any(is_own) {
            namesakes = served(records_named(api, Some(&namespace), name).await)?.unwrap_or_default();
        }
        record = namesakes.extract_if(.., |record| is_own(record)).next();
        tracked.recorded = tracked.recorded.or(record.as_ref().map(|record| record.outcome));
    }
    let (is_recorded, now) = (record.is_some(), api.now());
    let ending =
        record.or_else(|| tracked.as_ref().and_then(|pod| Some(pod.record(&pod.ending_so_far(now)?, true, now))));
    let present = Some(Waiting::of(api, &pod, tracked.as_ref(), &scope).await);
    Ok(Explanation {
        namespace,
        pod: name.into(),
        evidence: ending.as_ref().map(evidence),
        ending,
        is_recorded,
        present,
        namesakes,
    })
}

fn print(out: &mut dyn Write, it: &Explanation, now: Timestamp) -> Result<()> {
    let presence = if it.present.is_some() { "still exists" } else { "is gone" };
    paragraph(out, "", "", &format!("Pod {}/{} {presence}.", it.namespace, console::style(&it.pod).bold()))?;
    writeln!(out)?;
    if let Some(record) = &it.ending {
        ending::print(out, record, it.evidence.as_deref(), it.is_recorded, now)?;
    }
    if let Some(waiting) = &it.present {
        waiting.print(out, now)?;
    }
    for other in &it.namesakes {
        field(
            out,
            "",
            "Same name",
            &format!("UID {}: {}, {}, at {}", other.uid, other.outcome, other.reason, moment(other.ended_at(), now)),
        )?;
    }
    Ok(())
}
