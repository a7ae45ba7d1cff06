//! Whatever the chart accepts, the server reads as it was meant. The rest is refused with an example.
//!
//! The chart lists every wrong value in one refusal, so each run of Helm here tries a value for every key.

use std::{collections::BTreeMap, fs, path::Path};

use podledger::settings::Settings;
use serde_json::{Value, json};
use testbed::{Output, Sandbox, in_parallel, items, merged, output, text, tools};

const CHART: &str = "charts/podledger";
const DURATIONS: [&str; 5] =
    ["flyte.holdCap", "ledger.retention", "ledger.batchDelay", "ledger.pruneInterval", "certificate.validity"];
const SWITCHES: [&str; 3] = ["flyte.guard", "flyte.plainTasks", "ledger.messages"];

/// Values by their dotted keys.
type Values = BTreeMap<String, Value>;

fn yaml(path: impl AsRef<Path>) -> Value {
    serde_saphyr::from_str(&fs::read_to_string(path).unwrap()).unwrap()
}

fn pointer(key: &str) -> String {
    format!("/{}", key.replace('.', "/"))
}

/// The keys under this part of the schema that have none under them.
fn keys(schema: &Value) -> Vec<String> {
    let of = |(name, inner): (&String, &Value)| match inner.get("properties") {
        Some(_) => keys(inner).iter().map(|key| format!("{name}.{key}")).collect(),
        None => vec![name.clone()],
    };
    schema["properties"].as_object().unwrap().iter().flat_map(of).filter(|key| key != "global").collect()
}

fn all_keys() -> Vec<String> {
    keys(&yaml(format!("{CHART}/values.schema.json")))
}

/// Even rounds use Helm 4, and odd ones Helm 3.
fn template(round: usize, chart: &Path, values: &Values) -> Output {
    let mut tree = json!({});
    for (key, value) in values {
        *key.split('.').fold(&mut tree, |tree, part| &mut tree[part]) = value.clone();
    }
    let helm = if round.is_multiple_of(2) { tools::program("helm") } else { tools::HELM_3.program("helm") };
    let sandbox = Sandbox::default();
    let file = sandbox.write("values.json", tree.to_string());
    output(sandbox.command(helm).args(["template", "podledger", "-n", "podledger", "-f"]).arg(file).arg(chart))
}

fn object(manifest: &str, kind: &str) -> Value {
    let objects: Vec<Value> = serde_saphyr::from_multiple(manifest).unwrap();
    objects.into_iter().find(|object| object["kind"] == kind).unwrap()
}

/// What the server makes of the Deployment's arguments.
fn settings(manifest: &str) -> Settings {
    let arguments = &object(manifest, "Deployment")["spec"]["template"]["spec"]["containers"][0]["args"];
    Settings::parse(items(arguments).iter().map(text).skip(1)).unwrap()
}

/// Deals each key's cases out to rounds, so that a round has one case for every key that has any left.
fn rounds<T>(cases: impl IntoIterator<Item = (String, T)>) -> Vec<BTreeMap<String, T>> {
    let mut rounds = Vec::<BTreeMap<_, _>>::new();
    for (key, case) in cases {
        match rounds.iter_mut().find(|round| !round.contains_key(&key)) {
            Some(round) => drop(round.insert(key, case)),
            None => rounds.push([(key, case)].into()),
        }
    }
    rounds
}

/// A duration in several units, letter cases and spacings, and its length in milliseconds.
fn any_duration(random: &mut fastrand::Rng) -> (String, u64) {
    let units = [
        ("ms msec MS", 1),
        ("s sec Secs second SECONDS S", 1000),
        ("m min MINS Minute minutes", 60_000),
        ("h H hr Hrs hour hours", 3_600_000),
        ("d D day Days", 86_400_000),
        ("w W wk wks week weeks", 604_800_000),
        ("month Months", 2_630_016_000),
        ("y Y yr yrs year years", 31_557_600_000),
    ];
    let (mut typed, mut total) = ("10s".to_owned(), 10_000);
    for _ in 0..random.usize(1..4) {
        let (names, milliseconds) = random.choice(units).unwrap();
        let (whole, tenths) = (random.u64(0..30), if milliseconds > 1 { random.u64(0..10) } else { 0 });
        let fraction = if tenths > 0 { format!(".{tenths}") } else { String::new() };
        let [before, between] = [(); 2].map(|()| random.choice(["", " ", "\t "]).unwrap());
        let unit = random.choice(names.split(' ').collect::<Vec<_>>()).unwrap();
        typed = format!("{typed}{before}{whole}{fraction}{between}{unit}");
        total += whole * milliseconds + tenths * milliseconds / 10;
    }
    (typed, total)
}

/// For each key that becomes a flag: what someone types, and the flag that says the same beyond doubt.
fn spellings() -> Vec<(String, (Value, String))> {
    let mut cases = Vec::new();
    let mut add = |key: &str, typed: Value, flag: &str| cases.push((key.to_owned(), (typed, flag.to_owned())));
    let durations = [
        ("7days", 604_800),
        ("10min", 600),
        ("1y", 31_557_600),
        ("3m", 180),
        ("3 months", 7_890_048),
        (" 1H30M\r\n", 5400),
        ("1.5h", 5400),
        (".5d", 43_200),
        ("007d", 604_800),
        ("100y", 3_155_760_000),
        ("10s", 10),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let durations = durations.map(|(typed, seconds): (&str, u64)| (typed.to_owned(), seconds * 1000));
    let durations = durations.into_iter().chain(std::iter::repeat_with(|| any_duration(&mut random)).take(49));
    let flags = ["flyte-hold-cap", "ledger-retention", "ledger-batch-delay", "ledger-prune-interval", "cert-validity"];
    for ((typed, milliseconds), (key, flag)) in durations.zip(DURATIONS.iter().zip(flags).cycle()) {
        add(key, typed.into(), &format!("--{flag}={milliseconds}ms"));
    }
    for (key, flag) in SWITCHES.iter().zip(["flyte-guard", "flyte-plain-tasks", "ledger-messages"]) {
        for (meant, typed) in [(false, json!([false, " False\r", "no", "OFF", 0])), (true, json!(["TRUE", "yes", 1]))] {
            for typed in items(&typed) {
                add(key, typed.clone(), &format!("--{flag}={meant}"));
            }
        }
    }
    for (typed, bytes) in [
        ("0.5Gi", 1_u64 << 29),
        (".5gib", 1 << 29),
        (" 128 MI\r\n", 128 << 20),
        ("100MB", 100_000_000),
        ("64m", 64_000_000),
        ("1Ki", 1024),
        ("1000Ti", 1000 << 40),
    ] {
        add("ledger.maxSize", typed.into(), &format!("--ledger-max-size={bytes}"));
    }
    for (key, typed, flag) in [
        ("mode", json!(" OBSERVE\r\n"), "--mode=observe"),
        ("logLevel", json!("Debug "), "--log-level=debug"),
        ("trackNamespaces", json!([" Team-A\r", "b"]), "--track-namespaces=team-a,b"),
        ("trackNamespaces", json!("a, B"), "--track-namespaces=a,b"),
        ("trackNamespaces", json!([20_270_104, null, ""]), "--track-namespaces=20270104"),
        ("trackNamespaces", json!([""]), ""),
        ("trackNamespaces", json!("[]"), ""),
        ("trackNamespaces", json!(""), ""),
        ("flyte.serviceAccounts", json!([" Flyte/Prop.* ", "b"]), "--flyte-service-accounts=flyte:prop.*,b"),
        ("flyte.serviceAccounts", json!("System:ServiceAccount:a:b"), "--flyte-service-accounts=a:b"),
        ("ledger.pageRecords", json!(" 016"), "--ledger-page-records=16"),
        ("ledger.pageRecords", json!(128.0), "--ledger-page-records=128"),
        ("webhook.port", json!("9443 "), "--webhook-addr=0.0.0.0:9443"),
        ("metrics.port", json!(65_535), "--metrics-addr=0.0.0.0:65535"),
        ("certificate.secretName", json!(" Own.Cert\r"), "--cert-secret=own.cert"),
        ("certificate.secretName", json!("  "), ""),
        ("fullnameOverride", json!(" Ledger "), "--name=ledger"),
    ] {
        add(key, typed, flag);
    }
    cases
}

#[test]
fn the_server_reads_each_spelling_as_it_was_meant() {
    in_parallel(rounds(spellings()).into_iter().enumerate(), |(number, round)| {
        let values = round.iter().map(|(key, (typed, _))| (key.clone(), typed.clone())).collect();
        let manifest = template(number, CHART.as_ref(), &values).success();
        let meant = Settings::parse(round.values().map(|(_, flag)| flag).filter(|flag| !flag.is_empty())).unwrap();
        assert_eq!(format!("{:?}", settings(&manifest)), format!("{meant:?}"), "{values:?}");
        let webhooks = if values.contains_key("mode") { 0 } else { 1 + usize::from(meant.engines.guard) };
        assert_eq!(items(&object(&manifest, "MutatingWebhookConfiguration")["webhooks"]).len(), webhooks);
    });
}

#[test]
fn a_wrong_value_is_refused_by_name_with_an_example_that_works() {
    let mut cases = Vec::new();
    let mut add = |key: &str, wrong: Value| cases.extend(items(&wrong).iter().map(|it| (key.to_owned(), it.clone())));
    let defaults = yaml(format!("{CHART}/values.yaml"));
    for key in all_keys() {
        add(&key, json!([1e30, -1.5, "{it's: \"odd\"}\n- x", [["nested"]]]));
        let default = defaults.pointer(&pointer(&key)).unwrap();
        if !default.is_object() {
            add(&key, json!([{"a": 1}]));
        }
        if !["trackNamespaces", "metrics.serviceMonitor.interval"].contains(&key.as_str()) && default != "" {
            add(&key, json!([""]));
        }
    }
    let durations = json!([
        "3M",
        "1y 6M",
        "0.5M",
        "99999d",
        "100y1s",
        "0d",
        "0h0m",
        7,
        "7",
        "-7d",
        "7dd",
        "1 0d",
        "1.d",
        "1e3s",
        "d",
        "7d,",
        "0.1ms",
        "1ns",
        "٧d",
        "18446744073709551616s",
        format!("{}d", "9".repeat(400)),
        true,
        "P7D",
        "forever"
    ]);
    for (typed, key) in items(&durations).iter().zip(DURATIONS.iter().rev().cycle().skip(3)) {
        add(key, json!([typed]));
    }
    add("certificate.validity", json!(["9s"]));
    add("ledger.maxSize", json!([64, "0Mi", "0.0001Ki", "1001Ti", "1.2.3Mi", "lots"]));
    add("ledger.pageRecords", json!([15, 129, 64.5]));
    add("webhook.port", json!([443, 65_536]));
    add("webhook.url", json!(["http://127.0.0.1", "https://:443"]));
    add("trackNamespaces", json!([["*"], ["a b"], [false], ["a".repeat(64)]]));
    add("flyte.serviceAccounts", json!([[], ["a'b"], ["a:b:c"]]));
    add("certificate.secretName", json!(["my_cert"]));
    add("fullnameOverride", json!(["1st", "a.b"]));
    add("image.repository", json!([null, "example.com/podledger:1"]));
    add("image.tag", json!([1.1]));
    add("imagePullSecrets", json!([["login"]]));
    add("mode", json!([false]));

    let examples = in_parallel(rounds(cases).into_iter().enumerate(), |(number, round)| {
        let complaint = template(number, CHART.as_ref(), &round).failure();
        let example = |(key, typed): (&String, &Value)| {
            let line = complaint.lines().find(|line| line.starts_with(&format!("{key} cannot be ")));
            let line = line.unwrap_or_else(|| panic!("{key}: {typed} was not refused:\n{complaint}"));
            assert!(!line.contains(['^', '$', '|']) && !line.contains("0-9"), "{line}");
            assert_eq!(line.contains("minutes or months"), text(typed).ends_with('M'), "{line}");
            (key.clone(), serde_json::from_str(line.rsplit_once("Example: ").unwrap().1).unwrap())
        };
        round.iter().map(example).collect::<Values>()
    });
    settings(&template(0, CHART.as_ref(), &examples[0]).success());
}

#[test]
fn a_blank_value_takes_its_default() {
    let defaults = yaml(format!("{CHART}/values.yaml"));
    let rules = yaml(format!("{CHART}/files/value-rules.yaml"));
    let has_default = |key: &String| key != "image.repository" && !defaults.pointer(&pointer(key)).unwrap().is_object();
    let mut blanks = Values::new();
    for key in all_keys().into_iter().filter(has_default) {
        assert_eq!(Some(&rules[&key]["default"]), defaults.pointer(&pointer(&key)), "{key}");
        blanks.insert(key, Value::Null);
    }
    let groups =
        defaults.as_object().unwrap().keys().filter(|key| *key != "image").map(|key| (key.clone(), Value::Null));
    let groups = groups.collect();
    in_parallel(0..2, |round| {
        let manifest = |values| template(round, CHART.as_ref(), values).success();
        let none = Values::new();
        let plain = manifest(&none);
        assert_eq!(manifest(&blanks), plain);
        assert_eq!(format!("{:?}", settings(&manifest(&groups))), format!("{:?}", settings(&plain)));
    });
}

#[test]
fn the_first_releases_values_can_be_reused() {
    let (sandbox, old) = (Sandbox::default(), yaml("tests/fixtures/values-0.1.0.yaml"));
    output(sandbox.command("cp").args(["-r", CHART]).arg(&sandbox.directory)).success();
    let features = json!({"metrics": {"rules": {"enabled": true}, "serviceMonitor": {"enabled": true}}});
    sandbox.write("podledger/values.yaml", merged(old, &features).to_string());
    let meant = Settings::parse(["--flyte-plain-tasks=false", "--flyte-hold-cap=10m"]).unwrap();
    in_parallel(0..2, |round| {
        let manifest = template(round, &sandbox.directory.join("podledger"), &Values::new()).success();
        assert_eq!(format!("{:?}", settings(&manifest)), format!("{meant:?}"));
    });
}
