{{/*
`helm upgrade --reuse-values` keeps an older chart's defaults, so a template must work without any
value that was added later. Parentheses, as in (.Values.ingress).enabled, allow a missing parent.
*/}}

{{- define "nibble.appName" -}}
{{ .Values.nameOverride | default "nibble" }}
{{- end }}

{{/*
A Service's name starts with a letter, has no dot, and has at most 63 characters, of which
"-headless" takes 9. A release's name need not keep the first two rules.
*/}}
{{- define "nibble.name" -}}
{{- $app := include "nibble.appName" . -}}
{{- $release := replace "." "-" .Release.Name -}}
{{- $name := ternary $release (print $release "-" $app) (contains $app $release) -}}
{{- if regexMatch "^[0-9]" $release -}}
  {{- $name = print $app "-" $release -}}
  {{- if gt (len $name) 54 -}}
    {{- $name = print (trunc 45 $name) "-" (sha256sum .Release.Name | trunc 8) -}}
  {{- end -}}
{{- end -}}
{{ .Values.fullnameOverride | default (regexReplaceAll "-+$" (trunc 54 $name) "") }}
{{- end }}

{{- define "nibble.selector" -}}
app.kubernetes.io/name: {{ include "nibble.appName" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "nibble.metadata" -}}
name: {{ include "nibble.name" . | quote }}
labels:
  {{- include "nibble.selector" . | nindent 2 }}
{{- end }}

{{/* It is empty for the namespace's default account. */}}
{{- define "nibble.serviceAccountName" -}}
{{- with .Values.serviceAccount -}}
{{ .name | default (ternary (include "nibble.name" $) "" (.create | default false)) }}
{{- end -}}
{{- end }}

{{/* Helm would print the number 1000000 as 1e+06. */}}
{{- define "nibble.text" -}}
{{ kindIs "string" . | ternary . (toJson .) }}
{{- end }}
