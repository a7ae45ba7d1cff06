//! A real Prometheus, to try the dashboard's and the alerts' queries on what it scrapes.

use std::{collections::BTreeMap, fs};

use serde_json::{Value, json};
use testbed::{Client, Cluster, Process, items, text, tools, wait_until};

const RULES: &str = "charts/podledger/files/alerts.yaml";

pub struct Prometheus {
    _process: Process,
    api: Client,
}

/// Each query of the dashboard with its panel's title, and with Grafana's variables filled in.
fn panel_queries() -> Vec<(String, String)> {
    let dashboard: Value = serde_json::from_slice(&fs::read("charts/podledger/files/dashboard.json").unwrap()).unwrap();
    let filled =
        |query: &str| query.replace("$namespace", "team").replace("$__rate_interval", "5m").replace("$__range", "1h");
    let mut queries = Vec::new();
    for panel in items(&dashboard["panels"]) {
        queries.extend(
            items(&panel["targets"]).iter().map(|it| (text(&panel["title"]).into(), filled(text(&it["expr"])))),
        );
    }
    queries
}

impl Prometheus {
    pub fn start(cluster: &Cluster, targets: &[String]) -> Self {
        let job = json!({"job_name": "podledger", "honor_labels": true, "static_configs": [{"targets": targets, "labels": {"namespace": "podledger"}}]});
        let rules = testbed::repository().join(RULES);
        let config = json!({"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "rule_files": [rules], "scrape_configs": [job]});
        let (sandbox, address) = (&cluster.sandbox, cluster.sandbox.address());
        let mut command = sandbox.command(tools::program("prometheus"));
        command
            .arg("--config.file")
            .arg(sandbox.write("prometheus.yml", config.to_string()))
            .arg(format!("--web.listen-address={address}"));
        let process = sandbox.spawn("prometheus", command.current_dir(&sandbox.directory));
        let prometheus = Self { _process: process, api: Client::new(format!("http://{address}"), String::new()) };
        wait_until("every replica is scraped", || prometheus.value("sum(up)") == Some(targets.len().to_string()));
        prometheus
    }

    fn samples(&self, query: &str) -> Value {
        let encoded = query.bytes().fold(String::new(), |encoded, byte| encoded + &format!("%{byte:02x}"));
        self.api.get(&format!("/api/v1/query?query={encoded}")).body["data"]["result"].clone()
    }

    /// The first sample.
    pub fn value(&self, query: &str) -> Option<String> {
        self.samples(query)[0]["value"][1].as_str().map(Into::into)
    }

    /// What the panel with this title shows for each value of `label`.
    pub fn panel(&self, title: &str, label: &str) -> BTreeMap<String, f64> {
        let (_, query) = panel_queries().into_iter().find(|(own, _)| own == title).unwrap();
        let sample = |it: &Value| (text(&it["metric"][label]).into(), text(&it["value"][1]).parse().unwrap());
        items(&self.samples(&query)).iter().map(sample).collect()
    }

    pub fn assert_every_query_finds_data(&self) {
        let panels = panel_queries().into_iter().map(|(_, query)| query);
        let loaded = self.api.get("/api/v1/rules").ok();
        let rules = items(&loaded["data"]["groups"][0]["rules"]);
        let written = fs::read_to_string(RULES).unwrap().matches("- alert:").count();
        assert!(rules.len() == written && rules.iter().all(|rule| rule["health"] == "ok"), "{loaded}");
        // Without its threshold, a rule that is quiet must still have something to compare.
        let alerts = rules
            .iter()
            .map(|rule| text(&rule["query"]))
            .map(|query| query[..query.rfind(['<', '>']).unwrap()].to_owned());
        for query in panels.chain(alerts) {
            wait_until(&format!("{query} has a value"), || self.value(&query).is_some_and(|value| value != "NaN"));
        }
        assert_eq!(self.value("ALERTS{alertstate=\"firing\"}"), None);
    }
}
