{{- include "podledger.settleValues" . -}}
{{- /* docs/security.md gives the reason for each rule. */ -}}
{{- define "podledger.definitionRule" -}}
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: [flyteworkflows.flyte.lyft.com, taskactions.flyte.org]
  verbs: [get]
{{- end }}

{{- define "podledger.clusterRules" -}}
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch]}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
- {apiGroups: [""], resources: [events], verbs: [create, list, watch]}
- {apiGroups: [flyte.lyft.com], resources: [flyteworkflows], verbs: [get, list, watch]}
- {apiGroups: [flyte.org], resources: [taskactions], verbs: [get, list, watch]}
- {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch]}
{{ include "podledger.definitionRule" . }}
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
  resourceNames: [{{ include "podledger.secretName" . | quote }}]
  verbs: [get{{ if not .Values.certificate.secretName }}, update, create, patch{{ end }}]
{{- end -}}

apiVersion: v1
kind: ServiceAccount
{{ include "podledger.metadata" (list . "") }}
{{- /* The client reads the server's settings here, where only a cluster's administrator can change them. */}}
{{- $settings := dict "podledger.io/flags" (include "podledger.flags" . | fromYamlArray | toJson) "podledger.io/image" (include "podledger.image" .) }}
{{- $_ := set $settings "podledger.io/upgrade" (include "podledger.upgrade" .) }}
{{- include "podledger.grant" (dict "root" . "suffix" "" "rules" (include "podledger.clusterRules" .) "annotations" $settings) }}
{{- include "podledger.grant" (dict "root" . "suffix" "" "rules" (include "podledger.ownRules" .) "namespace" .Release.Namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "podledger.clusterMetadata" (list . "-view") }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [podledger.io], resources: [podledgers], verbs: [get, list, watch]}
