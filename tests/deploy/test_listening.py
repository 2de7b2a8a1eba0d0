"""An address without a host, as the image has it, on hosts with and without IPv6."""

import socket
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest
from programs import run, tiny_server

from api import call, connect
from server_process import ROOT, free_addresses


@contextmanager
def serving_everywhere(**keywords):
    """The server, and its gRPC and HTTP ports."""
    grpc, http = (address.removeprefix("127.0.0.1") for address in free_addresses(2))
    flags = ("--grpc-listen", grpc, "--http-listen", http, "--log-format", "json")
    server = tiny_server(*flags, **keywords)
    server.http_address = f"127.0.0.1{http}"
    with server:
        run("deploy/health.sh", env={"NIBBLE_HTTP_LISTEN": http})
        yield server, grpc, http


def callers_seen(server, grpc_address, http_address):
    """The hosts that the log names, after one request to each port."""
    with connect(grpc_address) as channel:
        call(channel, "Generate", prompt="a", max_tokens=1)
    with closing(HTTPConnection(http_address)) as connection:
        connection.request("POST", "/v1/completions", '{"prompt": "a", "max_tokens": 1}')
        assert connection.getresponse().status == 200
    return [event["caller"].rpartition(":")[0] for event in server.events("request", at_least=2)]


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_both_ports_take_both_families(host):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6")
    with serving_everywhere() as (server, grpc, http):
        assert callers_seen(server, host + grpc, host + http) == [host, host]
    assert server.log().count("Anyone who can reach [::]:") == 2


def test_a_kernel_without_ipv6_gets_every_ipv4_address():
    launcher = (sys.executable, ROOT / "tests/deploy/without_ipv6.py")
    with serving_everywhere(launcher=launcher) as (server, grpc, http):
        assert len(callers_seen(server, f"127.0.0.2{grpc}", f"127.0.0.2{http}")) == 2
    assert server.log().count("Anyone who can reach 0.0.0.0:") == 2
