{{- include "podledger.settleValues" . -}}
{{- define "podledger.monitoringMetadata" -}}
{{- $root := first . -}}
metadata:
  name: {{ include "podledger.name" $root }}
  namespace: {{ quote $root.Release.Namespace }}
  labels: {{ merge (include "podledger.labels" $root | fromYaml) (last .).labels | toJson }}
{{- end }}

{{- define "podledger.runbookBaseUrl" -}}
{{- $url := .Values.metrics.rules.runbookBaseUrl | default (index .Chart.Annotations "podledger.io/runbook-base-url") -}}
{{ regexReplaceAll "(/docs/monitoring.md)?/*$" $url "" }}
{{- end }}

{{- $metrics := .Values.metrics }}
{{- if $metrics.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "podledger.monitoringMetadata" (list . $metrics.serviceMonitor) }}
spec:
  selector:
    matchLabels: {{- include "podledger.instance" . | nindent 6 }}
  endpoints:
    - port: metrics
      {{- with $metrics.serviceMonitor.interval }}
      interval: {{ . }}
      {{- end }}
      # Our namespace label is the tracked pod's, and must not give way to podledger's own.
      honorLabels: true
{{- end }}
{{- if $metrics.rules.enabled }}
{{- $alerts := .Files.Get "files/alerts.yaml" | fromYaml }}
{{- with include "podledger.runbookBaseUrl" . }}
{{- $base := . }}
{{- range (first $alerts.groups).rules }}
{{- $link := printf "%s/%s" $base .annotations.runbook }}
{{- /* Most pagers' templates look for runbook_url. */}}
{{- $_ := mergeOverwrite .annotations (dict "runbook" $link "runbook_url" $link) }}
{{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "podledger.monitoringMetadata" (list . $metrics.rules) }}
spec: {{- toYaml $alerts | nindent 2 }}
{{- end }}
{{- if $metrics.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "podledger.monitoringMetadata" (list . $metrics.dashboard) }}
data:
  podledger.json: | {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
