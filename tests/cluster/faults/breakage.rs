//! The faults, and the two replicas and the proxy that they act on.

use std::{collections::HashSet, net::TcpListener, thread, time::Duration};

use serde_json::json;
use strum::VariantArray;
use testbed::{
    Bed, NAMESPACE, Server, Signal,
    balancer::Balancer,
    pod,
    proxy::{Fate, Proxy},
    tools, wait_for, wait_until,
};

use super::{
    DRAIN_PATIENCE,
    workload::{Round, Workload},
};

const BINDING: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/podledger";
const QUOTAS: &str = "/api/v1/namespaces/team/resourcequotas";
const OTHER_WEBHOOKS: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";

#[derive(Debug, Clone, Copy, PartialEq, Eq, VariantArray)]
pub enum Fault {
    Kills,
    FrozenLeader,
    TwoJanitors,
    ApiServerRestart,
    EtcdRestart,
    ExpiredWatches,
    Refusals,
    LostReplies,
    Silence,
    EtcdFull,
    LedgerQuota,
    NoRbac,
    RotatedToken,
    RefusingWebhook,
    StallingWebhook,
    WrongClock,
}

pub struct Rig {
    replicas: Vec<Server>,
    rival: Option<Server>,
    frozen: Option<usize>,
    on_the_wire: Vec<Fault>,
    /// Accepts connections and never answers.
    tarpit: TcpListener,
    random: fastrand::Rng,
    pub proxy: Proxy,
    pub bed: Bed,
}

impl Rig {
    pub fn start(bed: Bed, seed: u64) -> Self {
        let (proxy, tarpit) = (Proxy::start(&bed), TcpListener::bind(bed.sandbox.address()).unwrap());
        let replicas = [(); 2].map(|()| bed.launch(&proxy.url, bed.sandbox.address()));
        replicas.iter().for_each(Server::await_ready);
        Balancer::start(bed.webhook).route_to(&replicas.each_ref().map(|replica| replica.webhook));
        bed.await_admission();
        Self {
            replicas: replicas.into(),
            rival: None,
            frozen: None,
            on_the_wire: Vec::new(),
            tarpit,
            random: fastrand::Rng::with_seed(seed),
            proxy,
            bed,
        }
    }

    /// A pod that missed the webhook in the wake of a fault is protected only once it is adopted.
    pub fn await_seen(&self, round: &Round) {
        let api = self.bed.api.brief();
        wait_until("every new pod is protected", || {
            api.list("/api/v1/namespaces/team/pods?labelSelector=round,!podledger.io/outcome")
                .iter()
                .filter(|it| pod::is_protected(it))
                .count()
                >= round.lives.len()
        });
    }

    fn leader(&self) -> usize {
        let lease = self.bed.api.get("/apis/coordination.k8s.io/v1/namespaces/podledger/leases/podledger").body;
        self.replicas
            .iter()
            .position(|replica| lease.to_string().contains(&replica.webhook.to_string()))
            .unwrap_or_default()
    }

    fn restart(&mut self, replica: usize) {
        self.replicas[replica].restart(&self.bed.sandbox);
    }

    fn set_wire_rule(&mut self) {
        let (faults, mut random) = (self.on_the_wire.clone(), self.random.fork());
        self.proxy.set_rule(move |method, path| match random.choice(&faults) {
            Some(Fault::ExpiredWatches) if path.contains("watch=") && random.bool() => Fate::Refuse(410),
            Some(Fault::Refusals) if random.u8(..3) == 0 => Fate::Refuse(random.choice([429, 500, 503]).unwrap()),
            Some(Fault::LostReplies) if method != "GET" && random.u8(..3) == 0 => Fate::LoseReply,
            _ => Fate::Pass,
        });
    }

    fn add_webhook(&self, name: &str, address: std::net::SocketAddr, failure_policy: &str) {
        let webhook = json!({
            "name": "other.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": 30,
            "clientConfig": {"url": format!("https://{address}")}, "failurePolicy": failure_policy,
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["UPDATE"]}],
            "objectSelector": {"matchLabels": {"picked-on": "true"}},
            "matchConditions": [{"name": "us", "expression": "request.userInfo.username.endsWith(':podledger')"}],
        });
        self.bed.api.post(OTHER_WEBHOOKS, &json!({"metadata": {"name": name}, "webhooks": [webhook]})).ok();
    }

    pub fn begin(&mut self, fault: Fault) {
        let api = self.bed.api.clone();
        match fault {
            Fault::FrozenLeader => {
                self.frozen = Some(self.leader()).inspect(|leader| self.replicas[*leader].process.signal(Signal::STOP));
            }
            Fault::TwoJanitors => self.rival = Some(self.bed.serve_rival(&self.bed.api.url)),
            Fault::ExpiredWatches | Fault::Refusals | Fault::LostReplies => {
                self.on_the_wire.push(fault);
                self.set_wire_rule();
            }
            Fault::LedgerQuota => {
                let none = json!({"count/podledgers.podledger.io": "0"});
                api.post(QUOTAS, &json!({"metadata": {"name": "ledgers"}, "spec": {"hard": none}})).ok();
                api.merge(&format!("{QUOTAS}/ledgers/status"), &json!({"status": {"hard": none, "used": none}})).ok();
            }
            Fault::NoRbac => drop(api.merge(BINDING, &json!({"subjects": []})).ok()),
            // A token dies with its account.
            Fault::RotatedToken => drop(api.delete("/api/v1/namespaces/podledger/serviceaccounts/podledger").ok()),
            Fault::RefusingWebhook => self.add_webhook("refusing", self.bed.sandbox.address(), "Fail"),
            Fault::StallingWebhook => self.add_webhook("stalling", self.tarpit.local_addr().unwrap(), "Fail"),
            Fault::WrongClock => {
                for (replica, offset) in [(0, "+10m"), (1, "-10m")] {
                    self.replicas[replica]
                        .command
                        .env("LD_PRELOAD", tools::faketime())
                        .env("FAKETIME", offset)
                        .env("DONT_FAKE_MONOTONIC", "1");
                    self.restart(replica);
                }
            }
            Fault::Kills | Fault::ApiServerRestart | Fault::EtcdRestart | Fault::Silence | Fault::EtcdFull => {}
        }
    }

    /// Strikes while pods are ending. The pauses are how long faults last; nothing is waited for with them.
    pub fn torment(&mut self, faults: &[Fault], is_over: impl Fn() -> bool) {
        let mut strikes = 0;
        while strikes < 8 || !is_over() {
            thread::sleep(Duration::from_millis(self.random.u64(20..500)));
            for fault in faults {
                match (fault, strikes) {
                    (Fault::Kills, _) => (0..2)
                        .filter(|replica| self.frozen != Some(*replica))
                        .collect::<Vec<_>>()
                        .into_iter()
                        .for_each(|replica| self.restart(replica)),
                    (Fault::ExpiredWatches, _) => self.proxy.cut_watches(),
                    (Fault::ApiServerRestart, 1) => self.bed.restart_apiserver(&[]),
                    (Fault::EtcdRestart, 1) => self.bed.restart_etcd(),
                    (Fault::Silence, 0) => self.proxy.silence(),
                    (Fault::EtcdFull, 2 | 7) => self.bed.set_etcd_full(strikes == 2),
                    _ => {}
                }
            }
            strikes += 1;
        }
        let others_can_work = !faults.iter().any(|fault| matches!(fault, Fault::RotatedToken | Fault::WrongClock));
        if let Some(frozen) = self.frozen.filter(|_| others_can_work) {
            wait_until("the other replica has taken the Lease", || self.leader() != frozen);
        }
        if matches!(faults, [Fault::RefusingWebhook | Fault::StallingWebhook]) {
            let others = "/api/v1/namespaces/team/pods?labelSelector=picked-on%3Dfalse,!podledger.io/outcome";
            wait_until("the other pods have gone by", || self.bed.api.brief().list(others).is_empty());
        }
    }

    pub fn repair(&mut self, fault: Fault) {
        let api = self.bed.api.clone();
        match fault {
            Fault::FrozenLeader => {
                self.frozen.take().into_iter().for_each(|frozen| self.replicas[frozen].process.signal(Signal::CONT));
            }
            Fault::TwoJanitors => self.rival = None,
            Fault::ExpiredWatches | Fault::Refusals | Fault::LostReplies => {
                self.on_the_wire.retain(|other| *other != fault);
                self.set_wire_rule();
            }
            Fault::LedgerQuota => drop(api.delete(QUOTAS).ok()),
            Fault::NoRbac => drop(
                api.merge(
                    BINDING,
                    &json!({"subjects": [{"kind": "ServiceAccount", "name": "podledger", "namespace": NAMESPACE}]}),
                )
                .ok(),
            ),
            Fault::RotatedToken => {
                api.post("/api/v1/namespaces/podledger/serviceaccounts", &json!({"metadata": {"name": "podledger"}}))
                    .ok();
                self.bed.renew_token();
            }
            Fault::RefusingWebhook => drop(api.delete(&format!("{OTHER_WEBHOOKS}/refusing")).ok()),
            Fault::StallingWebhook => drop(api.delete(&format!("{OTHER_WEBHOOKS}/stalling")).ok()),
            // The clocks stay wrong for the rest of the run.
            Fault::WrongClock
            | Fault::Kills
            | Fault::ApiServerRestart
            | Fault::EtcdRestart
            | Fault::Silence
            | Fault::EtcdFull => {}
        }
    }

    pub fn stop(mut self, workload: &Workload) -> Bed {
        let recorded = || self.bed.api.records("").iter().map(|it| it["uid"].to_string()).collect::<HashSet<_>>();
        let is_drained = || {
            !self.bed.api.brief().list("/api/v1/pods").iter().any(pod::is_protected)
                && recorded().len() >= workload.lives.len()
        };
        // What is still missing after this is the observer's to report.
        let began = std::time::Instant::now();
        wait_for("podledger is idle", DRAIN_PATIENCE, || {
            (is_drained() || began.elapsed() > testbed::PATIENCE).then_some(())
        });
        for replica in &mut self.replicas {
            assert!(replica.process.exit_status().is_none(), "a replica crashed");
        }
        self.bed
    }
}
