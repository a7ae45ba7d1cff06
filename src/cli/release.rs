//! `podledger release`: the way out, which needs no server.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal, Write},
    sync::Arc,
};

use anyhow::{Result, bail};
use clap::{ArgGroup, Args};
use indicatif::ProgressBar;

use super::{
    explain::pod_name,
    filter::trimmed,
    installation, live,
    output::{self, count, some_of},
    progress,
    session::Session,
};
use crate::{
    cluster::{Api, Call, api::PROTOBUF, collection, found, served},
    janitor::{core::Report, driver},
    ledger::{Record, read},
    lifecycle::{Phase, Policy, Tracked},
    pod::wire,
    settings::Settings,
};

#[derive(Args)]
#[command(group(ArgGroup::new("which").required(true)))]
pub struct Options {
    /// The pods to release
    #[arg(group = "which", value_parser = pod_name, value_name = "POD")]
    pods: Vec<String>,
    /// Release every pod of this run
    #[arg(long, group = "which", value_parser = trimmed)]
    run: Option<String>,
    /// Release every pod in the namespace, or with -A in the cluster
    #[arg(long, group = "which")]
    all: bool,
    /// Only list what would be done
    #[arg(long)]
    dry_run: bool,
    /// Do not ask for confirmation with --run or --all
    #[arg(short, long)]
    yes: bool,
}

pub async fn run(session: &Session, options: &Options, out: &mut dyn Write) -> Result<()> {
    let (api, settings) = (&session.api, installation::settings(&session.api).await?);
    let mut pods = select(session, options, &settings).await?;
    pods.retain(Tracked::is_protected);
    if pods.is_empty() {
        return Ok(writeln!(
            out,
            "Nothing to release: no matching pod in {} has podledger's finalizer.",
            session.place()
        )?);
    }
    if options.dry_run {
        live::look_up(api, &mut pods).await;
        for pod in &pods {
            let record = match Phase::of(pod, Policy::LetGo { mark: false }, &settings, api.now()) {
                Phase::Recording(ending) => format!("recorded as {}", ending.outcome),
                _ => "no record".into(),
            };
            writeln!(out, "would release {} ({record})", pod.reference)?;
        }
        return Ok(());
    }
    if options.pods.is_empty() {
        confirm(&format!("Release {} in {}", count(pods.len(), "pod"), session.place()), options.yes)?;
    }
    // `--all` is for emergencies, after which a janitor is to protect these pods again.
    release(api, pods, Arc::new(settings), !options.all, out).await
}

async fn select(session: &Session, options: &Options, settings: &Settings) -> Result<Vec<Tracked>> {
    let (api, namespace) = (&session.api, session.namespace());
    if let Some(run) = &options.run {
        let pods = live::of_run(api, namespace, run, false, settings).await?;
        let mut is_known = !pods.is_empty();
        if !is_known {
            served(read::run(api, namespace, run, |_| is_known = true).await)?;
        }
        return if is_known { Ok(pods) } else { Err(session.unknown_run(run)) };
    }
    if options.all {
        return Ok(live::tracked(api, live::list(namespace, ""), settings, Tracked::is_protected).await?);
    }
    if namespace.is_none() {
        bail!("Pods can be released by name in only one namespace. Use -n instead of -A.");
    }
    let (mut pods, mut missing) = (BTreeMap::new(), Vec::new());
    for name in &options.pods {
        let call = Call::get(format!("{}/{name}", collection("/api/v1", namespace, "pods"))).accept(PROTOBUF);
        match found(api.protobuf::<wire::Pod>(call).await)? {
            Some(pod) => pods.extend(Tracked::first_seen(&pod, settings).map(|pod| (name, pod))),
            None => missing.push(name.clone()),
        }
    }
    if !missing.is_empty() {
        bail!(
            "There is no pod named {} in {}, so nothing was released. Check the names and -n.",
            some_of(&missing),
            session.place()
        );
    }
    Ok(pods.into_values().collect())
}

pub fn confirm(question: &str, is_confirmed: bool) -> Result<()> {
    if is_confirmed {
        return Ok(());
    }
    progress::end();
    write!(io::stderr(), "{question}? Pods that still run could then vanish without a record. [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    if !io::stdin().is_terminal() {
        output::tell("");
    }
    if !["y", "yes"].contains(&answer.trim().to_lowercase().as_str()) {
        bail!("Nothing was changed. Answer y, or pass --yes.");
    }
    Ok(())
}

/// Records the pods that have ended, then takes our finalizer off all. A record that cannot be stored is printed.
/// With `mark`, no janitor protects the unfinished ones again.
pub async fn release(
    api: &Api,
    mut pods: Vec<Tracked>,
    settings: Arc<Settings>,
    mark: bool,
    out: &mut dyn Write,
) -> Result<()> {
    live::read_warnings(api, &mut pods).await;
    progress::end();
    let (total, progress) = (pods.len(), ProgressBar::new(pods.len() as u64));
    let (mut stored, mut unstored, mut refused) = (0, BTreeMap::<String, usize>::new(), Vec::new());
    let on_report = |report| {
        match report {
            Report::Recorded(..) => stored += 1,
            Report::Unstored(record, why) => {
                *unstored.entry(why.to_string()).or_default() += 1;
                progress.suspend(|| {
                    output::print_json(out, &Record { message: None, ..*record }).and_then(|()| Ok(out.flush()?))
                })?;
            }
            Report::Patched { .. } => progress.inc(1),
            Report::GaveUp(pod, error) => refused.push((pod.to_string(), error)),
            _ => {}
        }
        anyhow::Ok(())
    };
    let result = driver::let_go(api.clone(), settings, pods, mark, on_report).await;
    progress.finish_and_clear();
    result?;
    for (why, records) in unstored {
        output::tell(&format!(
            "warning: {} cannot be stored, so keep the copy printed here: {why}",
            count(records, "record")
        ));
    }
    writeln!(out, "Released {}; {stored} had ended and are recorded.", count(total - refused.len(), "pod"))?;
    out.flush()?;
    let (names, errors): (Vec<_>, Vec<_>) = refused.into_iter().unzip();
    match errors.first() {
        Some(error) => bail!("Could not release {}: {error}. Remove the cause and run this again.", some_of(&names)),
        None => Ok(()),
    }
}
