//! The names that podledger puts on pods. They are a contract with users.

pub const FINALIZER: &str = "podledger.io/record";
/// Signs every write, so that a pod's `managedFields` show whether podledger has touched it.
pub const FIELD_MANAGER: &str = "podledger";
/// The reasons of the Events that podledger puts on a pod that it cannot let go.
pub const RECORD_REFUSED: &str = "RecordRefused";
pub const PATCH_REFUSED: &str = "ReleaseRefused";

pub mod label {
    pub const TRACK: &str = "podledger.io/track";
    pub const ENGINE: &str = "podledger.io/engine";
    pub const RUN: &str = "podledger.io/run";
    pub const STEP: &str = "podledger.io/step";
    pub const INDEX: &str = "podledger.io/index";
    pub const ATTEMPT: &str = "podledger.io/attempt";
    pub const OWNER_UID: &str = "podledger.io/owner-uid";
    pub const OUTCOME: &str = "podledger.io/outcome";
    /// Marks an unfinished pod that a person released, so that no janitor protects it again.
    pub const RELEASED: &str = "podledger.io/released";

    /// Whether the API server accepts `value`. One invalid value would get the whole pod refused.
    pub fn is_valid(value: &str) -> bool {
        let is_edge = |byte: Option<u8>| byte.is_some_and(|byte| byte.is_ascii_alphanumeric());
        value.len() <= 63
            && is_edge(value.bytes().next())
            && is_edge(value.bytes().last())
            && value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    }
}
