//! The chart as Helm 3 and 4 render it.

use std::{fs, path::Path};

use podledger::settings::Settings;
use serde_json::Value;
use testbed::{Output, Sandbox, items, output, text, tools};

const EVERYTHING: &str = "networkPolicy.enabled=true,metrics.serviceMonitor.enabled=true,metrics.rules.enabled=true,metrics.dashboard.enabled=true";

fn template(helm: &Path, values: &str) -> Output {
    output(Sandbox::default().command(helm).args([
        "template",
        "podledger",
        "charts/podledger",
        "-n",
        "podledger",
        "--set",
        values,
    ]))
}

fn rendered(values: &str, kind: &str) -> Value {
    let objects: Vec<Value> =
        serde_saphyr::from_multiple(&template(&tools::program("helm"), values).success()).unwrap();
    objects.into_iter().find(|object| object["kind"] == kind).unwrap_or_default()
}

#[test]
fn the_definition_is_the_one_that_the_rust_types_give() {
    let path = "charts/podledger/files/crd.json";
    let generated = format!("{:#}\n", podledger::ledger::crd::definition());
    if std::env::var_os("UPDATE_CRD").is_some() {
        fs::write(path, &generated).unwrap();
    }
    assert!(
        fs::read_to_string(path).unwrap() == generated,
        "{path} is out of date: run UPDATE_CRD=1 cargo test --test logic"
    );
}

#[test]
fn it_renders_the_same_every_time_with_nothing_that_podledger_writes() {
    for helm in [tools::HELM_3.program("helm"), tools::program("helm")] {
        let first = template(&helm, EVERYTHING).success();
        assert_eq!(first, template(&helm, EVERYTHING).success());
        assert!(!first.contains("caBundle:") && !first.contains("tls.key:"));
    }
}

#[test]
fn its_defaults_are_the_servers_and_its_version_is_the_crates() {
    let container = &rendered("mode=protect", "Deployment")["spec"]["template"]["spec"]["containers"][0];
    let from_chart = Settings::parse(items(&container["args"]).iter().map(text).skip(1)).unwrap();
    assert_eq!(format!("{from_chart:?}"), format!("{:?}", Settings::parse([""; 0]).unwrap()));
    let annotations = &rendered("mode=protect", "ClusterRole")["metadata"]["annotations"];
    let for_the_client: Value = serde_json::from_str(text(&annotations["podledger.io/flags"])).unwrap();
    assert_eq!(
        (items(&for_the_client), &annotations["podledger.io/image"]),
        (&items(&container["args"])[1..], &container["image"])
    );
    assert_eq!(container["image"], concat!("podledger:", env!("CARGO_PKG_VERSION")));
}

#[test]
fn unknown_keys_and_ports_that_clash_are_refused_by_name() {
    for (values, cause) in [
        ("flyte.gaurd=false", "gaurd"),
        ("hostNetwork=true", "Example: webhook.port"),
        ("metrics.port=10250", "must differ"),
    ] {
        let complaint = template(&tools::program("helm"), values).failure();
        assert!(complaint.contains(cause), "{values}: {complaint}");
    }
}

#[test]
fn alerts_are_the_plain_files_and_link_to_their_runbooks_under_the_base_url() {
    let plain: Value =
        serde_saphyr::from_str(&fs::read_to_string("charts/podledger/files/alerts.yaml").unwrap()).unwrap();
    assert_eq!(rendered(EVERYTHING, "PrometheusRule")["spec"], plain);
    let runbooks = fs::read_to_string("docs/monitoring.md").unwrap();
    let linked = rendered(
        "metrics.rules.enabled=true,metrics.rules.runbookBaseUrl=https://git.example.com/main/",
        "PrometheusRule",
    );
    let rules = items(&linked["spec"]["groups"][0]["rules"]);
    assert_eq!(rules.len(), runbooks.matches("\n### Podledger").count());
    for rule in rules {
        let alert = text(&rule["alert"]);
        let link = format!("https://git.example.com/main/docs/monitoring.md#{}", alert.to_lowercase());
        assert_eq!([&rule["annotations"]["runbook"], &rule["annotations"]["runbook_url"]], [&link; 2]);
        assert!(runbooks.contains(&format!("### {alert}\n")), "{alert} has no runbook");
    }
}

#[test]
fn values_reach_their_objects() {
    let pod = "/spec/template/spec";
    for (values, kind, pointer, expected) in [
        (EVERYTHING, "ServiceMonitor", "/spec/endpoints/0/honorLabels", "true"),
        (EVERYTHING, "NetworkPolicy", "/spec/ingress/0/ports/0/port", "webhook"),
        ("image.tag=1234567", "Deployment", &format!("{pod}/containers/0/image"), "podledger:1234567"),
        ("nodeSelector.pool=system", "Job", &format!("{pod}/nodeSelector/pool"), "system"),
        ("priorityClassName=high", "Deployment", &format!("{pod}/priorityClassName"), "high"),
        (
            "hostNetwork=true,webhook.port=9443",
            "Deployment",
            &format!("{pod}/containers/0/ports/0/containerPort"),
            "9443",
        ),
        (
            "flyte.serviceAccounts={Flyte/Prop.*}",
            "MutatingWebhookConfiguration",
            "/webhooks/1/matchConditions/0/expression",
            "(flyte:prop[.][^:]*)$",
        ),
    ] {
        let value = rendered(values, kind).pointer(pointer).cloned().unwrap_or_default().to_string();
        assert!(value.contains(expected), "{values}: {kind} has {value}");
    }
    assert!(rendered("rbac.confine=false", "ValidatingAdmissionPolicy").is_null());
    assert_eq!(items(&rendered("flyte.guard=false", "MutatingWebhookConfiguration")["webhooks"]).len(), 1);
}
