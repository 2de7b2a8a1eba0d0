# Every value of the 0.1.0 chart, each set to something other than its default.
image: {repository: example/nibble, tag: 20261229, pullSecrets: [{name: registry}]}
model: org/model
args: [--quantize, affine4, --kv-cache-tokens, 1000000]
env:
  - {name: NIBBLE_LOG_LEVEL, value: debug}
  - {name: HF_ENDPOINT, valueFrom: {configMapKeyRef: {name: hub, key: endpoint}}}
gpu: false
replicas: 3
resources: {requests: {cpu: 2, memory: 4Gi}, limits: {memory: 16Gi}}
nodeSelector: {pool: inference}
tolerations: [{key: spot, operator: Equal, value: "true", effect: NoExecute, tolerationSeconds: 60}]
runtimeClassName: nvidia
rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
cacheClaim: models
secrets: {huggingFace: hub, apiKeys: keys, tls: certificate, clientCa: authority}
startupSeconds: 600
preStopSeconds: 5
drainSeconds: "60"
maxConnectionAge: 0
vllmMetrics: true
serviceMonitor: {enabled: true, labels: {release: prometheus}}
autoscaling: {enabled: true, minReplicas: 3, maxReplicas: 5, waitingPerReplica: 500m}
