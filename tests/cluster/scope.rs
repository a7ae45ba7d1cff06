//! Observe mode, chosen namespaces, and opting out.

use serde_json::json;
use testbed::{
    pod::{self, Pod},
    wait_until,
};

use crate::{TEAM, installed};

#[test]
fn a_rollout_goes_from_observing_to_one_namespace_to_all_and_back() {
    let bed = installed(&json!({"mode": " Observe"}));
    bed.api.namespace("other");
    let start = |namespace, name| {
        Pod::create(&bed.api, namespace, &pod::opted_in(name, "run")).set_status(&pod::running()).clone()
    };

    let mut server = bed.serve();
    let (observed, vanishing) = (start(TEAM, "observed"), start(TEAM, "vanishing"));
    server.await_pods("running", 2);
    let ended = observed.set_status(&pod::exited(0)).get();
    vanishing.delete().await_gone();
    let records = bed.api.await_records(TEAM, 2);
    assert_eq!([&observed, &vanishing].map(|pod| pod.record_in(&records)["outcome"].clone()), ["Succeeded", "Aborted"]);
    server.await_pods("done", 1);
    assert_eq!(observed.get(), ended, "an observed pod was written to");

    let mut change = |values| {
        server.process.stop();
        bed.install(&values);
        server = bed.serve();
    };
    change(json!({"trackNamespaces": ["Team"]}));
    let (inside, outside) = (start(TEAM, "inside"), start("other", "outside"));
    assert!(pod::is_protected(&inside.get()) && !pod::is_protected(&outside.get()));

    change(json!({}));
    wait_until("the other namespace's pod is adopted", || pod::is_protected(&outside.get()));
    start(TEAM, "opting-out").edit(&json!({"labels": {"podledger.io/track": "false"}})).await_released();

    change(json!({"trackNamespaces": ["team"]}));
    outside.await_released();
    assert!(pod::is_protected(&inside.get()));

    change(json!({"mode": "observe"}));
    inside.await_released();
    assert_eq!(bed.api.records("").len(), 2, "only ended pods have records, one each");
}
