//! Plain JSON calls to the testbed's API server.

use std::{
    io::{BufRead, BufReader},
    time::Duration,
};

use serde_json::{Value, json};
use ureq::{
    Agent, Body, http,
    tls::{RootCerts, TlsConfig},
};

use crate::{PATIENCE, items, text, wait_for};

const JSON: &str = "application/json";
const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but it is what podledger links")]
pub fn tls(is_verified: bool) -> TlsConfig {
    let config =
        TlsConfig::builder().unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
    config.root_certs(RootCerts::PlatformVerifier).disable_verification(!is_verified).build()
}

/// For servers that the testbed started on loopback, whose certificates need no checking.
pub fn agent() -> Agent {
    let config = Agent::config_builder().tls_config(tls(false)).proxy(None);
    let config = config.http_status_as_error(false).max_idle_connections(64).max_idle_connections_per_host(64);
    config.timeout_connect(Some(Duration::from_secs(5))).build().new_agent()
}

#[derive(Debug)]
pub struct Reply {
    /// 0 if there was no answer.
    pub status: u16,
    pub body: Value,
}

impl Reply {
    pub fn is_ok(&self) -> bool {
        (200..300).contains(&self.status)
    }

    #[track_caller]
    pub fn ok(self) -> Value {
        assert!(self.is_ok(), "{} {}", self.status, self.body);
        self.body
    }

    pub fn message(&self) -> &str {
        text(&self.body["message"])
    }
}

#[derive(Clone)]
pub struct Client {
    pub url: String,
    agent: Agent,
    pub(crate) token: String,
    user: Option<String>,
    is_brief: bool,
}

impl Client {
    pub fn new(url: String, token: String) -> Self {
        Self { url, token, agent: agent(), user: None, is_brief: false }
    }

    /// Under another name, with every permission.
    #[must_use]
    pub fn as_user(&self, user: &str) -> Self {
        Self { user: Some(user.into()), ..self.clone() }
    }

    /// Asks for metadata only, which costs the API server far less.
    #[must_use]
    pub fn brief(&self) -> Self {
        Self { is_brief: true, ..self.clone() }
    }

    fn open(
        &self,
        method: &str,
        path: &str,
        accept: &str,
        content: Option<(&str, &Value)>,
    ) -> Result<http::Response<Body>, ureq::Error> {
        let mut request = http::Request::builder().method(method).uri(format!("{}{path}", self.url));
        request = request.header("accept", accept);
        if !self.token.is_empty() {
            request = request.header("authorization", format!("Bearer {}", self.token));
        }
        if let Some(user) = &self.user {
            request = request.header("impersonate-user", user).header("impersonate-group", "system:masters");
        }
        match content {
            Some((kind, body)) => self.agent.run(request.header("content-type", kind).body(body.to_string())?),
            None => self.agent.run(request.body(())?),
        }
    }

    fn send(&self, method: &str, path: &str, accept: &str, content: Option<(&str, &Value)>) -> Reply {
        let exchange = self.open(method, path, if self.is_brief { accept } else { JSON }, content).and_then(|reply| {
            let status = reply.status().as_u16();
            let body = reply.into_body().into_with_config().read_to_vec()?;
            Ok(Reply {
                status,
                body: serde_json::from_slice(&body).unwrap_or_else(|_| String::from_utf8_lossy(&body).into()),
            })
        });
        exchange
            .unwrap_or_else(|error| Reply { status: 0, body: json!({"message": format!("{method} {path}: {error}")}) })
    }

    pub fn get(&self, path: &str) -> Reply {
        self.send("GET", path, METADATA, None)
    }

    pub fn get_list(&self, path: &str) -> Reply {
        self.send("GET", path, METADATA_LIST, None)
    }

    #[track_caller]
    pub fn list(&self, path: &str) -> Vec<Value> {
        items(&self.get_list(path).ok()["items"]).to_vec()
    }

    /// How many objects a collection has, without fetching them.
    #[track_caller]
    pub fn count(&self, path: &str) -> u64 {
        let list = self.brief().get_list(&format!("{path}?limit=1")).ok();
        items(&list["items"]).len() as u64 + list["metadata"]["remainingItemCount"].as_u64().unwrap_or_default()
    }

    pub fn post(&self, path: &str, object: &Value) -> Reply {
        self.send("POST", path, METADATA, Some((JSON, object)))
    }

    pub fn put(&self, path: &str, object: &Value) -> Reply {
        self.send("PUT", path, METADATA, Some((JSON, object)))
    }

    pub fn merge(&self, path: &str, changes: &Value) -> Reply {
        self.send("PATCH", path, METADATA, Some(("application/merge-patch+json", changes)))
    }

    pub fn strategic(&self, path: &str, changes: &Value) -> Reply {
        self.send("PATCH", path, METADATA, Some(("application/strategic-merge-patch+json", changes)))
    }

    pub fn json_patch(&self, path: &str, changes: &Value) -> Reply {
        self.send("PATCH", path, METADATA, Some(("application/json-patch+json", changes)))
    }

    pub fn delete(&self, path: &str) -> Reply {
        self.send("DELETE", path, METADATA, None)
    }

    /// Events after `version`, until the server ends the watch. `path` ends in `?` or `&`.
    pub fn watch(&self, path: &str, version: &str) -> impl Iterator<Item = Value> + use<> {
        let reply = self.open(
            "GET",
            &format!("{path}watch=1&resourceVersion={version}"),
            if self.is_brief { METADATA } else { JSON },
            None,
        );
        let lines = reply.into_iter().flat_map(|reply| BufReader::new(reply.into_body().into_reader()).lines());
        lines.map_while(|line| serde_json::from_str(&line.ok()?).ok())
    }

    /// Creates the namespace, and returns the path of its pods.
    pub fn namespace(&self, name: &str) -> String {
        let reply = self.post("/api/v1/namespaces", &json!({"metadata": {"name": name}}));
        assert!(reply.is_ok() || reply.status == 409, "{reply:?}");
        format!("/api/v1/namespaces/{name}/pods")
    }

    /// The records as stored, read without podledger's help. With no namespace, all of them.
    #[track_caller]
    pub fn records(&self, namespace: &str) -> Vec<Value> {
        let scope = if namespace.is_empty() { String::new() } else { format!("/namespaces/{namespace}") };
        self.list(&format!("/apis/podledger.io/v1alpha1{scope}/podledgers")).iter().flat_map(records_of).collect()
    }

    /// Waits for at least so many records.
    #[track_caller]
    pub fn await_records(&self, namespace: &str, count: usize) -> Vec<Value> {
        wait_for(&format!("{namespace} has {count} records"), PATIENCE, || {
            Some(self.records(namespace)).filter(|all| all.len() >= count)
        })
    }

    #[track_caller]
    pub fn await_no_pods(&self, namespace: &str) {
        crate::wait_until(&format!("{namespace} has no pods"), || {
            self.count(&format!("/api/v1/namespaces/{namespace}/pods")) == 0
        });
    }
}

pub fn records_of(page: &Value) -> Vec<Value> {
    let shared = crate::merged(page["status"]["shared"].clone(), &json!({"namespace": page["metadata"]["namespace"]}));
    items(&page["status"]["records"]).iter().map(|own| crate::merged(shared.clone(), own)).collect()
}
