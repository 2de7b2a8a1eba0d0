{{- define "nibble.serviceSpec" -}}
{{- with (.Values.service).ipFamilyPolicy -}}
ipFamilyPolicy: {{ . }}
{{ end -}}
selector:
  {{- include "nibble.selector" . | nindent 2 }}
ports:
  - name: grpc
    port: 50051
    {{- if not .Values.secrets.tls }}
    appProtocol: kubernetes.io/h2c
    {{- end }}
  - name: http
    port: 8000
{{- end -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "nibble.metadata" . | nindent 2 }}
    nibble/scraped: "true"
  {{- with (.Values.service).annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- with (.Values.service).type }}
  type: {{ . }}
  {{- end }}
  {{- include "nibble.serviceSpec" . | nindent 2 }}
---
# For gRPC clients that spread their calls over all replicas.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "nibble.name" . }}-headless
  labels:
    {{- include "nibble.selector" . | nindent 4 }}
spec:
  clusterIP: None
  {{- include "nibble.serviceSpec" . | nindent 2 }}
