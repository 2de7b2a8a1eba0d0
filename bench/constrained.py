#!/usr/bin/env python3
"""Measures what structured output costs: the time of a mask, and what other callers lose.

  bench/constrained.py                               both, on the Llama-3.1-8B shape
  bench/constrained.py --only masks --tokenizer FOLDER
  bench/constrained.py --only batch --shape smollm2-135m --callers 4 --tokens 48 -- --device cpu

masks  Takes random walks through a few schemas, and times each token's acceptance and next mask.
batch  Times callers without a format beside as many others, who have a schema in one run and none
       in the next. The model has random 4-bit weights, and its shape's vocabulary is replaced.

It needs no network: the tokenizer is made from the words of Python's own library.
"""

import argparse
import collections
import itertools
import json
import re
import statistics
import subprocess
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from random_checkpoint import write_checkpoint
from server_process import (
    NO_DRAFTS,
    ServerError,
    ServerProcess,
    bench_parser,
    run_main,
)
from shape import read_shape

VOCABULARY = 151_936  # Qwen's.
RUNS = 5
# Makes a random model end a string after about ten tokens, so that it meets all of the schema.
QUOTE_BIAS = 10


def record(**properties: object) -> dict[str, object]:
    return {"type": "object", "properties": properties, "required": list(properties)}


TEXT = {"type": "string"}
ORDER = record(
    customer=record(name=TEXT, email={"anyOf": [TEXT, {"type": "null"}]}),
    status={"enum": ["open", "paid", "shipped"]},
    items={
        "type": "array",
        "items": record(title=TEXT, count={"type": "integer", "minimum": 1, "maximum": 99}),
        "maxItems": 5,
    },
    gift={"type": "boolean"},
)
SCHEMAS = {
    "An order: objects, an array, an enum, bounds": ORDER,
    "A tree, by `$ref`": record(label=TEXT, children={"type": "array", "items": {"$ref": "#"}}),
    "Any JSON object": {"type": "object"},
    "Strings with `maxLength` 40 and 500": record(
        title=TEXT | {"maxLength": 40}, body=TEXT | {"maxLength": 500}
    ),
    "Strings with a `pattern` and a `format`": record(
        code=TEXT | {"pattern": r"^[A-Z]{3}-\d{4}$"},
        slug=TEXT | {"pattern": "^[a-z0-9]+(-[a-z0-9]+)*$"},
        email=TEXT | {"format": "email"},
    ),
}


def write_tokenizer(folder: Path) -> None:
    """Byte-level, with words, numbers and runs of punctuation, and a sixth of Chinese."""
    pieces: collections.Counter[bytes] = collections.Counter()
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        pieces.update(
            re.findall(rb"[ _.]?[A-Za-z]{1,16}| ?[!-/:-@[-`{-~]{1,5}\n?", path.read_bytes())
        )
    common = [piece for piece, _ in pieces.most_common()]
    words = [piece.strip(b" _.") for piece in common[:2000] if piece[-1:].isalpha()]
    chinese = (chr(0x4E00 + i % 5000) + chr(0x4E00 + i // 7) * (i >= 5000) for i in range(25_000))
    candidates = itertools.chain(
        (bytes([byte]) for byte in range(256)),
        map(str.encode, chinese),
        common,
        (b" " + left + right for right in words for left in words),
    )
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    spellings = {byte: 256 + index for index, byte in enumerate(hidden)}
    vocabulary = {"</s>": 0}
    while len(vocabulary) < VOCABULARY:
        token = next(candidates).decode("latin-1").translate(spellings)
        vocabulary.setdefault(token, len(vocabulary))

    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "added_tokens": [{"id": 0, "content": "</s>", "special": True} | flags],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))


def time_masks(bin_folder: Path, tokenizer: Path) -> None:
    # The first line takes the time to index the vocabulary.
    lines = "\n".join(map(json.dumps, [{"type": "null"}, *SCHEMAS.values()]))
    command = [str(bin_folder / "grammar_walk"), str(tokenizer), "50", "300"]
    first, *results = map(
        json.loads, subprocess.check_output(command, input=lines, text=True).splitlines()
    )
    print("| Schema | Compiling, ms | Median mask, µs | 99th percentile |\n|---|---:|---:|---:|")
    for name, result in zip(SCHEMAS, results, strict=True):
        cuts = statistics.quantiles(result["mask_us"], n=100)
        print(f"| {name} | {result['compile_ms']:,.1f} | {cuts[49]:,.0f} | {cuts[98]:,.0f} |")
    print(f"\nIndexing the vocabulary, once: {first['compile_ms']:,.0f} ms.\n", flush=True)


def tokens_per_second(server: ServerProcess, request: dict[str, Any]) -> float:
    connection = HTTPConnection(server.http_address)
    start = time.perf_counter()
    connection.request("POST", "/v1/completions", json.dumps(request))
    response = connection.getresponse()
    body = response.read().decode()
    seconds = time.perf_counter() - start
    if response.status != 200:
        raise ServerError(body)
    if json.loads(body)["usage"]["completion_tokens"] != request["max_tokens"]:
        raise ServerError(f"an answer ended early: {body}")
    return float(request["max_tokens"] / seconds)


def time_batch(options: argparse.Namespace, folder: Path) -> None:
    vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    free = {"ignore_eos": True}
    endless = {"type": "array", "items": ORDER, "minItems": 100}
    formatted = {"response_format": {"type": "json_schema", "json_schema": {"schema": endless}}}

    def run(callers: int, others: dict[str, Any]) -> tuple[float, ...]:
        """The median speed of a caller in each half."""
        common = {"prompt": "Go", "max_tokens": options.tokens, "temperature": 1}
        biased = {"logit_bias": {vocabulary['"']: QUOTE_BIAS}}
        requests = [
            common | kind | {"seed": seed}
            for seed in range(callers)
            for kind in (free, others | biased)
        ]
        with ThreadPoolExecutor(len(requests)) as pool:
            speeds = list(pool.map(lambda request: tokens_per_second(server, request), requests))
        return statistics.median(speeds[::2]), statistics.median(speeds[1::2])

    with ServerProcess(
        options.bin, "--model", folder, *options.server_flags, environment=NO_DRAFTS
    ) as server:
        print(f"| {options.shape} on {server.info()['device']} ", end="")
        print("| Beside free callers, tokens/s | Beside constrained | Loss | The constrained |")
        print("|---|---:|---:|---:|---:|")
        for callers in options.callers:
            run(callers, formatted)
            runs = [(run(callers, free)[0], *run(callers, formatted)) for _ in range(RUNS)]
            before, after, own = map(statistics.median, zip(*runs, strict=True))
            cells = f"{before:,.1f} | {after:,.1f} | {1 - after / before:.1%} | {own:,.1f}"
            print(f"| {callers} + {callers} callers | {cells} |", flush=True)
        print(f"\n{re.findall(r'^nibble_late_masks_total.*', server.get('/metrics')[1], re.M)[0]}")


def main() -> None:
    parser = bench_parser(__doc__)
    parser.add_argument("--only", choices=("masks", "batch"))
    parser.add_argument("--tokenizer", type=Path, help="a real one's folder, for the masks")
    parser.add_argument("--shape", default="llama-3.1-8b", help="a name in bench/shapes, or a path")
    parser.add_argument("--callers", type=int, nargs="+", default=[1, 16], help="in each half")
    parser.add_argument("--tokens", type=int, default=256, help="in each answer")
    parser.add_argument("server_flags", nargs="*", help="after --, for nibble-server")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="nibble-bench-") as name:
        folder = Path(name)
        if options.only != "masks":
            shape = read_shape(options.shape) | {"vocab_size": VOCABULARY, "eos_token_id": 0}
            write_checkpoint(shape, "affine4", folder)
        write_tokenizer(folder)
        if options.only != "batch":
            time_masks(options.bin, options.tokenizer or folder)
        if options.only != "masks":
            time_batch(options, folder)


if __name__ == "__main__":
    run_main(main)
