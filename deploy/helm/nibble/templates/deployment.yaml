{{- $secrets := .Values.secrets -}}
{{- $mounted := dict "keys" $secrets.apiKeys "tls" $secrets.tls "client-ca" $secrets.clientCa -}}
{{- if and $secrets.clientCa (not $secrets.tls) }}{{ fail "secrets.clientCa needs secrets.tls" }}{{ end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "nibble.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  strategy:
    rollingUpdate: {{ toJson .Values.rollingUpdate }}
  selector:
    matchLabels:
      {{- include "nibble.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "nibble.selector" . | nindent 8 }}
        {{- range $name, $value := .Values.podLabels }}
        {{- if hasKey (include "nibble.selector" $ | fromYaml) $name }}
        {{- fail (printf "podLabels cannot set %s, by which the chart selects its pods" $name) }}
        {{- end }}
        {{ quote $name }}: {{ quote $value }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      terminationGracePeriodSeconds: {{ add .Values.preStopSeconds .Values.drainSeconds 10 }}
      {{- with include "nibble.serviceAccountName" . }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      automountServiceAccountToken: {{ (.Values.serviceAccount).automount | default false }}
      # They would be variables whose names start as the server's own do.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- with .Values.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      containers:
        - name: nibble
          image: {{ required "set image.repository" .Values.image.repository }}:{{ include "nibble.text" (.Values.image.tag | default .Chart.AppVersion) }}
          args:
            - {{ print "--model=" (required "set model" .Values.model) | quote }}
            - --device={{ ternary "cuda" "cpu" .Values.gpu }}
            - --log-format=json
            - --drain-seconds={{ int .Values.drainSeconds }}
            - --max-connection-age={{ int .Values.maxConnectionAge }}
            {{- if .Values.vllmMetrics }}
            - --vllm-metrics
            {{- end }}
            {{- if $secrets.apiKeys }}
            - --api-key-file=/secrets/keys/keys
            {{- end }}
            {{- if $secrets.tls }}
            - --tls-cert=/secrets/tls/tls.crt
            - --tls-key=/secrets/tls/tls.key
            {{- end }}
            {{- if $secrets.clientCa }}
            - --tls-client-ca=/secrets/client-ca/ca.crt
            {{- end }}
            {{- range .Values.args }}
            - {{ include "nibble.text" . | quote }}
            {{- end }}
          env:
            {{- with $secrets.huggingFace }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: token}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          # The image listens on these ports at all of the pod's addresses, IPv4 or IPv6.
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
          # These routes take plain HTTP without a key, whatever the secrets are.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: {{ div .Values.startupSeconds 2 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ int .Values.preStopSeconds | quote }}]
          {{- $gpuResource := .Values.gpuResource | default "nvidia.com/gpu" }}
          {{- $gpu := ternary (dict "limits" (dict $gpuResource 1)) dict .Values.gpu }}
          resources: {{ merge $gpu (.Values.resources | default dict) | toJson }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            {{- range $name, $secret := $mounted }}
            {{- if $secret }}
            - {name: {{ $name }}, mountPath: /secrets/{{ $name }}, readOnly: true}
            {{- end }}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: cache
          {{- with .Values.cacheClaim }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- range $name, $secret := $mounted }}
        {{- if $secret }}
        - {name: {{ $name }}, secret: {secretName: {{ quote $secret }}}}
        {{- end }}
        {{- end }}
        {{- range .Values.extraVolumes }}
        {{- if or (eq .name "cache") (get $mounted .name) }}
        {{- fail (printf "extraVolumes cannot have the name %s, which a volume of the chart has" .name) }}
        {{- end }}
        - {{ toJson . }}
        {{- end }}
