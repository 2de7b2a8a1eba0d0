"""The loads of the serving benchmark, and how `nibble bench` takes each figure."""

import functools
import json
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from server_process import ServerError, ServerProcess

RUNS = 3
OUTPUT_TOKENS = 256
# A GPU's clock falls under a long load, so a shorter prefill would show a burst rate.
PREFILL_SECONDS = 2.5
FIRST_TOKEN_SECONDS = 0.3
WARM_UP_TOKENS = 4096
# The streams that wait beside a long prompt. They are cancelled as soon as it is read.
WAITING_CALLERS, WAITING_PROMPT_TOKENS, WAITING_OUTPUT_TOKENS = 32, 512, 4096
# A lone prompt of this length is read only once, for both its first token and its decoding.
LONG_PROMPT_TOKENS = 32768
AGENT_TURNS, AGENT_NEW_TOKENS, AGENT_OUTPUT_TOKENS = 5, 1000, 200

MAIN_LOADS = ["decode:1x512", "decode:8x512", "decode:32x512", "prefill:32x2048"]
ALL_LOADS = [
    *(f"decode:{size}" for size in ("1x512", "8x512", "32x512", "128x512", "1x16384", "32x4096")),
    *("first-token:1x128", "first-token:1x2048", "prefill:32x2048"),
]
LONG_LOADS = [
    *("first-token:1x65536", "prefill:32x2048", "decode:1x512", "decode:32x512"),
    *("decode:1x65536", "agents:16x12000"),
]
LOAD_SETS = {"all": ALL_LOADS, "long": LONG_LOADS}


class Load(NamedTuple):
    kind: str
    callers: int
    prompt_tokens: int

    @classmethod
    def parse(cls, text: str) -> "Load":
        match = re.fullmatch(r"(decode|prefill|first-token|agents):([1-9]\d*)x([1-9]\d*)", text)
        if not match:
            raise SystemExit(f"{text!r} is not a load such as {', '.join(MAIN_LOADS)}")
        return cls(match[1], int(match[2]), int(match[3]))

    @property
    def key(self) -> str:
        return f"{self.kind}:{self.callers}x{self.prompt_tokens}"

    @property
    def name(self) -> str:
        if self.kind == "agents":
            return f"{self.callers} agents after {self.prompt_tokens:,} shared tokens"
        kind = self.kind.replace("-", " ").capitalize()
        return f"{kind} {self.callers} x {self.prompt_tokens:,}"

    @property
    def is_time(self) -> bool:
        return self.kind in ("first-token", "agents")

    @property
    def is_long(self) -> bool:
        lone = self.callers == 1 and self.kind in ("decode", "first-token")
        return lone and self.prompt_tokens >= LONG_PROMPT_TOKENS

    @property
    def unit(self) -> str:
        if self.kind == "first-token":
            return "s" if self.is_long else "ms"
        return "s a turn" if self.kind == "agents" else "tokens/s"

    @property
    def title(self) -> str:
        return f"{self.name}, {self.unit}"

    def decode_rate(self, first_token_seconds: float, whole_seconds: float) -> float:
        return self.callers * (OUTPUT_TOKENS - 1) / (whole_seconds - first_token_seconds)

    def speed_ratio(self, figure: float, other: float) -> float:
        """How many times as fast the first is."""
        return other / figure if self.is_time else figure / other

    def cell(self, figure: float | None) -> str:
        decimals = {"tokens/s": 0, "ms": 1}.get(self.unit, 2)
        return "" if figure is None else f"{figure:,.{decimals}f}"


def parse_loads(names: Sequence[str]) -> list[Load]:
    """Each name is a load, or one of LOAD_SETS."""
    return [Load.parse(key) for name in names for key in LOAD_SETS.get(name, [name])]


def bench(server: ServerProcess, load: Load, output_tokens: int, *options: object) -> Any:
    output = server.nibble(
        *("bench", "--json", "--callers", load.callers, *options),
        *("--prompt-tokens", load.prompt_tokens, "--output-tokens", output_tokens),
    )
    result = json.loads(output)
    if bool(result["cached_tokens"]) != (load.kind == "agents"):
        raise ServerError(f"{load.key} found {result['cached_tokens']} tokens in a cache")
    return result


def warm_up(server: ServerProcess, load: Load, *options: object) -> None:
    """Runs about one step of the load, since a GPU loads each kernel when it is first used."""
    tokens = min(load.prompt_tokens, WARM_UP_TOKENS // load.callers or 1)
    bench(server, load._replace(prompt_tokens=tokens), 8 if load.kind == "decode" else 1, *options)


@functools.cache
def long_figures(
    server: ServerProcess, prompt_tokens: int, runs: int, *options: object
) -> dict[str, float]:
    """Both figures of a long prompt, by the load's kind. Whichever is asked for first runs it."""
    load = Load("decode", 1, prompt_tokens)
    warm_up(server, load, *options)
    timings = [bench(server, load, OUTPUT_TOKENS, *options)["summed_timings"] for _ in range(runs)]
    seconds = [(timing["first_token_seconds"], timing["total_seconds"]) for timing in timings]
    return {
        "first-token": statistics.median(first for first, _ in seconds),
        "decode": statistics.median(load.decode_rate(first, whole) for first, whole in seconds),
    }


def seconds_a_turn(server: ServerProcess, load: Load, *options: object) -> float:
    """The untimed call that caches the shared prompt serves as the warm-up."""
    turn = load._replace(prompt_tokens=AGENT_NEW_TOKENS)
    history = ("--shared-tokens", load.prompt_tokens, "--turns", AGENT_TURNS)
    result = bench(server, turn, AGENT_OUTPUT_TOKENS, *history, *options)
    return float(result["seconds"]) / AGENT_TURNS


def measure(
    server: ServerProcess, load: Load, runs: int, variants: Mapping[str, Sequence[object]]
) -> Iterator[tuple[str, float]]:
    """Yields each variant's name and figure. A variant is further options of `nibble bench`."""

    def median_seconds(output_tokens: int, *options: object) -> float:
        results = (bench(server, load, output_tokens, *options) for _ in range(runs))
        return statistics.median(float(result["seconds"]) for result in results)

    first_seconds = None
    for name, options in variants.items():
        if load.is_long:
            yield name, long_figures(server, load.prompt_tokens, runs, *options)[load.kind]
            continue
        if load.kind == "agents":
            yield (
                name,
                statistics.median(seconds_a_turn(server, load, *options) for _ in range(runs)),
            )
            continue
        warm_up(server, load, *options)
        if load.kind == "decode":
            # Timed once for all variants, so whatever one adds to the prompts counts against it.
            first_seconds = first_seconds or median_seconds(1)
            yield name, load.decode_rate(first_seconds, median_seconds(OUTPUT_TOKENS, *options))
            continue
        seconds = FIRST_TOKEN_SECONDS if load.is_time else PREFILL_SECONDS
        results = (bench(server, load, 1, *options, "--min-seconds", seconds) for _ in range(runs))
        figures = (
            result["first_token_ms"]["p50"] if load.is_time else result["prompt_tokens_per_second"]
            for result in results
        )
        yield name, float(statistics.median(figures))


def measure_long_prompt(server: ServerProcess, tokens: int) -> dict[str, float]:
    load = Load("decode", WAITING_CALLERS, WAITING_PROMPT_TOKENS)
    result = bench(server, load, WAITING_OUTPUT_TOKENS, "--long-prompt-tokens", tokens)
    return {"tokens": tokens, "streams": load.callers, **result["long_prompt"]}
