{{/* Short enough for the suffixes that are added to it. */}}
{{- define "podledger.name" -}}
{{- $name := contains "podledger" .Release.Name | ternary .Release.Name (printf "%s-podledger" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "podledger.instance" -}}
app.kubernetes.io/name: podledger
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "podledger.selector" -}}
{{ include "podledger.instance" . }}
app.kubernetes.io/component: server
{{- end }}

{{- define "podledger.labels" -}}
{{ include "podledger.instance" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes the root context and a suffix for the name. */}}
{{- define "podledger.clusterMetadata" -}}
{{- $root := first . -}}
metadata:
  name: {{ include "podledger.name" $root }}{{ last . }}
  labels: {{- include "podledger.labels" $root | nindent 4 }}
{{- end }}

{{- define "podledger.metadata" -}}
{{ include "podledger.clusterMetadata" . }}
  namespace: {{ (first .).Release.Namespace | quote }}
{{- end }}

{{- define "podledger.secretName" -}}
{{ .Values.certificate.secretName | default (printf "%s-tls" (include "podledger.name" .)) }}
{{- end }}

{{/* With commas between them. */}}
{{- define "podledger.trackNamespaces" -}}
{{ .Values.trackNamespaces | join "," }}
{{- end }}

{{- define "podledger.namespaceSelector" -}}
matchExpressions:
  - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, {{ .Release.Namespace | quote }}]}
  {{- with include "podledger.trackNamespaces" . }}
  - {key: kubernetes.io/metadata.name, operator: In, values: {{ splitList "," . | toJson }}}
  {{- end }}
{{- end }}

{{/* flyte.serviceAccounts as one regular expression for usernames. */}}
{{- define "podledger.propellerPattern" -}}
{{- $patterns := list -}}
{{- range .Values.flyte.serviceAccounts -}}
{{- $account := . | replace "/" ":" | trimPrefix "system:serviceaccount:" -}}
{{- $account = contains ":" $account | ternary $account (printf "*:%s" $account) -}}
{{- $patterns = $account | replace "." "[.]" | replace "*" "[^:]*" | append $patterns -}}
{{- end -}}
^system:serviceaccount:({{ join "|" $patterns }})$
{{- end }}

{{/* The flags of `podledger serve`, as a YAML list. */}}
{{- define "podledger.flags" -}}
- --namespace={{ .Release.Namespace }}
- --name={{ include "podledger.name" . }}
- --webhook-addr={{ .Values.listenAddress }}:{{ .Values.webhook.port }}
- --metrics-addr={{ .Values.listenAddress }}:{{ .Values.metrics.port }}
- --mode={{ .Values.mode }}
{{- with include "podledger.trackNamespaces" . }}
- --track-namespaces={{ . }}
{{- end }}
{{- if eq .Values.logLevel "debug" }}
- --log-level=debug
{{- end }}
- --flyte-guard={{ .Values.flyte.guard }}
- --flyte-service-accounts={{ .Values.flyte.serviceAccounts | join "," }}
- --flyte-plain-tasks={{ .Values.flyte.plainTasks }}
- --flyte-hold-cap={{ .Values.flyte.holdCap }}
{{- range $key, $value := .Values.ledger }}
- --ledger-{{ kebabcase $key }}={{ $value }}
{{- end }}
- --cert-validity={{ .Values.certificate.validity }}
{{- if .Values.certificate.secretName }}
- --cert-secret={{ include "podledger.secretName" . }}
{{- end }}
{{- end }}

{{/* What the server's pods and the hooks' pods share. */}}
{{- define "podledger.pod" -}}
enableServiceLinks: false
securityContext: {{ toJson .Values.podSecurityContext }}
{{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" }}
{{- with get $.Values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "podledger.image" -}}
{{- $image := .Values.image -}}
{{ $image.repository }}{{ with $image.digest }}@{{ . }}{{ else }}:{{ $image.tag | default $.Chart.AppVersion }}{{ end }}
{{- end }}

{{/* Where Helm finds this chart. A released chart has its own address in an annotation. */}}
{{- define "podledger.chart" -}}
{{- with index .Chart.Annotations "podledger.io/chart" }}{{ . }} --version {{ $.Chart.Version }}{{ else }}charts/podledger{{ end }}
{{- end }}

{{/* The command that changes only the values that are added to it. */}}
{{- define "podledger.upgrade" -}}
helm upgrade {{ .Release.Name }} {{ include "podledger.chart" . }} -n {{ .Release.Namespace }} --reset-then-reuse-values
{{- end }}

{{/* The release that a live object belongs to, as `NAME -n NAMESPACE`, or nothing. */}}
{{- define "podledger.releaseOf" -}}
{{- $annotations := dig "metadata" "annotations" dict . }}
{{- with get $annotations "meta.helm.sh/release-name" }}{{ . }} -n {{ get $annotations "meta.helm.sh/release-namespace" }}{{ end }}
{{- end }}

{{- define "podledger.container" -}}
name: podledger
image: {{ include "podledger.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
command: [/podledger]
terminationMessagePolicy: FallbackToLogsOnError
securityContext: {{ toJson .Values.securityContext }}
resources: {{ toJson .Values.resources }}
{{- end }}

{{/*
A role and its binding. Takes root, suffix (of the role and of the account), rules, and optionally namespace, without
which it is cluster-wide, hook, for one that exists only while that hook runs, and annotations for the role.
*/}}
{{- define "podledger.grant" -}}
{{- $name := printf "%s%s" (include "podledger.name" .root) .suffix -}}
{{- $role := empty .namespace | ternary "ClusterRole" "Role" -}}
{{- range $kind := list $role (printf "%sBinding" $role) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
{{ include "podledger.clusterMetadata" (list $.root $.suffix) }}
  {{- with $.namespace }}
  namespace: {{ quote . }}
  {{- end }}
  {{- with $.hook }}
  {{- include "podledger.hookSupport" . | nindent 2 }}
  {{- end }}
{{- if eq $kind $role }}
  {{- with $.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
rules: {{- $.rules | nindent 2 }}
{{- else }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $role }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $.root.Release.Namespace }}}
{{- end }}
{{- end }}
{{- end }}

{{- define "podledger.hookSupport" -}}
annotations:
  helm.sh/hook: {{ . }}
  helm.sh/hook-weight: "-1"
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}
