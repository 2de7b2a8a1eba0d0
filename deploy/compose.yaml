# NIBBLE_MODEL=ID docker compose -f deploy/compose.yaml up --build
name: nibble

services:
  nibble:
    build:
      context: ..
      args:
        CUDA_ARCHITECTURES: ${CUDA_ARCHITECTURES:-}
    image: nibble
    environment:
      NIBBLE_MODEL: ${NIBBLE_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      # Passed on if they are set.
      NIBBLE_QUANTIZE:
      HF_TOKEN:
    # The server has no authentication, so only this host reaches it.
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
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    restart: unless-stopped

volumes:
  cache:
  metrics:
