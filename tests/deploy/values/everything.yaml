# Every part of the chart, turned on.
args: [--max-context, 4096]
gpuResource: nvidia.com/mig-3g.40gb
affinity:
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 1
        podAffinityTerm:
          topologyKey: kubernetes.io/hostname
          labelSelector: {matchLabels: {app.kubernetes.io/name: nibble}}
podLabels: {team: "007", example.com/public: "no"}
podAnnotations: {example.com/note: "two lines:\n# {{ and braces }}"}
cacheClaim: models
extraVolumes: [{name: adapters, persistentVolumeClaim: {claimName: adapters, readOnly: true}}]
extraVolumeMounts: [{name: adapters, mountPath: /adapters, readOnly: true}]
serviceAccount: {create: true, annotations: {example.com/role: reader}}
secrets: {huggingFace: hub, apiKeys: keys, tls: certificate, clientCa: authority}
vllmMetrics: true
service:
  type: LoadBalancer
  annotations: {example.com/internal: "true"}
  ipFamilyPolicy: PreferDualStack
ingress:
  enabled: true
  className: haproxy
  annotations: {haproxy.org/timeout-server: 1h}
  hosts:
    - {host: api.example.com, paths: [{path: /v1}, {path: /tokenize, pathType: Exact}]}
    - {host: "*.chat.example.com"}
  tls: [{secretName: public, hosts: [api.example.com]}]
httpRoute:
  enabled: true
  annotations: {example.com/owner: inference}
  parentRefs: [{name: public, sectionName: https}]
  hostnames: [api.example.com]
  rules:
    - matches: [{path: {type: PathPrefix, value: /v1}}]
    - {matches: [{path: {type: Exact, value: /tokenize}}], timeouts: {backendRequest: 2h}}
serviceMonitor: {enabled: true, labels: {release: prometheus}}
prometheusRule: {enabled: true, labels: {release: prometheus}}
autoscaling: {enabled: true, requestsPerReplica: 64}
