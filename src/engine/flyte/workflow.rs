//! A FlyteWorkflow as it passes by. It is never kept: each pod remembers only its own verdict.

use compact_str::CompactString;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;

use super::{
    naming,
    saved::{Nodes, Verdict},
    tree::Tree,
};
use crate::{engine::Identity, pod::Uid, text};

pub const WORKFLOWS: &str = "/apis/flyte.lyft.com/v1alpha1/flyteworkflows";

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WorkflowRef {
    pub namespace: CompactString,
    pub name: CompactString,
    pub uid: Uid,
}

impl WorkflowRef {
    /// `None` where the pod names no workflow that could exist. Its name goes into a URL, and its author chose it.
    pub fn of(namespace: &str, pod: &Identity) -> Option<Self> {
        let is_object_name = |name: &&str| {
            name.starts_with(|first: char| first.is_ascii_alphanumeric()) && naming::as_in_pod_name(name) == *name
        };
        let uid = pod.flyte.as_ref()?.workflow_uid?;
        Some(Self { namespace: namespace.into(), name: pod.run.as_deref().filter(is_object_name)?.into(), uid })
    }

    pub fn path(&self) -> String {
        format!("/apis/flyte.lyft.com/v1alpha1/namespaces/{}/flyteworkflows/{}", self.namespace, self.name)
    }
}

/// The status is left unparsed, since most workflows have no tracked pod.
#[derive(Deserialize)]
pub struct Workflow<'a> {
    metadata: Metadata,
    #[serde(borrow, default)]
    status: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    namespace: CompactString,
    name: CompactString,
    uid: Uid,
    deletion_timestamp: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status<'a> {
    phase: u32,
    #[serde(borrow, rename = "nodeStatus")]
    nodes: Option<&'a RawValue>,
}

/// What a workflow has saved, ready to judge its pods.
pub struct Saved<'a> {
    tree: Tree<'a>,
    is_finished: bool,
}

impl Workflow<'_> {
    pub fn reference(&self) -> WorkflowRef {
        let Metadata { namespace, name, uid, .. } = &self.metadata;
        WorkflowRef { namespace: namespace.clone(), name: name.clone(), uid: *uid }
    }

    /// Whatever cannot be parsed counts as not saved.
    pub fn read<T>(&self, judge: impl FnOnce(&Saved) -> T) -> T {
        fn lenient<'a, T: Default + Deserialize<'a>>(raw: Option<&'a RawValue>) -> T {
            raw.and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default()
        }
        let status: Status = lenient(self.status);
        let nodes: Nodes = lenient(status.nodes);
        // Once a workflow is being deleted, propeller only aborts it and reads no more results.
        let is_finished = matches!(status.phase, 3 | 5 | 6) || self.metadata.deletion_timestamp.is_some();
        judge(&Saved { tree: Tree::new(&self.metadata.name, &nodes), is_finished })
    }
}

impl Saved<'_> {
    /// Also fills in the pod's step, where its name hid it.
    pub fn judge(&self, pod: &mut Identity) -> Verdict {
        let Some(task) = &mut pod.flyte else { return Verdict::Over };
        let verdict = self.tree.judge(task);
        if pod.step.is_none() {
            pod.step = task.place.as_deref().and_then(naming::step).and_then(text::shared);
        }
        verdict.max(if self.is_finished { Verdict::Over } else { Verdict::Needed })
    }
}
