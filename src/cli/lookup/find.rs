//! Finds the run that a name stands for.

use std::collections::HashSet;

use anyhow::{Result, bail};

use crate::{
    cli::{
        live,
        output::{self, count, program, some_of},
        session::Session,
    },
    cluster::{Api, ApiError},
    engine::{self, Family, RunResult},
    ledger::{Record, read},
    lifecycle::Tracked,
    names::label,
    pod::Uid,
    runs::{Attempt, Run, group},
    settings::Settings,
};

const SHORT_UID: usize = 8;

pub struct Found {
    pub run: Run<Record>,
    /// The other runs of its name, newest first.
    pub others: Vec<Run<Record>>,
    pub reading: read::Reading,
    /// The user may not read its owner, or the read failed.
    pub is_owner_unreadable: bool,
}

pub fn uid_prefix(text: &str) -> Result<String, &'static str> {
    let prefix = text.trim().to_ascii_lowercase();
    let is_valid = !prefix.is_empty() && prefix.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    is_valid.then_some(prefix).ok_or("expected the start of a UID")
}

/// What the object that has a run's name now says of it.
pub async fn owner_of(api: &Api, engine: Family, namespace: &str, run: &str) -> Result<Option<RunResult>, ApiError> {
    engine::read_run(api, engine, namespace, &run.to_lowercase()).await
}

/// The pods that may have no record yet. They are listed before the ledger is read: one that leaves meanwhile has its
/// record by then.
pub async fn unreleased_pods(session: &Session, settings: &Settings) -> Result<Vec<Tracked>, ApiError> {
    let call = live::list(session.namespace(), &format!("!{}", label::OUTCOME));
    let mut pods = live::tracked(&session.api, call, settings, |_| true).await?;
    live::look_up(&session.api, &mut pods).await;
    Ok(pods)
}

impl Run<Record> {
    /// What `--uid` knows it by. A run that has no owner goes by its first pod.
    pub fn handle(&self) -> Uid {
        let first_pod = || self.attempts.iter().min_by_key(|it| it.began_at).map(|it| it.detail.pod_uid());
        self.uid.or_else(first_pod).unwrap_or_default()
    }

    fn has_uid(&self, prefix: &str) -> bool {
        match self.uid {
            Some(uid) => uid.to_string().starts_with(prefix),
            None => self.attempts.iter().any(|it| it.detail.uid.starts_with(prefix)),
        }
    }
}

impl Found {
    pub fn is_partial(&self) -> bool {
        self.run.name.as_ref().is_some_and(|name| self.reading.is_partial(&self.run.namespace, name))
    }

    /// The start of a run's UID, or all of it where that would not tell the run from the rest.
    pub fn short_uid(&self, run: &Run<Record>) -> String {
        let uid = run.handle().to_string();
        let alike = self.others.iter().chain([&self.run]).filter(|other| other.has_uid(&uid[..SHORT_UID]));
        if alike.count() > 1 { uid } else { uid[..SHORT_UID].into() }
    }

    /// For output that has no room for them.
    pub fn tell_of_others(&self) {
        if !self.others.is_empty() {
            let uids: Vec<_> = self.others.iter().map(|other| self.short_uid(other)).collect();
            let others = count(uids.len(), "other run");
            output::tell(&format!(
                "note: left out {others} with this name. To see one, pass --uid with one of: {}",
                some_of(&uids)
            ));
        }
    }
}

/// Every pod of the runs of this name, recorded or live.
async fn attempts(session: &Session, settings: &Settings, name: &str) -> Result<(Vec<Attempt<Record>>, read::Reading)> {
    let (api, namespace) = (&session.api, session.namespace());
    // Pods first: one that leaves meanwhile has its record by the time that the ledger is read.
    let mut pods = live::of_run(api, namespace, name, true, settings).await?;
    let mut attempts = Vec::new();
    let reading = read::run(api, namespace, name, |record| attempts.push(Attempt::recorded(record, |it| it))).await?;
    let is_spelt_right = |attempt: &Attempt<Record>| attempt.detail.run.as_deref() == Some(name);
    if (pods.is_empty() && attempts.is_empty()) || !attempts.iter().all(is_spelt_right) {
        pods = live::of_run(api, namespace, name, false, settings).await?;
    }
    let recorded: HashSet<_> = attempts.iter().map(|it| it.detail.pod_uid()).collect();
    pods.retain(|pod| !recorded.contains(&pod.reference.uid));
    live::look_up(api, &mut pods).await;
    let now = api.now();
    attempts.extend(pods.iter().map(|pod| Attempt::live(pod, now, |it| it)));
    Ok((attempts, reading))
}

/// The newest run of this name, or the one whose UID starts with `uid`.
pub async fn find(session: &Session, settings: &Settings, name: &str, uid: Option<&str>) -> Result<Option<Found>> {
    let (attempts, mut reading) = attempts(session, settings, name).await?;
    let mut results = std::mem::take(&mut reading.results);
    let of_results = results.iter().map(|(namespace, _)| namespace);
    let mut namespaces = attempts.iter().map(|it| &it.detail.namespace).chain(of_results).map(String::as_str);
    let Some(namespace) = namespaces.next().or(session.namespace()).map(str::to_owned) else { return Ok(None) };
    if let Some(other) = namespaces.find(|other| *other != namespace) {
        bail!("Run \"{name}\" exists in both {namespace} and {other}. Choose one with -n.");
    }

    let mut engines = engine::profiles().map(|profile| profile.family).collect::<Vec<_>>();
    engines.dedup();
    let (mut present, mut unreadable) = (Vec::new(), Vec::new());
    for engine in engines {
        match owner_of(&session.api, engine, &namespace, name).await {
            Ok(owner) => {
                present.extend(owner.as_ref().map(|owner| owner.uid));
                results.extend(owner.map(|owner| (namespace.clone(), owner)));
            }
            Err(_) => unreadable.push(engine),
        }
    }
    let mut others = group(attempts, &results);
    // The owner that has the name now is the last to have had it, whatever the clocks say.
    others.sort_by_key(|run| (run.engine == Family::Generic, !run.uid.is_some_and(|uid| present.contains(&uid))));
    let chosen: Vec<_> = (0..others.len()).filter(|at| uid.is_none_or(|uid| others[*at].has_uid(uid))).collect();
    let run = match (&chosen[..], uid) {
        ([], _) if others.is_empty() => return Ok(None),
        ([at], _) | ([at, ..], None) => others.remove(*at),
        (_, uid) => bail!(
            "{} of the runs named \"{name}\" have a UID that starts with {}. Run `{} status {name}` to list them.",
            if chosen.is_empty() { "None" } else { "Several" },
            uid.unwrap_or_default(),
            program()
        ),
    };
    Ok(Some(Found { is_owner_unreadable: unreadable.contains(&run.engine), run, others, reading }))
}
