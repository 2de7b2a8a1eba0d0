# For a host without a GPU: docker compose -f deploy/compose.yaml -f deploy/compose.cpu.yaml up
services:
  nibble:
    deploy: !reset null
