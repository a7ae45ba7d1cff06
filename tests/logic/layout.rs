//! The rules of `docs/architecture.md` that the compiler does not check.

use std::{fs, path::Path};

/// The files under `directory` that have one of these words outside their tests, in any letter case.
fn files_with(directory: &Path, words: &[&str]) -> Vec<String> {
    let mut files = Vec::new();
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            files.extend(files_with(&path, words));
            continue;
        }
        let text = fs::read_to_string(&path).unwrap().to_lowercase();
        let code = text.split("[cfg(test)]").next().unwrap();
        files.extend(words.iter().any(|word| code.contains(&word.to_lowercase())).then(|| path.display().to_string()));
    }
    files.sort();
    files
}

#[test]
fn outside_the_engines_only_public_names_mention_flyte() {
    let mut files = files_with("src".as_ref(), &["flyte", "propeller"]);
    files.retain(|file| !file.starts_with("src/engine/"));
    assert_eq!(files, ["src/ledger/record.rs", "src/metrics/mod.rs"]);
}

#[test]
fn the_core_has_no_io_clock_or_randomness() {
    let words = ["async ", "tokio", "tracing", "::now()", ".elapsed()", "HashSet", "RandomState", "Api,", "Api}"];
    for directory in ["src/janitor/core", "src/lifecycle", "src/outcome"] {
        assert_eq!(files_with(directory.as_ref(), &words), [""; 0]);
    }
    assert_eq!(
        files_with("src/janitor".as_ref(), &["HashMap"]),
        ["src/janitor/core/pods.rs"],
        "only it has a fixed hasher"
    );
    assert_eq!(files_with("src/janitor".as_ref(), &["tokio"]), ["src/janitor/driver.rs"]);
}
