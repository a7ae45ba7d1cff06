//! What the server's log says, and what happens when nobody reads it.

use serde_json::json;
use testbed::{
    proxy::{Fate, Proxy, is_pod_patch},
    wait_until,
};

use crate::{
    TEAM, installed,
    ledger::{finish_and_delete, start_pods},
};

/// The pipe and the server's buffer hold fewer lines than this, and each pod is worth at least its record.
const MOST_PODS: usize = 5000;
const BATCH: usize = 100;

#[test]
fn a_log_that_nobody_reads_loses_lines_and_stops_neither_releases_nor_sigterm() {
    let bed = installed(&json!({"logLevel": "debug"}));
    let proxy = Proxy::start(&bed);
    let mut server = bed.serve_behind(&proxy);
    proxy.inflict(Fate::Refuse(500), is_pod_patch);
    finish_and_delete(&start_pods(&bed, TEAM, "refused", 1));
    wait_until("an error names the pod", || {
        server.logged_errors().iter().any(|line| line["namespace"] == TEAM && line["pod"] == "refused-0")
    });
    proxy.pass_all();
    bed.api.await_no_pods(TEAM);
    assert!(server.log().iter().any(|line| line["level"] == "DEBUG" && line["span"].is_object()));
    assert_eq!(server.count("podledger_dropped_log_lines_total"), 0);

    let _unread = server.restart_into_pipe(&bed.sandbox);
    server.await_ready();
    bed.await_admission();
    let mut ended = 0;
    let mut end_pods = |count| {
        assert!(ended < MOST_PODS, "no line was dropped");
        finish_and_delete(&start_pods(&bed, TEAM, "run", count));
        bed.api.await_no_pods(TEAM);
        ended += count;
    };
    while server.count("podledger_dropped_log_lines_total") == 0 {
        end_pods(BATCH);
    }
    end_pods(10);
    assert_eq!(bed.api.await_records(TEAM, ended + 1).len(), ended + 1);
    assert!(server.process.stop().success());
}
