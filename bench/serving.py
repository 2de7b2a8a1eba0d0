#!/usr/bin/env python3
"""Measures nibble-server through gRPC, and prints a Markdown table beside the peers' figures.

  bench/serving.py                                   the Llama-3.1-8B shape, four main loads
  bench/serving.py --formats nf4 --loads decode:1x512 -- --max-batch-tokens 4096
  bench/serving.py --shape qwen3-30b-a3b             a mixture; says how many experts a step touches
  bench/serving.py --model FOLDER --loads all
  bench/serving.py --cpu-prompt                      SmolLM2-135M's shape in each format

A load is KIND:CALLERSxPROMPT_TOKENS. Each figure is the median of three runs after a warm-up, on
new random prompts, greedy, with no prefix cache.

  decode       callers * 255 / (time for 256 tokens - time for 1), in tokens/s
  prefill      prompt tokens/s when each caller takes one token, over 2.5 s or more
  first-token  the time to that token, in ms
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from random_checkpoint import FORMATS, write_checkpoint
from server_process import DEFAULT_BIN, ServerError, ServerProcess
from shape import read_shape, shape_folder

PEERS = Path(__file__).resolve().parent / "peers/figures.json"
RUNS = 3
OUTPUT_TOKENS = 256
# A GPU's clock falls under a long load, so a shorter prefill would show a burst rate.
PREFILL_SECONDS = 2.5
FIRST_TOKEN_SECONDS = 0.3

MAIN_LOADS = ["decode:1x512", "decode:8x512", "decode:32x512", "prefill:32x2048"]
ALL_LOADS = [
    *MAIN_LOADS,
    *("decode:128x512", "decode:1x16384", "decode:32x4096"),
    *("first-token:1x128", "first-token:1x2048"),
]


class Load(NamedTuple):
    kind: str
    callers: int
    prompt_tokens: int

    @classmethod
    def parse(cls, text: str) -> "Load":
        match = re.fullmatch(r"(decode|prefill|first-token):([1-9]\d*)x([1-9]\d*)", text)
        if not match:
            raise SystemExit(f"{text!r} is not a load such as {', '.join(MAIN_LOADS)}")
        return cls(match[1], int(match[2]), int(match[3]))

    @property
    def key(self) -> str:
        return f"{self.kind}:{self.callers}x{self.prompt_tokens}"

    @property
    def title(self) -> str:
        unit = "ms" if self.kind == "first-token" else "tokens/s"
        kind = self.kind.replace("-", " ").capitalize()
        return f"{kind} {self.callers} x {self.prompt_tokens:,}, {unit}"

    def decode_rate(self, first_token_seconds: float, whole_seconds: float) -> float:
        return self.callers * (OUTPUT_TOKENS - 1) / (whole_seconds - first_token_seconds)

    def cell(self, figure: float | None) -> str:
        return "" if figure is None else f"{figure:,.{1 if self.kind == 'first-token' else 0}f}"


def measure(server: ServerProcess, load: Load) -> float:
    def bench(output_tokens: int, min_seconds: float = 0) -> Any:
        output = server.nibble(
            *("bench", "--json", "--callers", load.callers, "--min-seconds", min_seconds),
            *("--prompt-tokens", load.prompt_tokens, "--output-tokens", output_tokens),
        )
        result = json.loads(output)
        if result["cached_tokens"]:
            raise ServerError(f"{load.key} found {result['cached_tokens']} tokens in a cache")
        return result

    bench(OUTPUT_TOKENS if load.kind == "decode" else 1)
    runs = range(RUNS)
    if load.kind == "decode":
        first, whole = (
            statistics.median(float(bench(tokens)["seconds"]) for _ in runs)
            for tokens in (1, OUTPUT_TOKENS)
        )
        return load.decode_rate(first, whole)
    if load.kind == "prefill":
        figures = [bench(1, PREFILL_SECONDS)["prompt_tokens_per_second"] for _ in runs]
    else:
        figures = [bench(1, FIRST_TOKEN_SECONDS)["first_token_ms"]["p50"] for _ in runs]
    return float(statistics.median(figures))


def measure_all(
    options: argparse.Namespace, label: str, loads: Sequence[Load], *flags: object
) -> dict[str, float]:
    """Figures by load, from one server. Each is shown as it comes, in case a later one fails."""
    figures = {}
    with ServerProcess(options.bin, *flags, "--no-prefix-cache", *options.server_flags) as server:
        device = server.info()["device"]
        for line in re.findall(r"Experts\b.*", server.log()):
            print(f"{label} on {device}: {line}", file=sys.stderr, flush=True)
        for load in loads:
            figures[load.key] = measure(server, load)
            cell = load.cell(figures[load.key])
            print(f"{label} on {device}: {load.title}: {cell}", file=sys.stderr, flush=True)
    return figures


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (header, ["---"] + ["---:"] * (len(header) - 1), *rows):
        print(f"| {' | '.join(row)} |")


def compare(options: argparse.Namespace) -> None:
    names = ALL_LOADS if options.loads == ["all"] else options.loads or MAIN_LOADS
    loads = [Load.parse(name) for name in names]
    model = [options.model] if options.model else [shape_folder(options.shape), "--random-weights"]
    columns = {}
    for name in options.formats or (["stored"] if options.model else ["affine4", "nf4"]):
        quantize = [] if name == "stored" else ["--quantize", name]
        columns[f"nibble {name}"] = measure_all(options, name, loads, "--model", *model, *quantize)

    peers = [] if options.model else json.loads(PEERS.read_bytes()).get(options.shape, [])
    columns |= {peer["name"]: peer["figures"] for peer in peers}
    rows = ([load.title, *(load.cell(c.get(load.key)) for c in columns.values())] for load in loads)
    print_table(["Load", *columns], rows)
    if peers:
        print()
    for peer in peers:
        print("- {name} {version}, {weights}, on {device}, {date}. {method}".format(**peer))


def cpu_prompt(options: argparse.Namespace) -> None:
    loads = [Load.parse(name) for name in options.loads or ["prefill:1x512"]]
    rows = []
    for name in options.formats or FORMATS:
        # --quantize makes only two of the formats, so each is written to disk.
        with tempfile.TemporaryDirectory(prefix="nibble-bench-") as folder:
            write_checkpoint(read_shape("smollm2-135m"), name, Path(folder))
            flags = ("--model", folder, "--device", "cpu", "--threads", 2)
            figures = measure_all(options, name, loads, *flags)
        rows.append([name, *(load.cell(figures[load.key]) for load in loads)])
    print_table(["SmolLM2-135M shape, 2 threads", *(load.title for load in loads)], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--bin", type=Path, default=DEFAULT_BIN, help="the programs' folder")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--shape", default="llama-3.1-8b", help="a name in bench/shapes, or a path")
    source.add_argument("--model", help="a checkpoint's folder or Hugging Face id")
    source.add_argument("--cpu-prompt", action="store_true", help="prompt speed on two threads")
    parser.add_argument("--formats", nargs="+", help="affine4, nf4, or stored (no --quantize)")
    parser.add_argument("--loads", nargs="+", help="as above, or all")
    parser.add_argument("server_flags", nargs="*", help="after --, for nibble-server")
    options = parser.parse_args()
    known = FORMATS if options.cpu_prompt else ("affine4", "nf4", "stored")
    if not set(options.formats or ()) <= set(known):
        parser.error(f"--formats takes {', '.join(known)}")
    try:
        (cpu_prompt if options.cpu_prompt else compare)(options)
    except ServerError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
