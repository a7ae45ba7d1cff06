//! `podledger version`. The client's own is printed whatever becomes of the cluster's.

use std::io::Write;

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use super::{
    failure,
    installation::Installation,
    output::{self, Format, cell},
    session::{Session, Target},
};

#[derive(Args)]
pub struct Options {
    /// Print only the client's version, without contacting the cluster
    #[arg(long)]
    client: bool,
    /// The output format
    #[arg(short, long, value_enum, ignore_case = true, default_value_t = Format::Text)]
    output: Format,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Versions {
    client_version: &'static str,
    server_image: Option<String>,
}

async fn server_image(target: &Target) -> Result<Option<String>> {
    let api = Session::open(target).await?.api;
    match Installation::find(&api, None).await {
        Ok(Some(installation)) => Ok(installation.image),
        Ok(None) => anyhow::bail!("podledger is not installed in this cluster."),
        Err(error) if failure::denial(&error).is_some() => {
            anyhow::bail!("Reading it takes permission to list ClusterRoles.")
        }
        Err(error) => Err(failure::explain(error, &api)),
    }
}

pub async fn run(target: &Target, options: &Options, out: &mut dyn Write) -> Result<()> {
    let server_image = if options.client { Ok(None) } else { server_image(target).await };
    let server_image = server_image.unwrap_or_else(|error| {
        output::tell(&format!("warning: the server's version is unknown. {error:#}"));
        None
    });
    let versions = Versions { client_version: env!("CARGO_PKG_VERSION"), server_image };
    options.output.print(out, &versions, |out| {
        writeln!(out, "Client Version: {}", versions.client_version)?;
        Ok(versions.server_image.iter().try_for_each(|image| writeln!(out, "Server Image: {}", cell(Some(image))))?)
    })
}
