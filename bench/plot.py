#!/usr/bin/env python3
"""Draws nibble's speed over the best peer's, from what `bench/serving.py --output` saved.

Needs matplotlib.
"""

import argparse
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from loads import Load
from table import Results, read_results

COLOURS = {"affine4": "#1f5fa8", "nf4": "#8db8e3"}


def best_peer(model: Results, load: Load) -> float | None:
    figures = [peer["figures"][load.key] for peer in model["peers"] if load.key in peer["figures"]]
    return (min if load.is_time else max)(figures, default=None)


def draw(axes: Any, name: str, model: Results) -> None:
    formats = {key: model["figures"][key] for key in COLOURS if key in model["figures"]}
    loads = dict.fromkeys(Load.parse(key) for figures in formats.values() for key in figures)
    peers = {load: figure for load in loads if (figure := best_peer(model, load))}
    for index, (weight_format, figures) in enumerate(formats.items()):
        height = 0.8 / len(formats)
        rows = {row: load for row, load in enumerate(peers) if load.key in figures}
        bars = axes.barh(
            [row - 0.4 + (index + 0.5) * height for row in rows],
            [load.speed_ratio(figures[load.key], peers[load]) for load in rows.values()],
            height,
            color=COLOURS[weight_format],
            label=f"nibble {weight_format}",
        )
        labels = [
            load.cell(figures[load.key]) + f" {load.unit}" * load.is_time for load in rows.values()
        ]
        axes.bar_label(bars, labels, padding=2, fontsize=7)
    axes.axvline(1, color="#c0392b", linewidth=1, label="Best peer", zorder=0)
    axes.set_yticks(range(len(peers)), [load.name for load in peers])
    axes.set(title=name, xlabel="Speed over the best peer's; labels in tokens/s", xmargin=0.15)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--output", type=Path, required=True, help="such as docs/speed.svg")
    options = parser.parse_args()
    models = {n: m for n, m in read_results(options.results)["models"].items() if m["peers"]}
    if not models:
        raise SystemExit("these results have no shape with peers' figures")

    # Text stays text, and the same figures give the same file.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "nibble", "font.size": 9})
    figure, panels = plt.subplots(
        1, len(models), figsize=(4.8 * len(models), 4), layout="constrained", squeeze=False
    )
    for axes, (name, model) in zip(panels[0], models.items(), strict=True):
        draw(axes, name, model)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(options.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
