//! The checks that need a look at every pod.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};

use super::{
    finding::{Finding, fine, problem},
    helm::{self, Upgrade},
};
use crate::{
    cli::{
        installation::Installation,
        live,
        output::{capitalised, count, program, some_of},
    },
    cluster::{Api, ApiError, list},
    engine::{self, Options},
    lifecycle::{Patch, Phase, PodWrite, Policy, Tracked},
    names::FINALIZER,
    outcome::Outcome,
    pod::{PodRef, PodView, Uid, wire},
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
    /// Those that a working janitor would have taken a finalizer off by now.
    due: BTreeSet<Uid>,
    /// For each engine's controller, the accounts that it runs as, each as `NAMESPACE:NAME`.
    accounts: BTreeMap<&'static str, BTreeSet<String>>,
    /// A tracked pod has its engine's own finalizer.
    sees_engine_finalizer: bool,
}

/// Also takes the pod through its recording, if that is its next step.
fn is_due(pod: &mut Tracked, settings: &Settings, now: Timestamp) -> bool {
    if let Phase::Recording(ending) = Phase::of(pod, Policy::Wait, settings, now) {
        pod.recorded = Some(ending.outcome);
    }
    Phase::of(pod, Policy::Wait, settings, now).patch().is_some_and(|patch| patch.removes_finalizer_from(pod))
}

fn on_first(command: &str, pods: &[&PodRef]) -> String {
    pods.first().map(|pod| format!("`{} {command} {} -n {}`", program(), pod.name, pod.namespace)).unwrap_or_default()
}

fn listed(pods: &[&PodRef], what: &str) -> String {
    format!(
        "{} {what}: {}.",
        count(pods.len(), "pod"),
        some_of(&pods.iter().map(ToString::to_string).collect::<Vec<_>>())
    )
}

impl Survey {
    pub async fn take(api: &Api, namespace: Option<&str>, settings: &Settings) -> Result<Self, ApiError> {
        let mut survey = Self {
            now: api.now(),
            tracked: Vec::new(),
            overdue: Vec::new(),
            due: BTreeSet::new(),
            accounts: BTreeMap::new(),
            sees_engine_finalizer: false,
        };
        // Engines run in namespaces of their own, so all pods are listed.
        list::for_each(api, live::list(None, ""), |pod: wire::Pod| {
            let (meta, view) = (&pod.metadata, PodView::of(&pod));
            for engine in engine::ALL {
                if engine.is_controller(&pod) && !view.status.is_terminal() {
                    let account = Some(wire::lossy(&pod.spec.service_account_name)).filter(|name| !name.is_empty());
                    let account = format!("{}:{}", wire::lossy(&meta.namespace), account.unwrap_or("default".into()));
                    survey.accounts.entry(engine.profile().controller_in_short).or_default().insert(account);
                }
            }
            if namespace.is_none_or(|namespace| meta.namespace == namespace) {
                let is_overdue =
                    view.deletion.is_some_and(|it| survey.now.duration_since(it.deadline) > STUCK_ELSEWHERE_AFTER);
                let is_kept = meta.finalizers.iter().any(|name| name != FINALIZER);
                survey.overdue.extend(PodRef::of(meta).filter(|_| is_overdue && is_kept));
                if let Some(tracked) = Tracked::first_seen(&pod, settings) {
                    survey.sees_engine_finalizer |=
                        tracked.identity.engine.finalizers.iter().any(|name| meta.has_finalizer(name));
                    survey.tracked.push(tracked);
                }
            }
        })
        .await?;
        live::look_up(api, &mut survey.tracked).await;
        let due =
            survey.tracked.iter_mut().filter_map(|pod| is_due(pod, settings, survey.now).then_some(pod.reference.uid));
        survey.due = due.collect();
        Ok(survey)
    }

    pub fn tip(&self) -> Option<&'static str> {
        self.sees_engine_finalizer.then_some(Options::FINALIZER_TIP)
    }

    pub fn guard(&self, settings: &Settings, upgrade: &Upgrade) -> Finding {
        if !settings.engines.guard || settings.mode != Mode::Protect {
            return fine("The guard is turned off.");
        }
        let (mut findings, mut missing) = (Vec::new(), BTreeSet::new());
        for (name, accounts) in &self.accounts {
            let (covered, uncovered): (Vec<_>, Vec<_>) = accounts
                .iter()
                .map(String::as_str)
                .partition(|account| settings.engines.guards(&format!("system:serviceaccount:{account}")));
            findings.push(if uncovered.is_empty() {
                format!("The guard covers {name}'s account {}.", covered.join(", "))
            } else {
                let (name, accounts) = (capitalised(name), uncovered.join(", "));
                format!(
                    "{name} runs as {accounts}, which the guard does not cover, so its finalizer writes can conflict."
                )
            });
            missing.extend(uncovered);
        }
        if findings.is_empty() {
            fine("No workflow engine's controller runs in this cluster, so there is no account to check.")
        } else if missing.is_empty() {
            fine(findings.join(" "))
        } else {
            let value = settings.engines.value_with_accounts(&Vec::from_iter(missing));
            problem(findings.join(" "), format!("Add it to the guard's accounts:\n{}", upgrade.set(&value)))
        }
    }

    /// Tries a release in each namespace, on the pod that is likeliest to be refused.
    pub async fn policy(&self, api: &Api, installation: &Installation) -> Result<Finding> {
        let mut protected: Vec<_> = self.tracked.iter().filter(|pod| pod.is_protected()).collect();
        protected.sort_by_key(|pod| (self.is_stuck(pod), pod.is_being_deleted()));
        let samples: BTreeMap<_, _> = protected.into_iter().map(|pod| (&pod.reference.namespace, pod)).collect();
        for pod in samples.values().take(MAX_DRY_RUNS) {
            let patch = Patch::Release { outcome: Outcome::Succeeded, frees_from_engine: false }.write(pod);
            let call = || patch.call(&pod.reference.path()).dry_run();
            let result = match api.bytes(call().as_user(installation.username())).await {
                // A refusal to impersonate has no field that tells it from a policy's.
                Err(ApiError::Refused(status))
                    if status.is_forbidden() && status.message.contains("cannot impersonate") =>
                {
                    api.bytes(call()).await
                }
                result => result,
            };
            if let Some(error) = result.err().filter(|error| !PodWrite::met_no_pod(error)) {
                let fix = format!(
                    "Exempt {} from the policy or webhook that refused. docs/security.md#policy-engines shows how for Kyverno.",
                    installation.username()
                );
                return Ok(problem(format!("A dry-run release of {} was refused: {error}", pod.reference), fix));
            }
        }
        Ok(match samples.len().min(MAX_DRY_RUNS) {
            0 => fine("There is no tracked pod to try a release on."),
            tried => fine(format!("A dry-run release passed in {}.", count(tried, "namespace"))),
        })
    }

    fn is_due(&self, pod: &Tracked) -> bool {
        self.due.contains(&pod.reference.uid)
    }

    fn is_stuck(&self, pod: &Tracked) -> bool {
        let since = pod.view.status.finished_at().or(pod.history.deleted_at);
        since.is_none_or(|since| self.now.duration_since(since) > STUCK_AFTER) && self.is_due(pod)
    }

    pub fn stuck(&self, is_installed: bool) -> Finding {
        let is_stuck = |pod: &&Tracked| if is_installed { self.is_stuck(pod) } else { self.is_due(pod) };
        let pods: Vec<_> = self.tracked.iter().filter(is_stuck).map(|pod| &pod.reference).collect();
        match (pods.is_empty(), is_installed) {
            (true, true) => fine("No pod is stuck waiting for podledger."),
            (true, false) => fine("There is no pod that podledger would free."),
            (false, true) => problem(
                listed(&pods, "should have been released"),
                format!(
                    "Find out why, for the first of them:\n{}\nTo release it at once:\n{}",
                    on_first("explain", &pods),
                    on_first("release", &pods)
                ),
            ),
            (false, false) => problem(
                listed(&pods, "that podledger would free"),
                format!("{} It frees them in protect mode.", helm::INSTALL),
            ),
        }
    }

    pub fn stuck_elsewhere(&self) -> Finding {
        let pods: Vec<_> = self.overdue.iter().filter(|pod| !self.due.contains(&pod.uid)).collect();
        if pods.is_empty() {
            return fine("No other finalizer keeps a pod Terminating.");
        }
        problem(
            listed(&pods, "kept Terminating by other finalizers"),
            format!(
                "This says whose finalizer keeps the first of them, and how to remove it:\n{}",
                on_first("explain", &pods)
            ),
        )
    }

    pub fn left_running(&self) -> Finding {
        let is_left = |pod: &&Tracked| {
            pod.owner().is_some()
                && pod.identity.engine.reads_results
                && !pod.is_needed()
                && !pod.is_being_deleted()
                && pod.ending_so_far(self.now).is_none()
        };
        let pods: Vec<_> = self.tracked.iter().filter(is_left).map(|pod| &pod.reference).collect();
        match pods.first() {
            None => fine("No pod is still running for a workflow that has finished."),
            Some(first) => problem(
                listed(&pods, "still running for a finished workflow or node"),
                format!(
                    "Nothing will read their results, so delete them. For the first:\n`kubectl delete pod {} -n {}`",
                    first.name, first.namespace
                ),
            ),
        }
    }
}
