//! What `release/publish` makes, pushed to a registry on loopback.

use std::{fs, path::PathBuf, process::Command};

use testbed::{PATIENCE, Process, Sandbox, output, wait_for};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
pub const PROJECT: &str = "https://example.com/Some-Team/podledger";

pub struct Release {
    _registry: Process,
    /// Its host and path.
    pub registry: String,
    /// Where its files are.
    pub directory: PathBuf,
}

/// Runs a build with its progress in sight. The seal has no network, so its tests do this before they enter.
pub fn build(script: &str) {
    assert!(Command::new(script).status().unwrap().success(), "{script} failed");
}

pub fn crane(sandbox: &Sandbox) -> Command {
    let mut command = sandbox.command("release/with-tools");
    command.arg("crane");
    command
}

/// It keeps the caller's Rust, but sees none of the caller's logins or clusters.
pub fn publish_command(sandbox: &Sandbox) -> Command {
    let mut command = Command::new("release/publish");
    command.envs(["DOCKER_CONFIG", "HELM_CONFIG_HOME"].map(|name| (name, &sandbox.directory)));
    command.env("KUBECONFIG", "/dev/null");
    command
}

impl Release {
    pub fn publish(sandbox: &Sandbox) -> Self {
        // crane speaks plain HTTP to this address, and not to the rest of loopback.
        let server = sandbox.spawn("registry", crane(sandbox).args(["registry", "serve", "--address=127.0.0.1:0"]));
        let port: u16 = wait_for("the registry listens", PATIENCE, || {
            server.log().split_once("serving on port ")?.1.split_once('\n')?.0.parse().ok()
        });
        let directory = sandbox.directory.join("dist");
        // With capitals, as the name of a GitHub repository can have.
        let arguments = [format!("127.0.0.1:{port}/Some-Team/"), format!("{PROJECT}/")];
        output(publish_command(sandbox).args(arguments).arg(&directory)).success();
        Self { _registry: server, registry: format!("127.0.0.1:{port}/some-team"), directory }
    }

    pub fn repository(&self) -> String {
        format!("{}/podledger", self.registry)
    }

    pub fn image(&self) -> String {
        format!("{}:{VERSION}", self.repository())
    }

    /// Helm's arguments for the chart in the registry.
    pub fn chart(&self) -> String {
        format!("oci://{}/charts/podledger --version {VERSION} --plain-http", self.registry)
    }

    /// The binary from the archive for `amd64` or `arm64`.
    pub fn unpack(&self, architecture: &str) -> PathBuf {
        let home = self.directory.with_file_name(architecture);
        fs::create_dir_all(&home).unwrap();
        output(Command::new("tar").arg("-xf").arg(self.archive(architecture)).current_dir(&home)).success();
        home.join("podledger")
    }

    pub fn archive(&self, architecture: &str) -> PathBuf {
        self.directory.join(format!("podledger-{VERSION}-linux-{architecture}.tar.gz"))
    }
}
