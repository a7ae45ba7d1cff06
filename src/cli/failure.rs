//! Turns the API server's errors into one plain sentence and a next step.

use std::io;

use anyhow::{Error, anyhow};

use super::output::program;
use crate::cluster::{Api, ApiError};

pub const NO_CRD: &str =
    "The PodLedger CRD is not installed in this cluster. Install podledger's Helm chart, or check --context.";

/// What the user may not do, if that is the error.
pub fn denial(error: &Error) -> Option<&str> {
    let ApiError::Refused(status) = error.downcast_ref()? else { return None };
    let message = status.message.as_str();
    status.is_forbidden().then(|| message.split_once(" is forbidden: ").map_or(message, |(_, why)| why))
}

pub fn explain(error: Error, api: &Api) -> Error {
    let Some(cause) = error.downcast_ref::<ApiError>() else { return error };
    if let Some(denial) = denial(&error) {
        let is_viewing = ["cannot list", "cannot get"].iter().any(|verb| denial.contains(verb))
            && ["\"pods\"", "\"podledgers\""].iter().any(|resource| denial.contains(resource));
        let next_step = match (is_viewing, denial.contains("in the namespace")) {
            (true, true) => "Choose another namespace with -n, or ask for the view role in this one.",
            (true, false) => "Choose one namespace with -n, or ask for the view role in all of them.",
            (false, _) => "Ask a cluster administrator.",
        };
        return anyhow!("Permission denied: {denial}. {next_step}");
    }
    let server = api.server();
    match cause {
        ApiError::Timeout | ApiError::Unreachable(_) => {
            anyhow!("Cannot reach the cluster at {server}: {cause}. Check your network, --context and --kubeconfig.")
        }
        ApiError::Refused(status) if status.code == 401 => {
            anyhow!("The cluster at {server} does not accept your credentials. Log in again, or check --context.")
        }
        // Every other object that may be absent is read through `found`.
        ApiError::Refused(status) if status.is_not_found() => anyhow!(NO_CRD),
        _ => anyhow!(
            "The cluster at {server} gave an error: {cause}. Try again, or have an administrator run `{} doctor`.",
            program()
        ),
    }
}

pub fn is_closed_pipe(error: &Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
