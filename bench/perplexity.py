#!/usr/bin/env python3
"""A real model's perplexity on a text, with and without --kv-cache-type fp8 and --activations fp8.

Each row also has the mean distance of its log-probabilities from those of its weights' first row.
"""

import argparse
import hashlib
import json
import math
import urllib.request
from pathlib import Path
from statistics import fmean

from server_process import DEFAULT_BIN, NO_DRAFTS, ServerProcess, run_main

# Every Debian and Ubuntu has the same copy.
DEFAULT_TEXT = Path("/usr/share/common-licenses/GPL-3")
PIECE_CHARACTERS = 9000  # About 2,000 tokens of English. Each piece is a prompt of its own.
CACHE, ACTIVATIONS = "--kv-cache-type fp8", "--activations fp8"
WEIGHTS = "--quantize fp8"
# The rows of each part have the same weights.
PARTS = {
    "cache": ["", CACHE],
    "activations": [WEIGHTS, f"{WEIGHTS} {ACTIVATIONS}", f"{WEIGHTS} {ACTIVATIONS} {CACHE}"],
}


def score(server: ServerProcess, prompt: str) -> list[float]:
    """The log-probability of each token but the first."""
    body = json.dumps({"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 0}).encode()
    url = f"http://{server.http_address}/v1/completions"
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return list(json.load(response)["choices"][0]["logprobs"]["token_logprobs"][1:])


def score_all(arguments: argparse.Namespace, model: str, flags: str, text: str) -> list[float]:
    settings = ["--no-prefix-cache", "--max-running", 1, *flags.split(), *arguments.flags]
    with ServerProcess(arguments.bin, "--model", model, *settings, environment=NO_DRAFTS) as server:
        pieces = (text[i : i + PIECE_CHARACTERS] for i in range(0, len(text), PIECE_CHARACTERS))
        return [logprob for piece in pieces for logprob in score(server, piece)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="folders or Hugging Face ids, in 16 bits")
    parser.add_argument("--bin", type=Path, default=DEFAULT_BIN, help="the programs' folder")
    parser.add_argument("--text", type=Path, default=DEFAULT_TEXT, help="default: %(default)s")
    parser.add_argument("--characters", type=int, help="read only so many of the text")
    parser.add_argument("--only", choices=PARTS, help="the activations need a Hopper GPU")
    parser.add_argument("--flags", nargs=argparse.REMAINDER, default=[], help="for the server")
    arguments = parser.parse_args()
    try:
        text = arguments.text.read_text(encoding="utf-8-sig")[: arguments.characters]
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"cannot read {arguments.text} as UTF-8: {error}") from None
    if len(text.split()) < 2:
        raise SystemExit(f"{arguments.text} needs at least two words")

    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    print(f"{len(text):,} characters of {arguments.text}, whose SHA-256 begins {digest}\n")
    print("| Model | Flags | Tokens | Perplexity | Mean distance |\n|---|---|---|---|---|")
    for model in arguments.models:
        for part in [arguments.only] if arguments.only else PARTS:
            first: list[float] = []
            for flags in PARTS[part]:
                scores = score_all(arguments, model, flags, text)
                first = first or scores
                distance = fmean(abs(a - b) for a, b in zip(scores, first, strict=True))
                figures = f"{len(scores):,} | {math.exp(-fmean(scores)):.3f} | {distance:.3f}"
                print(f"| {model} | {flags} | {figures} |", flush=True)


if __name__ == "__main__":
    run_main(main)
