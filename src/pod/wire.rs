//! The few fields of Kubernetes' objects that podledger reads, in both of the API server's encodings.
//!
//! Watches use protobuf, which costs the API server least and lets the decoder jump over everything else. Admission
//! requests come as JSON. Text is `Bytes`: it shares the input's buffer, and no content can make it fail to decode.
//! The tags are those of `k8s.io/api`'s `generated.proto`, which never change.

use std::{borrow::Cow, collections::BTreeMap, str::FromStr};

use bytes::Bytes;
use jiff::Timestamp;
use prost::Message;
use serde::{Deserialize, Deserializer};

/// Declares a message that decodes from protobuf and from JSON, with every field optional.
macro_rules! wire {
    ($($(#[$doc:meta])* struct $name:ident { $($(#[$attribute:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, PartialEq, Message, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name { $($(#[$attribute])* pub $field: $type,)* }
    )*};
}

wire! {
    /// `PartialObjectMetadata`, or the metadata of any other object.
    struct Object {
        #[prost(message, required, tag = "1")] metadata: Meta,
    }
    struct Meta {
        #[prost(bytes = "bytes", tag = "1")] name: Bytes,
        #[prost(bytes = "bytes", tag = "3")] namespace: Bytes,
        #[prost(bytes = "bytes", tag = "5")] uid: Bytes,
        #[prost(bytes = "bytes", tag = "6")] resource_version: Bytes,
        #[prost(int64, tag = "7")] generation: i64,
        #[prost(message, optional, tag = "8")] creation_timestamp: Option<Time>,
        #[prost(message, optional, tag = "9")] deletion_timestamp: Option<Time>,
        #[prost(int64, tag = "10")] deletion_grace_period_seconds: i64,
        #[prost(message, repeated, tag = "11")] #[serde(deserialize_with = "pairs")] labels: Vec<Pair>,
        #[prost(message, repeated, tag = "12")] #[serde(deserialize_with = "pairs")] annotations: Vec<Pair>,
        #[prost(message, repeated, tag = "13")] owner_references: Vec<Owner>,
        #[prost(bytes = "bytes", repeated, tag = "14")] finalizers: Vec<Bytes>,
        #[prost(message, repeated, tag = "17")] managed_fields: Vec<Manager>,
    }
    /// An entry of a map, or an environment variable.
    struct Pair {
        #[prost(bytes = "bytes", tag = "1")] name: Bytes,
        #[prost(bytes = "bytes", tag = "2")] value: Bytes,
    }
    struct Owner {
        #[prost(bytes = "bytes", tag = "1")] kind: Bytes,
        #[prost(bytes = "bytes", tag = "3")] name: Bytes,
        #[prost(bytes = "bytes", tag = "4")] uid: Bytes,
        #[prost(bytes = "bytes", tag = "5")] api_version: Bytes,
        #[prost(bool, tag = "6")] controller: bool,
    }
    struct Manager {
        #[prost(bytes = "bytes", tag = "1")] manager: Bytes,
    }

    struct Pod {
        #[prost(message, required, tag = "1")] metadata: Meta,
        #[prost(message, required, tag = "2")] spec: PodSpec,
        #[prost(message, required, tag = "3")] status: PodStatus,
    }
    struct PodSpec {
        #[prost(message, repeated, tag = "2")] containers: Vec<Container>,
        #[prost(bytes = "bytes", tag = "3")] restart_policy: Bytes,
        #[prost(int64, optional, tag = "4")] termination_grace_period_seconds: Option<i64>,
        #[prost(bytes = "bytes", tag = "8")] service_account_name: Bytes,
        #[prost(bytes = "bytes", tag = "10")] node_name: Bytes,
        #[prost(message, repeated, tag = "20")] init_containers: Vec<Container>,
        #[prost(message, required, tag = "40")] resources: Resources,
    }
    struct Container {
        #[prost(bytes = "bytes", tag = "1")] name: Bytes,
        #[prost(bytes = "bytes", tag = "2")] image: Bytes,
        #[prost(message, repeated, tag = "7")] env: Vec<Pair>,
        #[prost(message, required, tag = "8")] resources: Resources,
        #[prost(bytes = "bytes", tag = "24")] restart_policy: Bytes,
        #[prost(message, repeated, tag = "25")] restart_policy_rules: Vec<RestartRule>,
    }
    struct Resources {
        #[prost(message, repeated, tag = "1")] #[serde(deserialize_with = "amounts")] limits: Vec<Amount>,
        #[prost(message, repeated, tag = "2")] #[serde(deserialize_with = "amounts")] requests: Vec<Amount>,
    }
    struct Amount {
        #[prost(bytes = "bytes", tag = "1")] name: Bytes,
        #[prost(message, required, tag = "2")] quantity: Quantity,
    }
    struct Quantity {
        #[prost(bytes = "bytes", tag = "1")] text: Bytes,
    }
    /// Every action that a rule can have restarts the container.
    struct RestartRule {
        #[prost(message, required, tag = "2")] exit_codes: ExitCodes,
    }
    struct ExitCodes {
        #[prost(bytes = "bytes", tag = "1")] operator: Bytes,
        #[prost(int32, repeated, packed = "false", tag = "2")] values: Vec<i32>,
    }
    struct PodStatus {
        #[prost(bytes = "bytes", tag = "1")] phase: Bytes,
        #[prost(message, repeated, tag = "2")] conditions: Vec<Condition>,
        #[prost(bytes = "bytes", tag = "3")] message: Bytes,
        #[prost(bytes = "bytes", tag = "4")] reason: Bytes,
        #[prost(message, optional, tag = "7")] start_time: Option<Time>,
        #[prost(message, repeated, tag = "8")] container_statuses: Vec<ContainerStatus>,
        #[prost(message, repeated, tag = "10")] init_container_statuses: Vec<ContainerStatus>,
    }
    /// A pod's condition or a node's.
    struct Condition {
        #[prost(bytes = "bytes", tag = "1")] r#type: Bytes,
        #[prost(bytes = "bytes", tag = "2")] status: Bytes,
        #[prost(message, optional, tag = "4")] last_transition_time: Option<Time>,
        #[prost(bytes = "bytes", tag = "5")] reason: Bytes,
        #[prost(bytes = "bytes", tag = "6")] message: Bytes,
    }
    struct ContainerStatus {
        #[prost(bytes = "bytes", tag = "1")] name: Bytes,
        #[prost(message, required, tag = "2")] state: ContainerState,
        #[prost(message, required, tag = "3")] last_state: ContainerState,
        #[prost(int32, tag = "5")] restart_count: i32,
    }
    struct ContainerState {
        #[prost(message, optional, tag = "1")] waiting: Option<Waiting>,
        #[prost(message, optional, tag = "2")] running: Option<Running>,
        #[prost(message, optional, tag = "3")] terminated: Option<Terminated>,
    }
    struct Waiting {
        #[prost(bytes = "bytes", tag = "1")] reason: Bytes,
        #[prost(bytes = "bytes", tag = "2")] message: Bytes,
    }
    struct Running {
        #[prost(message, optional, tag = "1")] started_at: Option<Time>,
    }
    struct Terminated {
        #[prost(int32, tag = "1")] exit_code: i32,
        #[prost(bytes = "bytes", tag = "3")] reason: Bytes,
        #[prost(bytes = "bytes", tag = "4")] message: Bytes,
        #[prost(message, optional, tag = "5")] started_at: Option<Time>,
        #[prost(message, optional, tag = "6")] finished_at: Option<Time>,
    }

    struct Node {
        #[prost(message, required, tag = "1")] metadata: Meta,
        #[prost(message, required, tag = "2")] spec: NodeSpec,
        #[prost(message, required, tag = "3")] status: NodeStatus,
    }
    struct NodeSpec {
        #[prost(bool, tag = "4")] unschedulable: bool,
        #[prost(message, repeated, tag = "5")] taints: Vec<Taint>,
    }
    struct Taint {
        #[prost(bytes = "bytes", tag = "1")] key: Bytes,
        #[prost(bytes = "bytes", tag = "2")] value: Bytes,
        #[prost(message, optional, tag = "4")] time_added: Option<Time>,
    }
    struct NodeStatus {
        #[prost(message, repeated, tag = "4")] conditions: Vec<Condition>,
    }

    struct Event {
        #[prost(message, required, tag = "1")] metadata: Meta,
        #[prost(message, required, tag = "2")] involved_object: Involved,
        #[prost(bytes = "bytes", tag = "3")] reason: Bytes,
        #[prost(bytes = "bytes", tag = "4")] message: Bytes,
        #[prost(message, optional, tag = "7")] last_timestamp: Option<Time>,
        #[prost(message, optional, tag = "10")] event_time: Option<Time>,
    }
    struct Involved {
        #[prost(bytes = "bytes", tag = "4")] uid: Bytes,
    }
}

#[derive(Clone, Copy, PartialEq, Message, Deserialize)]
#[serde(from = "Timestamp")]
pub struct Time {
    #[prost(int64, tag = "1")]
    pub seconds: i64,
}

impl From<Timestamp> for Time {
    fn from(time: Timestamp) -> Self {
        Self { seconds: time.as_second() }
    }
}

/// An object of which nothing is decoded but its resource version.
#[derive(Message)]
pub struct Versioned {
    #[prost(message, required, tag = "1")]
    metadata: OnlyVersion,
}

#[derive(Message)]
struct OnlyVersion {
    #[prost(string, tag = "6")]
    resource_version: String,
}

impl Versioned {
    pub fn into_text(self) -> String {
        self.metadata.resource_version
    }

    pub fn version(&self) -> u64 {
        self.metadata.resource_version.parse().unwrap_or_default()
    }
}

/// Reads nothing of an object but its UID.
pub fn uid_of(object: Bytes) -> Option<uuid::Uuid> {
    #[derive(Message)]
    struct Identified {
        #[prost(message, required, tag = "1")]
        metadata: OnlyUid,
    }
    #[derive(Message)]
    struct OnlyUid {
        #[prost(bytes = "bytes", tag = "5")]
        uid: Bytes,
    }
    uuid::Uuid::try_parse_ascii(&Identified::decode(object).ok()?.metadata.uid).ok()
}

/// Kubernetes writes an unset time as the epoch, or as Go's year 1.
pub fn timestamp(time: Option<Time>) -> Option<Timestamp> {
    Timestamp::from_second(time.filter(|time| time.seconds > 0)?.seconds).ok()
}

fn pairs<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Pair>, D::Error> {
    let map = Option::<BTreeMap<Bytes, Bytes>>::deserialize(deserializer)?;
    Ok(map.into_iter().flatten().map(|(name, value)| Pair { name, value }).collect())
}

fn amounts<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Amount>, D::Error> {
    let amount = |Pair { name, value }| Amount { name, quantity: Quantity { text: value } };
    Ok(pairs(deserializer)?.into_iter().map(amount).collect())
}

/// The value under `name`, if it is text. As in a container's environment, the last one counts.
pub fn lookup<'a>(pairs: &'a [Pair], name: &str) -> Option<&'a str> {
    str::from_utf8(&pairs.iter().rfind(|pair| pair.name == name)?.value).ok()
}

pub fn parse<T: FromStr>(text: Option<&str>) -> Option<T> {
    text?.trim().parse().ok()
}

pub fn lossy(text: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(text)
}

impl Meta {
    /// `None` for an object that is still in admission.
    pub fn uid(&self) -> Option<uuid::Uuid> {
        uuid::Uuid::try_parse_ascii(&self.uid).ok()
    }

    pub fn label(&self, name: &str) -> Option<&str> {
        lookup(&self.labels, name).filter(|value| !value.is_empty())
    }

    pub fn annotation(&self, name: &str) -> Option<&str> {
        lookup(&self.annotations, name)
    }

    pub fn controller(&self) -> Option<&Owner> {
        self.owner_references.iter().find(|owner| owner.controller)
    }

    pub fn has_finalizer(&self, name: &str) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == name)
    }

    /// The resource version, which grows with every write to one kind of object.
    pub fn version(&self) -> u64 {
        parse(str::from_utf8(&self.resource_version).ok()).unwrap_or_default()
    }
}

impl Pod {
    pub fn env(&self, name: &str) -> Option<&str> {
        self.spec.containers.iter().find_map(|container| lookup(&container.env, name))
    }
}
