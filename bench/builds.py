#!/usr/bin/env python3
"""Compares two builds on one card, with random affine4 weights, and prints Markdown tables.

  bench/builds.py bits OLD_BIN     whether --deterministic gives the same tokens and scores
  bench/builds.py speed OLD_BIN    each load on both builds, in turns

`bits` needs grpcurl, and exits 1 if any bit differs.
"""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from loads import Load, measure, parse_loads
from server_process import DEFAULT_BIN, NO_DRAFTS, ROOT, ServerProcess
from shape import shape_folder

PROMPT_TOKENS = [1, 37, 700, 5000]
BATCH = 24


def start(arguments: argparse.Namespace, folder: Path, shape: str, *flags: str) -> ServerProcess:
    model = ["--model", shape_folder(shape), "--random-weights", "--quantize", "affine4"]
    server = ServerProcess(folder, *model, *flags, *arguments.flags, environment=NO_DRAFTS)
    server.bin_folder = arguments.bin  # One client measures both builds.
    return server


def scores(server: ServerProcess, seed: int, prompt_tokens: int) -> list[object]:
    """A seeded answer's tokens and log-probabilities. grpcurl prints a float without loss."""
    prompt = random.Random(seed).choices(range(1000), k=prompt_tokens)
    request = {"token_ids": prompt, "seed": seed, "temperature": seed % 2, "max_tokens": 48}
    request |= {"ignore_eos": True, "logprobs": True, "prompt_logprobs": True, "top_logprobs": 2}
    grpcurl = shutil.which("grpcurl", path=f"{DEFAULT_BIN}:{ROOT}/.tools/bin") or "grpcurl"
    command = [
        grpcurl,
        "-plaintext",
        "-d",
        "@",
        server.grpc_address,
        "nibble.v1.Inference/Generate",
    ]
    answer = json.loads(subprocess.check_output(command, input=json.dumps(request), text=True))
    return [*answer.get("prompt_logprobs", []), *answer["logprobs"]]


def all_scores(server: ServerProcess, lengths: list[int]) -> list[object]:
    """Runs each length alone, which decodes with GEMV, and then a batch, which takes QMM."""
    with server, ThreadPoolExecutor(BATCH) as pool:
        answers = [scores(server, seed, length) for seed, length in enumerate(lengths)]
        answers += pool.map(lambda seed: scores(server, seed, 3 * seed), range(10, 10 + BATCH))
    return [score for answer in answers for score in answer]


def compare_bits(arguments: argparse.Namespace) -> bool:
    print("| Shape | Positions | That differ |\n|---|---:|---:|")
    same = True
    for shape in arguments.shapes:
        old, new = (
            all_scores(start(arguments, folder, shape, "--deterministic"), arguments.prompt_tokens)
            for folder in (arguments.old, arguments.bin)
        )
        differing = sum(a != b for a, b in zip(old, new, strict=True))
        print(f"| {shape} | {len(old):,} | {differing:,} |", flush=True)
        same &= differing == 0
    return same


def compare_speed(arguments: argparse.Namespace) -> bool:
    print("| Shape | Load | Old | New | Gain |\n|---|---|---:|---:|---:|")
    builds = [arguments.old, arguments.bin]
    for shape in arguments.shapes:
        figures: dict[tuple[Path, Load], list[float]] = defaultdict(list)
        for turn in range(arguments.turns):
            # A card slows as it warms, so the builds take turns at going first.
            for folder in builds[:: -1 if turn % 2 else 1]:
                with start(arguments, folder, shape) as server:
                    for load in arguments.loads:
                        measured = measure(server, load, arguments.runs, {"": []})
                        figures[folder, load] += [figure for _, figure in measured]
        for load in arguments.loads:
            old, new = (statistics.mean(figures[folder, load]) for folder in builds)
            gain = load.speed_ratio(new, old) - 1
            cells = f"{load.title} | {load.cell(old)} | {load.cell(new)} | {gain:+.1%}"
            print(f"| {shape} | {cells} |", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["bits", "speed"])
    parser.add_argument("old", type=Path, help="the other build's programs")
    parser.add_argument("--bin", type=Path, default=DEFAULT_BIN, help="this build's programs")
    parser.add_argument(
        "--shapes", nargs="+", default=["llama-3.1-8b", "qwen3-30b-a3b", "qwen3.5-27b"]
    )
    parser.add_argument("--prompt-tokens", nargs="+", type=int, default=PROMPT_TOKENS)
    parser.add_argument("--loads", nargs="+", default=["all"], help="as in serving.py")
    parser.add_argument("--turns", type=int, default=2, help="starts of each build")
    parser.add_argument("--runs", type=int, default=1, help="of each load in a turn")
    parser.add_argument("flags", nargs="*", help="the server's, after --")
    arguments = parser.parse_intermixed_args()
    arguments.loads = parse_loads(arguments.loads)
    sys.exit(0 if (compare_bits if arguments.what == "bits" else compare_speed)(arguments) else 1)


if __name__ == "__main__":
    main()
