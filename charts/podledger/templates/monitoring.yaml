{{- define "podledger.monitoringMetadata" -}}
{{- $root := first . -}}
metadata:
  name: {{ include "podledger.name" $root }}
  namespace: {{ quote $root.Release.Namespace }}
  labels: {{ merge (include "podledger.labels" $root | fromYaml) (last .).labels | toJson }}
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
      interval: {{ $metrics.serviceMonitor.interval }}
      # Our namespace label is the tracked pod's, and must not give way to podledger's own.
      honorLabels: true
{{- end }}
{{- if $metrics.rules.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "podledger.monitoringMetadata" (list . $metrics.rules) }}
spec: {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- if $metrics.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "podledger.monitoringMetadata" (list . $metrics.dashboard) }}
data:
  podledger.json: | {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
