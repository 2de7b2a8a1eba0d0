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
      NIBBLE_DEVICE: cuda
      # Passed on if they are set.
      NIBBLE_QUANTIZE:
      NIBBLE_API_KEY:
      HF_TOKEN:
    # It has no TLS, and by default no key, so only this host reaches it.
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:8000:8000
    volumes:
      - cache:/cache
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
    # Longer than --drain-seconds.
    stop_grace_period: 40s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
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
