#!/usr/bin/env python3
"""Measures what streaming costs on each HTTP chat route, against gRPC's streams.

  bench/http_streaming.py                            256 callers, on the Llama-3.1-8B shape
  bench/http_streaming.py --shape smollm2-135m --callers 8 --tokens 32 -- --device cpu

All callers start together, with prompts of one length, and read greedy answers of one length. The
rate is callers * (tokens - 1) / (time for all tokens - time for 1), as in bench/serving.py. The
model has random 4-bit weights, and the made-up tokenizer of bench/constrained.py.
"""

import json
import random
import selectors
import socket
import statistics
import string
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from constrained import VOCABULARY, write_tokenizer
from loads import OUTPUT_TOKENS, Load, bench
from random_checkpoint import write_checkpoint
from server_process import NO_DRAFTS, ServerError, ServerProcess, bench_parser, run_main
from shape import read_shape

# The tokenizer has no merges, so under this template each letter of a message is a token.
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


class Route(NamedTuple):
    messages_field: str
    limit_field: str
    usage_field: str
    more: dict[str, object]


ROUTES = {
    "/v1/chat/completions": Route(
        "messages", "max_tokens", "completion_tokens", {"stream_options": {"include_usage": True}}
    ),
    "/v1/responses": Route("input", "max_output_tokens", "output_tokens", {}),
    "/v1/messages": Route("messages", "max_tokens", "output_tokens", {}),
}


def request_bytes(path: str, prompt_tokens: int, tokens: int) -> bytes:
    route = ROUTES[path]
    prompt = "".join(random.choices(string.ascii_letters, k=prompt_tokens))
    fields = {
        route.messages_field: [{"role": "user", "content": prompt}],
        route.limit_field: tokens,
    }
    body = json.dumps(fields | route.more | {"stream": True, "temperature": 0, "ignore_eos": True})
    head = f"POST {path} HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    return (head + body).encode()


def http_seconds(server: ServerProcess, path: str, load: Load, tokens: int) -> float:
    """One thread reads every stream, and looks at none until the last has ended."""
    host, port = server.http_address.split(":")
    requests = [request_bytes(path, load.prompt_tokens, tokens) for _ in range(load.callers)]
    replies = {socket.create_connection((host, int(port))): bytearray() for _ in requests}
    with selectors.DefaultSelector() as selector:
        start = time.perf_counter()
        for connection, request in zip(replies, requests, strict=True):
            connection.sendall(request)
            selector.register(connection, selectors.EVENT_READ, connection)
        while selector.get_map():
            for key, _ in selector.select():
                if data := key.data.recv(1 << 16):
                    replies[key.data] += data
                else:
                    selector.unregister(key.data)
                    key.data.close()
        seconds = time.perf_counter() - start
    for reply in replies.values():
        if f'"{ROUTES[path].usage_field}":{tokens},'.encode() not in reply:
            raise ServerError(f"an answer of {path} ended early: {bytes(reply[-500:])!r}")
    return seconds


def report(server: ServerProcess, load: Load, tokens: int, runs: int) -> None:
    def seconds(name: str, count: int) -> float:
        if name in ROUTES:
            return http_seconds(server, name, load, count)
        return float(bench(server, load, count)["seconds"])

    seconds("gRPC", 8)  # A GPU loads each kernel when it is first used.
    # The protocols take turns, so that a drifting clock costs them all alike.
    rates: dict[str, list[float]] = {name: [] for name in ("gRPC", *ROUTES)}
    for _ in range(runs):
        for name, samples in rates.items():
            samples.append(load.callers * (tokens - 1) / (seconds(name, tokens) - seconds(name, 1)))
    print(f"| {load.name} on {server.info()['device']} | Tokens/s | Range | Cost against gRPC |")
    print("|---|---:|---:|---:|")
    for name, samples in rates.items():
        rate = statistics.median(samples)
        cost = 1 - rate / statistics.median(rates["gRPC"])
        print(f"| {name} | {rate:,.0f} | {min(samples):,.0f} to {max(samples):,.0f} | {cost:.1%} |")


def main() -> None:
    parser = bench_parser(__doc__)
    parser.add_argument("--shape", default="llama-3.1-8b", help="a name in bench/shapes, or a path")
    parser.add_argument("--callers", type=int, default=256)
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=OUTPUT_TOKENS, help="in each answer")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("server_flags", nargs="*", help="after --, for nibble-server")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="nibble-bench-") as name:
        folder = Path(name)
        shape = read_shape(options.shape) | {"vocab_size": VOCABULARY, "eos_token_id": 0}
        write_checkpoint(shape, "affine4", folder)
        write_tokenizer(folder)
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        flags = ("--model", folder, "--no-prefix-cache", *options.server_flags)
        with ServerProcess(options.bin, *flags, environment=NO_DRAFTS) as server:
            load = Load("decode", options.callers, options.prompt_tokens)
            report(server, load, options.tokens, options.runs)


if __name__ == "__main__":
    run_main(main)
