//! A running `podledger serve`.

use std::{
    io::{self, PipeReader},
    net::SocketAddr,
    process::Command,
};

use serde_json::Value;

use crate::{Client, Process, Sandbox, text, wait_until};

pub struct Server {
    pub process: Process,
    pub webhook: SocketAddr,
    pub metrics: SocketAddr,
    pub command: Command,
    probes: Client,
}

impl Server {
    pub fn spawn(sandbox: &Sandbox, mut command: Command, webhook: SocketAddr, metrics: SocketAddr) -> Self {
        let process = sandbox.spawn(&format!("podledger-{}", metrics.port()), &mut command);
        Self { process, webhook, metrics, command, probes: Client::new(format!("http://{metrics}"), String::new()) }
    }

    /// `kill -9`, unless it has ended, and a new start.
    pub fn restart(&mut self, sandbox: &Sandbox) {
        self.process.kill();
        self.process = sandbox.spawn(&format!("podledger-{}", self.metrics.port()), &mut self.command);
    }

    /// A restart with stdout a pipe, which stays open and unread while the result is kept.
    pub fn restart_into_pipe(&mut self, sandbox: &Sandbox) -> PipeReader {
        let (reader, writer) = io::pipe().unwrap();
        self.process.kill();
        self.process =
            sandbox.spawn_into(&format!("podledger-{}", self.metrics.port()), &mut self.command, Some(writer));
        reader
    }

    pub fn answers(&self, path: &str) -> bool {
        self.probes.get(path).is_ok()
    }

    #[track_caller]
    pub fn await_ready(&self) {
        wait_until("podledger is ready", || self.answers("/readyz"));
    }

    #[track_caller]
    pub fn await_leader(&self) {
        self.await_metric("podledger_leader", 1);
    }

    /// The sum of the series that start with `name`, which may go on into the labels.
    pub fn metric(&self, name: &str) -> f64 {
        let page = self.probes.get("/metrics").body;
        text(&page)
            .lines()
            .filter(|line| line.starts_with(name))
            .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
            .sum()
    }

    #[expect(clippy::cast_possible_truncation, reason = "counts are whole")]
    pub fn count(&self, name: &str) -> i64 {
        self.metric(name) as i64
    }

    /// Waits until the metric has reached `least`.
    #[track_caller]
    pub fn await_metric(&self, name: &str, least: i64) {
        wait_until(&format!("{name} is at least {least}"), || self.count(name) >= least);
    }

    /// Waits until exactly so many pods are in that state.
    #[track_caller]
    pub fn await_pods(&self, state: &str, count: i64) {
        wait_until(&format!("{count} pods are {state}"), || {
            self.count(&format!("podledger_pods{{state=\"{state}\"}}")) == count
        });
    }

    /// Every whole line must be JSON.
    pub fn log(&self) -> Vec<Value> {
        let log = self.process.log();
        let lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        lines.map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}"))).collect()
    }

    pub fn logged_records(&self) -> Vec<Value> {
        self.log().into_iter().filter(|line| line["event"] == "record").collect()
    }

    pub fn logged_errors(&self) -> Vec<Value> {
        self.log().into_iter().filter(|line| !["INFO", "DEBUG"].contains(&text(&line["level"]))).collect()
    }
}
