//! What one check found.

use serde::Serialize;

/// It is a problem if there is something to fix.
#[derive(Serialize)]
pub struct Finding {
    pub found: String,
    /// Each command in it has a line to itself, between backticks.
    pub fix: Option<String>,
    /// Advice that is no problem.
    pub tip: Option<&'static str>,
}

pub fn fine(found: impl Into<String>) -> Finding {
    Finding { found: found.into(), fix: None, tip: None }
}

pub fn problem(found: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { found: found.into(), fix: Some(fix.into()), tip: None }
}

/// The command, if this line of a fix is one.
pub fn command(line: &str) -> Option<&str> {
    line.strip_prefix('`')?.strip_suffix('`')
}
