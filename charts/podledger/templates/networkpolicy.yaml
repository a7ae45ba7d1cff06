{{- include "podledger.settleValues" . -}}
{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "podledger.metadata" (list . "") }}
spec:
  podSelector:
    matchLabels: {{- include "podledger.instance" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    {{- range $port := list "webhook" "metrics" }}
    - ports: [{port: {{ $port }}}]
      {{- with get $.Values.networkPolicy (printf "%sFrom" $port) }}
      from: {{ toJson . }}
      {{- end }}
    {{- end }}
  egress:
    - ports:
        {{- range .Values.networkPolicy.apiServerPorts }}
        - port: {{ . }}
        {{- end }}
        # AKS gives pods the API server's name in place of its address.
        - {port: 53, protocol: UDP}
{{- end }}
