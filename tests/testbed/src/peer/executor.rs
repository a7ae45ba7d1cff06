//! Flyte 2's executor, whose binary `FLYTE2_EXECUTOR_BIN` names, and its runs.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    thread,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::{Setup, Stage, TEAM, proto};
use crate::flyte::action::{self, Action};

/// Stands in for Flyte's run service, which the executor must be able to tell of each change.
fn acknowledge_all(mut stream: &TcpStream) -> io::Result<()> {
    let (mut input, mut length) = (BufReader::new(stream), 0);
    loop {
        let mut line = String::new();
        if input.read_line(&mut line)? == 0 {
            return Ok(());
        }
        if let Some(value) = line.strip_prefix("Content-Length:") {
            length = value.trim().parse().unwrap();
        } else if line == "\r\n" {
            io::copy(&mut input.by_ref().take(std::mem::take(&mut length)), &mut io::sink())?;
            stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-type: application/proto\r\ncontent-length: 0\r\n\r\n")?;
        }
    }
}

pub fn stage(setup: Setup, binary: &str) -> Stage {
    let stage = Stage::new(setup, binary);
    let sandbox = &stage.bed.sandbox;
    action::install(&stage.bed);
    let listener = TcpListener::bind(sandbox.address()).unwrap();
    let service = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            thread::spawn(move || acknowledge_all(&stream));
        }
    });
    let config = json!({
        "executor": {
            "EventsServiceURL": service, "cacheServiceURL": service, "metricsBindAddress": "0", "healthProbeBindAddress": "0",
            // Its default of 512 swamps an API server that shares two cores.
            "maxConcurrentReconciles": 8,
        },
        "webhook": {
            "localCert": true, "certDir": sandbox.directory.join("certificates"), "listenPort": 9443, "cacheInvalidationPort": 0,
            "disableCreateMutatingWebhookConfig": true, "secretManagerType": "K8s",
        },
    });
    let mut command = stage.command("FLYTE2_EXECUTOR_BIN", config);
    command.env("KUBECONFIG", stage.kubeconfig(action::ACCOUNT)).env("POD_NAMESPACE", "flyte");
    stage.start_controller(command);
    stage
}

pub fn spec(run: &str, retries: usize) -> Value {
    json!({
        "inputUri": "file://data/inputs.pb", "runOutputBase": format!("file://data/{run}"),
        "taskTemplate": BASE64_STANDARD.encode(proto::task_template(action::TASK, retries, b"")),
    })
}

pub fn submit(stage: &Stage, run: &str, retries: usize) -> Action {
    Action::root(&stage.bed.api, TEAM, run, &spec(run, retries))
}
