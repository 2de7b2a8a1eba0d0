"""Callers who cancel, run out of time, drop their connections and stop reading.

As a program it is the soak test of a GPU:

    PYTHONPATH=bench python3 tests/e2e/churn.py --seconds 300 --callers 256
"""

import argparse
import collections
import itertools
import json
import random
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import grpc

from api import Server, call, connect, eventually
from server_process import DEFAULT_BIN, ROOT

KINDS = ("whole", "stream", "http", "cancel", "deadline", "drop_grpc", "drop_http", "stall")


class Churn:
    """Calls a server whose log is JSON."""

    def __init__(self, server, most_prompt_tokens, most_tokens):
        self.server, self.most_prompt_tokens, self.most_tokens = (
            server,
            most_prompt_tokens,
            most_tokens,
        )
        self.numbers = itertools.count()
        self.finished = set()  # The ids of the calls that got their whole answer.
        self.stalled = collections.deque()
        self.lock = threading.Lock()

    def run(self, callers, until):
        """Until `until(number)` is true of the next call's number."""

        def caller(_):
            while not until(number := next(self.numbers)):
                self.one(number)

        with ThreadPoolExecutor(callers) as pool:
            list(pool.map(caller, range(callers)))
        while self.stalled:
            self.stalled.pop()()
        gauges = ("requests_running", "requests_waiting", "kv_cache_usage_ratio")
        eventually(lambda: not any(self.server.metric(f"nibble_{name}") for name in gauges))

    def one(self, number):
        dice = random.Random(number)
        length = round(self.most_prompt_tokens ** dice.random())
        start = dice.randrange(50)  # So that prompts share prefixes.
        ids = [(start + i) % 300 for i in range(length)]
        tokens = dice.randint(1, self.most_tokens)
        fields = {"request_id": str(number), "max_tokens": tokens, "ignore_eos": True}
        kind = dice.choice(KINDS)
        if "http" in kind or (kind == "stall" and dice.random() < 0.5):
            got = self.over_http(kind, dice, fields | {"prompt": ids})
        else:
            got = self.over_grpc(kind, dice, fields | {"token_ids": ids})
        if got is not None:
            assert got == tokens
            self.finished.add(str(number))

    def over_http(self, kind, dice, fields):
        if kind == "http":
            status, answer = self.server.post(fields)
            assert status == 200, answer
            return answer["usage"]["completion_tokens"]
        host, port = self.server.http_address.split(":")
        connection = socket.create_connection((host, port))
        body = json.dumps(fields | {"stream": True, "logprobs": 5})
        head = f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        if kind == "stall":
            return self.stall(connection.close)
        connection.recv(dice.choice((0, 1)))
        return connection.close()

    def over_grpc(self, kind, dice, fields):
        if kind == "whole":
            return len(self.server.generate(**fields).token_ids)
        if kind == "drop_grpc":
            with connect(self.server.grpc_address) as channel:
                next(call(channel, "GenerateStream", **fields))
            return None
        if kind == "deadline":
            fields["timeout"] = dice.random() / 20
        stream = self.server.call("GenerateStream", **fields)
        if kind == "stall":
            return self.stall(stream.cancel)
        if kind == "cancel":
            list(itertools.islice(stream, dice.randrange(4)))
            stream.cancel()
            return None
        try:
            return sum(len(delta.token_ids) for delta in stream)
        except grpc.RpcError as error:
            late = (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)
            assert kind == "deadline" and error.code() in late, error
            return None

    def stall(self, leave):
        """It reads nothing, and leaves when eight more have stalled."""
        with self.lock:
            self.stalled.append(leave)
            if len(self.stalled) > 8:
                self.stalled.popleft()()

    def check(self):
        """Each call that arrived has ended once. Returns the count of each outcome."""
        server = self.server
        eventually(lambda: server.metric("nibble_requests_total") == len(server.events("request")))
        lines = server.events("request")
        outcomes = {line["id"]: line["outcome"] for line in lines}
        assert len(outcomes) == len(lines)
        assert {outcomes[id_] for id_ in self.finished} == {"ok"}
        counts = collections.Counter(outcomes.values())
        assert counts.keys() == {"ok", "cancelled"}
        return counts

    def resident_megabytes(self):
        status = Path(f"/proc/{self.server.process.pid}/status").read_text()
        return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) / 1024


def soak():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=DEFAULT_BIN)
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--callers", type=int, default=256)
    options = parser.parse_args()
    model = ("--model", ROOT / "bench/shapes/llama-3.1-8b", "--random-weights")
    flags = ("--quantize", "affine4", "--device", "cuda", "--log-format", "json")
    with Server(options.bin, *model, *flags) as server, ThreadPoolExecutor() as pool:
        churn = Churn(server, most_prompt_tokens=8192, most_tokens=512)
        end = time.monotonic() + options.seconds
        running = pool.submit(churn.run, options.callers, lambda _: time.monotonic() > end)
        while not wait([running], timeout=options.seconds / 10).done:
            used = server.metric("nibble_gpu_memory_used_bytes")
            tokens = server.metric("nibble_generated_tokens_total")
            host = churn.resident_megabytes()
            print(f"GPU {used:,.0f} bytes, host {host:.0f} MB, {tokens:,.0f} tokens")
        running.result()
        print(dict(churn.check()))


if __name__ == "__main__":
    soak()
