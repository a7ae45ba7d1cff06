{{- include "podledger.settleValues" . -}}
{{- define "podledger.uninstallClusterRules" -}}
- {apiGroups: [""], resources: [pods], verbs: [get, list, patch]}
- {apiGroups: [""], resources: [nodes], verbs: [get]}
- {apiGroups: [flyte.lyft.com], resources: [flyteworkflows], verbs: [get]}
- {apiGroups: [flyte.org], resources: [taskactions], verbs: [get]}
- {apiGroups: [batch], resources: [jobs], verbs: [get]}
- {apiGroups: [""], resources: [events], verbs: [list]}
{{ include "podledger.definitionRule" . }}
- {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], verbs: [list]}
- {apiGroups: [podledger.io], resources: [podledgers], verbs: [get, list, create, update]}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames: [{{ include "podledger.name" . }}]
  verbs: [delete]
{{- end }}

{{- define "podledger.uninstallOwnRules" -}}
{{- $name := include "podledger.name" . -}}
- {apiGroups: [apps], resources: [deployments/scale], resourceNames: [{{ $name }}], verbs: [patch]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}], verbs: [get]}
{{- end }}

{{- if not .Values.webhook.url }}
{{- $grant := dict "root" . "suffix" "-uninstall" "hook" "pre-delete" }}
apiVersion: v1
kind: ServiceAccount
{{ include "podledger.metadata" (list . "-uninstall") }}
  {{- include "podledger.hookSupport" "pre-delete" | nindent 2 }}
{{- include "podledger.grant" (set $grant "rules" (include "podledger.uninstallClusterRules" .)) }}
{{- $_ := set $grant "namespace" .Release.Namespace }}
{{- include "podledger.grant" (set $grant "rules" (include "podledger.uninstallOwnRules" .)) }}
---
apiVersion: batch/v1
kind: Job
{{ include "podledger.metadata" (list . "-uninstall") }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  template:
    metadata:
      labels: {{ merge (include "podledger.instance" . | fromYaml) .Values.podLabels | toJson }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ include "podledger.name" . }}-uninstall
      priorityClassName: {{ .Values.priorityClassName | default (include "podledger.name" .) | quote }}
      {{- include "podledger.pod" . | nindent 6 }}
      containers:
        - {{ include "podledger.container" . | indent 10 | trim }}
          args: [uninstall, --yes, --namespace={{ .Release.Namespace }}]
{{- end }}
