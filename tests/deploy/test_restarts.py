"""Two replicas behind HAProxy, as deploy/haproxy.cfg has them."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import grpc
from programs import running, tiny_server

from api import call, connect, eventually
from server_process import ROOT, free_addresses

REQUEST = {"prompt": "Hello", "max_tokens": 30, "ignore_eos": True}


def call_over_grpc(address, stop):
    with connect(address) as channel:
        while not stop.is_set():
            deltas = call(channel, "GenerateStream", **REQUEST)
            assert sum(len(delta.token_ids) for delta in deltas) == 30


def call_over_http(address, stop):
    with closing(HTTPConnection(address)) as connection:
        while not stop.is_set():
            connection.request("POST", "/v1/completions", json.dumps(REQUEST | {"stream": True}))
            assert connection.getresponse().read().endswith(b"data: [DONE]\n\n")


def test_replicas_restart_in_turn_and_no_call_fails(tmp_path):
    ports = ("8080", "50050", "8001", "50061", "8002", "50062")
    addresses = dict(zip(ports, free_addresses(len(ports)), strict=True))
    config = (ROOT / "deploy/haproxy.cfg").read_text()
    pattern = rf"\b({'|'.join(ports)})\b"
    (tmp_path / "config").write_text(
        re.sub(pattern, lambda port: addresses[port[0]].split(":")[1], config)
    )

    with ExitStack() as stack:

        def start(http_port, grpc_port):
            listen = ("--http-listen", addresses[http_port], "--grpc-listen", addresses[grpc_port])
            server = tiny_server(*listen, "--unready-seconds", 2)
            server.http_address = addresses[http_port]
            return stack.enter_context(server)

        def all_serve_both():
            for caller in callers:
                assert not caller.done(), caller.result()
            logs = [server.log() for server in replicas]
            return all("protocol=grpc" in log and "protocol=http" in log for log in logs)

        pairs = [ports[2:4], ports[4:]]
        replicas = [start(*pair) for pair in pairs]
        stack.enter_context(running(ROOT / ".tools/bin/haproxy", "-db", "-f", tmp_path / "config"))
        with connect(addresses["50050"]) as channel:
            grpc.channel_ready_future(channel).result(60)

        pool, stop = stack.enter_context(ThreadPoolExecutor(8)), threading.Event()
        stack.callback(stop.set)
        kinds = [(call_over_grpc, addresses["50050"]), (call_over_http, addresses["8080"])]
        callers = [pool.submit(kind, address, stop) for kind, address in kinds * 4]
        for index, pair in enumerate(pairs):
            eventually(all_serve_both)
            assert replicas[index].stop() == 0
            replicas[index] = start(*pair)
        eventually(all_serve_both)
        stop.set()
        for caller in callers:
            caller.result()
