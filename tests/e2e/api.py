"""The server as a gRPC caller sees it. Message classes are built from the .proto at run time."""

import json
import re
import signal
import subprocess
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection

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


def connect(address, credentials=None):
    """A connection of its own."""
    options = [
        ("grpc.enable_http_proxy", 0),
        ("grpc.max_receive_message_length", -1),
        ("grpc.use_local_subchannel_pool", 1),
    ]
    if credentials:
        return grpc.secure_channel(address, credentials, options)
    return grpc.insecure_channel(address, options)


def find_method(channel, name):
    """The request's class, and the callable."""
    method = SERVICE.methods_by_name[name]
    request, response = map(
        message_factory.GetMessageClass, (method.input_type, method.output_type)
    )
    make = channel.unary_stream if method.server_streaming else channel.unary_unary
    path = f"/{SERVICE.full_name}/{name}"
    return request, make(path, request.SerializeToString, response.FromString)


def call(channel, name, metadata=None, timeout=TIMEOUT_SECONDS, **fields):
    request, method = find_method(channel, name)
    return method(request(**fields), timeout=timeout, metadata=metadata)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(0.02)


class Server(ServerProcess):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.channel = connect(self.grpc_address)

    def __enter__(self):
        """The log has its own thread, and may lag behind /health. A quiet one lacks the line."""
        super().__enter__()
        deadline = time.monotonic() + 3
        while "serving" not in self.log() and time.monotonic() < deadline:
            time.sleep(0.005)
        return self

    def stop(self):
        self.channel.close()
        return super().stop()

    def call(self, name, **fields):
        return call(self.channel, name, **fields)

    def post(self, fields, headers=None, context=None, path="/v1/completions"):
        """The status and the JSON of the reply. With a `context` it uses TLS."""
        if context:
            connection = HTTPSConnection(self.http_address, context=context)
        else:
            connection = HTTPConnection(self.http_address)
        with closing(connection):
            connection.request("POST", path, json.dumps(fields), headers or {})
            response = connection.getresponse()
            return response.status, json.load(response)

    def events(self, name, at_least=0):
        """The lines of this name in a log of JSON. It waits for `at_least` to be written."""

        def written():
            lines = map(json.loads, self.log().split("\n")[:-1])
            return [line for line in lines if line["message"] == name]

        eventually(lambda: len(written()) >= at_least)
        return written()

    def generate(self, **fields):
        return self.call("Generate", **fields)

    def generate_together(self, requests):
        """Answers to requests that arrive at once, however fast the model is."""
        self.call("GetModelInfo")  # Connects.
        request, method = find_method(self.channel, "Generate")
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
