{{- include "podledger.settleValues" . -}}
apiVersion: v1
kind: Service
{{ include "podledger.metadata" (list . "") }}
spec:
  selector: {{- include "podledger.selector" . | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
    - {name: metrics, port: {{ .Values.metrics.port }}, targetPort: metrics}
