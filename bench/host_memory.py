#!/usr/bin/env python3
"""Measures the host memory that heavy loads make nibble-server take, beside its budgets.

  .tools/venv/bin/python bench/host_memory.py
  .tools/venv/bin/python bench/host_memory.py --bin OTHER/bin messages

Each load gets a new server on a tiny model. The figure is the peak of resident memory, less what
the idle server held. It exits 1 if one is above twice its budget. It needs the grpcio package.
"""

import argparse
import json
import select
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import grpc

from server_process import DEFAULT_BIN, ROOT, ServerProcess
from startup import status_bytes

BUDGET_BYTES = 256 << 20
MODEL = ROOT / "tests/data/models/llama-bf16"
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"


def field(number: int, payload: bytes) -> bytes:
    """A length-delimited field of a Protocol Buffers message, for a number below 16."""
    size, varint = len(payload), bytearray()
    while size >= 0x80:
        varint.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([number << 3 | 2, *varint, size]) + payload


def send_messages(server: ServerProcess) -> Counter[str]:
    """120 gRPC requests of 65,536 empty messages"""
    request = field(5, field(1, field(1, b"user")) * 65_536)
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        generate = channel.unary_unary("/nibble.v1.Inference/Generate")
        calls = [generate.future(request) for _ in range(120)]
        return Counter(call.code().name for call in calls)


def leave_answers_unread(server: ServerProcess) -> Counter[str]:
    """40 HTTP answers of about 15 MB, which nobody reads"""
    fields = {"prompt": [5] * 300, "max_tokens": 0, "echo": True, "logprobs": 20, "n": 110}
    body = json.dumps(fields)
    request = f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    host, port = server.http_address.split(":")
    statuses: Counter[str] = Counter()
    with ExitStack() as stack:
        for _ in range(40):
            connection = stack.enter_context(socket.create_connection((host, int(port))))
            connection.sendall(request.encode())
            select.select([connection], [], [])
            statuses[connection.recv(12).decode().split()[1]] += 1
        time.sleep(0.5)
    return statuses


LOADS: dict[str, Callable[[ServerProcess], Counter[str]]] = {
    "messages": send_messages,
    "answers": leave_answers_unread,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--bin", type=Path, default=DEFAULT_BIN, help="the programs' folder")
    parser.add_argument("loads", nargs="*", default=list(LOADS), help=" or ".join(LOADS))
    options = parser.parse_args()

    print("| Load | Outcomes | Resident, MiB | Of the budget |\n|---|---|---:|---:|")
    worst = 0.0
    with tempfile.NamedTemporaryFile("w") as template:
        template.write(TEMPLATE)
        template.flush()
        flags = ("--model", MODEL, "--device=cpu", "--threads=1", "--kv-cache-tokens=16384")
        for load in (LOADS[name] for name in options.loads):
            with ServerProcess(options.bin, *flags, "--chat-template", template.name) as server:
                idle_bytes = status_bytes(server.process.pid, "VmRSS")
                counts = load(server)
                peak_bytes = status_bytes(server.process.pid, "VmHWM") - idle_bytes
            outcomes = ", ".join(f"{count} of {name}" for name, count in sorted(counts.items()))
            share = peak_bytes / BUDGET_BYTES
            print(f"| {load.__doc__} | {outcomes} | {peak_bytes >> 20} | {share:.2f} |", flush=True)
            worst = max(worst, share)
    raise SystemExit(worst > 2)


if __name__ == "__main__":
    main()
