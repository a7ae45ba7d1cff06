{{- include "podledger.settleValues" . -}}
{{- define "podledger.testClusterRules" -}}
{{- $name := include "podledger.name" . -}}
- {apiGroups: [podledger.io], resources: [podledgers], verbs: [list]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}], verbs: [get]}
- {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], verbs: [list]}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames: [{{ $name }}]
  verbs: [get]
{{- end }}

{{- /* A dry run needs the same permission as a real create. */}}
{{- $rules := `- {apiGroups: [""], resources: [pods], verbs: [create]}` }}
{{- $namespace := include "podledger.trackNamespaces" . | splitList "," | first | default "default" }}
{{- $grant := dict "root" . "suffix" "-test" "hook" "test" }}
apiVersion: v1
kind: ServiceAccount
{{ include "podledger.metadata" (list . "-test") }}
  {{- include "podledger.hookSupport" "test" | nindent 2 }}
{{- include "podledger.grant" (set $grant "rules" (include "podledger.testClusterRules" .)) }}
{{- $_ := set $grant "namespace" $namespace }}
{{- include "podledger.grant" (set $grant "rules" $rules) }}
---
apiVersion: v1
kind: Pod
{{ include "podledger.metadata" (list . "-test") }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  serviceAccountName: {{ include "podledger.name" . }}-test
  {{- include "podledger.pod" . | nindent 2 }}
  containers:
    - {{ include "podledger.container" . | indent 6 | trim }}
      args: [doctor, "--only=crd,webhook,leader", --namespace={{ $namespace }}]
