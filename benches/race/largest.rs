//! As many pods as Kubernetes allows. They are copied straight into etcd, which is the only way for all to end at once.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use testbed::{
    Client,
    flyte::{Kind, Run, Saved},
    in_parallel,
    pod::{self, Pod},
    text, values, wait_for,
};

use crate::{
    footprint::cold_start,
    load::{self, LONG_PATIENCE, timed},
};

const RUNS: usize = 15;
/// All have five digits, so that a copy's index takes the place of its model's.
const INDEXES: std::ops::Range<u32> = 10_000..20_000;
const MODEL_INDEX: u32 = 19_876;
/// etcd's limit for a transaction is 128.
const PUTS_AT_ONCE: usize = 100;

/// A pod as etcd holds it.
struct Model {
    pod: Pod,
    stored: Vec<u8>,
}

fn key(name: &str) -> String {
    BASE64_STANDARD.encode(format!("/registry/pods/team/{name}"))
}

fn places(bytes: &[u8], part: &str) -> Vec<usize> {
    bytes.windows(part.len()).enumerate().filter(|(_, it)| *it == part.as_bytes()).map(|(at, _)| at).collect()
}

impl Model {
    fn of(etcd: &Client, pod: &Pod) -> Self {
        let reply = etcd.post("/v3/kv/range", &json!({"key": key(&pod.name)})).ok();
        Self { pod: pod.clone(), stored: BASE64_STANDARD.decode(text(&reply["kvs"][0]["value"])).unwrap() }
    }

    fn copy_to_each_index(&self, etcd: &Client) {
        let model = MODEL_INDEX.to_string();
        // The end of the UID tells the copies apart too.
        let end_of_uid = places(&self.stored, &self.pod.uid)[0] + self.pod.uid.len() - model.len();
        let places: Vec<_> = places(&self.stored, &model).into_iter().chain([end_of_uid]).collect();
        let put = |index: &u32| {
            let (mut stored, index) = (self.stored.clone(), index.to_string());
            for at in &places {
                stored[*at..][..index.len()].copy_from_slice(index.as_bytes());
            }
            let name = self.pod.name.replace(&model, &index);
            json!({"request_put": {"key": key(&name), "value": BASE64_STANDARD.encode(stored)}})
        };
        let indexes: Vec<_> = INDEXES.filter(|index| *index != MODEL_INDEX).collect();
        for indexes in indexes.chunks(PUTS_AT_ONCE) {
            etcd.post("/v3/kv/txn", &json!({"success": indexes.iter().map(put).collect::<Value>()})).ok();
        }
    }
}

pub fn run() {
    let (mut bed, mut server) = load::installed(&values());
    let (etcd, count) = (bed.etcd_client(), RUNS * INDEXES.len());
    let pods = in_parallel(0..RUNS, |number| {
        let run = Run::start(&bed.api, "team", &format!("a8m2k9x4q7w1z5v{number:05}"), Kind::Legacy);
        run.save(&vec![Saved::Succeeded; INDEXES.end as usize]);
        run.launch(MODEL_INDEX, &json!({})).set_status(&pod::running()).clone()
    });
    server.process.stop();
    for pod in &pods {
        Model::of(&etcd, pod).copy_to_each_index(&etcd);
    }
    cold_start(&format!("{count} running pods"), &bed, &mut server, "running", count);

    bed.restart_apiserver(&[]);
    let is_list =
        |it: &str| ["resource=\"pods\"", "verb=\"LIST\"", "code=\"200\""].iter().all(|label| it.contains(label));
    let relisted = timed(|| {
        wait_for("the pods are listed again", LONG_PATIENCE, || {
            (load::requests(&bed.api, is_list) > 0.0).then_some(())
        });
        let last = Pod::create(&bed.api, "team", &pod::protected("last", "last"));
        load::end(&last);
        wait_for("the janitor works again", LONG_PATIENCE, || (!last.exists()).then_some(()));
    });
    println!(
        "a lost watch: at work {relisted:.1?} after the API server, {:.0} MiB at the peak",
        server.process.peak_mib()
    );

    // The models must not go before they are copied.
    server.process.signal(testbed::Signal::STOP);
    pods.iter().for_each(load::end);
    let models: Vec<_> = pods.iter().map(|pod| Model::of(&etcd, pod)).collect();
    server.process.signal(testbed::Signal::CONT);
    let (cpu, mut all_ended) = (server.process.cpu_seconds(), None);
    let drained = timed(|| {
        all_ended = Some(timed(|| models.iter().for_each(|model| model.copy_to_each_index(&etcd))));
        let everything = json!({"key": key(""), "range_end": key("~"), "count_only": true});
        wait_for("no pod is left", LONG_PATIENCE * 2, || {
            let is_done = server.count("podledger_pods{") == 0;
            (is_done && etcd.post("/v3/kv/range", &everything).ok()["count"].is_null()).then_some(())
        });
    });
    assert_eq!(bed.api.records("").len(), count + 1);
    println!(
        "all ended within {:.0?} and were gone after {drained:.0?}: {:.0} pods/s, {:.3} ms CPU per pod, {:.0} MiB at the peak",
        all_ended.unwrap(),
        count as f64 / drained.as_secs_f64(),
        1000.0 * (server.process.cpu_seconds() - cpu) / count as f64,
        server.process.peak_mib(),
    );
}
