{{- /* docs/security.md gives the reason for each rule. */ -}}
{{- define "podledger.clusterRules" -}}
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch]}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [events], verbs: [create]}
- {apiGroups: [flyte.lyft.com], resources: [flyteworkflows], verbs: [get, list, watch]}
- {apiGroups: [podledger.io], resources: [podledgers], verbs: [get, list, create, update, delete]}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames: [{{ include "podledger.name" . }}]
  verbs: [get, patch]
{{- end }}

{{- define "podledger.ownRules" -}}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ include "podledger.name" . }}]
  verbs: [get, update, create, patch]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ include "podledger.secretName" . }}]
  verbs: [get{{ if not .Values.certificate.secretName }}, update, create, patch{{ end }}]
{{- end -}}

apiVersion: v1
kind: ServiceAccount
{{ include "podledger.metadata" (list . "") }}
{{- include "podledger.grant" (dict "root" . "suffix" "" "rules" (include "podledger.clusterRules" .)) }}
{{- include "podledger.grant" (dict "root" . "suffix" "" "rules" (include "podledger.ownRules" .) "namespace" .Release.Namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "podledger.clusterMetadata" (list . "-view") }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [podledger.io], resources: [podledgers], verbs: [get, list, watch]}
