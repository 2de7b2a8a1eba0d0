#!/usr/bin/env python3
"""Measures nibble-server through gRPC, and prints Markdown tables beside the peers' figures.

  bench/serving.py --all --output FILE      two shapes, every load and every part
  bench/serving.py                          the Llama-3.1-8B shape, four main loads
  bench/serving.py --shape qwen3-30b-a3b    a mixture; says how many experts a step touches
  bench/serving.py --shape qwen3.5-27b qwen3.5-35b-a3b --formats affine4 --parts loads roof
  bench/serving.py --shape gemma-4-31b gemma-4-26b-a4b --formats affine4 --runs 1 --loads long
  bench/serving.py --runs 1 --formats nf4 --loads decode:1x512 -- --max-batch-tokens 4096
  bench/serving.py --parts sampling long-prompt
  bench/serving.py --model FOLDER --loads all
  bench/serving.py --cpu-prompt             SmolLM2-135M's shape in each format

A load is KIND:CALLERSxPROMPT_TOKENS. Each figure is the median of --runs after a short warm-up, on
new random prompts, greedy and streamed, with no drafts. Only agents get hits in the prefix cache.

  decode         callers * 255 / (time for 256 tokens - time for 1), in tokens/s
  prefill        prompt tokens/s when each caller takes one token, over 2.5 s or more
  first-token    the time to that token, in ms
  agents         the callers share a cached prompt, and each takes five turns that add 1,000 tokens
                 and generate 200; the whole time over five, in s

For one caller with 32,768 tokens or more, one call for 256 tokens gives both decode and first-token
(in s), from the answer's timings. `--loads long` is those two at 65,536 tokens, agents:16x12000 and
three of the main loads.

The parts. Only the first takes every format; the next four take the first of --formats.

  loads          each load
  deterministic  each load with --deterministic
  streaming      unary calls, in the decode loads of up to 512 prompt tokens
  sampling       temperature 0.7, top-p 0.9 and a repetition penalty of 1.1, in the decode loads
  long-prompt    the longest wait of 32 streams while a long prompt is read; one run
  roof           each load's limit, from the rates that `cuda_bench --roof` measures
  kernels        the table of `cuda_bench --table`

A server that fails costs only the figures that it had yet to give; the exit status is then 1.
"""

import argparse
import datetime
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import roof
from loads import MAIN_LOADS, RUNS, Load, measure, measure_long_prompt, parse_loads
from random_checkpoint import FORMATS, write_checkpoint
from server_process import NO_DRAFTS, ServerError, ServerProcess, bench_parser, run_main
from shape import FAMILIES, is_hybrid, read_shape
from table import Results, merge, print_results, print_table

PEERS = Path(__file__).resolve().parent / "peers/figures.json"
SHAPES = ["llama-3.1-8b", "qwen3-30b-a3b"]
PARTS = ["loads", "deterministic", "streaming", "sampling", "long-prompt", "roof", "kernels"]
SAMPLING = ["--temperature", 0.7, "--top-p", 0.9, "--repetition-penalty", 1.1]
# Streaming costs most where steps are shortest.
STREAMING_PROMPT_TOKENS = 512
STARTED = time.monotonic()


def show(line: str) -> None:
    print(f"[{time.monotonic() - STARTED:3.0f} s] {line}", file=sys.stderr, flush=True)


class Benchmark:
    """Shows and saves each figure as it comes, in case a later one fails."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.loads = parse_loads(options.loads)
        self.results: Results = {"models": {}}
        self.failed: list[str] = []
        self.save({})

    def save(self, more: Results) -> None:
        merge(self.results, more)
        if self.options.output:
            self.options.output.write_text(json.dumps(self.results, indent=1) + "\n")

    def save_model(self, name: str, **fields: object) -> None:
        self.save({"models": {name: fields}})

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        try:
            yield
        except ServerError as error:
            show(f"{what} failed: {error}")
            self.failed.append(what)

    @contextmanager
    def serve(self, name: str, *flags: object) -> Iterator[ServerProcess]:
        options = self.options
        with ServerProcess(
            options.bin, *flags, *options.server_flags, environment=NO_DRAFTS
        ) as server:
            show(f"{name}: the server is ready")
            for line in re.findall(r"Experts\b.*", server.log()):
                show(f"{name}: {line}")
            self.save_model(
                name,
                device=server.info()["device"],
                date=datetime.date.today().isoformat(),
                runs=options.runs,
                peers=json.loads(PEERS.read_bytes()).get(name, []),
                figures={},
            )
            yield server

    def take(
        self, server: ServerProcess, name: str, load: Load, variants: dict[str, Sequence[object]]
    ) -> None:
        for column, figure in measure(server, load, self.options.runs, variants):
            show(f"{name}, {column}: {load.title}: {load.cell(figure)}")
            self.save_model(name, figures={column: {load.key: figure}})

    def take_format(self, name: str, column: str, parts: set[str], *flags: object) -> None:
        """Agents need the prefix cache. The other loads share their server only if the model has no
        recurrent layers, whose snapshots would take time."""
        agents = [load for load in self.loads if load.kind == "agents" and "loads" in parts]
        if agents and not self.options.model and not is_hybrid(read_shape(name)):
            self.take_loads(name, column, parts, self.loads, *flags)
            return
        others = [load for load in self.loads if load not in agents]
        if others or "long-prompt" in parts:
            self.take_loads(name, column, parts, others, *flags, "--no-prefix-cache")
        if agents:
            self.take_loads(name, column, {"loads"}, agents, *flags)

    def take_loads(
        self, name: str, column: str, parts: set[str], loads: list[Load], *flags: object
    ) -> None:
        """Every part that one server can give."""
        with self.serve(name, *flags) as server:
            for load in loads:
                variants: dict[str, Sequence[object]] = {}
                if load.kind == "decode":
                    if "streaming" in parts and load.prompt_tokens <= STREAMING_PROMPT_TOKENS:
                        variants[f"{column} unary"] = ["--unary"]
                    if "sampling" in parts:
                        variants[f"{column} sampled"] = SAMPLING
                if variants or "loads" in parts:
                    self.take(server, name, load, {column: [], **variants})
            if "long-prompt" in parts:
                waits = measure_long_prompt(server, self.options.long_prompt_tokens)
                show(f"{name}, {column}: beside a long prompt: {waits}")
                self.save_model(name, long_prompt=waits)

    def take_model(self, name: str, *model_flags: object) -> None:
        for index, column in enumerate(self.options.formats):
            flags = [*model_flags, *([] if column == "stored" else ["--quantize", column])]
            parts = set(self.options.parts) & set(PARTS if index == 0 else ["loads"])
            if parts & {"loads", "streaming", "sampling", "long-prompt"}:
                with self.attempt(f"{name} in {column}"):
                    self.take_format(name, column, parts, *flags)
            if "deterministic" in parts:
                label = f"{column} deterministic"
                with self.attempt(f"{name} in {label}"):
                    self.take_format(name, label, {"loads"}, *flags, "--deterministic")

    def take_shape(self, name: str) -> None:
        config = read_shape(name)
        if "long-prompt" in self.options.parts:
            # Random weights are as good at one position as at another.
            text = config.get("text_config", config)
            wanted = self.options.long_prompt_tokens + 1
            text["max_position_embeddings"] = max(text["max_position_embeddings"], wanted)
        with tempfile.TemporaryDirectory(prefix="nibble-bench-") as folder:
            (Path(folder) / "config.json").write_text(json.dumps(config))
            self.take_model(name, "--model", folder, "--random-weights")
        gpu = self.results.get("gpu")
        if gpu and name in self.results["models"] and config["model_type"] in FAMILIES:
            loads = (load for load in self.loads if load.kind != "agents")
            self.save_model(name, roof={x.key: roof.roof(config, x, gpu) for x in loads})

    def cuda_bench(self, *arguments: str) -> Iterator[str]:
        program = self.options.bin / "cuda_bench"
        if not program.is_file():
            raise ServerError(f"there is no {program}: build it, or leave out roof and kernels")
        with subprocess.Popen([program, *arguments], stdout=subprocess.PIPE, text=True) as process:
            yield from process.stdout or ()
        if process.returncode != 0:
            raise ServerError(f"cuda_bench exited with {process.returncode}")

    def compare(self) -> None:
        options = self.options
        if "roof" in options.parts:
            with self.attempt("the roof"):
                self.save({"gpu": json.loads("".join(self.cuda_bench("--roof")))})
                show(f"The GPU's rates: {self.results['gpu']}")
        if options.model:
            self.take_model(options.model, "--model", options.model)
        else:
            for name in options.shape:
                self.take_shape(name)
        print_results(self.results)
        if "kernels" in options.parts:
            with self.attempt("the kernel table"):
                for line in self.cuda_bench("--table"):
                    print(line, end="", flush=True)
                    self.save({"kernels": self.results.get("kernels", "") + line})
        if self.failed:
            raise ServerError(f"not measured in full: {'; '.join(self.failed)}")

    def cpu_prompt(self) -> None:
        name = "smollm2-135m"
        for column in self.options.formats:
            # --quantize makes only some of the formats, so each is written to disk.
            with tempfile.TemporaryDirectory(prefix="nibble-bench-") as folder:
                write_checkpoint(read_shape(name), column, Path(folder))
                flags = ("--model", folder, "--device", "cpu", "--threads", 2)
                self.take_format(name, column, {"loads"}, *flags)
        columns = self.results["models"][name]["figures"].items()
        print_table(
            ["SmolLM2-135M shape, 2 threads", *(load.title for load in self.loads)],
            ([label, *(x.cell(figures[x.key]) for x in self.loads)] for label, figures in columns),
        )


def parse_options() -> argparse.Namespace:
    parser = bench_parser(__doc__)
    parser.add_argument("--all", action="store_true", help="all that no other option narrows")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--shape", nargs="+", help="names in bench/shapes, or paths")
    source.add_argument("--model", help="a checkpoint's path or Hugging Face id")
    source.add_argument("--cpu-prompt", action="store_true", help="prompt speed on two threads")
    parser.add_argument("--formats", nargs="+", help="values of --quantize, or stored for none")
    parser.add_argument("--loads", nargs="+", help="as above, or all, or long")
    parser.add_argument("--parts", nargs="+", choices=PARTS, metavar="PART", help="default: loads")
    parser.add_argument("--runs", type=int, default=RUNS, help=f"for each figure; default: {RUNS}")
    parser.add_argument("--long-prompt-tokens", type=int, default=100_000, help="default: 100000")
    parser.add_argument("--output", type=Path, help="a JSON file, for table.py and plot.py")
    parser.add_argument("server_flags", nargs="*", help="after --, for nibble-server")
    options = parser.parse_args()

    known = FORMATS if options.cpu_prompt else ("affine4", "nf4", "fp8", "nvfp4", "stored")
    if not set(options.formats or ()) <= set(known):
        parser.error(f"--formats takes {', '.join(known)}")
    if min(options.runs, options.long_prompt_tokens) < 1:
        parser.error("--runs and --long-prompt-tokens must be at least 1")
    if options.cpu_prompt:
        options.formats = options.formats or FORMATS
        options.loads = options.loads or ["prefill:1x512"]
    options.formats = options.formats or (["stored"] if options.model else ["affine4", "nf4"])
    options.shape = options.shape or SHAPES[: None if options.all else 1]
    options.parts = options.parts or PARTS[: None if options.all else 1]
    options.loads = options.loads or (["all"] if options.all else MAIN_LOADS)
    return options


def main() -> None:
    options = parse_options()
    benchmark = Benchmark(options)
    (benchmark.cpu_prompt if options.cpu_prompt else benchmark.compare)()


if __name__ == "__main__":
    run_main(main)
