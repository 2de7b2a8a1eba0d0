# For a host without a GPU: docker compose -f deploy/compose.yaml -f deploy/compose.cpu.yaml up
services:
  nibble:
    deploy: !reset null
    build:
      target: cpu
    image: nibble-cpu
    environment:
      NIBBLE_DEVICE: ${NIBBLE_DEVICE:-cpu}
