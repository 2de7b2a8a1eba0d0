#!/usr/bin/env python3
"""Measures speculative decoding, and prints Markdown tables.

  bench/speculation.py forced     each drafter at a forced acceptance, beside vLLM at the same one
  bench/speculation.py cost       what the server's own choice loses against --draft none, when no
                                  draft is accepted, and with 128 callers when some are
  bench/speculation.py real --model FOLDER [--draft FOLDER --prompts FILE]
                                  a real model's answers to one caller: by default lookup, on edits

The first two take random affine4 weights through gRPC, with the loads of bench/serving.py.
"""

import argparse
import inspect
import json
import random
import sys
import time
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import loads
import shape
from loads import Load, measure
from server_process import DEFAULT_BIN, ServerProcess
from table import print_table


class Setting(NamedTuple):
    shape: str
    drafter: str  # A value of --draft, or a name in bench/shapes.
    drafts: int
    tokens_a_step: float
    vllm: dict[int, int | None]  # By callers: its tokens/s in this setting. See bench/peers.

    @property
    def name(self) -> str:
        return f"{self.shape}, {self.drafter.removeprefix(self.shape + '-')}"


SETTINGS = [
    Setting("qwen3.5-27b", "mtp", 3, 3.0, {1: 226, 8: 1353}),
    Setting("qwen3.5-27b", "qwen3.5-27b-dflash2", 7, 4.0, {1: None}),
    Setting("qwen3.5-35b-a3b", "mtp", 3, 3.0, {1: 510, 8: 2213}),
    Setting("llama-3.1-8b", "llama-3.1-8b-eagle3", 3, 3.0, {1: 641, 8: 4220, 32: 12030}),
    Setting("llama-3.1-8b", "lookup", 3, 3.0, {}),
]
COST_LOADS = ["decode:1x512", "decode:8x512", "decode:32x512", "decode:128x512", "prefill:32x2048"]
CROWD = Load.parse("decode:128x512")
PROSE = (
    "The lighthouse keeper climbed the stairs every evening before sunset. He cleaned the glass, "
    "filled the lamp and wrote the weather in a large book. On clear nights he could see the "
    "fishing boats return to the harbour, one after another. When fog covered the water he rang "
    "the bell every minute until morning, because the sailors depended on that sound. His daughter "
    "brought bread and cheese from the village each week, together with letters and newspapers."
)


def rates(
    options: argparse.Namespace, setting: Setting, wanted: Sequence[Load], *flags: object
) -> list[float]:
    is_shape = (shape.SHAPES / setting.drafter).is_dir()
    with ServerProcess(
        options.bin,
        *("--model", shape.shape_folder(setting.shape), "--random-weights", "--no-prefix-cache"),
        *("--draft", shape.SHAPES / setting.drafter if is_shape else setting.drafter),
        *("--quantize", "affine4", *flags, *options.flags),
    ) as server:
        found = [rate for x in wanted for _, rate in measure(server, x, options.runs, {"": []})]
    print(setting.name, *flags, [round(rate) for rate in found], file=sys.stderr, flush=True)
    return found


def forced(options: argparse.Namespace, settings: Sequence[Setting]) -> None:
    rows = []
    for setting in (setting for setting in settings if setting.vllm):
        wanted = [Load("decode", callers, 512) for callers in setting.vllm]
        flags = ("--draft-tokens", setting.drafts, "--draft-acceptance", setting.tokens_a_step)
        for load, rate in zip(wanted, rates(options, setting, wanted, *flags), strict=True):
            head = [setting.name, str(setting.drafts), str(setting.tokens_a_step), load.name]
            rows.append([*head, load.cell(rate), load.cell(setting.vllm[load.callers])])
    print_table(["Shape, drafter", "Drafts", "Tokens a step", "Load", "nibble", "vLLM"], rows)


def cost(options: argparse.Namespace, settings: Sequence[Setting]) -> None:
    wanted: list[Load] = options.loads
    crowds = [load for load in wanted if load == CROWD]
    plain: dict[str, list[float]] = {}
    rows = []
    for setting in settings:
        if setting.shape not in plain:
            plain[setting.shape] = rates(options, setting._replace(drafter="none"), wanted)
        found = rates(options, setting, wanted, "--draft-acceptance", 1)
        if crowds:
            found += rates(options, setting, crowds, "--draft-acceptance", setting.tokens_a_step)
        base = dict(zip(wanted, plain[setting.shape], strict=True))
        pairs = zip([*wanted, *crowds], found, strict=True)
        rows.append([setting.name, *(f"{x.speed_ratio(y, base[x]) - 1:+.1%}" for x, y in pairs)])
    names = [*(load.name for load in wanted), *(f"{x.name}, with drafts accepted" for x in crowds)]
    print_table(["Shape, drafter", *names], rows)


def editing_tasks() -> dict[str, list[str]]:
    """Prompts whose answers mostly repeat them. The code is that of the benchmarks."""

    def misspelt(seed: int) -> str:
        words, chance = PROSE.split(), random.Random(seed)
        for index in chance.sample([i for i, word in enumerate(words) if len(word) > 5], 4):
            word = words[index]
            words[index] = word[:2] + word[3] + word[2] + word[4:]
        return " ".join(words)

    functions: list[Callable[..., object]] = [
        shape.shape_folder,
        shape.attention_weights,
        shape.mixture_weights,
        loads.bench,
    ]
    return {
        "Fix the spelling": [
            f"Correct the spelling in this text, and repeat all of it:\n\n{misspelt(seed)}"
            for seed in range(4)
        ],
        "Edit a function": [
            f"Rename this function to `run`, and show all of it:\n\n```python\n{code}```"
            for code in map(inspect.getsource, functions)
        ],
        "Free text": [f"Write a short story about {x}." for x in ("a fox", "rain", "a train")],
    }


class Answers(NamedTuple):
    texts: list[str]
    tokens_a_step: float
    tokens_a_second: float


def answer(server: ServerProcess, prompts: Sequence[str]) -> Answers:
    """Greedy answers, one at a time. The time includes the prompts, and HTTP."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    accepted = server.counter("nibble_draft_accepted_tokens_total")
    texts, tokens, began = [], 0, time.monotonic()
    for prompt in prompts:
        body = {
            "messages": [{"role": "user", "content": prompt}],
            "temperature": 0,
            "max_tokens": 256,
        }
        request = urllib.request.Request(
            f"http://{server.http_address}/v1/chat/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with opener.open(request) as response:
            reply = json.load(response)
        texts.append(reply["choices"][0]["message"]["content"])
        tokens += reply["usage"]["completion_tokens"]
    seconds = time.monotonic() - began
    accepted = server.counter("nibble_draft_accepted_tokens_total") - accepted
    return Answers(texts, tokens / (tokens - accepted), tokens / seconds)


def real(options: argparse.Namespace) -> None:
    tasks = editing_tasks()
    if options.prompts:
        tasks = {options.prompts.name: json.loads(options.prompts.read_bytes())}

    def run(*flags: object) -> dict[str, Answers]:
        common = ("--model", options.model, "--deterministic", "--no-prefix-cache")
        with ServerProcess(options.bin, *common, *flags, *options.flags) as server:
            answer(server, ["Hello."])
            return {name: answer(server, prompts) for name, prompts in tasks.items()}

    plain, rows = run("--draft", "none"), []
    for drafts in ("chosen", 3, 7):
        fixed = [] if drafts == "chosen" else ["--draft-tokens", drafts]
        for name, found in run("--draft", options.draft, *fixed).items():
            if found.texts != plain[name].texts:
                raise SystemExit(f"{name}: the answers with {drafts} drafts are not the same")
            gain = found.tokens_a_second / plain[name].tokens_a_second
            cells = [f"{found.tokens_a_step:.2f}", f"{found.tokens_a_second:,.0f}", f"{gain:.2f}x"]
            rows.append([name, str(drafts), *cells])
    print_table(["Task", "Drafts", "Tokens a step", "Tokens/s", "Gain"], sorted(rows))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["forced", "cost", "real"])
    parser.add_argument("--bin", type=Path, default=DEFAULT_BIN, help="the programs' folder")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the settings' names")
    parser.add_argument(
        "--loads", nargs="+", type=Load.parse, default=list(map(Load.parse, COST_LOADS))
    )
    parser.add_argument("--runs", type=int, default=loads.RUNS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft", default="lookup")
    parser.add_argument("--prompts", type=Path, help="a JSON list, such as train_drafter.py writes")
    parser.add_argument("flags", nargs="*", help="the server's, after --")
    options = parser.parse_intermixed_args()
    settings = [x for x in SETTINGS if any(part in x.name for part in options.only)]
    if options.what == "real":
        real(options)
    else:
        (forced if options.what == "forced" else cost)(options, settings)


if __name__ == "__main__":
    main()
