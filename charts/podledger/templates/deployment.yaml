{{- include "podledger.settleValues" . -}}
{{- $name := include "podledger.name" . }}
{{- $values := .Values }}
{{- if and $values.hostNetwork (has 10250 (list $values.webhook.port $values.metrics.port)) }}
{{- fail "With hostNetwork, webhook.port and metrics.port cannot be 10250, where the kubelet listens. Example: webhook.port=9443" }}
{{- end }}
{{- if eq $values.webhook.port $values.metrics.port }}
{{- fail "webhook.port and metrics.port must differ. Example: webhook.port=10250,metrics.port=8080" }}
{{- end }}
{{- /* The source's default image is only a placeholder, so going back to it means that the values were dropped. */}}
{{- if and .Release.IsUpgrade (eq $values.image.repository "podledger") }}
{{- range lookup "apps/v1" "Deployment" .Release.Namespace $name | dig "spec" "template" "spec" "containers" list }}
{{- if and (eq .name "podledger") (not (regexMatch "(^|/library/)podledger[:@]" .image)) }}
{{- fail (printf "This upgrade would lose the image %s, because Helm drops earlier values when it is given new ones. Add your changes to this command, which keeps them:\n  %s\nIf you do want a local image named podledger, set image.repository=docker.io/library/podledger." .image (include "podledger.upgrade" $)) }}
{{- end }}
{{- end }}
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
      priorityClassName: {{ $values.priorityClassName | default $name | quote }}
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
