# Client stubs for Go and Python, in gen/. From the repository's root:
#
#   buf generate --template examples/buf.gen.yaml
#
# Another language takes its own plugins: see https://buf.build/plugins.
version: v2
inputs:
  - directory: proto
    paths: [proto/nibble]
managed:
  enabled: true
  override:
    - file_option: go_package_prefix
      value: example.com/app/gen # Your module's path.
plugins:
  # go install google.golang.org/protobuf/cmd/protoc-gen-go@latest
  - local: protoc-gen-go
    out: gen
    opt: paths=source_relative
  # go install google.golang.org/grpc/cmd/protoc-gen-go-grpc@latest
  - local: protoc-gen-go-grpc
    out: gen
    opt: paths=source_relative
  # Debian's protobuf-compiler and protobuf-compiler-grpc
  - protoc_builtin: python
    out: gen
  - local: grpc_python_plugin
    out: gen
