{{- if (.Values.httpRoute).enabled }}
{{- with .Values.httpRoute }}
{{- if not .parentRefs }}{{ fail "httpRoute.enabled needs httpRoute.parentRefs" }}{{ end }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "nibble.metadata" $ | nindent 2 }}
  {{- with .annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  parentRefs: {{ toJson .parentRefs }}
  {{- with .hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    {{- $backend := dict "name" (include "nibble.name" $) "port" 8000 }}
    {{- range .rules | default (list dict) }}
    {{- /* A gateway's own timeout, 15 s in Envoy, would cut long answers off. */}}
    {{- $timeouts := .timeouts | default (dict "request" "1h") }}
    - {{ merge (dict "backendRefs" (list $backend) "timeouts" $timeouts) . | toJson }}
    {{- end }}
{{- end }}
{{- end }}
