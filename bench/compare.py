#!/usr/bin/env python3
"""What adapters cost, and how each imported format runs beside a native one of the same size."""

import argparse
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from loads import RUNS, Load, measure
from random_adapter import write_adapter
from random_checkpoint import write_checkpoint
from server_process import DEFAULT_BIN, NO_DRAFTS, ServerProcess
from shape import read_shape, shape_folder

# Each with the native format that takes as many bytes on a GPU.
NATIVE = {
    "awq": "affine4",
    "gptq": "affine4",
    "gptq-act-order": "affine4",
    "w4a16": "affine4",
    "w8a16": "affine8",
    "mxfp4": "nf4",
    "fp8-block": "fp8",
}
ADAPTERS = 8
Figures = dict[str, float]  # By load.


def run(
    arguments: argparse.Namespace, flags: Sequence[object], variants: Mapping[str, Sequence[str]]
) -> dict[str, Figures]:
    figures: dict[str, Figures] = {name: {} for name in variants}
    with ServerProcess(arguments.bin, *flags, *arguments.flags, environment=NO_DRAFTS) as server:
        for load in arguments.loads:
            for name, figure in measure(server, load, arguments.runs, variants):
                figures[name][load.key] = figure
    return figures


def print_row(name: str, loads: Sequence[Load], figures: Figures, base: Figures) -> None:
    cells = []
    for load in loads:
        gain = load.speed_ratio(figures[load.key], base[load.key]) - 1
        cells.append(f"{load.cell(figures[load.key])} ({gain:+.1%})")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def compare_adapters(arguments: argparse.Namespace) -> None:
    flags = ["--model", shape_folder(arguments.shape), "--random-weights", "--quantize", "affine4"]
    base = run(arguments, flags, {"": []})[""]
    print_row("No adapter loaded", arguments.loads, base, base)
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_adapter(
            read_shape(arguments.shape), arguments.rank, Path(scratch, "adapter")
        )
        # The server keeps a copy for each name.
        flags += [f"--lora=a{index}={folder}" for index in range(ADAPTERS)]
        variants = {
            "Loaded, and none used": [],
            "One adapter": ["--model=a0"],
            f"{ADAPTERS} adapters in turn": [f"--model=a{index}" for index in range(ADAPTERS)],
        }
        for name, figures in run(arguments, flags, variants).items():
            print_row(name, arguments.loads, figures, base)


def compare_formats(arguments: argparse.Namespace) -> None:
    figures: dict[str, Figures] = {}
    for imported in arguments.formats:
        for name in (NATIVE[imported], imported):
            if name in figures:
                continue
            with tempfile.TemporaryDirectory() as scratch:
                write_checkpoint(
                    read_shape(arguments.shape), name, Path(scratch), ends_format="affine4"
                )
                figures[name] = run(arguments, ["--model", scratch], {"": []})[""]
            print_row(name, arguments.loads, figures[name], figures[NATIVE[imported]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["adapters", "formats"])
    parser.add_argument("--bin", type=Path, default=DEFAULT_BIN, help="the programs' folder")
    parser.add_argument("--shape", default="llama-3.1-8b")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--formats", nargs="+", choices=NATIVE, default=list(NATIVE))
    usual = [Load.parse(text) for text in ("decode:1x512", "decode:32x512", "prefill:32x2048")]
    parser.add_argument("--loads", nargs="+", type=Load.parse, default=usual)
    parser.add_argument("--runs", type=int, default=RUNS)
    parser.add_argument("flags", nargs="*", help="the server's, after --")
    arguments = parser.parse_intermixed_args()
    print(f"| | {' | '.join(load.title for load in arguments.loads)} |")
    print(f"|---|{'---:|' * len(arguments.loads)}")
    (compare_adapters if arguments.what == "adapters" else compare_formats)(arguments)


if __name__ == "__main__":
    main()
