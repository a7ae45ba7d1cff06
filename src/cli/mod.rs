//! The command line: the server, and a client that follows kubectl's conventions.

mod completion;
mod doctor;
mod explain;
mod failure;
mod filter;
mod installation;
mod live;
mod logging;
mod lookup;
mod outcomes;
mod output;
mod progress;
mod release;
mod report;
mod serve;
mod session;
mod status;
mod table;
mod uninstall;
mod version;
mod yaml;

use std::{
    io::{BufWriter, Write},
    process::ExitCode,
};

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::session::{Session, Target};
use crate::settings::Settings;

/// Records how every tracked pod ended before the pod disappears
#[derive(Parser)]
#[command(name = "podledger", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    target: Target,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Client(Box<Client>),
    /// Run the server: the admission webhook, and the janitor that records and releases pods
    Serve(Box<Settings>),
    /// Print a completion script for a shell
    #[command(alias = "completions")]
    Completion {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Print the client's version and the server's image
    Version(version::Options),
}

#[derive(Subcommand)]
enum Client {
    /// List the records of how pods ended
    Outcomes(outcomes::Options),
    /// Summarise one run, or list recent runs
    Status(status::Options),
    /// Show what preemptions and OOM kills cost, by instance type, zone, node, task or workflow
    Report(report::Options),
    /// Say how a pod ended, or why it is still there
    Explain(explain::Options),
    /// Check the installation and look for stuck pods; changes nothing
    Doctor(doctor::Options),
    /// Remove podledger's finalizer from pods, after recording those that have ended
    Release(release::Options),
    /// Remove the webhooks, stop the server and release every pod; `helm uninstall` runs this for you
    Uninstall(uninstall::Options),
}

impl Client {
    async fn run(self, session: &Session, out: &mut dyn Write) -> Result<ExitCode> {
        if matches!(self, Self::Outcomes(_) | Self::Status(_) | Self::Report(_) | Self::Release(_)) {
            session.require_namespace().await?;
        }
        match self {
            Self::Doctor(options) => return doctor::run(session, &options, out).await,
            Self::Status(options) => return status::run(session, &options, out).await,
            Self::Outcomes(options) => outcomes::run(session, &options, out).await,
            Self::Report(options) => report::run(session, &options, out).await,
            Self::Explain(options) => explain::run(session, &options, out).await,
            Self::Release(options) => release::run(session, &options, out).await,
            Self::Uninstall(options) => uninstall::run(session, &options, out).await,
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

async fn run(Cli { command, target }: Cli) -> Result<ExitCode> {
    let mut out = BufWriter::with_capacity(64 << 10, progress::Stdout);
    let code = match command {
        // Flushing standard output could block for good after this one.
        Command::Serve(settings) => return serve::run(*settings, &target).await.map(|()| ExitCode::SUCCESS),
        Command::Completion { shell } => completion::print_script(shell, &mut out).map(|()| ExitCode::SUCCESS)?,
        Command::Version(options) => version::run(&target, &options, &mut out).await.map(|()| ExitCode::SUCCESS)?,
        Command::Client(client) => {
            let session = Session::open(&target).await?;
            let _progress = progress::Spinner::start(&session.api);
            match client.run(&session, &mut out).await {
                Err(error) if failure::denial(&error).is_some() && installation::lacks_crd(&session.api).await => {
                    anyhow::bail!(failure::NO_CRD)
                }
                result => result.map_err(|error| failure::explain(error, &session.api))?,
            }
        }
    };
    out.flush()?;
    Ok(code)
}

pub fn main() -> ExitCode {
    // This fails only if there is one already.
    let _ = crate::tls::provider().install_default();
    completion::answer_shell(Cli::command);
    let matches = Cli::command().bin_name(output::program()).get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    match runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(run(cli))) {
        Ok(code) => code,
        Err(error) if failure::is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            output::tell(&format!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}
