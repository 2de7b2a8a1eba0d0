{{- define "nibble.name" -}}
{{ ternary .Release.Name (print .Release.Name "-nibble") (contains "nibble" .Release.Name) | trunc 54 | trimSuffix "-" }}
{{- end }}

{{- define "nibble.selector" -}}
app.kubernetes.io/name: nibble
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "nibble.metadata" -}}
name: {{ include "nibble.name" . }}
labels:
  {{- include "nibble.selector" . | nindent 2 }}
{{- end }}

{{/* Helm would print the number 1000000 as 1e+06. */}}
{{- define "nibble.text" -}}
{{ kindIs "string" . | ternary . (toJson .) }}
{{- end }}
