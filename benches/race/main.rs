//! podledger beside Kubernetes' Job controller and the API server's own limit. `docs/performance.md` has the figures.
//!
//! `cargo bench` runs the race. `cargo bench -- NAME…` runs other parts, and `all` runs every one.

#![expect(clippy::unwrap_used, reason = "a benchmark that cannot go on has nothing to report")]

mod admission;
mod backlog;
mod client;
mod footprint;
mod job;
mod largest;
mod latency;
mod load;
mod maps;
mod rounds;

use std::process::ExitCode;

const PARTS: [(&str, fn()); 21] = [
    ("race", backlog::race),
    ("backlog", backlog::alone),
    ("steady", latency::steady),
    ("shapes", backlog::shapes),
    ("large", backlog::large),
    ("trickle", latency::trickle),
    ("flyte", latency::flyte),
    ("handover", latency::handover),
    ("fairness", latency::fairness),
    ("admission", admission::run),
    ("live", footprint::live_pods),
    ("workflows", footprint::workflows),
    ("actions", footprint::actions),
    ("updates", admission::updates),
    ("large-runs", client::large_runs),
    ("small-runs", client::small_runs),
    ("largest", largest::run),
    ("array-node", maps::array_node),
    ("small-map", maps::small_map),
    ("legacy", maps::legacy),
    ("flyte2", maps::flyte2),
];

fn main() -> ExitCode {
    let mut wanted: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    if wanted.is_empty() {
        wanted = vec!["race".into(), "steady".into()];
    }
    if let Some(unknown) = wanted.iter().find(|name| *name != "all" && !PARTS.iter().any(|(part, _)| part == name)) {
        eprintln!("There is no part named {unknown}. Choose from all, {}.", PARTS.map(|(name, _)| name).join(", "));
        return ExitCode::FAILURE;
    }
    for (name, run) in PARTS.iter().filter(|(part, _)| wanted.iter().any(|name| name == part || name == "all")) {
        println!("== {name}");
        run();
    }
    ExitCode::SUCCESS
}
