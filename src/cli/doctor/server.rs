//! The checks of podledger's own objects.

use anyhow::Result;
use bytesize::ByteSize;
use jiff::SignedDuration;
use k8s_openapi::{
    api::{admissionregistration::v1::MutatingWebhookConfiguration as Configuration, core::v1::Secret},
    apimachinery::pkg::apis::meta::v1::APIResourceList,
};
use serde_json::{Value, json};

use super::{
    finding::{Finding, fine, problem},
    helm::{self, Upgrade},
    scope,
};
use crate::{
    cli::{
        installation::Installation,
        output::{count, span},
        session::Session,
    },
    cluster::{Api, ApiError, Call, WEBHOOK_CONFIGURATIONS, api::METADATA_LIST, collection, found, lease, served},
    engine,
    ledger::{
        self, crd,
        prune::{self, Limit, Limits, Pruning},
        store,
    },
    names::{FINALIZER, label},
    pod::wire,
    settings::{Mode, Settings},
    tls::{
        self,
        certificate::{self, Pair},
    },
};

fn look_at_server(Settings { namespace, .. }: &Settings) -> String {
    let pods = format!("-n {namespace} -l app.kubernetes.io/name=podledger");
    format!(
        "Check that podledger's pods are running, and read their logs:\n`kubectl get pods {pods}`\n`kubectl logs {pods} --prefix --tail=50`"
    )
}

async fn configuration(api: &Api, settings: &Settings) -> Result<Option<Configuration>, ApiError> {
    found(api.json(Call::get(format!("{WEBHOOK_CONFIGURATIONS}/{}", settings.name))).await)
}

pub async fn crd(api: &Api, upgrade: Option<&Upgrade>) -> Result<Finding> {
    Ok(match served(api.bytes(Call::get(format!("{}?limit=1", ledger::path(None))).accept(METADATA_LIST)).await)? {
        Some(_) => fine("The PodLedger CRD is installed."),
        None => problem(
            "The PodLedger CRD is missing, so nothing can be recorded.",
            upgrade.map_or(helm::INSTALL.into(), Upgrade::restore),
        ),
    })
}

/// Anyone may ask the API server which kinds it serves.
pub async fn engines(api: &Api, settings: &Settings) -> Result<Finding> {
    let mut findings = Vec::new();
    for engine in engine::ALL {
        let profile = engine.profile();
        let Some((kind, scope)) = profile.owner.zip(engine.scope(&settings.engines)) else { continue };
        let group =
            served(api.json::<APIResourceList>(Call::get(format!("/apis/{}/{}", kind.group, kind.version))).await)?;
        if group.is_some_and(|group| group.resources.iter().any(|it| it.name == kind.plural)) {
            findings.push(format!("Found {}, and podledger tracks {scope}.", profile.name));
        }
    }
    let rest = if findings.is_empty() {
        "Found no workflow engine, so pods are tracked only"
    } else {
        "Other pods are tracked"
    };
    findings.push(format!("{rest} if they have the label {}=true.", label::TRACK));
    Ok(fine(findings.join(" ")))
}

pub async fn webhook(
    session: &Session,
    Installation { settings, image }: &Installation,
    upgrade: &Upgrade,
) -> Result<Finding> {
    let api = &session.api;
    if configuration(api, settings).await?.is_none() {
        return Ok(problem(
            "The MutatingWebhookConfiguration is missing, so new pods do not get the finalizer.",
            upgrade.restore(),
        ));
    }
    if settings.mode == Mode::Observe {
        return Ok(fine("The webhook is not in use, because observe mode protects no pod."));
    }
    let Some(namespace) = scope::namespace_to_probe(session, settings).await else {
        let what = session
            .named_namespace()
            .map_or_else(|| "no tracked namespace exists".into(), |it| format!("{it} is not tracked"));
        return Ok(problem(
            format!("The webhook was not tested, because {what}."),
            "Choose a tracked namespace with -n, or correct trackNamespaces as the scope check says.",
        ));
    };
    // This passes the restricted Pod Security level, and quotas that want every resource named.
    let size = json!({"cpu": "100m", "memory": "64Mi"});
    let security = json!({"runAsNonRoot": true, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"}});
    let container =
        json!({"name": "probe", "image": image, "securityContext": security, "resources": {"limits": size}});
    let pod = json!({"metadata": {"generateName": "podledger-doctor-", "labels": {label::TRACK: "true"}}, "spec": {"containers": [container]}});
    let call = Call::create(&collection("/api/v1", Some(namespace), "pods"), &pod).dry_run();
    Ok(match api.protobuf::<wire::Object>(call).await {
        Ok(pod) if pod.metadata.has_finalizer(FINALIZER) => {
            fine(format!("A dry-run pod in {namespace} got the finalizer."))
        }
        Ok(_) => problem(
            format!("A dry-run pod in {namespace} did not get the finalizer: the API server cannot reach the webhook."),
            format!(
                "{}\nIf they are running, let the control plane reach their port {} through any firewall or NetworkPolicy.",
                look_at_server(settings),
                settings.webhook_addr.port()
            ),
        ),
        Err(error) => problem(
            format!("A dry-run pod in {namespace} was refused: {error}"),
            "Test the webhook in another namespace, with -n.",
        ),
    })
}

pub async fn certificate(api: &Api, settings: &Settings) -> Result<Finding> {
    let secret_name = settings.secret_name();
    let fix = match settings.cert_secret {
        Some(_) => format!("Renew the Secret {secret_name}, with tls.crt, tls.key and ca.crt."),
        None => format!("podledger repairs this within seconds while it runs. {}", look_at_server(settings)),
    };
    let secret = found(
        api.json::<Secret>(Call::get(format!("/api/v1/namespaces/{}/secrets/{secret_name}", settings.namespace))).await,
    )?;
    let configuration = configuration(api, settings).await?.unwrap_or_default();
    let pair = Pair::parse(&secret.and_then(|secret| secret.data).unwrap_or_default());
    let pair = match pair.and_then(|pair| pair.verify(&tls::hosts(&configuration), api.now()).map(|()| pair)) {
        Ok(pair) => pair,
        Err(error) => return Ok(problem(format!("The Secret {secret_name} cannot be used: {error:#}."), fix)),
    };
    let is_trusted = |bundle: &Vec<_>| pair.authorities.iter().all(|authority| bundle.contains(authority));
    let left = pair.expiry().unwrap_or_default().duration_since(api.now());
    Ok(if !certificate::bundles(&configuration).iter().all(is_trusted) {
        problem("The API server does not trust the webhook's certificate: its CA is not in the caBundle.", fix)
    } else if left < SignedDuration::from_hours(7 * 24).min(settings.cert_validity / 4) {
        problem(format!("The webhook's certificate expires in {}.", span(left)), fix)
    } else {
        fine(format!("The API server trusts the webhook's certificate, which is valid for {}.", span(left)))
    })
}

pub async fn leader(api: &Api, settings: &Settings) -> Result<Finding> {
    let lease = found(api.json(Call::get(lease::path(&settings.namespace, &settings.name))).await)?;
    Ok(match lease.as_ref().and_then(|lease| lease::holder(lease, api.now())) {
        Some(holder) => fine(format!("{holder} is the leader, which records and releases pods.")),
        None => {
            problem("No replica holds the leader's Lease, so no pod is recorded or released.", look_at_server(settings))
        }
    })
}

pub async fn rbac(api: &Api, installation: &Installation, upgrade: &Upgrade) -> Result<Finding> {
    let settings = &installation.settings;
    let (home, name, secret) = (settings.namespace.as_str(), settings.name.as_str(), settings.secret_name());
    let needs: [(&str, &str, &str, &str, &[&str]); 8] = [
        ("", "pods", "", "", &["get", "list", "watch", "patch"]),
        ("", "nodes", "", "", &["get", "list", "watch"]),
        ("", "namespaces", "", "", &["list", "watch"]),
        ("", "events", "", "", &["create", "list", "watch"]),
        (crd::GROUP, "podledgers", "", "", &["get", "list", "create", "update", "delete"]),
        ("admissionregistration.k8s.io", "mutatingwebhookconfigurations", "", name, &["get", "patch"]),
        ("coordination.k8s.io", "leases", home, name, &["get", "update"]),
        ("", "secrets", home, &secret, if settings.cert_secret.is_some() { &["get"] } else { &["get", "update"] }),
    ];
    let owners = engine::owner_kinds().map(|kind| (kind.group, kind.plural, "", "", &["get", "list", "watch"][..]));
    let mut missing = Vec::new();
    for (group, resource, namespace, name, verbs) in needs.into_iter().chain(owners) {
        for verb in verbs {
            let attributes =
                json!({"group": group, "resource": resource, "namespace": namespace, "name": name, "verb": verb});
            let review = json!({"spec": {"user": installation.username(), "resourceAttributes": attributes}});
            let answer: Value =
                api.json(Call::create("/apis/authorization.k8s.io/v1/subjectaccessreviews", &review)).await?;
            missing.extend((answer["status"]["allowed"] != true).then(|| format!("{verb} {resource}")));
        }
    }
    Ok(if missing.is_empty() {
        fine("podledger's account has every permission that it needs.")
    } else {
        problem(format!("podledger's account may not {}.", missing.join(", ")), upgrade.restore())
    })
}

pub async fn ledger_size(api: &Api, settings: &Settings, upgrade: &Upgrade) -> Result<Finding> {
    let (runs, now) = (served(store::heads(api, None, "").await)?.unwrap_or_default(), api.now());
    let (bytes, cap) = (runs.values().map(|pages| prune::bytes(pages)).sum(), settings.ledger_max_size);
    let size = format!("The ledgers of {} take {} of the {cap} allowed.", count(runs.len(), "run"), ByteSize(bytes));
    // The pruner keeps the total just under the cap, so the question is what would go next.
    let limits =
        Limits { retention: settings.ledger_retention, max_bytes: cap.0 / 10 * 9, youngest: SignedDuration::MIN };
    let is_young = |it: &Pruning| it.limit == Limit::Size && now.duration_since(it.last_written()).as_hours() < 24;
    Ok(if prune::plan(runs, &<_>::default(), limits, now).values().any(is_young) {
        let doubled = upgrade.set(&format!("ledger.maxSize={}Mi", cap.0.max(bytes).div_ceil(bytesize::MIB) * 2));
        problem(
            format!("{size} The next runs to be deleted for room are less than a day old."),
            format!("Set ledger.messages=false to make new records smaller, or allow more room in etcd:\n{doubled}"),
        )
    } else {
        fine(size)
    })
}
