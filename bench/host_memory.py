#!/usr/bin/env python3
"""Measures the host memory that heavy loads make nibble-server take, beside its budgets.

  .tools/venv/bin/python bench/host_memory.py
  .tools/venv/bin/python bench/host_memory.py --bin OTHER/bin messages

Each load gets a new server on a tiny model. The figure is the peak of resident memory, less what
the idle server held. It exits 1 if one is above twice its budget. It needs the grpcio package.
"""

import json
import re
import select
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack

import grpc

from server_process import ROOT, ServerProcess, bench_parser
from startup import status_bytes

DEFAULT_BUDGET_MIB = 256
LEAST_BUDGET_MIB = 32
MODEL = ROOT / "tests/data/models/llama-bf16"
SCORED_PROMPT = [5 + index % 100 for index in range(1000)]
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"


def varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def field(number: int, value: bytes | int) -> bytes:
    """An integer or length-delimited field of a Protocol Buffers message."""
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def completion_request(**fields: object) -> bytes:
    body = json.dumps(fields)
    return f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


def wait_until_quiet(server: ServerProcess) -> Counter[str]:
    """Waits until no token has been generated for 3 s, and counts the requests that have ended."""
    before: list[str] | None = None
    after: list[str] = []
    while before != after:
        time.sleep(3)
        metrics = server.get("/metrics")[1].splitlines()
        before, after = after, [line for line in metrics if line.startswith("nibble_generated")]
    return Counter(re.findall(r" outcome=(\w+)", server.log()))


def send_messages(server: ServerProcess) -> Counter[str]:
    """120 gRPC requests of 65,536 empty messages"""
    request = field(5, field(1, field(1, b"user")) * 65_536)
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        generate = channel.unary_unary("/nibble.v1.Inference/Generate")
        calls = [generate.future(request) for _ in range(120)]
        return Counter(call.code().name for call in calls)


def leave_answers_unread(server: ServerProcess) -> Counter[str]:
    """40 HTTP answers of about 15 MB, which nobody reads"""
    request = completion_request(prompt=[5] * 300, max_tokens=0, echo=True, logprobs=20, n=110)
    host, port = server.http_address.split(":")
    statuses: Counter[str] = Counter()
    with ExitStack() as stack:
        for _ in range(40):
            connection = stack.enter_context(socket.create_connection((host, int(port))))
            connection.sendall(request)
            select.select([connection], [], [])
            statuses[connection.recv(12).decode().split()[1]] += 1
        time.sleep(0.5)
    return statuses


def leave_grpc_streams_unread(server: ServerProcess) -> Counter[str]:
    """400 gRPC streams that score 1,000 tokens each, which nobody reads"""
    # The fields are token_ids, max_tokens, prompt_logprobs and top_logprobs.
    request = field(4, bytes(SCORED_PROMPT)) + field(20, 1) + field(31, 1) + field(32, 20)
    options = [
        ("grpc.enable_http_proxy", 0),
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", 1024),
    ]
    with grpc.insecure_channel(server.grpc_address, options) as channel, ExitStack() as stack:
        generate = channel.unary_stream("/nibble.v1.Inference/GenerateStream")
        for _ in range(400):
            stack.callback(generate(request).cancel)
        return wait_until_quiet(server)


def leave_http_streams_unread(server: ServerProcess) -> Counter[str]:
    """12 HTTP streams that score 40 such prompts each, which nobody reads"""
    request = completion_request(
        prompt=[SCORED_PROMPT] * 40, max_tokens=1, echo=True, logprobs=20, stream=True
    )
    host, port = server.http_address.split(":")
    with ExitStack() as stack:
        for _ in range(12):
            connection = stack.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
            connection.connect((host, int(port)))
            connection.sendall(request)
        return wait_until_quiet(server)


# Each load has its budget in MiB. The queue's budget has no flag, and equals the default.
LOADS: dict[str, tuple[Callable[[ServerProcess], Counter[str]], int]] = {
    "messages": (send_messages, DEFAULT_BUDGET_MIB),
    "answers": (leave_answers_unread, DEFAULT_BUDGET_MIB),
    "grpc-streams": (leave_grpc_streams_unread, LEAST_BUDGET_MIB),
    "http-streams": (leave_http_streams_unread, LEAST_BUDGET_MIB),
}


def main() -> None:
    parser = bench_parser(__doc__)
    parser.add_argument("loads", nargs="*", default=list(LOADS), help=" or ".join(LOADS))
    options = parser.parse_args()

    print("| Load | Outcomes | Resident, MiB | Of the budget |\n|---|---|---:|---:|")
    worst = 0.0
    with tempfile.NamedTemporaryFile("w") as template:
        template.write(TEMPLATE)
        template.flush()
        flags = ("--model", MODEL, "--device=cpu", "--threads=1", "--kv-cache-tokens=16384")
        for load, budget_mib in (LOADS[name] for name in options.loads):
            more_flags = ("--chat-template", template.name, "--answer-memory-mib", budget_mib)
            with ServerProcess(options.bin, *flags, *more_flags) as server:
                idle_bytes = status_bytes(server.process.pid, "VmRSS")
                counts = load(server)
                peak_bytes = status_bytes(server.process.pid, "VmHWM") - idle_bytes
            outcomes = ", ".join(f"{count} of {name}" for name, count in sorted(counts.items()))
            share = peak_bytes / (budget_mib << 20)
            print(f"| {load.__doc__} | {outcomes} | {peak_bytes >> 20} | {share:.2f} |", flush=True)
            worst = max(worst, share)
    raise SystemExit(worst > 2)


if __name__ == "__main__":
    main()
