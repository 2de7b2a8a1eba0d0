"""What a caller can find out about the routes, and what is counted when it takes a wrong one."""

import grpc
import pytest

from api import TIMEOUT_SECONDS

MODEL = "llama-bf16"
WITH_KEY = {"NIBBLE_API_KEY": "secret"}  # Neither reflection nor a wrong route asks for it.
# The fields of ServerReflectionRequest. Raw bytes keep the test apart from the server's .proto.
FILE, SYMBOL, EXTENSION, EXTENSION_NUMBERS, LIST_SERVICES = range(3, 8)


def field(number, value):
    return bytes([number << 3 | 2, len(value)]) + value


def error(code, message):
    return field(7, bytes([1 << 3, code.value[0]]) + field(2, message))


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_lists_and_describes_every_service(serve, version):
    service = f"grpc.reflection.{version}.ServerReflection"
    message = b"nibble.v1.GenerateRequest"
    not_found = grpc.StatusCode.NOT_FOUND
    cases = [
        (LIST_SERVICES, b"", field(1, b"nibble.v1.Inference")),
        (LIST_SERVICES, b"", field(1, b"grpc.health.v1.Health")),
        (LIST_SERVICES, b"", field(1, b"grpc.reflection.v1.ServerReflection")),
        (LIST_SERVICES, b"", field(1, b"grpc.reflection.v1alpha.ServerReflection")),
        (SYMBOL, b"nibble.v1.Inference", b"GenerateStream"),
        (SYMBOL, b"grpc.health.v1.Health", b"NOT_SERVING"),
        (SYMBOL, service.encode(), b"file_descriptor_proto"),  # For v1alpha it is in an import.
        (FILE, b"nibble/v1/inference.proto", b"GenerateStream"),
        (EXTENSION_NUMBERS, message, field(5, field(1, message))),
        (FILE, b"other.proto", error(not_found, b"no such file")),
        (SYMBOL, b"other", error(not_found, b"no such symbol")),
        (EXTENSION, field(1, message), error(not_found, b"no such extension")),
        (EXTENSION_NUMBERS, b"other", error(not_found, b"no such message")),
        (15, b"", b"asks for nothing"),
    ]
    requests = [field(number, value) for number, value, _ in cases]
    with serve(MODEL, environment=WITH_KEY) as server:
        method = server.channel.stream_stream(f"/{service}/ServerReflectionInfo")
        answers = list(method(iter(requests), TIMEOUT_SECONDS))
    for request, answer, (*_, expected) in zip(requests, answers, cases, strict=True):
        assert answer.startswith(field(2, request))
        assert expected in answer


def test_unknown_routes_are_counted_by_protocol_alone(serve):
    with serve(MODEL, environment=WITH_KEY) as server:

        def counts():
            labels = ('protocol="http"', 'protocol="grpc"')
            return [server.metric("nibble_unknown_routes_total", label) for label in labels]

        assert server.get("/v1/completions")[0] == 405
        assert server.get("/v1/models/other")[0] == 401
        assert counts() == [0, 0]

        for path in ("/astray", "/v1/astray", "/v1/messages/astray"):
            assert server.get(path)[0] == 404
        for method in ("/nibble.v1.Inference/astray", "/astray/Generate"):
            with pytest.raises(grpc.RpcError) as refusal:
                server.channel.unary_unary(method)(b"", TIMEOUT_SECONDS)
            assert refusal.value.code() == grpc.StatusCode.UNIMPLEMENTED
        assert counts() == [3, 2]
        assert "astray" not in server.get("/metrics")[1]
