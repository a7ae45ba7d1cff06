//! Judges Flyte pods against their workflows.
//!
//! Every change of a workflow is judged as it passes, because the next one may wipe it. No workflow is kept: a pod
//! that no change has covered yet gets a live read when it needs one.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    time::Duration,
};

use bytes::Bytes;
use serde::Deserialize;
use tokio::time::Instant;

use super::{Alarm, Janitor, tracked::Tracked};
use crate::{
    cluster::{ApiError, Call, api::found, backoff, watch::Change},
    engine::{
        Identity,
        flyte::{Verdict, Workflow, WorkflowRef},
    },
    metrics::Operation,
    pod::Uid,
};

/// A workflow can be over 1 MB.
const PARALLEL_READS: usize = 4;
const LONGEST_BACKOFF: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Workflows {
    groups: HashMap<WorkflowRef, Group>,
    to_read: VecDeque<WorkflowRef>,
    reads_in_flight: usize,
}

#[derive(Default)]
struct Group {
    pods: HashSet<Uid>,
    is_gone: bool,
    read: Read,
    failures: u32,
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum Read {
    #[default]
    None,
    Queued,
    InFlight,
    /// A change came meanwhile, so the reply may be out of date for a pod that was first seen after it.
    Overtaken,
}

impl Workflows {
    pub fn add(&mut self, pod: &mut Tracked) {
        if let Some(workflow) = pod.workflow() {
            let group = self.groups.entry(workflow).or_default();
            group.pods.insert(pod.pod.uid);
            if group.is_gone {
                pod.verdict = Verdict::Over;
            }
        }
    }

    pub fn forget(&mut self, pod: &Tracked) {
        let Some(workflow) = pod.workflow() else { return };
        if self.groups.get_mut(&workflow).is_some_and(|group| group.pods.remove(&pod.pod.uid) && group.pods.is_empty())
        {
            self.groups.remove(&workflow);
        }
    }

    /// Notes that the workflow has changed, and says whether it has tracked pods.
    fn overtake(&mut self, workflow: &WorkflowRef) -> bool {
        let Some(group) = self.groups.get_mut(workflow) else { return false };
        if group.read == Read::InFlight {
            group.read = Read::Overtaken;
        }
        true
    }
}

impl Janitor {
    pub(super) fn on_workflow(&mut self, change: Change) {
        #[derive(Deserialize)]
        struct Event<'a> {
            #[serde(borrow)]
            object: Workflow<'a>,
        }
        let (line, is_gone) = match change {
            Change::Listing => return,
            Change::Listed => {
                for workflow in self.workflows.groups.keys().cloned().collect::<Vec<_>>() {
                    self.forget_verdicts(&workflow);
                }
                return;
            }
            Change::Applied(line) => (line, false),
            Change::Deleted(line) => (line, true),
        };
        let workflow = match serde_json::from_slice::<Event>(&line) {
            Ok(event) => event.object,
            Err(error) => return self.metrics.error(Operation::Parse, &error),
        };
        let reference = workflow.reference();
        if self.workflows.overtake(&reference) {
            workflow.read(|saved| self.rejudge(&reference, |pod, known| known.max(saved.judge(pod))));
            if is_gone {
                self.on_workflow_gone(&reference);
            }
        }
    }

    fn on_workflow_gone(&mut self, workflow: &WorkflowRef) {
        if let Some(group) = self.workflows.groups.get_mut(workflow) {
            group.is_gone = true;
        }
        self.rejudge(workflow, |_, _| Verdict::Over);
    }

    /// Changes may have been missed, so each pod that waits gets a new read.
    pub(super) fn forget_verdicts(&mut self, workflow: &WorkflowRef) {
        self.workflows.overtake(workflow);
        self.rejudge(workflow, |_, _| Verdict::Unread);
    }

    /// Once propeller is done with a pod it stays done, so only the others are judged.
    fn rejudge(&mut self, workflow: &WorkflowRef, judge: impl Fn(&mut Identity, Verdict) -> Verdict) {
        let mut affected = Vec::new();
        for uid in self.workflows.groups.get(workflow).iter().flat_map(|group| &group.pods) {
            if let Some(pod) = self.pods.get_mut(uid).map(|entry| &mut entry.pod).filter(|pod| !pod.verdict.is_done()) {
                let verdict = judge(&mut pod.identity, pod.verdict);
                if std::mem::replace(&mut pod.verdict, verdict) != verdict || verdict == Verdict::Unread {
                    affected.push(*uid);
                }
            }
        }
        for uid in affected {
            self.advance(uid);
        }
    }

    pub(super) fn ask_for_workflow(&mut self, uid: Uid) {
        let Some(workflow) = self.pods.get(&uid).and_then(|entry| entry.pod.workflow()) else { return };
        if let Some(group) = self.workflows.groups.get_mut(&workflow).filter(|group| group.read == Read::None) {
            group.read = Read::Queued;
            self.workflows.to_read.push_back(workflow);
        }
    }

    pub(super) fn send_workflow_reads(&mut self) {
        while self.workflows.reads_in_flight < PARALLEL_READS
            && let Some(workflow) = self.workflows.to_read.pop_front()
        {
            let Some(group) = self.workflows.groups.get_mut(&workflow).filter(|group| group.read == Read::Queued)
            else {
                continue;
            };
            group.read = Read::InFlight;
            self.workflows.reads_in_flight += 1;
            let (api, call) = (self.api.clone(), Call::get(workflow.path()));
            self.request(async move { found(api.bytes(call).await) }, move |janitor, reply| {
                janitor.on_workflow_read(workflow, &reply);
            });
        }
    }

    fn on_workflow_read(&mut self, reference: WorkflowRef, reply: &Result<Option<Bytes>, ApiError>) {
        self.workflows.reads_in_flight -= 1;
        let Some(group) = self.workflows.groups.get_mut(&reference) else { return };
        // Anything else means that the group was made anew after this read was sent.
        let is_current = group.read == Read::InFlight;
        group.read = Read::None;
        let parse = |text| serde_json::from_slice::<Workflow>(text).map_err(ApiError::unreadable);
        let parsed = reply.as_ref().map_err(Clone::clone).and_then(|text| text.as_deref().map(parse).transpose());
        group.failures = if parsed.is_ok() { 0 } else { group.failures + 1 };
        match parsed {
            Ok(Some(workflow)) if workflow.reference() == reference => workflow.read(|saved| {
                self.rejudge(&reference, |pod, known| match saved.judge(pod) {
                    Verdict::Needed if !is_current => known,
                    verdict => verdict,
                });
            }),
            Ok(_) => self.on_workflow_gone(&reference),
            Err(error) => {
                let retry_at = Instant::now() + backoff(group.failures, LONGEST_BACKOFF);
                self.metrics.error(Operation::Read, &error);
                self.rejudge(&reference, |_, _| Verdict::Needed);
                self.set_alarm(retry_at, Alarm::Workflow(Box::new(reference)));
            }
        }
    }
}
