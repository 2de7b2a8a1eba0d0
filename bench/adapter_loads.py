#!/usr/bin/env python3
"""Measures what loading adapters from --lora-dir costs the streams that run meanwhile.

Streams of the base model decode while one more caller asks for one token at a time, with a pause
after each. That caller uses one adapter, which stays in its place, or more than there are places in
turn, so that each of its requests loads one.
"""

import itertools
import json
import statistics
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from loads import Load, bench
from random_adapter import write_adapter
from server_process import NO_DRAFTS, ServerError, ServerProcess, bench_parser, run_main
from shape import read_shape, shape_folder

PLACES = 2
PAUSE_SECONDS = 0.05


def call_in_turn(server: ServerProcess, names: Sequence[str], stop: threading.Event) -> list[float]:
    """Returns each request's seconds."""
    seconds = []
    with closing(HTTPConnection(server.http_address)) as connection:
        for name in itertools.cycle(names):
            body = {"model": name, "prompt": [1], "max_tokens": 1}
            start = time.perf_counter()
            connection.request("POST", "/v1/completions", json.dumps(body))
            response = connection.getresponse()
            answer = response.read()
            if response.status != 200:
                raise ServerError(f"{name} failed: {answer!r}")
            seconds.append(time.perf_counter() - start)
            if stop.wait(PAUSE_SECONDS):
                break
    return seconds


def report(
    server: ServerProcess, load: Load, tokens: int, title: str, names: Sequence[str]
) -> None:
    stop = threading.Event()
    loads_before = server.counter("nibble_adapter_loads_total")
    with ThreadPoolExecutor(1) as caller:
        calls = caller.submit(call_in_turn, server, names, stop)
        try:
            result = bench(server, load, tokens)
        finally:
            stop.set()
    rate, gaps = load.callers * tokens / result["seconds"], result["inter_token_ms"]
    loads = server.counter("nibble_adapter_loads_total") - loads_before
    print(
        f"| {title} | {loads:.0f} | {1000 * statistics.median(calls.result()):.0f} | "
        f"{rate:,.0f} | {gaps['p50']:.1f} | {gaps['max']:.1f} |",
        flush=True,
    )


def main() -> None:
    parser = bench_parser(__doc__)
    parser.add_argument("--shape", default="llama-3.1-8b")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--callers", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=1024, help="in each stream")
    parser.add_argument("server_flags", nargs="*", help="after --, for nibble-server")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="nibble-bench-") as scratch:
        names = [f"a{index}" for index in range(PLACES + 1)]
        write_adapter(read_shape(options.shape), options.rank, Path(scratch, names[0]))
        for name in names[1:]:
            Path(scratch, name).symlink_to(names[0])
        flags = [
            *("--model", shape_folder(options.shape), "--random-weights", "--quantize=affine4"),
            *("--lora-dir", scratch, "--max-loras", PLACES, "--no-prefix-cache"),
            *options.server_flags,
        ]
        with ServerProcess(options.bin, *flags, environment=NO_DRAFTS) as server:
            load = Load("decode", options.callers, 16)
            # A GPU loads each kernel when it is first used.
            bench(server, load, 8, f"--model={names[0]}")
            print(
                f"| {server.info()['device']} | Loads | Its request, ms | Streams, tokens/s", end=""
            )
            print(" | Median gap, ms | Longest gap, ms |\n|---|---:|---:|---:|---:|---:|")
            report(server, load, options.tokens, "One adapter", names[:1])
            report(server, load, options.tokens, "A load for each request", names)


if __name__ == "__main__":
    run_main(main)
