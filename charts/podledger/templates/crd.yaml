{{- /* A template, since Helm never upgrades what is under crds/. A test keeps the file equal to the Rust types. */ -}}
{{- $crd := .Files.Get "files/crd.json" | fromJson }}
{{- $name := $crd.metadata.name }}
{{- $kept := lookup $crd.apiVersion $crd.kind "" $name }}
{{- $us := printf "%s -n %s" .Release.Name .Release.Namespace }}
{{- if or (not $kept) (eq (include "podledger.releaseOf" $kept) $us) }}
{{ toYaml $crd }}
{{- else }}
  {{- /* An uninstall keeps the CRD, marked as that release's, and Helm lets no other release write it. */}}
  {{- range (lookup "admissionregistration.k8s.io/v1" "MutatingWebhookConfiguration" "" "").items }}
    {{- $release := include "podledger.releaseOf" . }}
    {{- if and (eq (dig "metadata" "labels" "app.kubernetes.io/name" "" .) "podledger") $release (ne $release $us) }}
      {{- fail (printf "podledger is already installed, and two would undo each other's work. Upgrade that release, or remove it first:\n  helm uninstall %s" $release) }}
    {{- end }}
  {{- end }}
  {{- /* So it is used as it is, for as long as nothing in it has to change. */}}
  {{- if ne (toJson (first $kept.spec.versions).schema) (toJson (first $crd.spec.versions).schema) }}
    {{- $owner := printf "meta.helm.sh/release-name=%s meta.helm.sh/release-namespace=%s" .Release.Name .Release.Namespace }}
    {{- $command := printf "kubectl annotate crd %s --overwrite %s && kubectl label crd %s --overwrite app.kubernetes.io/managed-by=Helm" $name $owner $name }}
    {{- /* Helm 4 takes over the fields that Helm 3 wrote when it installs, but not when it upgrades. */}}
    {{- $force := and .Release.IsUpgrade (not (hasPrefix "v3" .Capabilities.HelmVersion.Version)) | ternary ", with --server-side=true --force-conflicts" "." }}
    {{- fail (printf "The PodLedger CRD was left by another install, and this version has to update it. Hand it to this release, which keeps every record:\n  %s\nThen run your Helm command again%s" $command $force) }}
  {{- end }}
{{- end }}
