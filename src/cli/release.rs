//! `podledger release`: the way out, which needs no server.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, IsTerminal, Write},
};

use anyhow::{Result, bail};
use clap::{ArgGroup, Args};
use futures::{StreamExt, stream};
use indicatif::ProgressBar;
use jiff::Timestamp;

use super::{
    explain::pod_name,
    failure, installation, live,
    outcomes::trimmed,
    output::{self, count, some_of},
    session::Session,
};
use crate::{
    cluster::{
        Api, Call,
        api::{PROTOBUF, found},
        collection,
    },
    engine::Finalizer,
    janitor::{
        patch::{self, Patch},
        tracked::{Duty, Tracked},
    },
    ledger::{Record, Series, Writer, Written, read},
    pod::{Uid, wire},
    settings::Settings,
};

const PARALLEL_RUNS: usize = 8;
const PARALLEL_PATCHES: usize = 32;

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
    /// Do not ask before a bulk release
    #[arg(short, long)]
    yes: bool,
}

pub async fn run(session: &Session, options: &Options, out: &mut dyn Write) -> Result<()> {
    let (api, settings) = (&session.api, installation::settings(&session.api).await?);
    let mut pods = select(session, options, &settings).await?;
    pods.retain(Tracked::is_protected);
    if pods.is_empty() {
        return Ok(writeln!(out, "Nothing to release: no such pod in {} has podledger's finalizer.", session.place())?);
    }
    if options.dry_run {
        live::look_up(api, &mut pods).await;
        for pod in &pods {
            let record = record_of(pod, api, &settings)
                .map_or_else(|| "no record".into(), |record| format!("recorded as {}", record.outcome));
            writeln!(out, "would release {}/{} ({record})", pod.pod.namespace, pod.pod.name)?;
        }
        return Ok(());
    }
    if options.pods.is_empty() {
        confirm(&format!("Release {} in {}", count(pods.len(), "pod"), session.place()), options.yes)?;
    }
    release(api, pods, &settings, out).await
}

async fn select(session: &Session, options: &Options, settings: &Settings) -> Result<Vec<Tracked>> {
    let (api, namespace) = (&session.api, session.namespace());
    if let Some(run) = &options.run {
        let pods = live::of_run(api, namespace, run, false, settings).await?;
        let mut is_known = !pods.is_empty();
        if !is_known {
            found(read::run(api, namespace, run, |_| is_known = true).await)?;
        }
        return if is_known { Ok(pods) } else { Err(failure::unknown_run(session, run)) };
    }
    if options.all {
        return Ok(live::tracked(api, live::list(namespace, ""), settings, Tracked::is_protected).await?);
    }
    if namespace.is_none() {
        bail!("A pod's name needs its namespace. Use -n instead of -A.");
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
    write!(io::stderr(), "{question}? Unfinished pods lose their protection. [y/N] ")?;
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

fn record_of(pod: &Tracked, api: &Api, settings: &Settings) -> Option<Record> {
    let ending = pod.ending_so_far(api.now()).filter(|_| pod.duty != Duty::Ignore)?;
    Some(pod.record(&ending, settings.ledger.messages, api.now()))
}

/// The pods that have a record under some run. Ledgers that cannot be read cannot be written either.
async fn filed_already(api: &Api, pods: &[Tracked]) -> BTreeSet<Uid> {
    let mut in_doubt = BTreeMap::<_, (BTreeSet<_>, Timestamp)>::new();
    for pod in pods.iter().filter(|pod| pod.may_be_filed_elsewhere) {
        let (uids, since) = in_doubt.entry(&pod.pod.namespace).or_insert((BTreeSet::new(), Timestamp::MAX));
        uids.insert(pod.pod.uid);
        *since = pod.created_at.min(*since);
    }
    let mut filed = BTreeSet::new();
    for (namespace, (uids, since)) in in_doubt {
        filed.extend(read::among(api, namespace, since, &uids).await.iter().flatten().map(Record::pod_uid));
    }
    filed
}

/// Records the pods that have ended, then takes our finalizer off all. A record that cannot be stored is printed.
pub async fn release(api: &Api, mut pods: Vec<Tracked>, settings: &Settings, out: &mut dyn Write) -> Result<()> {
    live::look_up(api, &mut pods).await;
    let filed = filed_already(api, &pods).await;
    let mut batches = BTreeMap::<&Series, Vec<Record>>::new();
    let unfiled = pods.iter().filter(|pod| !filed.contains(&pod.pod.uid));
    for (pod, record) in unfiled.filter_map(|pod| Some((pod, record_of(pod, api, settings)?))) {
        batches.entry(&pod.series).or_default().push(record);
    }
    let progress = ProgressBar::new((batches.values().map(Vec::len).sum::<usize>() + pods.len()) as u64);
    let write = async |(series, mut batch): (&Series, Vec<Record>)| {
        let mut receipts = Vec::new();
        let result =
            Writer::new(series.clone(), settings.ledger.page_records).write(api, &mut batch, &mut receipts).await;
        progress.inc((batch.len() + receipts.len()) as u64);
        batch.extend(receipts.extract_if(.., |it| it.written == Written::Never).map(|it| it.record));
        (receipts.len(), batch, result.err())
    };
    let mut stored = filed.len();
    let mut writes = stream::iter(batches).map(write).buffer_unordered(PARALLEL_RUNS);
    while let Some((written, unstored, error)) = writes.next().await {
        stored += written;
        if let Some(error) = error {
            progress.suspend(|| {
                output::tell(&format!(
                    "warning: printing {} that cannot be stored: {error}",
                    count(unstored.len(), "record")
                ));
            });
        }
        for record in unstored {
            output::print_json(out, &Record { message: None, ..record })?;
        }
    }
    out.flush()?;

    let remove = async |pod: &Tracked| {
        let result = patch::send(api, Patch::Remove(Finalizer::Ours.into()).call(pod)).await;
        progress.inc(1);
        result.err().map(|error| (format!("{}/{}", pod.pod.namespace, pod.pod.name), error))
    };
    let refused: Vec<_> =
        stream::iter(&pods).map(remove).buffer_unordered(PARALLEL_PATCHES).filter_map(async |it| it).collect().await;
    progress.finish_and_clear();
    writeln!(out, "Released {}; {stored} had ended and are recorded.", count(pods.len() - refused.len(), "pod"))?;
    out.flush()?;
    let (names, errors): (Vec<_>, Vec<_>) = refused.into_iter().unzip();
    match errors.first() {
        Some(error) => bail!("Could not release {}: {error}. Remove the cause and run this again.", some_of(&names)),
        None => Ok(()),
    }
}
