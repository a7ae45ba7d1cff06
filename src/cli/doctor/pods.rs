//! The checks that need a look at every pod.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};

use super::{Finding, fine, problem};
use crate::{
    cli::{
        installation::Installation,
        live,
        output::{count, program, some_of},
    },
    cluster::{Api, ApiError, watch},
    engine::{Finalizer, flyte},
    janitor::{
        decide::{Step, decide},
        patch::{self, Patch},
        tracked::Tracked,
    },
    outcome::Outcome,
    pod::{PodRef, PodView, wire},
    settings::{Mode, Settings},
};

/// A pod that waits for podledger longer than this is stuck: a release takes about a second.
const STUCK_AFTER: SignedDuration = SignedDuration::from_secs(10);
/// Other controllers are slower.
const STUCK_ELSEWHERE_AFTER: SignedDuration = SignedDuration::from_mins(5);
const MAX_DRY_RUNS: usize = 50;

pub struct Survey {
    now: Timestamp,
    tracked: Vec<Tracked>,
    /// Long past their deletion, with a finalizer that is not ours.
    overdue: Vec<PodRef>,
    /// As `NAMESPACE:NAME`.
    propeller_accounts: BTreeSet<String>,
}

fn name_of(pod: &PodRef) -> String {
    format!("{}/{}", pod.namespace, pod.name)
}

fn explain_first(pods: &[&PodRef]) -> String {
    pods.first().map(|pod| format!("`{} explain {} -n {}`", program(), pod.name, pod.namespace)).unwrap_or_default()
}

fn listed(pods: &[&PodRef], what: &str) -> String {
    format!(
        "{} {what}: {}.",
        count(pods.len(), "pod"),
        some_of(&pods.iter().map(|pod| name_of(pod)).collect::<Vec<_>>())
    )
}

impl Survey {
    pub async fn take(api: &Api, namespace: Option<&str>, settings: &Settings) -> Result<Self, ApiError> {
        let mut survey =
            Self { now: api.now(), tracked: Vec::new(), overdue: Vec::new(), propeller_accounts: BTreeSet::new() };
        // Propeller runs in a namespace of its own, so all pods are listed.
        watch::for_each(api, live::list(None, ""), |pod: wire::Pod| {
            let (meta, view) = (&pod.metadata, PodView::of(&pod));
            if flyte::is_propeller(&pod) && !flyte::is_task(&pod) && !view.status.is_terminal() {
                let account = Some(wire::lossy(&pod.spec.service_account_name)).filter(|name| !name.is_empty());
                survey.propeller_accounts.insert(format!(
                    "{}:{}",
                    wire::lossy(&meta.namespace),
                    account.unwrap_or("default".into())
                ));
            }
            if namespace.is_none_or(|namespace| meta.namespace == namespace) {
                let is_overdue =
                    view.deletion.is_some_and(|it| survey.now.duration_since(it.deadline) > STUCK_ELSEWHERE_AFTER);
                let is_kept = meta.finalizers.iter().any(|name| name != Finalizer::Ours.name());
                survey.overdue.extend(PodRef::of(meta).filter(|_| is_overdue && is_kept));
                survey.tracked.extend(Tracked::first_seen(&pod, settings));
            }
        })
        .await?;
        live::look_up(api, &mut survey.tracked).await;
        Ok(survey)
    }

    pub fn guard(&self, settings: &Settings) -> Finding {
        let is_covered = |account: &&String| settings.is_propeller(&format!("system:serviceaccount:{account}"));
        let (covered, uncovered): (Vec<_>, Vec<_>) = self.propeller_accounts.iter().partition(is_covered);
        let join = |accounts: Vec<&String>| accounts.into_iter().cloned().collect::<Vec<_>>().join(", ");
        if !settings.flyte_guard || settings.mode == Mode::Observe {
            fine("Turned off.")
        } else if !uncovered.is_empty() {
            let accounts = join(uncovered);
            problem(
                format!("Propeller runs as {accounts}, which the guard does not cover."),
                format!("Add {accounts} to flyte.serviceAccounts."),
            )
        } else if covered.is_empty() {
            fine("No FlytePropeller pod was found to check it against.")
        } else {
            fine(format!("It covers propeller's account {}.", join(covered)))
        }
    }

    /// Tries a release in each namespace, on the pod that is likeliest to be refused.
    pub async fn policy(&self, api: &Api, installation: &Installation) -> Result<Finding> {
        let mut protected: Vec<_> = self.tracked.iter().filter(|pod| pod.is_protected()).collect();
        protected.sort_by_key(|pod| (self.is_stuck(pod, &installation.settings), pod.is_leaving()));
        let samples: BTreeMap<_, _> = protected.into_iter().map(|pod| (&pod.pod.namespace, pod)).collect();
        for pod in samples.values().take(MAX_DRY_RUNS) {
            let call = || {
                Patch::Release { outcome: Outcome::Succeeded, finalizers: Finalizer::Ours.into() }.call(pod).dry_run()
            };
            let result = match patch::send(api, call().as_user(installation.username())).await {
                Err(error) if error.says("cannot impersonate") => patch::send(api, call()).await,
                result => result,
            };
            if let Err(error) = result {
                let fix = format!(
                    "Exempt {} from that policy; docs/security.md has the Kyverno exclusion.",
                    installation.username()
                );
                return Ok(problem(format!("A dry-run release of {} was refused: {error}", name_of(&pod.pod)), fix));
            }
        }
        Ok(match samples.len().min(MAX_DRY_RUNS) {
            0 => fine("There is no tracked pod to try a release on."),
            tried => fine(format!("A dry-run release passed in {}.", count(tried, "namespace"))),
        })
    }

    /// Whether a working janitor would have taken a finalizer off this pod by now.
    fn is_due(&self, pod: &Tracked, settings: &Settings) -> bool {
        let mut pod = pod.clone();
        if let Step::Record(ending) = decide(&pod, settings.flyte_hold_cap, self.now) {
            pod.recorded = Some(ending.outcome);
        }
        matches!(decide(&pod, settings.flyte_hold_cap, self.now), Step::Patch(patch) if !patch.removes().is_empty())
    }

    fn is_stuck(&self, pod: &Tracked, settings: &Settings) -> bool {
        let since = pod.view.status.exit.as_ref().and_then(|exit| exit.finished_at).or(pod.history.deleted_at);
        since.is_none_or(|since| self.now.duration_since(since) > STUCK_AFTER) && self.is_due(pod, settings)
    }

    pub fn stuck(&self, settings: &Settings, is_installed: bool) -> Finding {
        let is_stuck =
            |pod: &&Tracked| if is_installed { self.is_stuck(pod, settings) } else { self.is_due(pod, settings) };
        let pods: Vec<_> = self.tracked.iter().filter(is_stuck).map(|pod| &pod.pod).collect();
        match (pods.is_empty(), is_installed) {
            (true, true) => fine("No pod waits for podledger."),
            (true, false) => fine("There is no pod that podledger would free."),
            (false, true) => problem(
                listed(&pods, "should have been released"),
                format!("{} says why; `{} release` frees pods at once.", explain_first(&pods), program()),
            ),
            (false, false) => problem(listed(&pods, "that podledger would free"), "Install podledger in protect mode."),
        }
    }

    pub fn stuck_elsewhere(&self, settings: &Settings) -> Finding {
        let ours: BTreeSet<_> =
            self.tracked.iter().filter(|pod| self.is_due(pod, settings)).map(|pod| pod.pod.uid).collect();
        let pods: Vec<_> = self.overdue.iter().filter(|pod| !ours.contains(&pod.uid)).collect();
        if pods.is_empty() {
            return fine("No other finalizer keeps a pod Terminating.");
        }
        problem(
            listed(&pods, "kept Terminating by other finalizers"),
            format!("{} gives the command.", explain_first(&pods)),
        )
    }

    pub fn left_running(&self) -> Finding {
        let is_left = |pod: &&Tracked| {
            pod.workflow().is_some()
                && pod.verdict.is_done()
                && !pod.is_leaving()
                && pod.ending_so_far(self.now).is_none()
        };
        let pods: Vec<_> = self.tracked.iter().filter(is_left).map(|pod| &pod.pod).collect();
        match pods.first() {
            None => fine("No pod runs for a finished workflow."),
            Some(first) => problem(
                listed(&pods, "still running for a finished workflow or node"),
                format!("Delete each, as with `kubectl delete pod {} -n {}`.", first.name, first.namespace),
            ),
        }
    }
}
