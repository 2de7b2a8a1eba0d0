version: v2
modules:
  - path: proto
    excludes: [proto/grpc]
lint:
  use: [STANDARD]
  # The names of the service and its messages are fixed.
  except:
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
    - SERVICE_SUFFIX
breaking:
  use: [FILE]
