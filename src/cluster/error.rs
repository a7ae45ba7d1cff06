//! What a failed call means. This is the one place that decides whether an object is gone.

use std::time::Duration;

use bytes::Bytes;
use kube::core::{Status, response::reason};

use super::protobuf;
use crate::text;

/// A longer Retry-After is cut to this, so that one odd reply cannot stop the janitor for hours.
const LONGEST_PAUSE: Duration = Duration::from_mins(1);

#[derive(Debug, Clone, thiserror::Error)]
pub enum ApiError {
    /// A `Status` that names the object said so. Any other 404 could come from a proxy.
    #[error("{0}")]
    Gone(String),
    /// A reply that held no `Status` has only the code and the message.
    #[error("{}", .0.message)]
    Refused(Box<Status>),
    /// A 429 with Retry-After. The request was not acted on.
    #[error("the API server is overloaded and asked for a pause of {0:?}")]
    Throttled(Duration),
    #[error("the API server did not answer in time")]
    Timeout,
    #[error("{0}")]
    Unreachable(String),
    #[error("the API server's reply cannot be read: {0}")]
    Unreadable(String),
}

impl ApiError {
    /// The meaning of an unsuccessful reply to a request for `path`.
    pub fn of_reply(path: &str, code: u16, retry_after_seconds: Option<u64>, body: &Bytes) -> Self {
        if let Some(seconds) = retry_after_seconds.filter(|_| code == 429) {
            return Self::Throttled(Duration::from_secs(seconds.max(1)).min(LONGEST_PAUSE));
        }
        // A refusal comes in the encoding that was asked for, or as plain text from whatever stands in front.
        let status = protobuf::status(body.clone()).or_else(|| serde_json::from_slice(body).ok());
        let status = status.unwrap_or_else(|| Status::failure(&String::from_utf8_lossy(body), reason::UNKNOWN));
        let status = Status { code, message: readable(code, &status.message), ..status };
        let mut segments = path.split('?').next().unwrap_or_default().rsplit('/');
        match segments.next().zip(segments.next()) {
            Some((name, plural)) if reports_missing(&status, plural, name) => Self::Gone(status.message),
            _ => Self::Refused(status.boxed()),
        }
    }

    pub fn refused(code: u16, message: &str) -> Self {
        Self::Refused(Status::failure(message, reason::UNKNOWN).with_code(code).boxed())
    }

    pub fn unreadable(cause: impl std::fmt::Display) -> Self {
        Self::Unreadable(cause.to_string())
    }

    pub fn unreachable(error: &(dyn std::error::Error + 'static)) -> Self {
        let root = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
        Self::Unreachable(root.to_string())
    }

    /// `None` if no reply came.
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Gone(_) => Some(404),
            Self::Refused(status) => Some(status.code),
            Self::Throttled(_) => Some(429),
            Self::Timeout | Self::Unreachable(_) | Self::Unreadable(_) => None,
        }
    }

    pub fn is_conflict(&self) -> bool {
        self.code() == Some(409)
    }

    /// Whether it is unknown what the API server did with the request, or whether it still runs.
    pub fn leaves_doubt(&self) -> bool {
        self.code().is_none_or(|code| code >= 500)
    }

    /// Whether a write that was pinned to a UID met another object of that name.
    pub fn is_other_uid(&self) -> bool {
        self.own_status().is_some_and(|status| {
            let names_uid = causes(status).any(|cause| cause.field == "metadata.uid");
            // A failed precondition has no cause to go by.
            (status.is_invalid() && names_uid)
                || (status.is_conflict() && status.message.contains("UID in precondition"))
        })
    }

    /// Whether a create was refused because `namespace` is being deleted, or has been.
    pub fn is_namespace_ending(&self, namespace: &str) -> bool {
        self.own_status().is_some_and(|status| {
            causes(status).any(|cause| cause.reason == "NamespaceTerminating")
                || reports_missing(status, "namespaces", namespace)
        })
    }

    /// Whether someone else wrote or deleted the object first.
    pub fn is_lost_race(&self) -> bool {
        self.is_conflict() || matches!(self, Self::Gone(_))
    }

    /// Whether a webhook or a policy turned the write down, which it will do again.
    pub fn is_denial(&self) -> bool {
        matches!(self, Self::Refused(status) if status.message.contains("denied"))
    }

    fn own_status(&self) -> Option<&Status> {
        match self {
            Self::Refused(status) if !is_from_webhook(status) => Some(status),
            _ => None,
        }
    }
}

fn causes(status: &Status) -> impl Iterator<Item = &kube::core::response::StatusCause> {
    status.details.iter().flat_map(|details| &details.causes)
}

/// A webhook can fill in every field of its refusal. Only the start of the message is the API server's.
fn is_from_webhook(status: &Status) -> bool {
    status.message.starts_with("admission webhook")
}

fn reports_missing(status: &Status, plural: &str, name: &str) -> bool {
    let names_it = status.details.as_ref().is_some_and(|details| details.kind == plural && details.name == name);
    status.reason == reason::NOT_FOUND && names_it && !is_from_webhook(status)
}

fn readable(code: u16, message: &str) -> String {
    // A refused pod update is followed by a diff of its spec, environment included.
    let message = message.split("\n  core.PodSpec").next().and_then(|text| text.split("\n@@").next());
    let message = message.and_then(|text| text::message(text.as_bytes()));
    message.map_or_else(|| format!("status {code}"), |text| text.to_string())
}

/// Turns "gone" into `None`.
pub fn found<T>(result: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    match result {
        Err(ApiError::Gone(_)) => Ok(None),
        result => result.map(Some),
    }
}

/// Turns any 404 into `None`, which is all that a kind that is not installed gives. Only for what is shown to people.
pub fn served<T>(result: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    match result {
        Err(error) if error.code() == Some(404) => Ok(None),
        result => result.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_status_that_names_the_object_says_that_it_is_gone() {
        let status = |kind, name, message| {
            json!({"reason": "NotFound", "message": message, "details": {"kind": kind, "name": name}}).to_string()
        };
        for (body, is_gone) in [
            (status("pods", "a", "pods \"a\" not found"), true),
            (status("pods", "b", "pods \"b\" not found"), false),
            (status("namespaces", "a", "namespaces \"a\" not found"), false),
            (status("pods", "a", "admission webhook \"x\" denied the request: not found"), false),
            (json!({"reason": "NotFound", "details": {}}).to_string(), false),
            (json!({"message": "pods \"a\" not found"}).to_string(), false),
            ("404 page not found".into(), false),
            (String::new(), false),
        ] {
            let error = ApiError::of_reply("/api/v1/namespaces/team/pods/a?x=y/z", 404, None, &body.clone().into());
            assert_eq!(matches!(error, ApiError::Gone(_)), is_gone, "{body}");
        }
    }

    #[test]
    fn a_pause_takes_both_a_429_and_its_header_and_is_capped() {
        let pause = |code, seconds| match ApiError::of_reply("/", code, seconds, &Bytes::new()) {
            ApiError::Throttled(pause) => Some(pause.as_secs()),
            _ => None,
        };
        let pauses =
            [pause(429, Some(0)), pause(429, Some(7)), pause(429, Some(9999)), pause(429, None), pause(503, Some(1))];
        assert_eq!(pauses, [Some(1), Some(7), Some(60), None, None]);
    }
}
