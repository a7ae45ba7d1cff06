//! Checks the rules that always hold against etcd's history, as the API server replays it. It knows nothing of how
//! podledger works: resource versions are one sequence for all objects, so they say what happened first.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};
use testbed::{
    Bed, Client, items,
    pod::{self, FINALIZER},
    records_of, text,
};

use super::{
    version,
    workload::{FOREIGN, Life, Script},
};

const LEDGERS: &str = "/apis/podledger.io/v1alpha1/podledgers";
const END: &str = "end-of-history";

pub struct Observer {
    since: String,
}

/// What podledger has no business changing.
fn untouchable(pod: &Value) -> Value {
    let labels = pod["metadata"]["labels"]
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(key, _)| !key.starts_with("podledger.io/"));
    json!([pod["spec"], pod["metadata"]["annotations"], pod["metadata"]["ownerReferences"], labels.collect::<Vec<_>>()])
}

impl Observer {
    pub fn begin(bed: &Bed) -> Self {
        Self { since: version(&bed.api.get_list("/api/v1/pods").ok()).to_string() }
    }

    fn history(&self, api: &Client, path: &str) -> impl Iterator<Item = Value> {
        let events = api.watch(&format!("{path}?"), &self.since).chain([json!({"type": "ERROR"})]);
        events
            .inspect(|event| assert_ne!(event["type"], "ERROR", "the history is incomplete: {event}"))
            .take_while(|event| event["object"]["metadata"]["name"] != END)
    }

    pub fn check(&self, bed: &mut Bed, lives: &HashMap<String, Life>) -> Vec<String> {
        // Without its cache the API server reads old events from etcd.
        bed.restart_apiserver(&["--watch-cache=false"]);
        let marker = json!({"apiVersion": "podledger.io/v1alpha1", "kind": "PodLedger", "metadata": {"name": END}});
        bed.api.post("/apis/podledger.io/v1alpha1/namespaces/default/podledgers", &marker).ok();
        bed.api.post("/api/v1/namespaces/team/pods", &pod::plain(END)).ok();
        let mut broken = Vec::new();
        let recorded_at = self.check_ledgers(&bed.api, lives, &mut broken);
        self.check_pods(&bed.api, lives, &recorded_at, &mut broken);
        broken
    }

    /// Returns the version at which each pod's record was first stored.
    fn check_ledgers(
        &self,
        api: &Client,
        lives: &HashMap<String, Life>,
        broken: &mut Vec<String>,
    ) -> HashMap<String, u64> {
        let (mut recorded_at, mut pages) = (HashMap::new(), HashMap::<String, Vec<Value>>::new());
        let mut filed = HashSet::new();
        for event in self.history(api, LEDGERS) {
            let (page, records) = (&event["object"], records_of(&event["object"]));
            let earlier = pages.insert(page["metadata"]["uid"].to_string(), records.clone()).unwrap_or_default();
            if event["type"] == "DELETED" || !records.starts_with(&earlier) {
                broken.push(format!("{} lost or changed a record", page["metadata"]["name"]));
            }
            let (run, _number) = text(&page["metadata"]["name"]).rsplit_once('-').unwrap();
            for record in records.iter().skip(earlier.len()) {
                let uid = text(&record["uid"]);
                if !filed.insert((uid.to_owned(), run.to_owned())) {
                    broken.push(format!("{} was recorded twice in {run}", record["pod"]));
                }
                // Readers show only the earlier of a relabelled pod's records, so that one is judged.
                if recorded_at.contains_key(uid) {
                    if !lives.get(uid).is_some_and(Life::is_relabelled) {
                        broken.push(format!("{} was recorded again, in {run}", record["pod"]));
                    }
                    continue;
                }
                recorded_at.insert(uid.to_owned(), version(page));
                let expected = lives.get(uid).map_or(json!({"pod": "one that the workload made"}), Life::expected);
                if expected.as_object().unwrap().iter().any(|(key, value)| record[key] != *value) {
                    broken.push(format!("{record} should have {expected}"));
                }
            }
        }
        let lost = lives.values().filter(|life| !recorded_at.contains_key(&life.pod.uid));
        broken.extend(lost.map(|life| format!("{} ({:?}) has no record", life.pod.name, life.script)));
        recorded_at
    }

    fn check_pods(
        &self,
        api: &Client,
        lives: &HashMap<String, Life>,
        recorded_at: &HashMap<String, u64>,
        broken: &mut Vec<String>,
    ) {
        let (mut last, mut seen) = (HashMap::<String, Value>::new(), HashSet::new());
        for mut event in self.history(api, "/api/v1/namespaces/team/pods") {
            let pod = event["object"].take();
            let Some(life) = lives.get(text(&pod["metadata"]["uid"])) else { continue };
            let is_gone = event["type"] == "DELETED";
            // A deletion's event still lists the finalizers whose removal caused it.
            let after = if is_gone { Vec::new() } else { pod::finalizers(&pod) };
            let is_recorded = recorded_at.get(&life.pod.uid).is_some_and(|recorded| *recorded < version(&pod));
            let mut require = |holds: bool, complaint: &str| {
                broken.extend((!holds).then(|| format!("{} ({:?}) {complaint}", life.pod.name, life.script)));
            };
            require(!is_gone || is_recorded, "vanished before it was recorded");
            require(life.is_deleted() || (!is_gone && pod["metadata"]["deletionTimestamp"].is_null()), "was deleted");
            if let Some(before) = last.remove(&life.pod.uid) {
                for removed in pod::finalizers(&before).into_iter().filter(|name| !after.contains(name)) {
                    require(is_recorded || life.script == Script::LoseFinalizer, "was released before it was recorded");
                    require(
                        removed == FINALIZER || (removed != FOREIGN && life.is_flyte && life.is_deleted()),
                        "lost another's finalizer",
                    );
                }
                let may_be_protected_again =
                    life.script == Script::LoseFinalizer && pod["status"]["phase"] == "Running";
                require(
                    !is_recorded || may_be_protected_again || pod::is_protected(&before) || !after.contains(&FINALIZER),
                    "was adopted after its release",
                );
                require(life.script == Script::LoseLabels || untouchable(&before) == untouchable(&pod), "was changed");
            }
            seen.insert(&life.pod.uid);
            if !is_gone {
                last.insert(life.pod.uid.clone(), pod);
            }
        }
        assert_eq!(seen.len(), lives.len(), "the history misses pods");
        let is_stranded = |pod: &&Value| {
            pod::is_protected(pod)
                || (pod["metadata"]["deletionTimestamp"].is_string()
                    && items(&pod["metadata"]["finalizers"]) != [FOREIGN])
        };
        broken.extend(last.values().filter(is_stranded).map(|pod| format!("{} is stranded", pod["metadata"]["name"])));
    }
}
