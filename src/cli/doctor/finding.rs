//! What one check found.

use serde::Serialize;

/// It is a problem if there is something to fix.
#[derive(Serialize)]
pub struct Finding {
    pub found: String,
    pub fix: Option<String>,
}

pub fn fine(found: impl Into<String>) -> Finding {
    Finding { found: found.into(), fix: None }
}

pub fn problem(found: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { found: found.into(), fix: Some(fix.into()) }
}
