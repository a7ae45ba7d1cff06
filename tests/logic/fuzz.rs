//! The parsers, fed good inputs with parts swapped for arbitrary values.

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use podledger::{
    admission,
    ledger::Page,
    lifecycle::{Phase, Policy, Tracked},
    metrics::Metrics,
    pod::wire,
};
use proptest::{prelude::*, sample::Index};
use prost::Message;
use serde_json::{Value, json};
use testbed::{
    Cluster,
    flyte::{Kind, PROPELLER},
    items, merged, pod, text,
};

use crate::{
    flyte_pod, judged, parsed,
    placing::{dynamic, map},
    seeded, settings,
};

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        prop_oneof![0..13_i64, any::<u32>().prop_map(i64::from), Just(u32::MAX.into()), any::<i64>()]
            .prop_map(Value::from),
        "[-rnf0-3]{0,24}|\\PC{0,80}|9999-12-30T00:00:00Z|0001-01-01T00:00:00Z".prop_map(Value::from),
    ];
    leaf.prop_recursive(2, 6, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec(("phase|attempts|name|parentNode|n0", inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

fn pointers(value: &Value, prefix: &str) -> Vec<String> {
    let fields = value.as_object().into_iter().flatten().map(|(key, field)| (key.replace('/', "~1"), field));
    let children = fields.chain(items(value).iter().enumerate().map(|(at, item)| (at.to_string(), item)));
    children.flat_map(|(key, child)| pointers(child, &format!("{prefix}/{key}"))).chain([prefix.into()]).collect()
}

fn damaged(good: Value) -> impl Strategy<Value = Value> {
    let places = prop::sample::select(pointers(&good, ""));
    prop::collection::vec((places, any_json()), 1..4).prop_map(move |swaps| {
        let mut value = good.clone();
        for (pointer, replacement) in swaps {
            value.pointer_mut(&pointer).into_iter().for_each(|place| place.clone_from(&replacement));
        }
        value
    })
}

fn whole_pod() -> Value {
    let metadata =
        json!({"finalizers": ["flyte/array"], "deletionTimestamp": pod::stamp(0), "deletionGracePeriodSeconds": 30});
    merged(flyte_pod("r-n0-0-dn1-0-1", "dn1", Some(1), 0), &json!({"metadata": metadata, "status": pod::exited(1)}))
}

fn request(operation: &str, object: &Value) -> Value {
    let old = merged(whole_pod(), &json!({"metadata": {"finalizers": [pod::FINALIZER, "example.com/keep"]}}));
    json!({"request": {"uid": "1", "operation": operation, "namespace": "team", "userInfo": {"username": PROPELLER}, "object": object, "oldObject": old}})
}

/// The object as admission leaves it, or `None` if the request was malformed.
fn admitted(review: &Value) -> Option<Value> {
    let reply = admission::review(review.to_string().as_bytes(), settings(), &Metrics::default()).ok()?;
    let response = serde_json::from_slice::<Value>(&reply).unwrap()["response"].take();
    assert_eq!(response["allowed"], true);
    let mut object = review["request"]["object"].clone();
    if let Some(patch) = response["patch"].as_str().filter(|_| object["metadata"].is_object()) {
        let patch: json_patch::Patch = serde_json::from_slice(&BASE64_STANDARD.decode(patch).unwrap()).unwrap();
        json_patch::patch(&mut object, &patch).expect("a patch that does not apply gets the pod refused");
    }
    Some(object)
}

fn assert_bounded(pod: &wire::Pod) {
    let Some(mut tracked) = Tracked::first_seen(pod, settings()) else { return };
    tracked.history.vanished = true;
    Phase::of(&tracked, Policy::Wait, settings(), Timestamp::now());
    let ending = tracked.ending_so_far(Timestamp::now()).expect("a pod that is gone has an ending");
    assert!(serde_json::to_vec(&tracked.record(&ending, true, Timestamp::now())).unwrap().len() < 16 << 10);
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn inject_adds_only_valid_labels_and_our_finalizer_and_only_once(review in damaged(request("CREATE", &whole_pod()))) {
        let before = &review["request"]["object"];
        if let Some(after) = admitted(&review).filter(|after| after != before && review["request"]["operation"] == "CREATE") {
            let rest = |pod: &Value| merged(pod.clone(), &json!({"metadata": {"labels": null, "finalizers": null}}));
            prop_assert_eq!(rest(&after), rest(before));
            prop_assert_eq!(pod::finalizers(&after), [pod::finalizers(before), vec![pod::FINALIZER]].concat());
            for (key, value) in after["metadata"]["labels"].as_object().unwrap() {
                let is_safe = text(value).len() <= 63 && text(value).chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it));
                prop_assert!(before["metadata"]["labels"][key] == *value || (key.starts_with("podledger.io/") && is_safe));
            }
            prop_assert_eq!(admitted(&request("CREATE", &after)), Some(after));
        }
    }

    #[test]
    fn the_guard_turns_any_well_formed_finalizer_write_into_the_live_pod(written in damaged(whole_pod())) {
        let review = request("UPDATE", &written);
        let (live, after) = (&review["request"]["oldObject"], admitted(&review));
        // No damage gives the write the live pod's finalizers, so it is a finalizer write whenever it is of this pod.
        let meta = serde_json::from_str::<wire::Meta>(&written["metadata"].to_string()).ok();
        let is_this_pod = |meta: wire::Meta| meta.uid.is_empty() || meta.uid == text(&live["metadata"]["uid"]);
        if written["metadata"].is_object() && meta.is_some_and(is_this_pod) {
            let after = after.expect("a well-formed write was refused");
            prop_assert_eq!((&after["metadata"], &after["spec"]), (&live["metadata"], &live["spec"]));
        } else {
            prop_assert!(after.is_none_or(|after| after == written), "another pod's write was changed");
        }
    }

    #[test]
    fn any_pod_gets_a_record_of_bounded_size(pod in damaged(whole_pod())) {
        serde_json::from_str(&pod.to_string()).iter().for_each(assert_bounded);
    }

    #[test]
    fn so_does_any_protobuf(damage in prop::collection::vec((any::<Index>(), any::<u8>()), 1..4)) {
        let mut bytes = parsed(&whole_pod()).encode_to_vec();
        for (at, byte) in damage {
            *at.get_mut(&mut bytes) = byte;
        }
        wire::Pod::decode(bytes.as_slice()).iter().for_each(assert_bounded);
    }

    #[test]
    fn any_name_in_any_status_gets_the_same_verdict_twice(
        status in damaged(json!({"nodeStatus": {"n0": dynamic(&json!({"dn1": map(Kind::Legacy), "n1": map(Kind::ArrayNode)})), "n2": {"parentNode": "n0", "attempts": 1}}})),
        name in "r-n0-0-(dn1-0-1|n1-0-n1-0)|(r-)?(flfryc2i|n[0-3]|dn1|[0-3]|4294967296)(-(n[0-3]|dn1|[0-3]|é)){0,6}",
        node_id in "n1|dn1",
    ) {
        let mut pod = podledger::engine::identify(&parsed(&flyte_pod(&name, &node_id, Some(1), 0)));
        let [first, second] = [(); 2].map(|()| judged(&mut pod, &status));
        prop_assert_eq!(first, second);
    }

    #[test]
    fn a_spoilt_record_hides_no_other(record in damaged(Cluster::fixture("ledger-v1alpha1.json")["page"]["status"]["records"][0].take())) {
        let mut page = Cluster::fixture("ledger-v1alpha1.json")["page"].take();
        let count = items(&page["status"]["records"]).len();
        prop_assume!(record.is_object(), "the API server takes nothing else");
        page["status"]["records"][0] = record;
        let records: Vec<_> = serde_json::from_str::<Page>(&page.to_string()).unwrap().into_records().collect();
        prop_assert!(records.len() == count && records[1..].iter().all(Result::is_ok));
    }
}
