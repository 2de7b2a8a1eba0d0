"""More connections than the server has file descriptors."""

import os
import resource
import socket
from contextlib import ExitStack, contextmanager, suppress

import grpc
import pytest

from api import call, connect, eventually

REQUEST = {"prompt": "Hello", "max_tokens": 2, "ignore_eos": True}
HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
LIMIT = 128


@pytest.fixture
def server(serve):
    with serve("llama-bf16", launcher=["prlimit", f"--nofile={LIMIT}"]) as server:
        yield server


@contextmanager
def idle_connections(address, greeting=b""):
    host, port = address.split(":")
    with ExitStack() as stack:
        for _ in range(200):
            stack.enter_context(socket.create_connection((host, port))).sendall(greeting)
        yield


def a_new_grpc_caller_is_served(server):
    with connect(server.grpc_address) as channel, suppress(grpc.RpcError):
        return len(call(channel, "Generate", timeout=10, **REQUEST).token_ids) == 2


def probes(server):
    return [server.get(path)[0] for path in ("/health", "/live", "/metrics")]


def test_silent_connections_lock_nobody_out(server):
    with idle_connections(server.grpc_address):
        assert probes(server) == [200] * 3
        assert a_new_grpc_caller_is_served(server)


def test_probes_answer_while_grpc_is_full_and_grpc_recovers(server):
    server.generate(**REQUEST)
    with idle_connections(server.grpc_address, HTTP2_GREETING):
        eventually(lambda: server.metric("nibble_refused_connections_total") > 200 - LIMIT)
        assert probes(server) == [200] * 3
        assert server.post(REQUEST)[0] == 200
        assert len(server.generate(**REQUEST).token_ids) == 2  # Its connection is older.
        with idle_connections(server.http_address):
            assert probes(server) == [200] * 3
    eventually(lambda: a_new_grpc_caller_is_served(server))
    eventually(lambda: server.post(REQUEST)[0] == 200)
    eventually(lambda: server.log().count("Refusing gRPC connections") == 1)


def test_both_ports_recover_when_no_descriptor_was_left(server):
    # The limit is the first free number. poll(2) fails under a limit that is below the number of
    # descriptors it is given, so a lower one would break a GPU's driver as no real shortage does.
    taken = set(map(int, os.listdir(f"/proc/{server.process.pid}/fd")))
    first_free = min(set(range(LIMIT)) - taken)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (first_free, LIMIT))
    with (
        idle_connections(server.grpc_address, HTTP2_GREETING),
        idle_connections(server.http_address),
        pytest.raises(grpc.RpcError),
    ):
        server.generate(timeout=0.5, **REQUEST)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (LIMIT, LIMIT))
    eventually(lambda: a_new_grpc_caller_is_served(server))
    assert probes(server) == [200] * 3
