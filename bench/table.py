#!/usr/bin/env python3
"""Prints the figures that `bench/serving.py --output` saved, as Markdown.

Of several files, the later ones add to the earlier and replace what they measured again.
"""

import argparse
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from loads import Load

Results = dict[str, Any]
Figures = dict[str, float]  # By Load.key.
Column = Callable[[Load], str]


def merge(into: Results, more: Results) -> Results:
    for key, value in more.items():
        into[key] = merge(into.get(key, {}), value) if isinstance(value, dict) else value
    return into


def read_results(paths: Iterable[Path]) -> Results:
    results: Results = {}
    for path in paths:
        try:
            merge(results, json.loads(path.read_bytes()))
        except (OSError, ValueError) as error:
            raise SystemExit(f"cannot read {path}: {error}") from None
    return results


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (header, ["---"] + ["---:"] * (len(header) - 1), *rows):
        print(f"| {' | '.join(row)} |")


def print_columns(keys: Iterable[str], columns: dict[str, Column]) -> None:
    loads = map(Load.parse, keys)
    rows = ([load.title, *(cell(load) for cell in columns.values())] for load in loads)
    print_table(["Load", *columns], rows)
    print()


def plain(figures: Figures) -> Column:
    return lambda load: load.cell(figures.get(load.key))


def compared(figures: Figures, others: Figures, text: Callable[[Load, float], str]) -> Column:
    def cell(load: Load) -> str:
        if load.key not in figures or load.key not in others:
            return ""
        return text(load, load.speed_ratio(figures[load.key], others[load.key]))

    return cell


def cost(figures: Figures, without: Figures) -> Column:
    """The share of a rate that is lost, or of a time that is added."""
    return compared(figures, without, lambda load, r: f"{1 / r - 1 if load.is_time else 1 - r:.1%}")


def print_comparison(model: Results) -> None:
    figures: dict[str, Figures] = model["figures"]
    formats = {name: column for name, column in figures.items() if " " not in name}
    columns = {f"nibble {name}": plain(column) for name, column in formats.items()}
    keys = [key for column in formats.values() for key in column]
    for name, column in figures.items():
        weight_format, _, variant = name.partition(" ")
        if variant == "deterministic":
            columns[f"{weight_format} `--deterministic`"] = plain(column)
            columns[f"Its cost in {weight_format}"] = cost(column, formats.get(weight_format, {}))
            keys += column
    if "roof" in model:
        columns["Roof"] = plain(model["roof"])
        columns["affine4 of the roof"] = compared(
            formats.get("affine4", {}), model["roof"], lambda _, ratio: f"{ratio:.0%}"
        )
    for peer in model["peers"]:
        columns["{name} {version}, another run".format(**peer)] = plain(peer["figures"])
    if keys:
        print_columns(dict.fromkeys(keys), columns)


def print_variants(figures: dict[str, Figures]) -> None:
    for name, greedy in figures.items():
        unary, sampled = (figures.get(f"{name} {variant}", {}) for variant in ("unary", "sampled"))
        columns = {f"{name}, greedy and streamed": plain(greedy)}
        if unary:
            columns |= {"Unary": plain(unary), "Cost of streaming": cost(greedy, unary)}
        if sampled:
            columns |= {"Sampled": plain(sampled), "Cost of sampling": cost(sampled, greedy)}
        if unary or sampled:
            print_columns(sampled | unary, columns)


def print_results(results: Results) -> None:
    for name, model in results["models"].items():
        print(f"### {name}\n")
        print("On {device}, {date}; runs for each figure: {runs}.\n".format(**model))
        print_comparison(model)
        print_variants(model["figures"])
        if "long_prompt" in model:
            print(
                "While a prompt of {tokens:,} tokens was read, in {first_token_ms:,.0f} ms, "
                "{streams} streams waited at most {longest_wait_ms:.1f} ms for a token.\n".format(
                    **model["long_prompt"]
                )
            )
        for peer in model["peers"]:
            print("- {name} {version}, {weights}, on {device}, {date}. {method}".format(**peer))
        if model["peers"]:
            print("- The peers are not from the same run. No side used speculative decoding.\n")
    if gpu := results.get("gpu"):
        print(
            f"The roof is calculated from {gpu['bytes_per_second'] / 1e12:.2f} TB/s and "
            f"{gpu['flops_per_second'] / 1e12:.0f} TFLOP/s, which were measured with it.\n"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    results = read_results(parser.parse_args().results)
    print_results(results)
    print(results.get("kernels", ""), end="")


if __name__ == "__main__":
    main()
