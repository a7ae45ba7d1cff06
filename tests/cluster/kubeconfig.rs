//! podledger takes the kubeconfigs that kubectl takes, and says what is wrong with the others.

use std::{fs, path::Path, process::Command};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use testbed::{Bed, NAMESPACE, in_parallel, merged, output, tools, values};

use crate::{TEAM, client::assert_sentence, installed};

/// Writes a kubeconfig for the testbed with these changes to its cluster and its user. Its paths are relative.
fn write(bed: &Bed, name: &str, cluster: &Value, user: &Value) {
    let cluster = merged(json!({"server": bed.api.url, "certificate-authority": "apiserver.crt"}), cluster);
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "here",
        "clusters": [{"name": "here", "cluster": cluster}],
        "users": [{"name": "me", "user": merged(json!({"tokenFile": "podledger.token"}), user)}],
        "contexts": [
            {"name": "here", "context": {"cluster": "here", "user": "me", "namespace": TEAM}},
            {"name": "blank", "context": {"cluster": "here", "user": "me", "namespace": ""}},
        ],
    });
    bed.sandbox.write(name, serde_saphyr::to_string(&config).unwrap());
}

/// The program with `KUBECONFIG` set to a list of files in the sandbox.
fn with_list(bed: &Bed, program: &Path, list: &str) -> Command {
    let mut command = bed.sandbox.command(program);
    command.current_dir(&bed.sandbox.directory).env("KUBECONFIG", list);
    // Without this, a kubectl that finds no cluster in those files would call localhost:8080.
    command.env("KUBERNETES_MASTER", format!("http://{}", bed.sandbox.address()));
    command
}

fn write_files(bed: &Bed) {
    let (token, same) = (bed.token(NAMESPACE, "podledger"), json!({}));
    let read = |name: &str| fs::read_to_string(bed.sandbox.directory.join(name)).unwrap();
    for (name, content) in [
        ("lf", format!("{token}\n")),
        ("crlf", format!(" {token}\r\n")),
        ("two-lines", format!("{token}\n{token}\n")),
        ("no-lines", "\n".into()),
    ] {
        bed.sandbox.write(&format!("{name}.token"), content);
        write(bed, name, &same, &json!({"tokenFile": format!("{name}.token")}));
    }
    write(bed, "good", &same, &same);
    write(bed, "both-tokens", &same, &json!({"token": "expired"}));
    write(bed, "no-token-file", &same, &json!({"tokenFile": "absent.token"}));
    write(bed, "broken-token", &same, &json!({"tokenFile": null, "token": "hunter2\nhunter2"}));
    let blank_user =
        json!({"token": token, "tokenFile": "", "client-certificate": "", "client-key-data": "", "as": ""});
    write(bed, "blanks", &json!({"certificate-authority-data": "", "tls-server-name": ""}), &blank_user);
    let mut wrapped = BASE64_STANDARD.encode(read("apiserver.crt"));
    wrapped.insert(76, '\n');
    write(bed, "wrapped", &json!({"certificate-authority": null, "certificate-authority-data": wrapped}), &same);
    let address = bed.api.url.trim_start_matches("https://");
    for (name, server) in [
        ("slash", format!("{}/", bed.api.url)),
        ("no-scheme", address.into()),
        ("no-port", bed.sandbox.ip.to_string()),
        ("with-path", format!("{address}/k8s")),
        ("other-scheme", format!("tcp://{address}")),
    ] {
        write(bed, name, &json!({"server": server}), &same);
    }
    bed.sandbox.write("windows", format!("\u{feff}{}", read("good").replace('\n', "\r\n")));
    bed.sandbox.write("empty", "");
    bed.sandbox.write("comment", "# nothing yet\n");
    bed.sandbox
        .write("unset", "apiVersion: v1\nkind: Config\nclusters: null\ncurrent-context: \"\"\npreferences: {}\n");
    bed.sandbox.write("chooser", "current-context: blank\n");
    bed.sandbox.write("not-yaml", "users:\n- name: me\n  user: {token: hunter2\nclusters: [\n");
    fs::create_dir_all(bed.sandbox.directory.join(".kube")).unwrap();
    write(
        bed,
        ".kube/config",
        &json!({"certificate-authority": "../apiserver.crt"}),
        &json!({"tokenFile": "../lf.token"}),
    );
}

#[test]
fn what_kubectl_takes_works_and_the_rest_gets_a_clear_error() {
    let bed = installed(&values());
    write_files(&bed);
    let blanks = bed.sandbox.directory.join("blanks").display().to_string();
    let taken: [(&str, &[&str], &str); _] = [
        ("missing:good", &[], TEAM),
        ("good:missing/too", &[], TEAM),
        (":good::good:", &[], TEAM),
        ("empty:comment:unset:good", &[], TEAM),
        ("unset:chooser:good", &[], "default"),
        ("missing:unset:good", &["--context", "blank"], "default"),
        ("good", &["--context", "", "--kubeconfig", ""], TEAM),
        ("not-yaml", &["--kubeconfig", "crlf"], TEAM),
        ("", &[], TEAM),
        ("lf", &[], TEAM),
        ("both-tokens", &[], TEAM),
        ("blanks", &[], TEAM),
        (&blanks, &[], TEAM),
        ("wrapped", &[], TEAM),
        ("slash", &[], TEAM),
        ("windows", &[], TEAM),
    ];
    in_parallel(taken, |(list, flags, namespace)| {
        for (program, words) in [(&tools::program("kubectl"), &["get", "pods"][..]), (&bed.binary, &["status"])] {
            let answer = output(with_list(&bed, program, list).args(words).args(flags));
            assert!(
                answer.code == Some(0) && answer.stderr.contains(namespace),
                "{list} {flags:?} {words:?}: {answer:?}"
            );
        }
    });

    for (list, flags, cause) in [
        ("no-scheme", &[][..], "must start with https://"),
        ("no-port", &[], "must start with https://"),
        ("other-scheme", &[], "must start with https://"),
        ("with-path", &[], "https://HOST"),
        ("two-lines", &[], "two-lines.token must be one line"),
        ("no-lines", &[], "no-lines.token must be one line"),
        ("broken-token", &[], "token must be one line"),
        ("no-token-file", &[], "cannot read absent.token"),
        ("good:not-yaml", &[], "not-yaml: "),
        ("missing:empty:unset", &[], "no kubeconfig sets a current context"),
        ("good", &["--kubeconfig", "missing"], "cannot read missing"),
        ("good", &["--context", "other"], "no context named \"other\""),
    ] {
        let addresses = ["webhook", "metrics"].map(|port| format!("--{port}-addr={}", bed.sandbox.address()));
        for words in [&["status"][..], &["serve", &addresses[0], &addresses[1]]] {
            let answer = output(with_list(&bed, &bed.binary, list).args(words).args(flags));
            assert!(answer.code == Some(1) && !answer.stderr.contains("hunter2"), "{list}: {answer:?}");
            assert_sentence(answer, cause);
        }
    }

    let untidy = "missing::unset:crlf";
    let mut completion = with_list(&bed, &bed.binary, untidy);
    completion.env("PODLEDGER_COMPLETE", "fish").args(["--", "podledger", "status", "-n", "kube-s"]);
    assert_eq!(output(&mut completion).success().trim(), "kube-system");

    let metrics = bed.sandbox.address();
    let mut serve = bed.server_command(&bed.api.url, bed.webhook, metrics);
    serve.current_dir(&bed.sandbox.directory).env("KUBECONFIG", untidy);
    let server = testbed::Server::spawn(&bed.sandbox, serve, bed.webhook, metrics);
    server.await_leader();
    bed.await_admission();
}
