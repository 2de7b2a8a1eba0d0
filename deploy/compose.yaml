# NIBBLE_MODEL=ID docker compose -f deploy/compose.yaml up --build
name: nibble

services:
  nibble:
    build:
      context: ..
      target: gpu
      args:
        CUDA_ARCHITECTURES: ${CUDA_ARCHITECTURES:-}
    image: nibble
    environment:
      NIBBLE_MODEL: ${NIBBLE_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      # A missing GPU is then an error, and not a slow server.
      NIBBLE_DEVICE: ${NIBBLE_DEVICE:-cuda}
      # Passed on if they are set. One that is unset stays unset: an empty key would stop the start.
      HF_TOKEN:
      NIBBLE_ACTIVATIONS:
      NIBBLE_ALLOW_ORIGIN:
      NIBBLE_ANSWER_MEMORY_MIB:
      NIBBLE_API_KEY:
      NIBBLE_API_KEY_FILE:
      NIBBLE_CHAT_DIALECT:
      NIBBLE_CHAT_TEMPLATE:
      NIBBLE_CHECK:
      NIBBLE_CONFIG_OVERRIDES:
      NIBBLE_DETERMINISTIC:
      NIBBLE_DRAFT:
      NIBBLE_DRAFT_ACCEPTANCE:
      NIBBLE_DRAFT_TOKENS:
      NIBBLE_DRAIN_SECONDS:
      NIBBLE_GPU_LIMITS:
      NIBBLE_GPU_MEMORY_FRACTION:
      NIBBLE_KV_CACHE_TOKENS:
      NIBBLE_KV_CACHE_TYPE:
      NIBBLE_LOG_ERROR_MESSAGES:
      NIBBLE_LOG_FORMAT:
      NIBBLE_LOG_LEVEL:
      NIBBLE_LORA:
      NIBBLE_LORA_DIR:
      NIBBLE_MAX_BATCH_TOKENS:
      NIBBLE_MAX_CONNECTION_AGE:
      NIBBLE_MAX_CONTEXT:
      NIBBLE_MAX_IMAGE_TOKENS:
      NIBBLE_MAX_LORAS:
      NIBBLE_MAX_LORA_RANK:
      NIBBLE_MAX_RUNNING:
      NIBBLE_MAX_WAITING:
      NIBBLE_MMPROJ:
      NIBBLE_NO_IMAGES:
      NIBBLE_NO_PREFIX_CACHE:
      NIBBLE_QUANTIZE:
      NIBBLE_RANDOM_WEIGHTS:
      NIBBLE_REQUEST_DEFAULTS:
      NIBBLE_RESPONSE_STORE_MIB:
      NIBBLE_RESPONSE_STORE_SECONDS:
      NIBBLE_SERVED_MODEL_NAME:
      NIBBLE_SHARED_PREFIX_CACHE:
      NIBBLE_STEP_TIMEOUT_SECONDS:
      NIBBLE_THREADS:
      NIBBLE_TLS_CERT:
      NIBBLE_TLS_CLIENT_CA:
      NIBBLE_TLS_KEY:
      NIBBLE_UNREADY_SECONDS:
      NIBBLE_VLLM_METRICS:
    # By default it has no TLS and no key, so only this host reaches it. The container keeps the
    # image's listen addresses, which Prometheus relies on.
    ports:
      - ${PUBLISH_GRPC:-127.0.0.1:50051}:50051
      - ${PUBLISH_HTTP:-127.0.0.1:8000}:8000
    volumes:
      - cache:/cache
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
    # The parts of a duration add up, so this is 10 s longer than the server takes to stop.
    stop_grace_period: ${NIBBLE_UNREADY_SECONDS:-0}s${NIBBLE_DRAIN_SECONDS:-30}s10s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./helm/nibble/alerts.yml:/etc/prometheus/alerts.yml:ro
      - metrics:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/nibble.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/nibble.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/nibble.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/nibble.json:ro
    restart: unless-stopped

volumes:
  cache:
  metrics:
