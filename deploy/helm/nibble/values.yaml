image:
  # Required: where you pushed the Dockerfile's image.
  repository: ""
  # The chart's appVersion if empty. Quote it, or YAML may read it as a number.
  tag: ""
  pullSecrets: []

# Required: a Hugging Face id, best with @COMMIT so that every replica loads the same.
# OWNER/NAME:Q4_K_M@COMMIT takes a GGUF file.
model: ""
# More of nibble-server's flags, such as [--quantize, affine4].
args: []
env: []

# The objects are named RELEASE-nibble. The first replaces `nibble` there and in the label
# app.kubernetes.io/name, and the second the whole name. Changing either replaces the objects.
# Most clusters refuse a Service whose name starts with a digit.
nameOverride: ""
fullnameOverride: ""

# Without it, replicas serve on the CPU.
gpu: true
# A replica asks for one of these, such as nvidia.com/mig-3g.40gb for a MIG instance.
gpuResource: nvidia.com/gpu
replicas: 2
# Added to the GPU's limit.
resources:
  requests: {cpu: "4", memory: 8Gi}
nodeSelector: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
affinity: {}
runtimeClassName: ""
podLabels: {}
podAnnotations: {}
# A surge needs a spare GPU. With one replica and none, an update has a gap.
rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
# The name of a claim for downloads, which replicas may share. Without one, each downloads its own.
cacheClaim: ""
# More of the pod's volumes and of the container's mounts, such as a folder of adapters.
extraVolumes: []
extraVolumeMounts: []

serviceAccount:
  create: false
  # If empty: the name of the other objects with `create`, and else the namespace's default account.
  name: ""
  annotations: {}
  # The server never calls the Kubernetes API, so it needs no token.
  automount: false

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

service:
  # Or NodePort or LoadBalancer. The headless Service stays as it is.
  type: ClusterIP
  annotations: {}
  # For both Services. If empty they have the cluster's first IP family; PreferDualStack gives both.
  ipFamilyPolicy: ""

# For the HTTP port.
ingress:
  enabled: false
  className: ""
  annotations: {}
  # Required, such as [{host: chat.example.com, paths: [{path: /v1, pathType: Prefix}]}].
  # A host without paths gets all of them.
  hosts: []
  tls: []

# For the HTTP port. Needs the Gateway API, 1.2 or later.
httpRoute:
  enabled: false
  annotations: {}
  # Required, such as [{name: my-gateway}].
  parentRefs: []
  hostnames: []
  # The chart adds the Service to each rule, and a timeout of an hour unless it has `timeouts`.
  # Without rules, all paths are routed.
  rules: []

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  labels: {}

# The rules of alerts.yml, for this release alone. Needs serviceMonitor.
prometheusRule:
  enabled: false
  labels: {}

# Needs nibble:requests:in_flight, which prometheusRule records, and nibble_requests_waiting in the
# custom metrics API, as prometheus-adapter puts them there.
autoscaling:
  enabled: false
  # If null, 2 where maxReplicas allows it, so that one serves while an update replaces the other.
  minReplicas: null
  maxReplicas: 8
  # The goal for running plus waiting requests. Keep it below --max-running. If null, 32 on a GPU
  # and 4 on the CPU.
  requestsPerReplica: null
  # A longer queue adds replicas too, as when long requests fill the KV cache below that goal.
  waitingPerReplica: 4
