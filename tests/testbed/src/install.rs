//! A cluster with the chart installed.

use std::{
    net::SocketAddr,
    ops::{Deref, DerefMut},
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};

use crate::{Cluster, Output, Server, items, merged, output, pod, proxy::Proxy, text, tools, wait_until};

pub const NAMESPACE: &str = "podledger";

pub struct Bed {
    pub cluster: Cluster,
    pub binary: PathBuf,
    pub chart: PathBuf,
    pub helm: PathBuf,
    /// Where the chart points the webhooks.
    pub webhook: SocketAddr,
}

impl Deref for Bed {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl DerefMut for Bed {
    fn deref_mut(&mut self) -> &mut Cluster {
        &mut self.cluster
    }
}

/// The chart's defaults.
pub fn values() -> Value {
    json!({})
}

impl Bed {
    /// Nothing is installed yet.
    pub fn new(cluster: Cluster, binary: impl AsRef<Path>) -> Self {
        let (chart, webhook) = (crate::repository().join("charts/podledger"), cluster.sandbox.address());
        Self { cluster, binary: binary.as_ref().into(), chart, helm: tools::program("helm"), webhook }
    }

    /// `helm upgrade --install`, with these values in place of any earlier ones.
    pub fn install(&self, values: &Value) {
        let values = merged(json!({"webhook": {"url": format!("https://{}", self.webhook)}}), values);
        let mut helm = self.command(&self.helm);
        helm.args(["upgrade", "--install", "podledger", "--create-namespace", "--namespace", NAMESPACE])
            .arg(&self.chart);
        output(helm.arg("--values").arg(self.sandbox.write("values.json", values.to_string()))).success();
        wait_until("ledgers are served", || self.api.get("/apis/podledger.io/v1alpha1/podledgers?limit=1").is_ok());
        self.renew_token();
    }

    /// Gives running servers a new token for the chart's account, as a kubelet would.
    pub fn renew_token(&self) -> PathBuf {
        self.sandbox.write("podledger.token", self.token(NAMESPACE, "podledger"))
    }

    /// The Deployment's own command line, moved to these addresses and calling the API server at `url`.
    pub fn server_command(&self, url: &str, webhook: SocketAddr, metrics: SocketAddr) -> Command {
        let deployment = self.api.get(&format!("/apis/apps/v1/namespaces/{NAMESPACE}/deployments/podledger")).ok();
        let arguments = items(&deployment["spec"]["template"]["spec"]["containers"][0]["args"]).iter().map(text);
        let user = json!({"tokenFile": self.sandbox.directory.join("podledger.token")});
        let mut command = self.sandbox.command(&self.binary);
        command.env("KUBECONFIG", self.write_kubeconfig(&format!("server-{}", metrics.port()), url, &user));
        command.args(arguments.filter(|argument| !argument.contains("-addr=")));
        command.args([format!("--webhook-addr={webhook}"), format!("--metrics-addr={metrics}")]);
        command
    }

    /// Starts a server and does not wait for it.
    pub fn launch(&self, url: &str, webhook: SocketAddr) -> Server {
        let metrics = self.sandbox.address();
        Server::spawn(&self.sandbox, self.server_command(url, webhook, metrics), webhook, metrics)
    }

    /// Starts the server that the webhooks point at, and waits until it works.
    pub fn serve(&self) -> Server {
        self.serve_through(&self.api.url)
    }

    /// The same, with all of its calls going through the proxy.
    pub fn serve_behind(&self, proxy: &Proxy) -> Server {
        self.serve_through(&proxy.url)
    }

    fn serve_through(&self, url: &str) -> Server {
        let server = self.launch(url, self.webhook);
        server.await_ready();
        server.await_leader();
        self.await_admission();
        server
    }

    /// Starts a second janitor, as the administrator. It has a Lease of its own, so it never gives way.
    pub fn serve_rival(&self, url: &str) -> Server {
        let (webhook, metrics) = (self.sandbox.address(), self.sandbox.address());
        let command =
            self.client(url, &format!("serve --name=rival --webhook-addr={webhook} --metrics-addr={metrics}"));
        let rival = Server::spawn(&self.sandbox, command, webhook, metrics);
        rival.await_leader();
        rival
    }

    /// The API server takes a moment to notice a new bundle.
    pub fn await_admission(&self) {
        let configuration =
            self.api.get("/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/podledger").ok();
        let Some(webhook) = items(&configuration["webhooks"]).first() else { return };
        let namespace = webhook["namespaceSelector"]["matchExpressions"][1]["values"][0].as_str().unwrap_or("default");
        let pods = self.api.namespace(namespace);
        wait_until("the webhook is called", || {
            pod::is_protected(&self.api.post(&format!("{pods}?dryRun=All"), &pod::opted_in("probe", "probe")).ok())
        });
    }

    /// The binary as the administrator, calling the API server at `url`. The arguments are split at spaces.
    pub fn client(&self, url: &str, arguments: &str) -> Command {
        let name = format!("admin-{}", url.rsplit(':').next().unwrap());
        let mut command = self.sandbox.command(&self.binary);
        command.env("KUBECONFIG", self.write_kubeconfig(&name, url, &json!({"token": self.api.token})));
        command.args(arguments.split(' '));
        command
    }

    /// Runs the client as the administrator. The arguments are split at spaces.
    pub fn podledger(&self, arguments: &str) -> Output {
        output(self.command(&self.binary).args(arguments.split(' ')))
    }
}
