image:
  # Required: where you pushed the Dockerfile's image.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullSecrets: []

# Required: a Hugging Face id, best with @COMMIT so that every replica loads the same.
model: ""
# More of nibble-server's flags, such as [--quantize, affine4].
args: []
env: []

# Without it, replicas serve on the CPU.
gpu: true
replicas: 2
# Added to the GPU's limit.
resources:
  requests: {cpu: "4", memory: 8Gi}
nodeSelector: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
runtimeClassName: ""
# A surge needs a spare GPU. With one replica and none, an update has a gap.
rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
# The name of a claim for downloads, which replicas may share. Without one, each downloads its own.
cacheClaim: ""

# Names of secrets.
secrets:
  # With the key `token`.
  huggingFace: ""
  # With the key `keys`, which holds a key a line.
  apiKeys: ""
  # With tls.crt and tls.key.
  tls: ""
  # With ca.crt, for mutual TLS.
  clientCa: ""

# For the download and the load.
startupSeconds: 1800
# A replica that is to stop goes on serving while its address is withdrawn, and then drains.
preStopSeconds: 10
drainSeconds: 120
# Callers reconnect this often, and so find new replicas.
maxConnectionAge: 300
vllmMetrics: false

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  labels: {}

# Needs nibble_requests_waiting in the custom metrics API, as prometheus-adapter puts it there.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 8
  waitingPerReplica: 4
