//! The size limit holds for runs that never rest, and pruning confuses no writer.

use std::time::{Duration, Instant};

use serde_json::json;
use testbed::{
    pod::{self, Pod},
    proxy::{Fate, Proxy},
    text, values, wait_until,
};

use crate::{
    TEAM,
    diagnosis::{refuse_releases, start_refused_pod},
    installed,
    ledger::{LEDGERS, finish_and_delete, start_pods},
};

const LEDGER_BYTES: &str = "podledger_ledger_bytes";
const YEAR_SECONDS: i64 = 365 * 24 * 3600;

#[test]
fn size_is_counted_as_etcd_stores_it_and_a_busy_run_loses_its_oldest_pages() {
    let bed = installed(&json!({"ledger": {"maxSize": "16Ki", "pruneInterval": "1s", "pageRecords": 16}}));
    let server = bed.serve();
    let has_page = |namespace: &str, name: &str| {
        bed.api.get(&format!("/apis/podledger.io/v1alpha1/namespaces/{namespace}/podledgers/{name}")).is_ok()
    };
    refuse_releases(&bed);

    // The API server writes each of these characters as an escape of six bytes.
    let markup = pod::terminated(&json!({"exitCode": 1, "message": "<>&".repeat(300)}));
    start_pods(&bed, TEAM, "markup", 1)[0].set_status(&markup).delete().await_gone();
    let escaped = i64::try_from(6 * text(&bed.api.records(TEAM)[0]["message"]).len()).unwrap();
    server.await_metric(LEDGER_BYTES, 1);
    let counted = server.count(LEDGER_BYTES);
    assert!((escaped..escaped + 2000).contains(&counted), "{counted} bytes are counted for a message of {escaped}");
    bed.api.delete(LEDGERS).ok();

    // Ten pages. The first has a pod that cannot be released, and another pod takes a year to go.
    Pod::create(&bed.api, TEAM, &pod::opted_in("lingering", "busy"))
        .set_status(&pod::running())
        .delete_within(YEAR_SECONDS);
    let refused = start_refused_pod(&bed, "refused", "busy");
    refused.set_status(&pod::exited(3)).delete();
    bed.api.await_records(TEAM, 1);
    let pods = start_pods(&bed, TEAM, "busy", 159);
    finish_and_delete(&pods);
    pods.iter().for_each(Pod::await_gone);
    wait_until("the busy run is within a spared page of the cap", || {
        bed.api.count(LEDGERS) <= 7 && server.count(LEDGER_BYTES) <= 20 << 10
    });
    assert_eq!(["busy-0", "busy-1", "busy-9"].map(|name| has_page(TEAM, name)), [true, false, true]);
    refused.record_in(&bed.api.records(TEAM));
    for command in ["outcomes --run busy -n team", "outcomes -n team", "status busy -n team"] {
        let done = bed.podledger(command);
        assert!(done.code == Some(0) && done.stderr.contains("partial"), "{command}: {}", done.stderr);
    }
    assert_eq!(bed.podledger("status busy -n team -o json").json()["partial"], true);

    // Eight pages and no pod left, but the run was written to just now, so more may come.
    finish_and_delete(&start_pods(&bed, "other", "steady", 128));
    bed.api.await_no_pods("other");
    wait_until("the steady run has lost its first page", || !has_page("other", "steady-0"));
    assert!(has_page("other", "steady-7") && has_page(TEAM, "busy-0") && has_page(TEAM, "busy-9"));
}

#[test]
fn a_writer_that_remembers_a_pruned_page_and_one_that_never_saw_it_write_one_record() {
    let bed = installed(&values());
    let proxy = Proxy::start(&bed);
    let veteran = bed.serve_behind(&proxy);
    // Sixteen records close a page, so the next write would start another.
    finish_and_delete(&start_pods(&bed, TEAM, "run", 16));
    bed.api.await_no_pods(TEAM);
    let last_write = Instant::now();
    bed.api.delete(&format!("{LEDGERS}/run-0")).ok();

    let newcomer = bed.serve_rival(&proxy.url);
    let pod = Pod::create(&bed.api, TEAM, &pod::opted_in("contested", "run"));
    for janitor in [&veteran, &newcomer] {
        janitor.await_pods("running", 1);
    }
    // The pruner spares a page that has just been written, and writers count on that.
    wait_until("the page is old enough to have been pruned", || last_write.elapsed() > Duration::from_millis(1500));
    // Both choose their page before either write lands.
    proxy.inflict(Fate::Delay(Duration::from_secs(1)), |method, path| method != "GET" && path.contains("/podledgers"));
    pod.set_status(&pod::exited(0)).delete().await_gone();
    wait_until("both janitors are done", || veteran.count("podledger_pods") + newcomer.count("podledger_pods") == 0);
    pod.record_in(&bed.api.records(TEAM));
}
