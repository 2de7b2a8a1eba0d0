"""The server as a gRPC caller sees it. Message classes are built from the .proto at run time."""

import re
import signal
import subprocess

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from server_process import ROOT, ServerProcess

TIMEOUT_SECONDS = 600


def load_service():
    packed = ROOT / "proto/inference.binpb"  # A bundle has it, since its host may lack protoc.
    compile_ = ["protoc", "-Iproto", "-o/dev/stdout", "nibble/v1/inference.proto"]
    data = packed.read_bytes() if packed.exists() else subprocess.check_output(compile_, cwd=ROOT)
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(data).file:
        pool.Add(file)
    return pool.FindServiceByName("nibble.v1.Inference")


SERVICE = load_service()


class Server(ServerProcess):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        options = {"grpc.enable_http_proxy": 0, "grpc.max_receive_message_length": -1}
        self.channel = grpc.insecure_channel(self.grpc_address, list(options.items()))

    def stop(self):
        self.channel.close()
        return super().stop()

    def _method(self, name):
        """The request's class, and the callable."""
        method = SERVICE.methods_by_name[name]
        request, response = map(
            message_factory.GetMessageClass, (method.input_type, method.output_type)
        )
        make = self.channel.unary_stream if method.server_streaming else self.channel.unary_unary
        path = f"/{SERVICE.full_name}/{name}"
        return request, make(path, request.SerializeToString, response.FromString)

    def call(self, name, **fields):
        request, method = self._method(name)
        return method(request(**fields), timeout=TIMEOUT_SECONDS)

    def generate(self, **fields):
        return self.call("Generate", **fields)

    def generate_together(self, requests):
        """Answers to requests that arrive at once, however fast the model is."""
        self.call("GetModelInfo")  # Connects.
        request, method = self._method("Generate")
        self.process.send_signal(signal.SIGSTOP)
        try:
            calls = [method.future(request(**fields), TIMEOUT_SECONDS) for fields in requests]
        finally:
            self.process.send_signal(signal.SIGCONT)
        return [call.result() for call in calls]

    def metric(self, name, label=""):
        """The sum of the series of this name that have `label`, such as 'path="qmm"'."""
        series = re.findall(rf"^{name}{{(.*)}} (\S+)$", self.get("/metrics")[1], re.MULTILINE)
        values = [float(value) for labels, value in series if label in labels]
        assert values, f"no series {name} {label}"
        return sum(values)

    def steps(self):
        """The counts of gemv and of qmm steps."""
        return tuple(self.metric("nibble_steps_total", f'path="{p}"') for p in ("gemv", "qmm"))
