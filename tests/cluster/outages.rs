//! An API server that is slow, refuses reads, cannot be found, or asks for a pause.

use std::time::Duration;

use serde_json::json;
use testbed::{
    pod::{self, Pod},
    proxy::{Fate, Proxy, is_pod_list, is_pod_patch},
    values, wait_until,
};

use crate::{
    TEAM, assert_fields, installed,
    ledger::{finish_and_delete, start_pods},
};

#[test]
fn a_slow_list_is_waited_for_and_a_release_that_meets_a_proxys_404_is_sent_again() {
    let bed = installed(&values());
    let early = Pod::create(&bed.api, TEAM, &pod::protected("early", "run"));
    early.set_status(&pod::exited(3)).delete();
    let proxy = Proxy::start(&bed);
    proxy.inflict(Fate::Delay(Duration::from_secs(13)), is_pod_list);
    let _server = bed.serve_behind(&proxy);
    early.await_gone();

    let patches = proxy.arrivals(is_pod_patch).len();
    proxy.inflict(Fate::NoRoute, is_pod_patch);
    let late = start_pods(&bed, TEAM, "run", 1);
    finish_and_delete(&late);
    wait_until("the release has met the 404", || proxy.arrivals(is_pod_patch).len() > patches);
    proxy.pass_all();
    late[0].await_gone();
    assert_eq!(bed.api.records(TEAM).len(), 2);
}

#[test]
fn pods_go_without_their_unreadable_node_and_each_watch_that_is_down_shows_in_a_gauge() {
    let bed = installed(&values());
    let proxy = Proxy::start(&bed);
    proxy.inflict(Fate::Refuse(403), |_, path| path.starts_with("/api/v1/nodes"));
    let server = bed.serve_behind(&proxy);
    let gauge = |resource: &str| format!("podledger_watch_down_seconds{{resource=\"{resource}\"}}");
    let [aborted, stranded] = ["aborted", "stranded"]
        .map(|name| Pod::create(&bed.api, TEAM, &pod::opted_in(name, "run")).set_status(&pod::running()).clone());
    server.await_pods("running", 2);

    let killed = pod::terminated(&json!({"exitCode": 137, "reason": "Error", "finishedAt": pod::stamp(1)}));
    aborted.delete_within(200).set_status(&killed).delete().await_gone();
    assert_fields(
        aborted.record_in(&bed.api.records(TEAM)),
        &json!({"outcome": "Aborted", "exitCode": 137, "node": pod::NODE, "instanceType": null}),
    );
    server.await_metric(&gauge("nodes"), 1);
    assert_eq!(server.count(&gauge("pods")), 0);

    proxy.inflict(Fate::Refuse(403), |_, path| {
        matches!(path.split('?').next(), Some("/api/v1/pods" | "/api/v1/namespaces"))
    });
    proxy.cut_watches();
    bed.api.namespace("other");
    stranded.set_status(&pod::exited(0)).delete();
    for resource in ["pods", "namespaces"] {
        server.await_metric(&gauge(resource), 2);
    }
    assert!(stranded.exists());

    proxy.pass_all();
    stranded.await_gone();
    assert_eq!(stranded.record_in(&bed.api.records(TEAM))["outcome"], "Succeeded");
    wait_until("every watch is up", || server.count("podledger_watch_down_seconds") == 0);
}

#[test]
fn a_429_pauses_all_of_the_janitors_requests_for_as_long_as_it_asks() {
    const PAUSE: Duration = Duration::from_secs(3);
    /// The window of 32, and a few that took the places of refused ones before the pause was known.
    const MOST_AT_ONCE: usize = 42;
    /// For requests that were on their way when the first refusal was sent.
    const SLACK: Duration = Duration::from_secs(1);
    let bed = installed(&values());
    let proxy = Proxy::start(&bed);
    let _server = bed.serve_behind(&proxy);
    let pods = start_pods(&bed, TEAM, "run", 120);
    proxy.inflict(Fate::Throttle(PAUSE.as_secs()), is_pod_patch);
    finish_and_delete(&pods);

    wait_until(
        "two pauses have passed",
        || matches!(proxy.arrivals(is_pod_patch)[..], [first, .., last] if last - first >= 2 * PAUSE),
    );
    let patches = proxy.arrivals(is_pod_patch);
    proxy.pass_all();
    for burst in patches.windows(MOST_AT_ONCE + 1) {
        let took = burst[MOST_AT_ONCE] - burst[0];
        assert!(took + SLACK > PAUSE, "more than {MOST_AT_ONCE} releases were sent in {took:?}");
    }
    let quiet = patches[0] + SLACK..patches[0] + PAUSE;
    let requests = proxy.arrivals(|_, path| path.contains("/pods/") || path.contains("/team/podledgers"));
    assert_eq!(requests.iter().filter(|at| quiet.contains(*at)).count(), 0, "requests were sent during the pause");

    bed.api.await_no_pods(TEAM);
    assert_eq!(bed.api.records(TEAM).len(), pods.len());
}
