{{- with .Values.autoscaling }}
{{- if .enabled }}
{{- $most := required "autoscaling needs maxReplicas" .maxReplicas }}
{{- if gt (int .minReplicas) (int $most) }}
{{- fail "autoscaling.minReplicas is above maxReplicas" }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "nibble.metadata" $ | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "nibble.name" $ | quote }}}
  minReplicas: {{ .minReplicas | default (min 2 .maxReplicas) }}
  maxReplicas: {{ .maxReplicas }}
  # The metric that asks for more replicas wins. While either is missing, none is removed.
  metrics:
    - type: Pods
      pods:
        metric: {name: "nibble:requests:in_flight"}
        target:
          type: AverageValue
          averageValue: {{ .requestsPerReplica | default (ternary 32 4 $.Values.gpu) | quote }}
    {{- with .waitingPerReplica }}
    - type: Pods
      pods:
        metric: {name: nibble_requests_waiting}
        target: {type: AverageValue, averageValue: {{ quote . }}}
    {{- end }}
  behavior:
    # A replica takes minutes to come back, so it goes only after a long lull.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
{{- end }}
{{- end }}
