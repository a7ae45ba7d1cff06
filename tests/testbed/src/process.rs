//! Child processes that cannot outlive us, however we end.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::PipeWriter,
    net::{Ipv4Addr, SocketAddr},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::atomic::{AtomicU16, Ordering},
    thread,
};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use serde_json::Value;

/// A scratch directory, a loopback address and a process group of their own.
///
/// The group's leader waits on a pipe from us. When that closes, even by `kill -9`, it removes the directory and
/// kills the group.
pub struct Sandbox {
    pub directory: PathBuf,
    pub ip: Ipv4Addr,
    next_port: AtomicU16,
    reaper: Child,
}

impl Default for Sandbox {
    fn default() -> Self {
        let directory = tempfile::Builder::new().prefix("podledger-testbed-").tempdir().unwrap().keep();
        let mut reaper = Command::new("sh");
        reaper.args(["-c", r#"read _; rm -rf "$0"; kill -9 0"#]).arg(&directory).process_group(0);
        let reaper = reaper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        // No two living processes share an id, so no two sandboxes share an address.
        let ip = Ipv4Addr::from(u32::from(Ipv4Addr::new(127, 1, 0, 0)) + reaper.id());
        Self { directory, ip, next_port: AtomicU16::new(21_000), reaper }
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // Waiting closes the pipe first.
        let _ = self.reaper.wait();
    }
}

impl Sandbox {
    pub fn address(&self) -> SocketAddr {
        (self.ip, self.next_port.fetch_add(1, Ordering::Relaxed)).into()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let (path, partial) = (self.directory.join(name), self.directory.join(format!("{name}.partial")));
        fs::write(&partial, content).and_then(|()| fs::rename(&partial, &path)).unwrap();
        path
    }

    /// With none of the caller's settings, so that nothing can reach the caller's own cluster.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).env("HOME", &self.directory);
        command.process_group(self.reaper.id().cast_signed()).stdin(Stdio::null());
        command
    }

    /// The log is appended to, so it spans restarts.
    pub fn spawn(&self, name: &str, command: &mut Command) -> Process {
        self.spawn_into(name, command, None)
    }

    /// With a pipe, only stderr goes to the log.
    pub(crate) fn spawn_into(&self, name: &str, command: &mut Command, stdout: Option<PipeWriter>) -> Process {
        let log = self.directory.join(format!("{name}.log"));
        let file = File::options().create(true).append(true).open(&log).unwrap();
        let stdout = stdout.map_or_else(|| file.try_clone().unwrap().into(), Stdio::from);
        let child = command.stdout(stdout).stderr(file).spawn();
        Process { child: child.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}")), log }
    }
}

pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    pub fn stop(&mut self) -> ExitStatus {
        if self.exit_status().is_none() {
            self.signal(Signal::TERM);
        }
        crate::wait_for("the process has stopped", crate::PATIENCE, || self.exit_status())
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into()
    }

    pub fn cpu_seconds(&self) -> f64 {
        let threads = fs::read_dir(format!("/proc/{}/task", self.id())).unwrap();
        let nanoseconds =
            |thread: &Path| fs::read_to_string(thread.join("schedstat")).ok()?.split(' ').next()?.parse::<f64>().ok();
        threads.filter_map(|thread| nanoseconds(&thread.ok()?.path())).sum::<f64>() / 1e9
    }

    pub fn peak_mib(&self) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().filter(|line| !line.contains(r#""event":"record""#)).collect();
            let tail: Vec<_> = lines[lines.len().saturating_sub(8)..]
                .iter()
                .map(|line| &line[..line.floor_char_boundary(400)])
                .collect();
            eprintln!("--- the end of {}\n{}", self.log.display(), tail.join("\n"));
        }
    }
}

#[derive(Debug)]
pub struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn output(command: &mut Command) -> Output {
    let done = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Output { code: done.status.code(), stdout: text(&done.stdout), stderr: text(&done.stderr) }
}

impl Output {
    /// The output of a command that must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    /// The complaint of a command that must have failed.
    #[track_caller]
    pub fn failure(self) -> String {
        assert_ne!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self.stderr
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.success()).unwrap()
    }
}
