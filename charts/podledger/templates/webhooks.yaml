{{- include "podledger.settleValues" . -}}
{{- define "podledger.webhook" -}}
admissionReviewVersions: [v1]
sideEffects: None
failurePolicy: Ignore
timeoutSeconds: 2
# Another webhook may rewrite the pod after us.
reinvocationPolicy: IfNeeded
namespaceSelector: {{- include "podledger.namespaceSelector" . | nindent 2 }}
# podledger sets the caBundle itself.
clientConfig:
  {{- with .Values.webhook.url }}
  url: {{ quote . }}
  {{- else }}
  service: {name: {{ include "podledger.name" . }}, namespace: {{ quote .Release.Namespace }}, port: 443}
  {{- end }}
{{- end -}}

apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
{{ include "podledger.clusterMetadata" (list . "") }}
  annotations:
    # AKS would otherwise rewrite the namespace selectors.
    admissions.enforcer/disabled: "true"
{{- if eq .Values.mode "protect" }}
webhooks:
  - name: inject.podledger.io
    {{- include "podledger.webhook" . | nindent 4 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    # The API server evaluates this itself, so an untracked pod never waits for podledger.
    matchConditions:
      - name: tracked
        expression: >-
          object.metadata.?labels[?'podledger.io/track'].orValue('').lowerAscii() == 'true' || (
          object.metadata.?labels[?'podledger.io/track'].orValue('').lowerAscii() != 'false' &&
          object.metadata.?ownerReferences.orValue([]).exists(owner, owner.?controller.orValue(false) && (
          owner.apiVersion.startsWith('flyte.org/') && owner.kind.lowerAscii() == 'taskaction' ||
          owner.apiVersion.startsWith('flyte.lyft.com/') && owner.kind.lowerAscii() == 'flyteworkflow'
          {{- if not .Values.flyte.plainTasks }} &&
          object.spec.containers.exists(container,
          container.?env.orValue([]).exists(variable, variable.name == 'FLYTE_K8S_ARRAY_INDEX'))
          {{- end }})))
  {{- if .Values.flyte.guard }}
  - name: guard.podledger.io
    {{- include "podledger.webhook" . | nindent 4 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE], scope: Namespaced}
    objectSelector:
      matchExpressions:
        - {key: podledger.io/engine, operator: Exists}
    matchConditions:
      - name: propeller
        expression: request.userInfo.username.matches('{{ include "podledger.propellerPattern" . }}')
  {{- end }}
{{- end }}
