//! `podledger doctor`. It only reads and sends dry runs.

mod pods;
mod server;

use std::{io::Write, process::ExitCode};

use anyhow::Result;
use clap::Args;
use console::style;
use serde::Serialize;

use super::{
    failure,
    installation::{self, Installation},
    output::{self, Format},
    session::Session,
};
use crate::text;

#[derive(Args)]
pub struct Options {
    /// The format
    #[arg(short, long, value_enum, ignore_case = true, default_value_t = Format::Text)]
    output: Format,
}

/// What one check found. It is a problem if there is something to fix.
#[derive(Serialize)]
struct Finding {
    found: String,
    fix: Option<String>,
}

fn fine(found: impl Into<String>) -> Finding {
    Finding { found: found.into(), fix: None }
}

fn problem(found: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { found: found.into(), fix: Some(fix.into()) }
}

#[derive(Serialize)]
struct Check {
    #[serde(rename = "check")]
    name: &'static str,
    ok: bool,
    #[serde(flatten)]
    finding: Finding,
}

async fn examine(session: &Session) -> Result<Vec<Check>> {
    let api = &session.api;
    let mut checks = Vec::new();
    let mut note = |name, result: Result<Finding>| {
        let unchecked = |error| {
            problem(
                format!("Not checked. {:#}", failure::explain(error, api)),
                "Run doctor as a cluster administrator.",
            )
        };
        let finding = result.unwrap_or_else(unchecked);
        checks.push(Check { name, ok: finding.fix.is_none(), finding });
    };
    let installation = Installation::find(api, None).await?;
    let settings = match &installation {
        Some(installation) => installation.settings.clone(),
        None => installation::settings(api).await?,
    };
    let survey = pods::Survey::take(api, session.named_namespace(), &settings).await?;
    note("crd", server::crd(api).await);
    if let Some(installation) = &installation {
        note("webhook", server::webhook(session, installation).await);
        note("certificate", server::certificate(api, &settings).await);
        note("leader", server::leader(api, &settings).await);
        note("rbac", server::rbac(api, installation).await);
        note("guard", Ok(survey.guard(&settings)));
        note("policy", survey.policy(api, installation).await);
        note("ledger size", server::ledger_size(api, &settings).await);
    } else {
        note("install", Ok(problem("podledger is not installed.", "Install its Helm chart.")));
    }
    note("stuck pods", Ok(survey.stuck(&settings, installation.is_some())));
    note("other stuck", Ok(survey.stuck_elsewhere(&settings)));
    note("left running", Ok(survey.left_running()));
    Ok(checks)
}

pub async fn run(session: &Session, options: &Options, out: &mut dyn Write) -> Result<ExitCode> {
    let checks = examine(session).await?;
    if options.output == Format::Json {
        output::print_json(out, &checks)?;
    } else {
        for Check { name, ok, finding } in &checks {
            let mark = if *ok { style("ok  ").green() } else { style("FAIL").red().bold() };
            writeln!(out, "{mark}  {name:<13} {}", text::inert(&finding.found))?;
            finding.fix.iter().try_for_each(|fix| writeln!(out, "{:20}Fix: {}", "", text::inert(fix)))?;
        }
    }
    Ok(if checks.iter().all(|check| check.ok) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
