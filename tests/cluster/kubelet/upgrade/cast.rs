//! Pods that start under one version of podledger and end under another.

use std::{fs, path::PathBuf};

use serde_json::{Value, json};
use testbed::{
    Bed,
    flyte::{
        FINALIZERS, Kind, Run, Saved,
        action::{self, Action},
    },
    merged,
    pod::{self, Pod},
};

use crate::{
    TEAM,
    jobs::Job,
    kubelet::{
        rollout::{scripted, tracked},
        stage::await_state,
    },
};

/// A pod, and the outcome that its record must have.
pub type Expected = (Pod, &'static str);

const AWAIT_CUE: &str = "until [ -e /cues/end ]; do /busybox sleep 1; done";

pub struct Cast {
    cues: PathBuf,
    /// Those that run until the cue.
    running: Vec<Expected>,
    /// Those that have ended and been deleted, but whose results Flyte has not saved.
    held: Vec<Expected>,
    done: Vec<Expected>,
    job: Job,
    map: Run,
    plain: Run,
    /// Each with the phase that it will end in.
    actions: Vec<(Action, &'static str)>,
}

pub fn delete_once_ended(pod: &Pod) {
    await_state(pod, "main", "terminated");
    pod.delete_if_present();
}

/// A real container in place of the scripted one, which keeps the variables that place it in its workflow.
fn flyte_pod(run: &Run, index: u32, changes: &Value) -> Pod {
    let mut changes = merged(json!({"metadata": {"finalizers": [FINALIZERS[3]]}}), changes);
    changes["spec"]["containers"][0]["env"] = run.manifest(index, 0)["spec"]["containers"][0]["env"].take();
    run.launch(index, &changes)
}

fn action_pod(action: &Action, changes: &Value) -> Pod {
    let owner = json!({"apiVersion": "flyte.org/v1", "kind": "TaskAction", "name": action.name, "uid": action.uid, "controller": true});
    let labels = json!({"flyte.org/run": action.run, "task-name": action::TASK, "attempt": "1"});
    let metadata = json!({"metadata": {"labels": labels, "ownerReferences": [owner]}});
    action.set_status(&action::status(&[("Executing", 0)]));
    Pod::create(&action.api, TEAM, &merged(merged(pod::plain(&format!("{}-0", action.name)), &metadata), changes))
}

impl Cast {
    /// The Job and the map task each have a pod that is recorded before this returns, so their runs span both versions.
    /// Only a version that knows Flyte 2 can hold its pods.
    pub fn start(bed: &Bed, name: &str, knows_flyte_2: bool) -> Self {
        let (api, cues) = (&bed.api, bed.sandbox.directory.join(name));
        fs::create_dir(&cues).unwrap();
        let with_cues = |script: &str| {
            let mut changes = scripted(script);
            changes["spec"]["volumes"] = json!([{"name": "cues", "hostPath": {"path": cues}}]);
            changes["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "cues", "mountPath": "/cues"}]);
            changes
        };
        let on_cue = |code: u8| with_cues(&format!("{AWAIT_CUE}; exit {code}"));

        let template = with_cues(&format!("[ $JOB_COMPLETION_INDEX = 0 ] || {AWAIT_CUE}"));
        let job =
            json!({"spec": {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "template": template}});
        let job = Job::create(api, &format!("{name}-job"), &job);
        let [early, late] = job.pods(2).try_into().ok().unwrap();
        let [map, plain] = ["map", "plain"].map(|it| Run::start(api, TEAM, &format!("{name}-{it}"), Kind::ArrayNode));
        let task = json!({"metadata": {"name": format!("{}-n2-0", plain.name), "labels": {"node-id": "n2"}}});
        let mut actions = Vec::new();
        let mut act = |run: &str, changes: &Value, phase| {
            let action = Action::root(api, TEAM, &format!("{name}-{run}"), &json!({}));
            let pod = action_pod(&action, changes);
            actions.push((action, phase));
            pod
        };

        let done = vec![
            (early, "Succeeded"),
            (flyte_pod(&map, 0, &scripted("true")), "Succeeded"),
            (Pod::create(api, TEAM, &tracked(name, name, "true")), "Succeeded"),
        ];
        let running = vec![
            (late, "Succeeded"),
            (flyte_pod(&map, 1, &on_cue(0)), "Succeeded"),
            (plain.launch(0, &merged(task, &on_cue(3))), "Failed"),
            (act("runs", &on_cue(3), "Failed"), "Failed"),
        ];
        // The first raises an exception, which only Flyte's saved state tells from a success.
        let mut held = vec![
            (flyte_pod(&map, 2, &scripted("true")), "Failed"),
            (flyte_pod(&map, 3, &scripted("exit 3")), "Failed"),
        ];
        if knows_flyte_2 {
            held.push((act("succeeds", &scripted("true"), "Completed"), "Succeeded"));
            held.push((act("fails", &scripted("exit 3"), "Failed"), "Failed"));
        }

        for (pod, _) in &running {
            await_state(pod, "main", "running");
        }
        held.iter().chain(&done[1..]).for_each(|(pod, _)| delete_once_ended(pod));
        map.save(&[Saved::Succeeded, Saved::Running, Saved::Running, Saved::Running]);
        for (pod, _) in &done {
            pod.await_released();
        }
        assert!(held.iter().all(|(pod, _)| pod::is_protected(&pod.get())));
        Self { cues, running, held, done, job, map, plain, actions }
    }

    /// Ends the pods, has their engines save the results, and deletes them.
    pub fn finish(self) -> Vec<Expected> {
        let is_subtask = |pod: &&Pod| pod.name.starts_with(&self.map.name);
        assert!(self.held.iter().map(|(pod, _)| pod).filter(is_subtask).all(Pod::exists), "a hold ended early");
        // This includes the pods that the first release did not track.
        for (pod, _) in &self.running {
            pod.await_protected();
        }
        fs::write(self.cues.join("end"), "").unwrap();
        for (pod, _) in &self.running {
            await_state(pod, "main", "terminated");
        }
        self.map.save(&[Saved::Succeeded, Saved::Succeeded, Saved::Failed, Saved::Failed]);
        for (action, phase) in &self.actions {
            action.set_status(&action::status(&[(phase, 0)]));
        }
        self.plain.abort();
        let all: Vec<_> = [self.running, self.held, self.done].concat();
        for (pod, _) in &all {
            pod.await_released();
        }
        self.job.delete("Background");
        // The first release records their pods as generic, and a live action would take the run's name from those.
        for (action, _) in &self.actions {
            action.abort();
        }
        for (pod, _) in &all {
            pod.delete_if_present();
        }
        all
    }
}
