//! The certificate's life. Every call in these tests must reach the webhook.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use testbed::{
    Bed,
    balancer::Balancer,
    output, pod,
    proxy::{Fate, Proxy},
    text, tools, values, wait_until,
};

use crate::{bare, installed};

const SECRET: &str = "/api/v1/namespaces/podledger/secrets/podledger-tls";
const WEBHOOKS: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/podledger";

fn is_admitted(bed: &Bed) -> bool {
    pod::is_protected(&bed.api.post("/api/v1/namespaces/team/pods?dryRun=All", &pod::opted_in("probe", "run")).ok())
}

fn bundle(bed: &Bed) -> Value {
    bed.api.get(WEBHOOKS).ok()["webhooks"][0]["clientConfig"]["caBundle"].clone()
}

#[test]
fn two_replicas_that_start_at_once_rotate_the_ca_without_a_failed_call() {
    let bed = installed(&json!({"certificate": {"validity": "24s"}}));
    let replicas = [(); 2].map(|()| bed.launch(&bed.api.url, bed.sandbox.address()));
    replicas.iter().for_each(testbed::Server::await_ready);
    Balancer::start(bed.webhook).route_to(&replicas.each_ref().map(|replica| replica.webhook));
    bed.await_admission();

    // A change of bundle makes the API server connect again, so each certificate is really checked.
    let mut authorities = HashSet::new();
    let first_expiry = replicas[0].count("podledger_certificate_expiry");
    wait_until("the first certificate has expired", || {
        assert!(is_admitted(&bed));
        authorities.insert(bed.api.get(SECRET).ok()["data"]["ca.crt"].to_string());
        jiff::Timestamp::now().as_second() > first_expiry + 1
    });
    assert!(authorities.len() > 1);
    let key = bed.api.get(SECRET).ok()["data"]["tls.key"].clone();
    for replica in &replicas {
        assert!(replica.count("podledger_certificate_expiry") > first_expiry && replica.logged_errors().is_empty());
        assert!(!replica.process.log().contains("PRIVATE KEY") && !replica.process.log().contains(text(&key)));
    }
}

#[test]
fn a_replica_that_cannot_read_the_secret_leaves_the_other_replicas_new_ca_in_the_bundle() {
    /// A replica that has served one certificate for 30 s clears other CAs out of the bundle.
    const PAST_THE_OVERLAP: Duration = Duration::from_secs(33);
    let bed = installed(&values());
    let proxy = Proxy::start(&bed);
    let (_blind, serving_since) = (bed.serve_behind(&proxy), Instant::now());
    proxy.inflict(Fate::Refuse(500), |_, path| path.contains("/secrets"));

    bed.api.merge(SECRET, &json!({"data": null})).ok();
    let rotated = bed.launch(&bed.api.url, bed.sandbox.address());
    rotated.await_ready();
    let pem = |encoded: &Value| {
        String::from_utf8(BASE64_STANDARD.decode(text(encoded)).unwrap()).unwrap().replace(['\r', '\n'], "")
    };
    let authority = pem(&bed.api.get(SECRET).ok()["data"]["ca.crt"]);
    assert!(authority.contains("CERTIFICATE"));
    wait_until("the overlap has passed", || {
        assert!(pem(&bundle(&bed)).contains(&authority), "a CA that is in use left the bundle");
        serving_since.elapsed() > PAST_THE_OVERLAP
    });
}

#[test]
fn helm_3_and_4_leave_the_secret_and_bundle_alone_and_wiped_ones_are_repaired() {
    for helm in [tools::HELM_3.program("helm"), tools::program("helm")] {
        let bed = Bed { helm, ..bare() };
        bed.install(&values());
        let _server = bed.serve();
        let before = (bed.api.get(SECRET).ok()["data"].clone(), bundle(&bed));
        bed.install(&json!({"flyte": {"plainTasks": true}}));
        assert_eq!((bed.api.get(SECRET).ok()["data"].clone(), bundle(&bed)), before);

        bed.api.json_patch(WEBHOOKS, &json!([{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}])).ok();
        wait_until("the bundle is back", || bundle(&bed) == before.1 && is_admitted(&bed));
        for wipe in [&(|| bed.api.merge(SECRET, &json!({"data": null}))) as &dyn Fn() -> _, &|| bed.api.delete(SECRET)]
        {
            wipe().ok();
            wait_until("the Secret is back and trusted", || {
                assert!(is_admitted(&bed));
                bed.podledger("doctor --only certificate").code == Some(0)
            });
        }
        bed.install(&values());
    }
}

#[test]
fn the_recipe_for_your_own_ca_gives_a_certificate_that_is_served_and_renewed() {
    let bed = installed(&json!({"certificate": {"secretName": "podledger-cert"}}));
    let server = bed.launch(&bed.api.url, bed.webhook);
    server.await_metric("podledger_errors_total{operation=\"certificate\"}", 1);
    assert!(!server.answers("/readyz"));

    let path = format!("{}:{}", tools::program("kubectl").parent().unwrap().display(), std::env::var("PATH").unwrap());
    let script = format!(
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=company -days 400 -keyout ca.key -out ca.crt && {} ca.crt ca.key podledger IP:{}",
        testbed::repository().join("certs/own-ca.sh").display(),
        bed.webhook.ip()
    );
    for round in 1..=2 {
        output(bed.command("sh".as_ref()).args(["-c", &script]).env("PATH", &path).current_dir(&bed.sandbox.directory))
            .success();
        wait_until("the new certificate is served", || {
            server.process.log().matches("serving a certificate").count() == round
        });
        bed.await_admission();
    }
    assert_eq!(bed.api.get(SECRET).status, 404);
}
