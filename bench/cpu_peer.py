#!/usr/bin/env python3
"""Times nibble and llama.cpp on this host's CPU, in turns, and prints a Markdown table.

  pip install gguf
  bench/cpu_peer.py --llama llama.cpp/build/bin    a build for this host: packaged ones may lack AVX

Both sides load one Q4_K_M file with random weights, and have the same number of
threads. In each turn a side reads one random prompt, which is prefill, and then makes tokens after
it, which is decode. nibble is timed by a gRPC caller, and llama.cpp by llama-batched-bench. Each
figure is in tokens/s: the median of the rounds, with their lowest and highest.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from server_process import NO_DRAFTS, ServerProcess, bench_parser, run_main
from shape import read_shape
from table import print_table


class Speeds(NamedTuple):
    decode: float
    prefill: float


def time_nibble(server: ServerProcess, options: argparse.Namespace) -> Speeds:
    # The prompt's step gives a token too, so one more makes as many decode steps as the peer's.
    output = server.nibble(
        *("bench", "--json", "--callers", 1, "--min-seconds", 0),
        *("--prompt-tokens", options.prompt_tokens, "--output-tokens", options.decode_tokens + 1),
    )
    result = json.loads(output)
    first = result["first_token_ms"]["p50"] / 1000
    return Speeds(
        options.decode_tokens / (result["seconds"] - first), options.prompt_tokens / first
    )


def run_llama(options: argparse.Namespace, *arguments: object) -> subprocess.CompletedProcess[str]:
    command = list(map(str, [options.llama / "llama-batched-bench", *arguments]))
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True)
    except OSError as error:
        raise SystemExit(f"cannot run {command[0]} ({error.strerror}): see --help") from None
    except subprocess.CalledProcessError as error:
        raise SystemExit(f"{error}\n{error.stderr[-2000:]}") from None


def time_llama(weights: Path, options: argparse.Namespace) -> Speeds:
    done = run_llama(
        options,
        *("--model", weights, "--device", "none", "--output-format", "jsonl"),
        *("--threads", options.threads, "--threads-batch", options.threads),
        *("--ctx-size", options.prompt_tokens + options.decode_tokens),
        *("-npl", 1, "-npp", options.prompt_tokens, "-ntg", options.decode_tokens),
    )
    result = json.loads(done.stdout)
    return Speeds(result["speed_tg"], result["speed_pp"])


def write_weights(shape: str, path: Path) -> None:
    try:
        from random_gguf import write_gguf
    except ModuleNotFoundError as error:
        raise SystemExit(f"{error}: run `pip install gguf`") from None
    write_gguf(read_shape(shape), "q4_k_m", path)


def processor() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return name[1] if name else os.uname().machine


def row(title: str, ours: Sequence[float], theirs: Sequence[float]) -> list[str]:
    cells = (
        f"{statistics.median(s):,.1f} ({min(s):,.1f} to {max(s):,.1f})" for s in (ours, theirs)
    )
    return [title, *cells, f"{statistics.median(ours) / statistics.median(theirs):.2f}"]


def compare(options: argparse.Namespace, weights: Path) -> None:
    version = re.findall(r"^(?:version|built with).*", run_llama(options, "--version").stderr, re.M)
    write_weights(options.shape, weights)
    ours, theirs = [], []
    with ServerProcess(
        options.bin,
        *("--model", weights),
        *("--device", "cpu", "--threads", options.threads, "--no-prefix-cache"),
        environment=NO_DRAFTS,
    ) as server:
        # llama-batched-bench warms itself up, on as many tokens.
        server.nibble("bench", "--callers", 1, "--prompt-tokens", 16, "--output-tokens", 1)
        for _ in range(options.rounds):
            ours.append(time_nibble(server, options))
            theirs.append(time_llama(weights, options))
            print(f"nibble: {ours[-1]}, llama.cpp: {theirs[-1]}", file=sys.stderr, flush=True)
    load = f"1 x {options.prompt_tokens:,}"
    print_table(
        ["Load", "nibble", "llama.cpp", "Ratio"],
        [
            row(f"Decode {load}", [s.decode for s in ours], [s.decode for s in theirs]),
            row(f"Prefill {load}", [s.prefill for s in ours], [s.prefill for s in theirs]),
        ],
    )
    print(f"\n- The {options.shape} shape in Q4_K_M on {processor()}, {options.threads} threads.")
    print(f"- llama.cpp {', '.join(version)}, in the same run. No speculative decoding.")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but is {text}")
    return int(text)


def main() -> None:
    parser = bench_parser(__doc__)
    parser.add_argument("--llama", type=Path, required=True, help="llama.cpp's programs' folder")
    parser.add_argument("--shape", default="llama-3.2-1b", help="a name in bench/shapes, or a path")
    for flag, default in {
        "--threads": 2,
        "--rounds": 3,
        "--prompt-tokens": 512,
        "--decode-tokens": 32,
    }.items():
        parser.add_argument(flag, type=positive, default=default, help="default: %(default)s")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="nibble-bench-") as folder:
        compare(options, Path(folder) / "q4_k_m.gguf")


if __name__ == "__main__":
    run_main(main)
