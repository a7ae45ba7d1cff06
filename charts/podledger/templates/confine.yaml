{{- include "podledger.settleValues" . -}}
{{- define "podledger.podRules" -}}
{{- $before := "oldObject.metadata.?finalizers.orValue([])" -}}
{{- $after := "object.metadata.?finalizers.orValue([])" -}}
- message: podledger may not change a pod's spec or owners
  expression: >-
    object.spec == oldObject.spec && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
- message: podledger may add only its own finalizer, and remove only its own and Flyte's
  expression: >-
    {{ $after }}.all(name, name == 'podledger.io/record' || name in {{ $before }}) &&
    {{ $before }}.all(name, name in {{ $after }} || name in ['podledger.io/record',
    'flyte/array', 'flyte/flytek8s', 'flyte.org/finalizer-array', 'flyte.org/finalizer-k8s'])
# A policy sees what other mutating webhooks add to our write as ours. That must not keep a deleted pod, so the write
# that frees one is exempt here.
- message: podledger may change only its own labels, and no annotations
  expression: >-
    (has(oldObject.metadata.deletionTimestamp) && {{ $before }}.exists(name, !(name in {{ $after }}))) || (
    object.metadata.?annotations == oldObject.metadata.?annotations &&
    object.metadata.?labels.orValue({}).all(key,
    key.startsWith('podledger.io/') || oldObject.metadata.?labels[?key] == object.metadata.?labels[?key]) &&
    oldObject.metadata.?labels.orValue({}).all(key,
    key.startsWith('podledger.io/') || object.metadata.?labels[?key].hasValue()))
{{- end }}

{{- if .Values.rbac.confine }}
{{- $name := include "podledger.name" . }}
{{- $rules := include "podledger.podRules" . | fromYamlArray }}
{{- $account := printf "system:serviceaccount:%s:%s" .Release.Namespace $name }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "podledger.clusterMetadata" (list . "-pods") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
  # The API server converts both pods once to match, and three more times to validate. So only a write that breaks a
  # rule matches, and the validations just say which.
  matchConditions:
    - name: overstep
      expression: >-
        request.userInfo.username in ['{{ $account }}', '{{ $account }}-uninstall'] && !(
        {{- range $rules }}
        ({{ .expression }}) &&
        {{- end }}
        true)
  validations: {{- toYaml $rules | nindent 4 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "podledger.clusterMetadata" (list . "-webhooks") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [admissionregistration.k8s.io]
        apiVersions: [v1]
        resources: [mutatingwebhookconfigurations]
        operations: [UPDATE]
  matchConditions:
    - name: podledger
      expression: request.userInfo.username == '{{ $account }}'
  validations:
    - message: podledger may change only the caBundle of its webhooks
      expression: >-
        {{- range list "labels" "annotations" "finalizers" "ownerReferences" }}
        object.metadata.?{{ . }} == oldObject.metadata.?{{ . }} &&
        {{- end }}
        object.?webhooks.orValue([]).map(it, it.name) == oldObject.?webhooks.orValue([]).map(it, it.name) &&
        object.?webhooks.orValue([]).all(new, oldObject.webhooks.exists(old,
        {{- range list "rules" "failurePolicy" "matchPolicy" "namespaceSelector" "objectSelector" "sideEffects" "timeoutSeconds" "admissionReviewVersions" "reinvocationPolicy" "matchConditions" "clientConfig.?url" "clientConfig.?service" }}
        new.?{{ . }} == old.?{{ . }} &&
        {{- end }}
        new.name == old.name))
{{- range list "-pods" "-webhooks" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "podledger.clusterMetadata" (list $ .) }}
spec:
  policyName: {{ $name }}{{ . }}
  validationActions: [Deny]
{{- end }}
{{- end }}
