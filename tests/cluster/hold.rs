//! How long a Flyte pod waits for its engine to read its result.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering},
    },
    thread,
};

use jiff::{SignedDuration, Timestamp, fmt::rfc2822::DateTimePrinter};
use serde_json::json;
use testbed::{
    Bed,
    flyte::{FINALIZERS, Kind, Run, Saved},
    pod::{self, FINALIZER, Pod},
    proxy::Proxy,
    values, wait_until,
};

use crate::{TEAM, assert_fields, installed};

const UNREAD: &str = "podledger_oldest_unread_seconds";
const BOTH: [&str; 2] = [FINALIZERS[3], FINALIZER];

/// podledger takes the time from the API server's `Date` header, so a relay that moves it moves podledger's clock.
struct Clock {
    url: String,
    minutes_ahead: Arc<AtomicI64>,
}

impl Clock {
    fn start(bed: &Bed) -> Self {
        let (listener, proxy) = (TcpListener::bind(bed.sandbox.address()).unwrap(), Proxy::start(bed));
        let clock = Self { url: format!("http://{}", listener.local_addr().unwrap()), minutes_ahead: Arc::default() };
        let ahead = clock.minutes_ahead.clone();
        thread::spawn(move || {
            for caller in listener.incoming().flatten() {
                let (server, ahead) = (TcpStream::connect(&proxy.url["http://".len()..]).unwrap(), ahead.clone());
                let (mut requests, mut onward) = (caller.try_clone().unwrap(), server.try_clone().unwrap());
                thread::spawn(move || io::copy(&mut requests, &mut onward));
                thread::spawn(move || Self::relay_replies(server, caller, &ahead));
            }
        });
        clock
    }

    fn relay_replies(server: TcpStream, mut caller: TcpStream, minutes_ahead: &AtomicI64) -> io::Result<()> {
        caller.set_nodelay(true)?;
        for line in BufReader::new(server).split(b'\n') {
            let mut line = line?;
            if line.starts_with(b"date: ") {
                let now = Timestamp::now() + SignedDuration::from_mins(minutes_ahead.load(Ordering::Relaxed));
                line = format!("date: {}\r", DateTimePrinter::new().timestamp_to_rfc9110_string(&now).unwrap()).into();
            }
            line.push(b'\n');
            caller.write_all(&line)?;
        }
        Ok(())
    }

    fn set_ahead(&self, minutes: i64) {
        self.minutes_ahead.store(minutes, Ordering::Relaxed);
    }
}

#[test]
fn a_result_is_held_until_it_is_saved_or_a_drain_has_waited_ten_minutes() {
    let bed = installed(&values());
    let clock = Clock::start(&bed);
    let server = bed.launch(&clock.url, bed.webhook);
    server.await_leader();
    bed.await_admission();
    pod::add_node(&bed.api, "drained");
    bed.api.merge("/api/v1/nodes/drained", &json!({"spec": {"unschedulable": true}})).ok();
    let run = Run::start(&bed.api, TEAM, "run", Kind::ArrayNode);
    let end = |index, node: &str, exit_code| {
        let pod = run.launch(index, &json!({"metadata": {"finalizers": BOTH[..1]}, "spec": {"nodeName": node}}));
        pod.set_status(&pod::exited(exit_code)).delete().clone()
    };
    let (failed, succeeded, drained) = (end(0, pod::NODE, 3), end(1, pod::NODE, 0), end(2, "drained", 0));
    let is_held = |pod: &Pod| pod::finalizers(&pod.get()) == BOTH;

    // Only an exit 0 needs propeller's word for its record.
    server.await_pods("held", 3);
    let records = bed.api.await_records(TEAM, 1);
    assert_fields(failed.record_in(&records), &json!({"outcome": "Failed", "exitCode": 3}));
    assert_eq!(records.len(), 1);
    for pod in [&failed, &succeeded] {
        let explanation = bed.podledger(&format!("explain {} -n {TEAM}", pod.name)).success();
        assert!(explanation.contains("waits for FlytePropeller"), "{explanation}");
    }

    clock.set_ahead(9);
    server.await_metric(UNREAD, 9 * 60);
    assert!([&failed, &succeeded, &drained].into_iter().all(is_held));

    clock.set_ahead(11);
    drained.await_released();
    assert_eq!(pod::finalizers(&drained.get()), BOTH[..1], "propeller can still read it");
    assert_eq!(drained.record_in(&bed.api.records(TEAM))["outcome"], "Succeeded");
    assert!(is_held(&failed) && is_held(&succeeded));

    run.save(&[Saved::Failed, Saved::Succeeded, Saved::Succeeded]);
    bed.api.await_no_pods(TEAM);
    assert_eq!(bed.api.records(TEAM).len(), 3);
    wait_until("no result is unread", || server.count(UNREAD) == 0);
}
