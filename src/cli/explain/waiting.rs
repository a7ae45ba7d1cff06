//! Why a pod is still there, from the same `decide` that the janitor follows.

use std::io::{self, Write};

use jiff::Timestamp;
use k8s_openapi::{List, api::core::v1::Event};
use serde::Serialize;

use crate::{
    cli::{
        live::Unread,
        output::{field, moment, program},
    },
    cluster::{Api, Call, collection},
    engine::Finalizer,
    janitor::{
        decide::{Step, decide},
        patch::Patch,
        refusals::{PATCH_REFUSED, RECORD_REFUSED},
        tracked::Tracked,
    },
    pod::{PodView, wire},
    settings::Settings,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Waiting {
    phase: Option<&'static str>,
    deleted_at: Option<Timestamp>,
    finalizers: Vec<Holder>,
    podledger: String,
    until: Option<Timestamp>,
    last_refusal: Option<String>,
    fixes: Vec<Fix>,
    /// What the user's role did not allow to be checked.
    unchecked: Vec<&'static str>,
}

#[derive(Serialize)]
struct Holder {
    name: String,
    owner: String,
}

#[derive(Serialize)]
struct Fix {
    purpose: String,
    command: String,
}

fn owner_of(finalizer: &str) -> String {
    match enumset::EnumSet::<Finalizer>::all().iter().find(|known| known.name() == finalizer) {
        Some(Finalizer::Ours) => "podledger".into(),
        Some(_) => "FlytePropeller".into(),
        None if finalizer == "batch.kubernetes.io/job-tracking" => "the Job controller".into(),
        None => finalizer.split_once('/').map_or_else(
            || "Kubernetes' garbage collector".into(),
            |(domain, _)| format!("the controller of {domain}"),
        ),
    }
}

fn describe(step: Option<&Step>) -> &'static str {
    match step {
        None => "does not track this pod and does not keep it.",
        Some(Step::Run) => "waits for the pod's work to end.",
        Some(Step::Patch(Patch::Adopt)) => "has yet to adopt this pod, which missed the webhook.",
        Some(Step::AwaitKubelet(_)) => "waits for the kubelet to report how the pod ended.",
        Some(Step::Hold(_)) => "waits for FlytePropeller to save the pod's result.",
        Some(Step::Read(_) | Step::Record(_)) => "has yet to record this pod, which takes a second when all is well.",
        Some(Step::Patch(_)) => "has yet to release this pod, which takes a second when all is well.",
        Some(Step::LeaveToFlyte) => {
            "has released this pod, and removes Flyte's finalizer once propeller is done with it."
        }
        Some(Step::Done) => "is done with this pod and does not keep it.",
    }
}

/// Events are only a help here, so failing to read them fails nothing.
async fn last_refusal(api: &Api, meta: &wire::Meta) -> Option<String> {
    let path = collection("/api/v1", Some(&wire::lossy(&meta.namespace)), "events");
    let call = Call::get(format!("{path}?fieldSelector=involvedObject.uid%3D{}", wire::lossy(&meta.uid)));
    let events = api.json::<List<Event>>(call).await.ok()?.items.into_iter();
    let refusals = events.filter(|event| matches!(event.reason.as_deref(), Some(RECORD_REFUSED | PATCH_REFUSED)));
    refusals.max_by_key(|event| event.last_timestamp.clone())?.message
}

impl Waiting {
    pub async fn of(
        api: &Api,
        pod: &wire::Pod,
        tracked: Option<&Tracked>,
        unread: &Unread,
        settings: &Settings,
    ) -> Self {
        let (meta, view, now) = (&pod.metadata, PodView::of(pod), api.now());
        let step = tracked.map(|pod| decide(pod, settings.flyte_hold_cap, now));
        let holder = |name: &str| Holder { name: name.into(), owner: owner_of(name) };
        let finalizers: Vec<_> = meta.finalizers.iter().map(|name| holder(&wire::lossy(name))).collect();

        let target = format!("{} -n {}", wire::lossy(&meta.name), wire::lossy(&meta.namespace));
        let mut fixes = Vec::new();
        let mut fix = |purpose: &str, command| fixes.push(Fix { purpose: purpose.into(), command });
        if matches!(step, Some(Step::Read(_) | Step::Record(_) | Step::Patch(_))) {
            fix("To find out what holds podledger up", format!("{} doctor", program()));
        }
        for Holder { name, owner } in finalizers.iter().filter(|_| view.deletion.is_some()) {
            if name == Finalizer::Ours.name() {
                fix("To take podledger's finalizer off now", format!("{} release {target}", program()));
            } else {
                // The API server allows no quote in a finalizer's name.
                let patch = serde_json::json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [name]}});
                fix(&format!("If {owner} is gone for good"), format!("kubectl patch pod {target} -p '{patch}'"));
            }
        }
        if finalizers.is_empty() && view.deletion.is_some() {
            let purpose = format!(
                "Only its kubelet keeps it. If node {} is gone for good",
                view.node.as_deref().unwrap_or_default()
            );
            fix(&purpose, format!("kubectl delete pod {target} --force --grace-period=0"));
        }
        let unchecked = [("its node", unread.nodes), ("its FlyteWorkflow", unread.workflows)];
        Self {
            phase: view.status.phase.map(Into::into),
            deleted_at: view.deletion.map(crate::pod::Deletion::requested_at),
            podledger: describe(step.as_ref()).into(),
            until: if let Some(Step::AwaitKubelet(until) | Step::Hold(Some(until))) = step {
                Some(until)
            } else {
                None
            },
            last_refusal: last_refusal(api, meta).await,
            unchecked: unchecked.into_iter().filter_map(|(what, is_unread)| is_unread.then_some(what)).collect(),
            finalizers,
            fixes,
        }
    }

    pub fn print(&self, out: &mut dyn Write, now: Timestamp) -> io::Result<()> {
        let deletion = self
            .deleted_at
            .map_or_else(|| "nobody has deleted it".into(), |at| format!("Terminating since {}", moment(at, now)));
        field(out, "", "State", &format!("{}, {deletion}", self.phase.unwrap_or("Unknown")))?;
        for Holder { name, owner } in &self.finalizers {
            field(out, "", "Finalizer", &format!("{name} ({owner})"))?;
        }
        field(out, "", "podledger", &self.podledger)?;
        self.until.iter().try_for_each(|until| field(out, "", "At most until", &moment(*until, now)))?;
        self.last_refusal.iter().try_for_each(|refusal| field(out, "", "Last refusal", refusal))?;
        if !self.unchecked.is_empty() {
            field(out, "", "Not checked", &format!("{}, which you cannot read", self.unchecked.join(" and ")))?;
        }
        self.fixes.iter().try_for_each(|Fix { purpose, command }| writeln!(out, "\n{purpose}:\n  {command}"))
    }
}
