//! Turns the API server's errors into one plain sentence and a next step.

use std::io;

use anyhow::{Error, anyhow};

use super::output::program;
use crate::cluster::{Api, ApiError};

pub fn explain(error: Error, api: &Api) -> Error {
    let Some(cause) = error.downcast_ref::<ApiError>() else { return error };
    let server = api.server();
    match cause {
        ApiError::Timeout | ApiError::Unreachable(_) => {
            anyhow!("Cannot reach the cluster at {server}: {cause}. Check your network, --context and --kubeconfig.")
        }
        ApiError::Refused(status) if status.code == 401 => {
            anyhow!("The cluster at {server} does not accept your credentials. Log in again, or check --context.")
        }
        ApiError::Refused(status) if status.is_forbidden() => {
            let refusal = status.message.split_once(" is forbidden: ").map_or(status.message.as_str(), |(_, why)| why);
            anyhow!(
                "Permission denied: {refusal}. Choose another namespace with -n, or ask for access (the view role is enough to read)."
            )
        }
        // Every other object that may be absent is read through `found`.
        ApiError::Refused(status) if status.is_not_found() => {
            anyhow!(
                "The PodLedger CRD is not installed in this cluster. Install podledger's Helm chart, or check --context."
            )
        }
        _ => anyhow!("The cluster at {server} gave an error: {cause}. Try again, or run `{} doctor`.", program()),
    }
}

pub fn is_closed_pipe(error: &Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

pub fn is_forbidden(error: &Error) -> bool {
    error.downcast_ref::<ApiError>().is_some_and(|error| error.code() == Some(403))
}
