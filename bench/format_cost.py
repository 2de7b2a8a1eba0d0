#!/usr/bin/env python3
"""Measures what callers' formats can cost a server, on a tiny model with Qwen's vocabulary size.

  bench/format_cost.py [--schemas 20000]

It reports resident memory over many distinct schemas, the peak under a wide anyOf, the time to
refuse a schema that is too costly, and how long a small format takes meanwhile.
"""

import json
import re
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

from constrained import ORDER, TEXT, VOCABULARY, record, write_tokenizer
from random_checkpoint import write_checkpoint
from server_process import ServerError, ServerProcess, bench_parser, run_main
from shape import read_shape

TINY = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "vocab_size": VOCABULARY,
    "eos_token_id": 0,
}
COSTLY_CALLERS = 8


def ask(server: ServerProcess, schema: object, tokens: int = 1, status: int = 200) -> float:
    """Returns the milliseconds that the answer took."""
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    request = {"prompt": "Go", "max_tokens": tokens, "seed": 1, "response_format": response_format}
    connection = HTTPConnection(server.http_address)
    start = time.perf_counter()
    connection.request("POST", "/v1/completions", json.dumps(request))
    response = connection.getresponse()
    body = response.read().decode()
    connection.close()
    if response.status != status:
        raise ServerError(body)
    return (time.perf_counter() - start) * 1000


def megabytes(server: ServerProcess, field: str = "VmRSS") -> int:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024 // 10**6


def measure_wide(server: ServerProcess) -> None:
    before = megabytes(server)
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # This resets the peak.
    options = [record(note=TEXT, **{f"key{i}": TEXT}) for i in range(2000)]
    took = ask(server, {"anyOf": options}, tokens=32)
    growth = megabytes(server, "VmHWM") - before
    print(f"32 tokens under an anyOf of 2,000 objects: {took:,.0f} ms, and {growth} MB at the peak")


def measure_delay(server: ServerProcess) -> None:
    costly = {"pattern": "a.{40}$"}
    print(f"Refusing a costly schema: {ask(server, costly, status=400):,.0f} ms")
    done = threading.Event()

    def insist() -> None:
        while not done.is_set():
            ask(server, costly, status=400)

    def time_small(name: str) -> str:
        times = [ask(server, record(**{f"{name}{i}": ORDER})) for i in range(100)]
        return f"{statistics.median(times):,.0f} ms, and {max(times):,.0f} at most"

    print(f"A new small schema, alone: {time_small('a')}")
    with ThreadPoolExecutor(COSTLY_CALLERS) as pool:
        callers = [pool.submit(insist) for _ in range(COSTLY_CALLERS)]
        try:
            print(
                f"Beside {COSTLY_CALLERS} callers with costly ones: {time_small('b')}", flush=True
            )
        finally:
            done.set()
    for caller in callers:
        caller.result()


def measure_memory(server: ServerProcess, count: int) -> None:
    def distinct(i: int) -> float:
        return ask(server, record(**{f"order{i}": ORDER}, code=TEXT | {"pattern": f"^{i}-[a-z]+$"}))

    print(f"\n| Distinct schemas | Resident, MB |\n|---:|---:|\n| 0 | {megabytes(server)} |")
    with ThreadPoolExecutor(8) as pool:
        for first in range(0, count, count // 8):
            list(pool.map(distinct, range(first, first + count // 8)))
            print(f"| {first + count // 8:,} | {megabytes(server)} |", flush=True)


def main() -> None:
    parser = bench_parser(__doc__)
    parser.add_argument("--schemas", type=int, default=20_000, help="distinct ones, for the memory")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="nibble-bench-") as name:
        folder = Path(name)
        write_checkpoint(read_shape("smollm2-135m") | TINY, "affine4", folder)
        write_tokenizer(folder)
        flags = ("--model", folder, "--device", "cpu", "--threads", 1)
        with ServerProcess(options.bin, *flags) as server:
            ask(server, ORDER, tokens=32)
            measure_wide(server)
            measure_delay(server)
        with ServerProcess(options.bin, *flags) as server:
            ask(server, ORDER, tokens=32)
            measure_memory(server, options.schemas)


if __name__ == "__main__":
    run_main(main)
