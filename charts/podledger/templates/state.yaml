{{- include "podledger.settleValues" . -}}
{{- /* podledger fills these in. They are rendered empty, so that no upgrade or sync has a field to fight over. */ -}}
apiVersion: coordination.k8s.io/v1
kind: Lease
{{ include "podledger.metadata" (list . "") }}
{{- if not .Values.certificate.secretName }}
---
apiVersion: v1
kind: Secret
{{ include "podledger.metadata" (list . "-tls") }}
type: Opaque
{{- end }}
