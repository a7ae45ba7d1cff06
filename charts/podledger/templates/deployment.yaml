{{- $name := include "podledger.name" . }}
{{- $values := .Values }}
{{- if and $values.hostNetwork (eq (int $values.webhook.port) 10250) }}
{{- fail "hostNetwork needs another webhook.port: the kubelet listens on 10250" }}
{{- end }}
{{- if eq (int $values.webhook.port) (int $values.metrics.port) }}
{{- fail "webhook.port and metrics.port must differ" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
{{ include "podledger.metadata" (list . "") }}
spec:
  replicas: {{ $values.replicaCount }}
  strategy:
    # On the host's network a new pod may have to wait for an old one's ports.
    rollingUpdate: {maxSurge: 1, maxUnavailable: {{ $values.hostNetwork | ternary 1 0 }}}
  selector:
    matchLabels: {{- include "podledger.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "podledger.selector" . | fromYaml) $values.podLabels | toJson }}
      {{- with $values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      priorityClassName: {{ $values.priorityClassName | default $name }}
      {{- include "podledger.pod" . | nindent 6 }}
      {{- if $values.hostNetwork }}
      hostNetwork: true
      {{- end }}
      {{- with $values.topologySpreadConstraints }}
      topologySpreadConstraints: {{ toJson . }}
      {{- end }}
      {{- with $values.affinity }}
      affinity: {{ toJson . }}
      {{- else }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "podledger.selector" . | nindent 20 }}
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference:
                matchExpressions:
                  - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
                  - {key: eks.amazonaws.com/capacityType, operator: NotIn, values: [SPOT]}
                  - {key: cloud.google.com/gke-spot, operator: NotIn, values: ["true"]}
                  - {key: cloud.google.com/gke-preemptible, operator: NotIn, values: ["true"]}
                  - {key: kubernetes.azure.com/scalesetpriority, operator: NotIn, values: [spot]}
      {{- end }}
      containers:
        - {{ include "podledger.container" . | indent 10 | trim }}
          args:
            - serve
            {{- include "podledger.flags" . | nindent 12 }}
          ports:
            - {name: webhook, containerPort: {{ $values.webhook.port }}}
            - {name: metrics, containerPort: {{ $values.metrics.port }}}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          lifecycle:
            # Keeps admitting until the API server has stopped sending requests here.
            preStop:
              sleep: {seconds: 5}
