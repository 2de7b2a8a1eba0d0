{{- if (.Values.prometheusRule).enabled }}
{{- if not .Values.serviceMonitor.enabled }}
{{- fail "prometheusRule.enabled needs serviceMonitor.enabled, whose labels the rules select by" }}
{{- end }}
{{- /*
Every series in the rules is narrowed to this release, or else each release would alert for all of
them. The operator names a ServiceMonitor's job after the Service.
*/}}
{{- $release := printf "job=%q,namespace=%q" (include "nibble.name" .) .Release.Namespace }}
{{- $file := .Files.Get "alerts.yml" | fromYaml }}
{{- range $file.groups }}
{{- range .rules }}
{{- $expr := regexReplaceAll `\b(nibble[_:][\w:]+)(?:\{([^}]*)\})?` .expr (printf "${1}{%s,${2}}" $release) }}
{{- $_ := set . "expr" ($expr | replace ",}" "}" | replace `job=~".*nibble.*"` $release) }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "nibble.metadata" . | nindent 2 }}
    {{- with .Values.prometheusRule.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- toYaml $file | nindent 2 }}
{{- end }}
