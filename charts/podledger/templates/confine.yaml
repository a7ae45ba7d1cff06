{{- if .Values.rbac.confine }}
{{- $name := include "podledger.name" . }}
{{- $account := printf "system:serviceaccount:%s:%s" .Release.Namespace $name }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "podledger.clusterMetadata" (list . "-pods") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
  matchConditions:
    - name: podledger
      expression: request.userInfo.username in ['{{ $account }}', '{{ $account }}-uninstall']
  variables:
    - {name: before, expression: "oldObject.metadata.?finalizers.orValue([])"}
    - {name: after, expression: "object.metadata.?finalizers.orValue([])"}
    - {name: oldLabels, expression: "oldObject.metadata.?labels.orValue({})"}
    - {name: labels, expression: "object.metadata.?labels.orValue({})"}
  validations:
    - message: podledger may not change a pod's spec or owners
      expression: >-
        object.spec == oldObject.spec && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
    - message: podledger may add only its own finalizer, and remove only its own and Flyte's
      expression: >-
        variables.after.all(name, name in variables.before || name == 'podledger.io/record') &&
        variables.before.all(name, name in variables.after || name in ['podledger.io/record',
        'flyte/array', 'flyte/flytek8s', 'flyte.org/finalizer-array', 'flyte.org/finalizer-k8s'])
    # A policy sees what other mutating webhooks add to our write as ours. That must not keep a deleted pod, so the
    # write that frees one is exempt here.
    - message: podledger may change only its own labels, and no annotations
      expression: >-
        (has(oldObject.metadata.deletionTimestamp) && variables.before.exists(name, !(name in variables.after))) || (
        object.metadata.?annotations == oldObject.metadata.?annotations &&
        variables.labels.all(key, key.startsWith('podledger.io/') || variables.oldLabels[?key] == variables.labels[?key]) &&
        variables.oldLabels.all(key, key.startsWith('podledger.io/') || key in variables.labels))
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
