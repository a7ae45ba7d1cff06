//! podledger writes down how every tracked pod ended before the pod disappears. `docs/architecture.md` has the map.

pub mod admission;
pub mod cli;
pub mod cluster;
pub mod engine;
pub mod janitor;
pub mod ledger;
pub mod lifecycle;
pub mod metrics;
pub mod names;
pub mod outcome;
pub mod pod;
pub mod port;
pub mod runs;
pub mod settings;
pub mod text;
pub mod tls;
pub mod values;
