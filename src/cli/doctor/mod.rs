//! `podledger doctor`. It only reads and sends dry runs.

mod finding;
mod helm;
mod pods;
mod scope;
mod server;

use std::{io::Write, process::ExitCode};

use anyhow::{Result, anyhow, bail};
use clap::{Args, ValueEnum};
use console::style;
use serde::Serialize;
use strum::IntoStaticStr;
use tokio::sync::OnceCell;

use self::{
    finding::{Finding, problem},
    helm::Upgrade,
};
use super::{
    failure,
    installation::{self, Installation},
    output::{self, Format},
    session::Session,
};
use crate::text;

#[derive(Args)]
pub struct Options {
    /// Run only these checks
    #[arg(long, value_enum, value_delimiter = ',', ignore_case = true, value_name = "CHECKS")]
    only: Vec<Subject>,
    /// The format
    #[arg(short, long, value_enum, ignore_case = true, default_value_t = Format::Text)]
    output: Format,
}

#[derive(Clone, Copy, ValueEnum, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
enum Subject {
    Crd,
    Scope,
    Engines,
    Webhook,
    Certificate,
    Leader,
    Rbac,
    Guard,
    Policy,
    Stuck,
    OtherStuck,
    LeftRunning,
    LedgerSize,
}

#[derive(Serialize)]
struct Check {
    #[serde(rename = "check")]
    name: &'static str,
    ok: bool,
    #[serde(flatten)]
    finding: Finding,
}

async fn examine(session: &Session, subjects: &[Subject]) -> Result<Vec<Check>> {
    let api = &session.api;
    if session.named_namespace().is_some() {
        session.require_namespace().await?;
    }
    let installation = Installation::find(api, None).await.map_err(|error| match failure::denial(&error) {
        Some(denial) => anyhow!(
            "doctor needs a cluster administrator's rights: {denial}. Ask one to run it. You can run `{} explain POD` without those rights.",
            output::program()
        ),
        None => error,
    })?;
    let settings = &installation::settings_of(installation.as_ref())?;
    let upgrade = &Upgrade::find(api, settings).await?;
    let survey = OnceCell::new();
    let survey = || survey.get_or_try_init(|| pods::Survey::take(api, session.named_namespace(), settings));
    let check = async |subject| {
        anyhow::Ok(Some(match (subject, &installation) {
            (Subject::Crd, _) => server::crd(api, installation.is_some().then_some(upgrade)).await?,
            (Subject::Engines, _) => server::engines(api, settings).await?,
            (Subject::Stuck, _) => survey().await?.stuck(installation.is_some()),
            (Subject::OtherStuck, _) => survey().await?.stuck_elsewhere(),
            (Subject::LeftRunning, _) => survey().await?.left_running(),
            (Subject::Webhook, None) => problem("podledger is not installed.", helm::INSTALL),
            (_, None) => return Ok(None),
            (Subject::Webhook, Some(installation)) => server::webhook(session, installation, upgrade).await?,
            (Subject::Scope, _) => scope::check(session, settings, upgrade).await,
            (Subject::Certificate, _) => server::certificate(api, settings).await?,
            (Subject::Leader, _) => server::leader(api, settings).await?,
            (Subject::Rbac, Some(installation)) => server::rbac(api, installation, upgrade).await?,
            (Subject::Guard, _) => {
                let survey = survey().await?;
                Finding { tip: survey.tip(), ..survey.guard(settings, upgrade) }
            }
            (Subject::Policy, Some(installation)) => survey().await?.policy(api, installation).await?,
            (Subject::LedgerSize, _) => server::ledger_size(api, settings, upgrade).await?,
        }))
    };
    let unchecked = |error| {
        let denial = failure::denial(&error).map(|denial| format!("Permission denied: {denial}."));
        let why = denial.unwrap_or_else(|| format!("{:#}", failure::explain(error, api)));
        problem(format!("Not checked. {why}"), "Run doctor as a cluster administrator.")
    };
    let mut checks = Vec::new();
    for &subject in subjects {
        let finding = check(subject).await.unwrap_or_else(|error| Some(unchecked(error)));
        checks.extend(finding.map(|finding| Check { name: subject.into(), ok: finding.fix.is_none(), finding }));
    }
    if checks.is_empty() {
        bail!("podledger is not installed, so there is nothing to check. {}", helm::INSTALL);
    }
    Ok(checks)
}

pub async fn run(session: &Session, options: &Options, out: &mut dyn Write) -> Result<ExitCode> {
    let checks =
        examine(session, if options.only.is_empty() { Subject::value_variants() } else { &options.only }).await?;
    options.output.print(out, &checks, |out| {
        let hang = " ".repeat(20);
        for Check { name, ok, finding } in &checks {
            let mark = if *ok { style("ok  ").green() } else { style("FAIL").red().bold() };
            output::paragraph(out, &format!("{mark}  {name:<13} "), &hang, &text::inert(&finding.found))?;
            let fix = finding.fix.as_ref().map(|fix| format!("Fix: {fix}")).unwrap_or_default();
            for line in fix.lines().map(text::inert) {
                match finding::command(&line) {
                    // A command that was wrapped could not be pasted.
                    Some(command) => writeln!(out, "{hang}  {command}")?,
                    None => output::paragraph(out, &hang, &hang, &line)?,
                }
            }
        }
        for tip in checks.iter().filter_map(|check| check.finding.tip) {
            writeln!(out)?;
            output::paragraph(out, "Tip: ", "     ", tip)?;
        }
        Ok(())
    })?;
    Ok(if checks.iter().all(|check| check.ok) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
