version: v2
modules:
  - path: proto
lint:
  use: [STANDARD]
  # Their names are gRPC's.
  ignore: [proto/grpc]
