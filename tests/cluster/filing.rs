//! A writer looks only at a pod's own run. Readers make up for pods that were relabelled.

use serde_json::{Value, json};
use testbed::{
    Bed, in_parallel, items, merged,
    pod::{self, Pod},
    proxy::Proxy,
    values,
};

use crate::{TEAM, assert_fields, installed, ledger::LEDGERS};

/// Stores a run's first page with one record, of the pod with this number.
fn store(bed: &Bed, run: &str, number: u32, changes: &Value) {
    let record = json!({
        "pod": format!("pod{number}"), "uid": format!("00000000-0000-4000-8000-{number:012}"), "engine": "generic",
        "run": run, "outcome": "Succeeded", "reason": "Completed", "recordedAt": pod::stamp(-60),
    });
    let record = merged(record, changes);
    let mut labels = json!({"podledger.io/run": run});
    // As the first release marked such a page.
    if record["run"] != run {
        labels["podledger.io/strays"] = "true".into();
    }
    let metadata = json!({"name": format!("{run}-0"), "labels": labels});
    let page = json!({"apiVersion": "podledger.io/v1alpha1", "kind": "PodLedger", "metadata": metadata, "status": {"records": [record]}});
    bed.api.post(LEDGERS, &page).ok();
}

#[test]
fn an_old_pod_costs_no_read_of_other_runs_and_readers_show_a_relabelled_pods_earlier_record() {
    let bed = installed(&values());
    let old = Pod::create(&bed.api, TEAM, &pod::opted_in("old", "own"));
    old.set_status(&pod::exited(0));
    in_parallel(100..130, |number| store(&bed, &format!("other{number}"), number, &json!({})));
    let proxy = Proxy::start(&bed);
    let _server = bed.serve_behind(&proxy);
    old.record_in(&bed.api.await_records(TEAM, 31));
    assert_eq!(proxy.arrivals(|_, path| path.contains("/podledgers/other")).len(), 0, "other runs' pages were read");

    // By name and by age, the page with the earlier record comes last for one pod and first for the other.
    let later = json!({"outcome": "Aborted", "reason": "Deleted", "recordedAt": pod::stamp(-30)});
    store(&bed, "a-later", 1, &later);
    store(&bed, "earlier", 1, &json!({}));
    store(&bed, "earlier-too", 2, &json!({}));
    store(&bed, "later", 2, &later);
    let shown = bed.podledger("outcomes -n team -o json").json();
    assert!(
        items(&shown).len() == 33 && items(&shown).iter().all(|record| record["outcome"] == "Succeeded"),
        "{shown}"
    );
    for (name, run) in [("pod1", "earlier"), ("pod2", "earlier-too")] {
        let explained = bed.podledger(&format!("explain {name} -n team -o json")).json();
        assert_fields(&explained["ending"], &json!({"run": run, "outcome": "Succeeded"}));
        assert_eq!(explained["namesakes"], json!([]));
    }
    let runs = bed.podledger("status -n team --limit 100 -o json").json();
    let total = |outcome| items(&runs).iter().filter_map(|run| run[outcome].as_u64()).sum::<u64>();
    assert_eq!(["succeeded", "aborted"].map(total), [33, 0], "{runs}");

    store(&bed, "renamed", 3, &json!({"run": "own"}));
    let of_run = bed.podledger("outcomes --run own -n team -o json").json();
    assert!(items(&of_run).len() == 2 && items(&of_run).iter().any(|record| record["pod"] == "pod3"), "{of_run}");
}
