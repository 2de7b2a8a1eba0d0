apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "nibble.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "nibble.selector" . | nindent 6 }}
