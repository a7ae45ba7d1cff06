{{- include "podledger.settleValues" . -}}
{{- if not .Values.priorityClassName }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
{{ include "podledger.clusterMetadata" (list . "") }}
description: Above every workload, since ended pods wait while podledger is down.
value: 1000000000
{{- end }}
{{- if .Values.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "podledger.metadata" (list . "") }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "podledger.selector" . | nindent 6 }}
{{- end }}
