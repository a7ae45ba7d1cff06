//! The files, the image and the chart that people install.

pub mod release;

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use serde_json::{Value, json};
use testbed::{
    Sandbox,
    flyte::{FINALIZERS, Kind, Run, Saved},
    items, output, pod, text, tools, values,
};

use self::release::{PROJECT, Release, VERSION, build, crane, publish_command};
use crate::{TEAM, assert_fields, bare};

/// Each with its number in an ELF header.
const ARCHITECTURES: [(&str, u8); 2] = [("amd64", 62), ("arm64", 183)];

#[test]
fn a_mistyped_registry_or_url_is_refused_before_anything_is_built() {
    let sandbox = Sandbox::default();
    for (arguments, complaint) in [
        (&["127.0.0.1:1"][..], "expected a registry, and the URL"),
        (&["", PROJECT], "'' is not a registry's host and path"),
        (&["https://127.0.0.1:1/team", PROJECT], "is not a registry's host and path"),
        (&["127.0.0.1:1/team/podledger:1", PROJECT], "is not a registry's host and path"),
        (&["127.0.0.1:1", "podledger"], "'podledger' is not a URL"),
    ] {
        let said = output(publish_command(&sandbox).args(arguments)).failure();
        assert!(said.contains(complaint), "{said}");
    }
}

/// What the Dockerfile gives its image.
fn dockerfile_settings() -> Value {
    let file = fs::read_to_string("Dockerfile").unwrap();
    let after = |word| file.lines().find_map(|line| line.strip_prefix(word)).unwrap();
    let list = |word| serde_json::from_str::<Value>(after(word)).unwrap();
    json!({"User": after("USER "), "Entrypoint": list("ENTRYPOINT "), "Cmd": list("CMD ")})
}

fn assert_image_has_each_binary(sandbox: &Sandbox, release: &Release) {
    let index = output(crane(sandbox).args(["manifest", &release.image()])).json();
    let platforms: Vec<_> = items(&index["manifests"]).iter().map(|it| it["platform"].clone()).collect();
    assert_eq!(platforms, ARCHITECTURES.map(|(name, _)| json!({"os": "linux", "architecture": name})));
    for (architecture, machine) in ARCHITECTURES {
        let pull = |verb: &str| {
            let mut command = crane(sandbox);
            command.args([verb, &release.image(), &format!("--platform=linux/{architecture}")]);
            command
        };
        assert_fields(&output(&mut pull("config")).json()["config"], &dockerfile_settings());
        let layer = sandbox.directory.join("layer.tar");
        output(pull("export").arg(&layer)).success();
        let (pulled, path) =
            (Command::new("tar").arg("-xOf").arg(layer).output().unwrap(), release.unpack(architecture));
        let binary = fs::read(&path).unwrap();
        assert!(pulled.stdout == binary, "the image and the archive differ for {architecture}");
        assert!(binary[18] == machine && binary.len() < 25_000_000);
        let headers = output(Command::new("readelf").args(["--segments", "--dynamic"]).arg(&path)).success();
        assert!(!headers.contains("INTERP") && !headers.contains("NEEDED"), "{headers}");
        assert!(path.with_file_name("LICENSE").exists());
    }
}

fn assert_checksums_and_krew_name_each_file(release: &Release) {
    let checked = output(Command::new("sha256sum").args(["--check", "SHA256SUMS"]).current_dir(&release.directory));
    assert_eq!(checked.success().lines().count() + 1, fs::read_dir(&release.directory).unwrap().count());
    let read = |name| fs::read_to_string(release.directory.join(name)).unwrap();
    let plugin: Value = serde_saphyr::from_str(&read("podledger.yaml")).unwrap();
    assert_eq!(plugin["spec"]["version"], format!("v{VERSION}"));
    for (at, (architecture, _)) in ARCHITECTURES.into_iter().enumerate() {
        let (platform, archive) = (&plugin["spec"]["platforms"][at], release.archive(architecture));
        let name = archive.file_name().unwrap().display();
        let selector = json!({"matchLabels": {"os": "linux", "arch": architecture}});
        assert_fields(
            platform,
            &json!({"selector": selector, "uri": format!("{PROJECT}/releases/download/v{VERSION}/{name}"), "bin": "podledger"}),
        );
        assert!(read("SHA256SUMS").lines().any(|line| line == format!("{}  {name}", text(&platform["sha256"]))));
    }
}

fn assert_chart_names_the_image_unless_told_otherwise(sandbox: &Sandbox, release: &Release) {
    for helm in [tools::HELM_3.program("helm"), tools::program("helm")] {
        let chart = output(sandbox.command(&helm).args(format!("show chart {}", release.chart()).split(' '))).success();
        assert!(chart.contains(&format!("podledger.io/chart: oci://{}/charts/podledger\n", release.registry)));
        assert!(chart.contains(&format!("podledger.io/runbook-base-url: {PROJECT}/blob/v{VERSION}\n")));
        for (settings, expected) in [
            ("", release.image()),
            ("image.tag=mine", format!("{}:mine", release.repository())),
            ("image.repository=example.com/own", format!("example.com/own:{VERSION}")),
            ("image.repository=example.com/own,image.tag=mine", "example.com/own:mine".into()),
        ] {
            let arguments = format!("template podledger {} --kube-version=1.34.3 --set={settings}", release.chart());
            let rendered = output(sandbox.command(&helm).args(arguments.split(' '))).success();
            let images: Vec<_> = rendered.lines().filter_map(|line| line.trim().strip_prefix("image: ")).collect();
            // The server's, and the two hooks'.
            assert_eq!(images, [&format!("\"{expected}\""); 3]);
        }
    }
}

#[test]
#[ignore = "needs micromamba and rustup, and builds a release"]
fn a_release_has_every_part_and_they_agree() {
    build("release/binaries");
    let sandbox = Sandbox::default();
    let release = Release::publish(&sandbox);
    assert_image_has_each_binary(&sandbox, &release);
    assert_checksums_and_krew_name_each_file(&release);
    assert_chart_names_the_image_unless_told_otherwise(&sandbox, &release);
}

#[test]
#[ignore = "needs micromamba, rustup and qemu-user, and builds a release"]
fn the_arm_binary_admits_holds_records_and_reports() {
    build("release/binaries");
    let mut bed = bare();
    let binary = Release::publish(&bed.sandbox).unpack("arm64");
    bed.binary = bed.sandbox.write("emulated", format!("#!/bin/sh\nexec qemu-aarch64 '{}' \"$@\"", binary.display()));
    fs::set_permissions(&bed.binary, fs::Permissions::from_mode(0o755)).unwrap();
    bed.install(&values());
    let server = bed.serve();

    let run = Run::start(&bed.api, TEAM, "on-arm", Kind::ArrayNode);
    let pods = run.launch_all(40, &[FINALIZERS[3]]);
    let (saved, fields): (Vec<_>, Vec<_>) = [
        (Saved::Succeeded, json!({"outcome": "Succeeded", "cpu": 4, "memoryLimit": 56_u64 << 30})),
        (Saved::Failed, json!({"outcome": "Failed", "reason": "TaskError"})),
    ]
    .into_iter()
    .cycle()
    .take(pods.len())
    .unzip();
    for pod in &pods {
        pod.await_protected();
        pod.set_status(&pod::exited(0)).delete();
    }
    server.await_pods("held", 40);
    run.save(&saved);
    bed.api.await_no_pods(TEAM);

    let records = bed.api.records(TEAM);
    for (pod, fields) in pods.iter().zip(&fields) {
        assert_fields(pod.record_in(&records), fields);
    }
    let counts = &bed.podledger("status on-arm -n team -o json").json()["steps"][0]["counts"];
    assert_fields(counts, &json!({"succeeded": 20, "failed": 20}));
    assert_eq!(server.logged_errors(), [] as [Value; 0]);
}
