//! Completion for shells. The script calls the program back, which asks the cluster for the names.

use std::{collections::BTreeSet, io::Write, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use clap::{Arg, Command};
use clap_complete::{
    CompleteEnv, Shell,
    engine::{ArgValueCandidates, CompletionCandidate},
    env::Shells,
};

use super::{
    live,
    session::{Session, Target},
};
use crate::{
    cluster::{Call, NAMESPACES, api::METADATA_LIST, list},
    ledger::{read, store},
    names::label,
    pod::wire,
};

const VARIABLE: &str = "PODLEDGER_COMPLETE";
/// The shell hangs for this long if the cluster does not answer.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
enum Kind {
    Namespace,
    Run,
    Pod,
}

pub fn print_script(shell: Shell, out: &mut dyn Write) -> Result<()> {
    let shells = Shells::builtins();
    let completer = shells.completer(&shell.to_string()).context("There is no completion for this shell.")?;
    // A program that was called by its path may not be in PATH.
    let called_as = std::env::args_os().next().map(PathBuf::from).filter(|path| path.components().count() > 1);
    let program = called_as.and_then(|path| std::path::absolute(path).ok()).unwrap_or_else(|| "podledger".into());
    Ok(completer.write_registration(VARIABLE, "podledger", "podledger", &program.to_string_lossy(), out)?)
}

/// If it is the script that calls, answers it and exits.
pub fn answer_shell(command: fn() -> Command) {
    CompleteEnv::with_factory(|| with_names(command())).var(VARIABLE).complete();
}

fn with_names(command: Command) -> Command {
    let add_names = |argument: Arg| {
        let kind = match argument.get_id().as_str() {
            "namespace" => Kind::Namespace,
            "run" | "run_flag" => Kind::Run,
            "pod" | "pods" => Kind::Pod,
            _ => return argument,
        };
        argument.add(ArgValueCandidates::new(move || candidates(kind)))
    };
    command.mut_args(add_names).mut_subcommands(with_names)
}

/// Whatever goes wrong, the user is only offered less.
fn candidates(kind: Kind) -> Vec<CompletionCandidate> {
    let words: Vec<_> = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
    let (target, mut names) = (Target::among(&words), BTreeSet::new());
    if let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_all().build() {
        let _ = runtime.block_on(async { tokio::time::timeout(PATIENCE, find(&target, kind, &mut names)).await });
    }
    // A shell puts a candidate on the command line as it is, and a pod's author chooses its run's name.
    let is_plain = |name: &String| {
        name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    names.into_iter().filter(is_plain).map(CompletionCandidate::new).collect()
}

async fn find(target: &Target, kind: Kind, names: &mut BTreeSet<String>) -> Result<()> {
    let session = Session::open(target).await?;
    let (api, namespace) = (&session.api, session.namespace());
    let call = match kind {
        Kind::Namespace => {
            // The view role cannot list namespaces, so the user's own is offered in any case.
            names.insert(api.default_namespace());
            Call::get(NAMESPACES)
        }
        Kind::Run => live::list(namespace, label::RUN),
        Kind::Pod => live::list(namespace, ""),
    };
    list::for_each(api, call.accept(METADATA_LIST), |wire::Object { metadata }| match kind {
        Kind::Run => names.extend(metadata.label(label::RUN).map(Into::into)),
        Kind::Namespace | Kind::Pod => names.extend([wire::lossy(&metadata.name).into_owned()]),
    })
    .await?;
    if matches!(kind, Kind::Run) {
        for (series, pages) in store::heads(api, namespace, "").await? {
            // Only a page tells the name behind a stem that ends in a digest, or in a day for pods without a run.
            let ending = series.stem.rsplit('-').next().unwrap_or_default();
            let is_made_up = ending.len() == 16 || series.stem.starts_with("no-run-");
            if let Some(page) = pages.last().filter(|_| is_made_up) {
                let found = read::sample(api, &series, *page, |record| names.extend(record.run)).await?;
                names.extend(found.results.into_iter().map(|(_, result)| result.run));
            } else {
                names.insert(series.stem.into());
            }
        }
    }
    Ok(())
}
