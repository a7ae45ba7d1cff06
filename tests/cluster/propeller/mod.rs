//! Beside a real FlytePropeller, whose binary `FLYTEPROPELLER_BIN` names.

mod capture;
mod endings;
mod faults;
mod nesting;
mod replay;
mod scale;
mod workflow;

use serde_json::json;
use testbed::{flyte, wait_until};

use crate::{
    TEAM,
    peer::{Setup, Stage},
};

fn stage(setup: Setup) -> Stage {
    let stage = Stage::new(setup);
    let config = json!({
        "propeller": {
            "kube-config": stage.kubeconfig("flytepropeller"),
            "create-flyteworkflow-crd": true, "enable-admin-launcher": false, "rawoutput-prefix": "file://data/raw", "prof-port": 0,
            "workflow-reeval-duration": "2s", "downstream-eval-duration": "2s", "max-workflow-retries": 30,
            "kube-client-config": {"qps": 100, "burst": 25},
        },
        "event": {"type": "log"}, "catalog-cache": {"type": "noop"},
        "admin": {"endpoint": format!("dns:///{}", stage.bed.sandbox.address()), "insecure": true},
        "tasks": {"task-plugins": {
            "enabled-plugins": ["container", "sidecar", "k8s-array"],
            "default-for-task-types": {"container": "container", "container_array": "k8s-array"},
        }},
    });
    stage.start_controller(stage.command("FLYTEPROPELLER_BIN", config));
    wait_until("propeller has made its resource", || stage.bed.api.get(&flyte::workflows(TEAM)).is_ok());
    stage
}
