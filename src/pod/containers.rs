//! Which of a pod's containers are its work, and which one's exit is the result.

use bytes::Bytes;

use super::{
    exit::{is_failure, is_oom, is_signal, is_unseen},
    wire::{self, ContainerStatus, Terminated},
};

const PRIMARY_CONTAINER: &str = "primary_container_name";
const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";
/// The names, or their beginnings, of sidecars that are injected as ordinary containers.
const WELL_KNOWN_SIDECARS: [&str; 6] =
    ["istio-proxy", "linkerd-proxy", "vault-agent", "cloud-sql-proxy", "cloudsql-proxy", "airflow-xcom-sidecar"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// It must succeed before the work starts.
    Init,
    Work,
    /// It can fail the pod by failing on its own.
    Helper,
    /// It has no say in the result, and may run on for ever.
    Sidecar,
    /// The same, but the kubelet stops it after the others.
    NativeSidecar,
}

/// What says which container is the work.
#[derive(Clone, Copy)]
enum Lead<'a> {
    Primary(&'a str),
    Default(&'a str),
    AllButSidecars,
    All,
}

#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub role: Role,
    pub spec: Option<&'a wire::Container>,
    pub status: &'a ContainerStatus,
}

impl Member<'_> {
    /// A kubelet that loses a container counts a restart, whether one follows or not.
    pub fn restarts(self) -> u32 {
        let ContainerStatus { state, last_state, restart_count, .. } = self.status;
        let is_lost = |end: &Terminated| end.reason == "ContainerStatusUnknown";
        let has_no_new_run = state.running.is_none() && state.terminated.as_ref().is_none_or(is_lost);
        let is_made_up = has_no_new_run && last_state.terminated.as_ref().is_some_and(is_lost);
        u32::try_from(*restart_count).unwrap_or_default().saturating_sub(is_made_up.into())
    }
}

/// One run of a container that is over.
pub type Run<'a> = (Member<'a>, &'a Terminated);

pub struct Containers<'a> {
    pod: &'a wire::Pod,
    lead: Lead<'a>,
    is_terminal: bool,
    /// Those that the kubelet has reported on.
    pub members: Vec<Member<'a>>,
}

fn is_well_known_sidecar(name: &[u8]) -> bool {
    WELL_KNOWN_SIDECARS.iter().any(|sidecar| name.starts_with(sidecar.as_bytes()))
}

fn is_native_sidecar(init_container: &wire::Container) -> bool {
    init_container.restart_policy == "Always"
}

impl Lead<'_> {
    fn role_of(self, name: &Bytes) -> Role {
        match self {
            Self::Primary(lead) | Self::Default(lead) if name == lead => Role::Work,
            Self::Primary(_) => Role::Sidecar,
            Self::Default(_) | Self::AllButSidecars if is_well_known_sidecar(name) => Role::Sidecar,
            Self::Default(_) => Role::Helper,
            Self::AllButSidecars | Self::All => Role::Work,
        }
    }
}

impl<'a> Containers<'a> {
    pub fn of(pod: &'a wire::Pod, is_terminal: bool) -> Self {
        let (spec, status) = (&pod.spec, &pod.status);
        let named = |key| pod.metadata.annotation(key).filter(|name| spec.containers.iter().any(|it| it.name == name));
        let lead = match (named(PRIMARY_CONTAINER), named(DEFAULT_CONTAINER)) {
            (Some(name), _) => Lead::Primary(name),
            (_, Some(name)) => Lead::Default(name),
            _ if spec.containers.iter().all(|it| is_well_known_sidecar(&it.name)) => Lead::All,
            _ => Lead::AllButSidecars,
        };
        let init = status.init_container_statuses.iter().map(|status| {
            let spec = spec.init_containers.iter().find(|spec| spec.name == status.name);
            Member {
                role: if spec.is_some_and(is_native_sidecar) { Role::NativeSidecar } else { Role::Init },
                spec,
                status,
            }
        });
        let others = status.container_statuses.iter().map(|status| {
            let spec = spec.containers.iter().find(|spec| spec.name == status.name);
            Member { role: lead.role_of(&status.name), spec, status }
        });
        Self { pod, lead, is_terminal, members: init.chain(others).collect() }
    }

    pub fn work(&self) -> impl Iterator<Item = &'a wire::Container> + Clone {
        self.pod.spec.containers.iter().filter(|spec| self.lead.role_of(&spec.name) == Role::Work)
    }

    pub fn with_role(&self, role: Role) -> impl Iterator<Item = Member<'a>> {
        self.members.iter().copied().filter(move |member| member.role == role)
    }

    /// Whether other containers can keep the pod running after one has ended.
    pub fn are_several(&self) -> bool {
        self.pod.spec.containers.len() > 1 || self.pod.spec.init_containers.iter().any(is_native_sidecar)
    }

    fn will_restart(&self, member: Member, code: i32) -> bool {
        let own = member.spec.filter(|spec| !spec.restart_policy.is_empty());
        let matches =
            |rule: &wire::RestartRule| rule.exit_codes.values.contains(&code) == (rule.exit_codes.operator == "In");
        let policy = own.map_or(&self.pod.spec.restart_policy, |spec| &spec.restart_policy);
        own.is_some_and(|spec| spec.restart_policy_rules.iter().any(matches))
            || !(policy == "Never" || (policy == "OnFailure" && code == 0))
    }

    /// The container's run, if it was its last.
    fn last_run(&self, member: Member<'a>) -> Option<Run<'a>> {
        let ContainerStatus { state, last_state, .. } = member.status;
        let end = match &state.terminated {
            Some(end) => Some(end).filter(|end| self.is_terminal || !self.will_restart(member, end.exit_code)),
            // This is how a kubelet shows a container that the runtime has lost.
            None => last_state.terminated.as_ref().filter(|_| self.is_terminal && state.waiting.is_some()),
        };
        Some((member, end?))
    }

    fn last_runs(&self, role: Role) -> impl Iterator<Item = Run<'a>> {
        self.with_role(role).filter_map(|member| self.last_run(member))
    }

    /// The run whose exit is the pod's result, or `None` while the work goes on.
    pub fn deciding_run(&self) -> Option<Run<'a>> {
        if let Some(failed) = self.last_runs(Role::Init).find(|(_, end)| end.exit_code != 0) {
            return Some(failed);
        }
        let has_work_ended = self.last_runs(Role::Work).count() >= self.work().count();
        let failure = first_failure(self.last_runs(Role::Work)).filter(|_| has_work_ended || self.is_terminal);
        // A success lasts until its last container ends.
        let success = || self.last_runs(Role::Work).max_by_key(|(_, end)| finished(end)).filter(|_| has_work_ended);
        // Engines stop helpers by signal once the work is done.
        let on_its_own = |(_, end): &Run| !is_signal(end.exit_code, &end.reason) && !is_unseen(&end.reason);
        failure.or_else(|| {
            success().map(|run| first_failure(self.last_runs(Role::Helper).filter(on_its_own)).unwrap_or(run))
        })
    }

    /// Whether this result stands before the pod's phase says so, which it may never do.
    pub fn is_settled_by(&self, (member, end): Run) -> bool {
        let runs_on = |role| self.with_role(role).any(|member| self.last_run(member).is_none());
        match self.lead {
            _ if member.role == Role::Init => false,
            Lead::Primary(_) => true,
            _ if runs_on(Role::Helper) => is_failure(end.exit_code, &end.reason),
            _ => runs_on(Role::Sidecar),
        }
    }

    /// The failure that a container is down after, and the one before its latest start.
    pub fn setbacks(&self) -> [Option<Run<'a>>; 2] {
        let runs = |member: Member<'a>| {
            let (state, previous) = (&member.status.state, member.status.last_state.terminated.as_ref());
            match &state.terminated {
                Some(end) if !is_failure(end.exit_code, &end.reason) => [None, None],
                // A kubelet invents this exit for a container that waited when its pod was stopped.
                Some(end) if is_unseen(&end.reason) && wire::timestamp(end.started_at).is_none() => [previous, None],
                Some(end) => [Some(end), previous],
                None if state.running.is_some() => [None, previous],
                None => [previous, None],
            }
        };
        [0, 1].map(|which| {
            let members = self.with_role(Role::Init).chain(self.with_role(Role::Work));
            let runs = members.filter_map(|member| Some((member, runs(member)[which]?)));
            first_failure(runs.filter(|(_, end)| !is_unseen(&end.reason)))
        })
    }

    /// Whether a container has ever run.
    pub fn have_started(&self) -> bool {
        self.members.iter().map(|member| member.status).any(|ContainerStatus { state, last_state, .. }| {
            let has_run = |end: &Terminated| !is_unseen(&end.reason) || wire::timestamp(end.started_at).is_some();
            state.running.is_some() || last_state.terminated.is_some() || state.terminated.as_ref().is_some_and(has_run)
        })
    }
}

fn finished(end: &Terminated) -> i64 {
    wire::timestamp(end.finished_at).map_or(i64::MAX, jiff::Timestamp::as_second)
}

/// The first failure explains the others, and an OOM kill explains any.
fn first_failure<'a>(runs: impl Iterator<Item = Run<'a>>) -> Option<Run<'a>> {
    runs.filter(|(_, end)| is_failure(end.exit_code, &end.reason))
        .min_by_key(|(_, end)| (!is_oom(&end.reason), finished(end)))
}
