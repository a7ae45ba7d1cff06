//! Helm's commands on the sealed node, and pods to keep it busy meanwhile.

use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering},
    thread,
};

use serde_json::{Value, json};
use testbed::{Bed, merged, output, pod, text, wait_until};

use super::stage::container;

/// The arguments are split at spaces.
#[track_caller]
pub fn helm(bed: &Bed, arguments: &str) {
    output(bed.command(&bed.helm).args(arguments.split(' ')).args(["-n", "podledger"])).success();
}

pub fn servers(bed: &Bed) -> Vec<Value> {
    bed.api.list("/api/v1/namespaces/podledger/pods?labelSelector=app.kubernetes.io/component%3Dserver")
}

/// Waits until the replicas of any other image are gone, and one of the rest runs the janitor.
pub fn await_takeover(bed: &Bed, image: &str) {
    wait_until(&format!("{image} has taken over"), || {
        let lease = bed.api.get("/apis/coordination.k8s.io/v1/namespaces/podledger/leases/podledger").ok();
        let (servers, holder) = (servers(bed), text(&lease["spec"]["holderIdentity"]));
        servers.iter().all(|pod| pod["spec"]["containers"][0]["image"] == image)
            && servers.iter().any(|pod| holder.starts_with(text(&pod["metadata"]["name"])))
    });
}

/// A change that has a pod run this script on the node.
pub fn scripted(script: &str) -> Value {
    let main = merged(container("main", script), &json!({"resources": {"requests": {"cpu": "50m"}}}));
    json!({"spec": {"nodeName": "sealed", "terminationGracePeriodSeconds": 2, "containers": [main]}})
}

pub fn tracked(name: &str, run: &str, script: &str) -> Value {
    merged(pod::opted_in(name, run), &scripted(script))
}

/// A tracked pod that no scheduler takes, so it costs the node nothing.
pub fn unscheduled(name: &str, run: &str) -> Value {
    merged(tracked(name, run, ""), &json!({"spec": {"nodeName": null, "schedulerName": "none"}}))
}

/// Runs `work` while so many threads repeat `load`, each time with a new number. Returns what `load` gave.
pub fn under_load<T: Send>(threads: usize, load: impl Fn(usize) -> T + Sync, work: impl FnOnce()) -> Vec<T> {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let (is_done, numbers) = (AtomicBool::new(false), AtomicUsize::new(0));
    let next = || (!is_done.load(Ordering::Relaxed)).then(|| load(numbers.fetch_add(1, Ordering::Relaxed)));
    thread::scope(|scope| {
        let loads: Vec<_> =
            (0..threads).map(|_| scope.spawn(|| std::iter::from_fn(next).collect::<Vec<_>>())).collect();
        let stop = Stop(&is_done);
        work();
        drop(stop);
        loads.into_iter().flat_map(|load| load.join().unwrap()).collect()
    })
}
