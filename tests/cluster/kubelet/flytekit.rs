//! Real flytekit tasks in containers, started as Flyte starts them. Python comes from the machine, read-only.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};
use testbed::{output, pod::Pod};

use super::{
    node::BUSYBOX,
    stage::{Stage, await_pod, await_state, running},
};

const TASKS: &str = r#"
import pathlib, time
from flytekit import task

@task
def raises():
    raise ValueError("no such shard")

@task
def waits():
    pathlib.Path("/task/started").touch()
    time.sleep(999)
"#;

pub fn venv() -> PathBuf {
    let venv = env::var_os("FLYTEKIT_VENV").expect("FLYTEKIT_VENV should name a virtual environment with flytekit");
    fs::canonicalize(venv).unwrap()
}

pub struct Task {
    pub pod: Pod,
    /// What the container has as `/task`.
    directory: PathBuf,
}

impl Task {
    pub fn create(stage: &Stage, name: &str, function: &str) -> Self {
        let (sandbox, venv) = (&stage.node.bed.sandbox, venv());
        let directory = sandbox.directory.join(name);
        fs::create_dir(&directory).unwrap();
        fs::write(directory.join("tasks.py"), TASKS).unwrap();
        fs::write(directory.join("inputs.pb"), "").unwrap();
        output(sandbox.command("tar").args(["-czf", "code.tar.gz", "tasks.py"]).current_dir(&directory)).success();

        let python = fs::canonicalize(venv.join("bin/python")).unwrap();
        let mut shared = vec![Path::new("/usr"), "/lib".as_ref(), "/lib64".as_ref(), &venv];
        shared.extend(python.ancestors().nth(2).filter(|prefix| !prefix.starts_with("/usr")));
        let mounts = shared.iter().map(|path| (*path, *path, true)).chain([(&*directory, "/task".as_ref(), false)]);
        let (volumes, mounts): (Vec<Value>, Vec<Value>) = mounts
            .enumerate()
            .map(|(number, (from, to, is_read_only))| {
                let name = format!("v{number}");
                (
                    json!({"name": name, "hostPath": {"path": from}}),
                    json!({"name": name, "mountPath": to, "readOnly": is_read_only}),
                )
            })
            .unzip();
        let command = format!(
            "pyflyte-fast-execute --additional-distribution /task/code.tar.gz --dest-dir /code -- \
             pyflyte-execute --inputs /task/inputs.pb --output-prefix /task/out --raw-output-data-prefix /task/raw \
             --resolver flytekit.core.python_auto_container.default_task_resolver -- task-module tasks task-name {function}"
        );
        let mut env = vec![
            json!({"name": "PATH", "value": format!("{}/bin:/usr/bin", venv.display())}),
            json!({"name": "HOME", "value": "/task"}),
        ];
        for name in [
            "EXECUTION_PROJECT",
            "EXECUTION_DOMAIN",
            "EXECUTION_ID",
            "TASK_PROJECT",
            "TASK_DOMAIN",
            "TASK_NAME",
            "TASK_VERSION",
        ] {
            env.push(json!({"name": format!("FLYTE_INTERNAL_{name}"), "value": "test"}));
        }
        let main = json!({
            "name": "main", "image": BUSYBOX, "command": command.split(' ').collect::<Vec<_>>(), "workingDir": "/code",
            "env": env, "volumeMounts": mounts, "terminationMessagePolicy": "FallbackToLogsOnError",
        });
        let spec = json!({"volumes": volumes, "terminationGracePeriodSeconds": 20});
        Self { pod: stage.create(name, &running(&[main], &spec)), directory }
    }

    /// Returns once the task's own code runs.
    pub fn waiting(stage: &Stage, name: &str) -> Self {
        let task = Self::create(stage, name, "waits");
        await_state(&task.pod, "main", "running");
        await_pod(&task.pod, "runs its task", |pod| {
            assert_eq!(pod["status"]["phase"], "Running", "{}", pod["status"]);
            task.directory.join("started").exists()
        });
        task
    }

    /// Kills the task's process, and leaves the wrapper that started it to report that.
    pub fn kill(&self, stage: &Stage) {
        let wrapper = stage.process_of(&self.pod, "main");
        let child = fs::read_to_string(format!("/proc/{wrapper}/task/{wrapper}/children")).unwrap();
        stage.signal_process(child.trim(), "KILL");
    }

    /// A file that flytekit left for Flyte.
    pub fn output(&self, name: &str) -> Option<String> {
        fs::read(self.directory.join("out").join(name)).ok().map(|bytes| String::from_utf8_lossy(&bytes).into())
    }
}
