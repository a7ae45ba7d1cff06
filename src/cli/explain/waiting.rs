//! Why a pod is still there, from the same phase that the janitor goes by.

use std::io::{self, Write};

use jiff::Timestamp;
use k8s_openapi::{List, api::core::v1::Event};
use serde::Serialize;

use super::scope::{Scope, Sight};
use crate::{
    cli::output::{field, moment, paragraph, program},
    cluster::{Api, Call, collection},
    engine::{self, Profile},
    lifecycle::{Lookup, Phase, Policy, Tracked},
    names::{FINALIZER, PATCH_REFUSED, RECORD_REFUSED},
    outcome::Verdict,
    pod::{PodView, node::NodeState, wire},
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
    unchecked: Vec<String>,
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

fn owner_of(finalizer: &str, pod: &wire::Pod) -> String {
    // Engines can share a finalizer's name, so the pod's own comes first.
    match [engine::identify(pod).engine]
        .into_iter()
        .chain(engine::profiles())
        .find(|engine| engine.finalizers.contains(&finalizer))
    {
        Some(engine) => engine.controller.into(),
        None if finalizer == FINALIZER => "podledger".into(),
        None if finalizer == "batch.kubernetes.io/job-tracking" => "the Job controller".into(),
        None => finalizer.split_once('/').map_or_else(
            || "Kubernetes' garbage collector".into(),
            |(domain, _)| format!("the controller of {domain}"),
        ),
    }
}

fn describe(phase: &Phase, pod: &Tracked) -> String {
    let Profile { family, controller, controller_in_short, .. } = pod.identity.engine;
    let owner = pod.owner().map(|owner| format!("{} {}", owner.kind.kind, &*owner.name)).unwrap_or_default();
    match phase {
        Phase::Running => "waits for the pod's work to end.".into(),
        Phase::Adopting => "has yet to add its finalizer and labels to this pod, which missed the webhook.".into(),
        Phase::Stopping { .. } => "waits for the kubelet to report how the pod ended.".into(),
        Phase::Held { .. } => format!("waits for {controller} to save the pod's result in {owner}."),
        Phase::AwaitingReason { .. } => format!("waits a few seconds for {owner} to say why the pod ended."),
        Phase::Reading(_) | Phase::Recording(_) => {
            "has yet to record this pod, which takes a second when all is well.".into()
        }
        Phase::Releasing(_) if !pod.is_being_deleted() => {
            "has yet to release this pod. When many end at once, that waits up to 30 s for the engine to finish.".into()
        }
        Phase::Releasing(_) => "has yet to release this pod, which takes a second when all is well.".into(),
        Phase::LeftToEngine => {
            format!(
                "has released this pod, and removes {}'s finalizer once {controller_in_short} is done with it.",
                family.title()
            )
        }
        Phase::Done => "is done with this pod and does not keep it.".into(),
    }
}

/// That this user cannot read the owner does not mean that the janitor cannot. It most likely waits for the engine.
fn likely_phase(pod: &Tracked, settings: &Settings, now: Timestamp) -> Phase {
    match Phase::of(pod, Policy::Wait, settings, now) {
        Phase::Reading(Lookup::Owner) if pod.is_released() => Phase::LeftToEngine,
        Phase::Reading(Lookup::Owner) if pod.is_needed() && pod.hold_cap(settings).is_none_or(|cap| now < cap) => {
            Phase::Held { until: pod.hold_cap(settings) }
        }
        phase => phase,
    }
}

fn unchecked(pod: &Tracked) -> Vec<String> {
    let node = (pod.node == NodeState::Unreadable).then_some("node");
    let owner = pod.identity.engine.owner.filter(|_| pod.word.verdict == Verdict::Unreadable).map(|owner| owner.kind);
    node.into_iter().chain(owner).map(|what| format!("its {what}")).collect()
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
    pub async fn of(api: &Api, pod: &wire::Pod, tracked: Option<&Tracked>, scope: &Scope) -> Self {
        let (meta, view, now) = (&pod.metadata, PodView::of(pod), api.now());
        let untracked = scope.why_untracked(pod, tracked.is_some());
        let phase = tracked.filter(|_| untracked.is_none()).map(|pod| likely_phase(pod, &scope.settings, now));
        let holder = |name: &str| Holder { name: name.into(), owner: owner_of(name, pod) };
        let finalizers: Vec<_> = meta.finalizers.iter().map(|name| holder(&wire::lossy(name))).collect();

        let target = format!("{} -n {}", wire::lossy(&meta.name), wire::lossy(&meta.namespace));
        let mut fixes = Vec::new();
        let mut fix = |purpose: &str, command| fixes.push(Fix { purpose: purpose.into(), command });
        let mut podledger =
            phase.as_ref().zip(tracked).map(|(phase, pod)| describe(phase, pod)).or(untracked).unwrap_or_default();
        if matches!(phase, Some(Phase::Adopting | Phase::Reading(_) | Phase::Recording(_) | Phase::Releasing(_))) {
            // Whoever cannot see the installation cannot run doctor either.
            if scope.sight == Sight::Seen {
                fix("To find out what is delaying podledger", format!("{} doctor", program()));
            } else {
                podledger.push_str(" If this lasts, tell a cluster administrator.");
            }
        }
        for Holder { name, owner } in finalizers.iter().filter(|_| view.deletion.is_some()) {
            if name == FINALIZER {
                fix("To remove podledger's finalizer now", format!("{} release {target}", program()));
            } else {
                // The API server allows no quote in a finalizer's name.
                let patch = serde_json::json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [name]}});
                fix(&format!("If {owner} is gone for good"), format!("kubectl patch pod {target} -p '{patch}'"));
            }
        }
        if finalizers.is_empty() && view.deletion.is_some() {
            let purpose = format!(
                "It has no finalizers, and waits only for its kubelet. If node {} is gone for good",
                view.node.as_deref().unwrap_or_default()
            );
            fix(&purpose, format!("kubectl delete pod {target} --force --grace-period=0"));
        }
        Self {
            phase: view.status.phase.map(Into::into),
            deleted_at: view.deletion.map(crate::pod::Deletion::requested_at),
            podledger,
            until: match phase {
                Some(
                    Phase::Stopping { until } | Phase::AwaitingReason { until } | Phase::Held { until: Some(until) },
                ) => Some(until),
                _ => None,
            },
            last_refusal: last_refusal(api, meta).await,
            unchecked: tracked.map(unchecked).unwrap_or_default(),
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
        for Fix { purpose, command } in &self.fixes {
            writeln!(out)?;
            paragraph(out, "", "", &format!("{purpose}:"))?;
            // A command stays on one line, so that it can be copied.
            writeln!(out, "  {command}")?;
        }
        Ok(())
    }
}
