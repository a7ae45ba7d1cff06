//! Finding a Flyte pod in its workflow's status, and whether propeller is done with it.

use podledger::outcome::Verdict::{self, Failed, Over, Pending, Succeeded};
use serde_json::{Value, json};
use testbed::{
    flyte::{Kind, Saved, node_status},
    merged,
};

use crate::{flyte_pod, judged, parsed};

/// Propeller's shortening of a name, written apart from the product's.
fn hashed(text: &str) -> String {
    let hash = text.bytes().fold(2_166_136_261_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(16_777_619));
    let digit = |at: u32| {
        char::from(b"abcdefghijklmnopqrstuvwxyz123456"[((u64::from(hash) << 3 >> (30 - 5 * at)) & 31) as usize])
    };
    std::iter::once('f').chain((0..7).map(digit)).collect()
}

/// Subtask 0 has succeeded, 1 runs, 2 has failed and 3 is on its second attempt.
pub fn map(kind: Kind) -> Value {
    node_status(kind, &[Saved::Succeeded, Saved::Running, Saved::Failed, Saved::Retrying])
}

pub fn dynamic(children: &Value) -> Value {
    json!({"phase": 11, "subNodeStatus": {"dynamic-node": {"subNodeStatus": children}}})
}

fn judge(pod: &Value, status: &Value) -> (Verdict, Option<String>) {
    let mut identity = podledger::engine::identify(&parsed(pod));
    let verdict = judged(&mut identity, status);
    (verdict, identity.step.as_deref().map(Into::into))
}

fn subtask(kind: Kind, path: &str, node_id: &str, index: u32, attempt: u32) -> Value {
    match kind {
        Kind::Legacy => {
            let retry = if attempt > 0 { format!("-{attempt}") } else { String::new() };
            flyte_pod(&format!("r-{path}-0-{index}{retry}"), node_id, Some(index), 0)
        }
        Kind::ArrayNode => {
            let child = format!("{path}-0-n{index}");
            let child = if child.len() > 20 { hashed(&child) } else { child };
            flyte_pod(&format!("r-{child}-{attempt}"), &format!("n{index}"), Some(index), attempt)
        }
    }
}

#[test]
fn subtasks_are_judged_one_by_one_however_their_node_is_nested() {
    assert_eq!(hashed("xx"), "flfryc2i");
    let long = "a-rather-long-node-id";
    for kind in [Kind::Legacy, Kind::ArrayNode] {
        let sub = |children: Value| json!({"phase": 2, "subNodeStatus": children});
        for (nodes, node_id, path, step) in [
            (json!({"n2": map(kind)}), "n2", "n2".into(), "n2"),
            (json!({"n0": dynamic(&json!({"dn1": map(kind)}))}), "dn1", "n0-0-dn1".into(), "n0-0-dn1"),
            (
                json!({"n0": merged(sub(json!({"n1": map(kind)})), &json!({"attempts": 2}))}),
                "n1",
                "n0-2-n1".into(),
                "n0-2-n1",
            ),
            (
                json!({"if": {"phase": 2}, "n4": merged(map(kind), &json!({"parentNode": "if"}))}),
                "n4",
                "if-0-n4".into(),
                "if-0-n4",
            ),
            (json!({long: map(kind)}), long, hashed(long), long),
            (
                json!({"outer": sub(json!({"inner-map": map(kind)}))}),
                "inner-map",
                "outer-0-inner-map".into(),
                "outer-0-inner-map",
            ),
            (
                json!({long: sub(json!({"n0": dynamic(&json!({"dn-twelve": map(kind)}))}))}),
                "dn-twelve",
                hashed(&format!("{}-0-n0-0-dn-twelve", hashed(long))),
                "a-rather-long-node-id-0-n0-0-dn-twelve",
            ),
        ] {
            for (index, attempt, expected) in
                [(0, 0, Succeeded), (1, 0, Pending), (2, 0, Failed), (3, 0, Failed), (3, 1, Pending), (9, 0, Pending)]
            {
                let pod = subtask(kind, &path, node_id, index, attempt);
                let status = json!({"phase": 1, "nodeStatus": nodes});
                assert_eq!(judge(&pod, &status), (expected, Some(step.into())), "{}", pod["metadata"]["name"]);
            }
        }
    }
}

#[test]
fn after_cache_hits_a_legacy_subtask_goes_by_its_position() {
    let status = json!({"nodeStatus": {"n2": map(Kind::Legacy)}});
    assert_eq!(judge(&flyte_pod("r-n2-0-0", "n2", Some(1), 0), &status).0, Succeeded);
    assert_eq!(judge(&flyte_pod("r-n2-0-1", "n2", Some(2), 0), &status).0, Pending);
}

#[test]
fn propeller_is_done_with_whatever_lies_under_a_closed_node_and_with_nothing_unreadable() {
    let running = |kind| dynamic(&json!({"dn1": map(kind)}));
    for kind in [Kind::Legacy, Kind::ArrayNode] {
        let unreadable = json!({"phase": 2, "TaskNodeStatus": {"pState": "AAAA"}, "arrayNodeStatus": {"subphase": {"item": 99, "count": 4}}});
        for (status, expected) in [
            (json!({"phase": 6, "nodeStatus": {"n0": running(kind)}}), Over),
            (json!({"nodeStatus": {"n0": {"phase": 6}}}), Over),
            (json!({"nodeStatus": {"n0": merged(running(kind), &json!({"attempts": 1}))}}), Over),
            (json!({"nodeStatus": {"n0": dynamic(&json!({"dn1": {"phase": 5}}))}}), Over),
            (json!({"nodeStatus": {"n0": dynamic(&json!({"dn1": merged(map(kind), &json!({"attempts": 1}))}))}}), Over),
            (json!({"nodeStatus": {"n0": dynamic(&json!({"dn0": {"phase": 5}}))}}), Pending),
            (json!({"nodeStatus": {"n0": dynamic(&json!({"dn1": unreadable}))}}), Pending),
            (json!({"nodeStatus": {"n1": {"phase": 5}}}), Pending),
            (json!({"nodeStatus": "spoilt"}), Pending),
            (json!(null), Pending),
        ] {
            assert_eq!(judge(&subtask(kind, "n0-0-dn1", "dn1", 1, 0), &status).0, expected, "{kind:?} in {status}");
        }
    }
}

#[test]
fn a_plain_task_goes_by_its_own_node() {
    for (node, expected) in [
        (json!({"phase": 2, "TaskNodeStatus": {"phase": 5}}), Pending),
        (json!({"phase": 2, "TaskNodeStatus": {"phase": 6}}), Succeeded),
        (json!({"phase": 5}), Succeeded),
        (json!({"phase": 8}), Failed),
        (json!({"phase": 2, "attempts": 1}), Failed),
        (json!({"phase": 10}), Over),
    ] {
        assert_eq!(
            judge(&flyte_pod("r-n1-0", "n1", None, 0), &json!({"nodeStatus": {"n1": node}})).0,
            expected,
            "{node}"
        );
    }
}
