//! podledger's binary and chart against a real kube-apiserver and etcd. Each test starts a cluster of its own.

#![cfg(test)]

mod access;
mod admission;
mod artifacts;
mod certificates;
mod client;
mod dashboard;
mod diagnosis;
mod endings;
mod events;
mod executor;
mod faults;
mod filing;
mod flyte;
mod flyte2;
mod frugality;
mod hold;
mod hostile;
mod jobs;
mod kubeconfig;
mod kubelet;
mod leaving;
mod ledger;
mod logs;
mod outages;
mod peer;
mod ports;
mod propeller;
mod pruning;
mod questions;
mod releasing;
mod replacement;
mod replicas;
mod restore;
mod rollout;
mod runs;
mod scope;
mod workflows;

use serde_json::Value;
use testbed::{Bed, Cluster, pod};

const BINARY: &str = env!("CARGO_BIN_EXE_podledger");
/// The namespace of most tests' pods.
const TEAM: &str = "team";

/// A cluster with a node, Flyte's resource and the team's namespace, and without podledger.
fn bare() -> Bed {
    furnished(Cluster::start())
}

fn furnished(cluster: Cluster) -> Bed {
    let bed = Bed::new(cluster, BINARY);
    pod::add_node(&bed.api, pod::NODE);
    bed.api.namespace(TEAM);
    testbed::flyte::install(&bed);
    bed
}

fn installed(values: &Value) -> Bed {
    let bed = bare();
    bed.install(values);
    bed
}

/// Asserts the fields that `expected` names. Null stands for an absent field too.
#[track_caller]
fn assert_fields(actual: &Value, expected: &Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&actual[key], value, "{key} of {actual}");
    }
}
