{{- /* A template, since Helm never upgrades what is under crds/. A test keeps the file equal to the Rust types. */ -}}
{{ .Files.Get "files/crd.json" | fromJson | toYaml }}
