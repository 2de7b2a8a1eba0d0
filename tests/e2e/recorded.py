"""The producers' recorded answers (see tests/data/models/README.md), and how close ours must be."""

import json
import math
from statistics import fmean

from server_process import ROOT

MODELS = ROOT / "tests/data/models"
ADAPTERS = ROOT / "tests/data/adapters"
VISION, IMAGES = ROOT / "tests/data/vision", ROOT / "tests/data/images"
TINY_MODELS = sorted(path.parent.name for path in MODELS.glob("*/config.json"))
GGUF_MODELS = sorted({path.parent.name for path in MODELS.glob("*/*.gguf")})
# With recurrent layers: dense and mixture, in 16 bits and in 4.
HYBRIDS = ["qwen3.5-bf16", "qwen3.5-moe-bf16", "qwen3.5-affine4", "qwen3.5-moe-nf4"]
SMOLLM2 = "smollm2-135m-instruct"
GRANITE = "granite-3.1-1b-a400m-instruct"
FLIPPED_ROUTE = 2.5  # How far one position of a mixture may be off: rounding can change an expert.


def read_expected(name):
    return json.loads((MODELS / name / "expected.json").read_bytes())


def read_config(name):
    config = json.loads((MODELS / name / "config.json").read_bytes())
    return config.get("text_config", config)


def longest_case(expected):
    return max(expected["cases"], key=lambda case: len(case["prompt_ids"]))


def greedy_request(case, **fields):
    count = len(case["greedy_ids"])
    request = {"token_ids": case["prompt_ids"], "max_tokens": count, "temperature": 0}
    return request | {"logprobs": True} | fields


def values(scores):
    return [score.logprob for score in scores]


def distances(ours, reference):
    """Ascending."""
    found = [abs(a - b) for a, b in zip(ours, reference, strict=True)]
    assert all(map(math.isfinite, found))
    return sorted(found)


def gap(ours, reference):
    found = distances(ours, reference)
    return {"mean": fmean(found), "worst": found[-1]}


def assert_within_tolerance(ours, reference, bf16_gap, mixture=False):
    """At most 2 times as far as transformers in bf16 on average, and 4 times at the worst."""
    print(f"{len(ours)} positions: our gap is {gap(ours, reference)}, and bf16's {bf16_gap}")
    found = distances(ours, reference)
    if mixture and 4 * bf16_gap["worst"] < found[-1] <= FLIPPED_ROUTE:
        found.pop()
    assert fmean(found) <= 2 * bf16_gap["mean"]
    assert found[-1] <= 4 * bf16_gap["worst"]


def assert_answers_match(answers, cases, expected, prompts_scored):
    """Prompts and continuations are judged apart: they run through different kernels."""
    pairs = list(zip(answers, cases, strict=True))
    for answer, case in pairs:
        assert answer.token_ids == case["greedy_ids"]
        assert [score.token_id for score in answer.logprobs] == case["greedy_ids"]
        scored = case["prompt_ids"][1:] if prompts_scored else []
        assert [score.token_id for score in answer.prompt_logprobs] == scored
    parts = [("logprobs", "greedy_logprobs")]
    if prompts_scored:
        parts.append(("prompt_logprobs", "prompt_logprobs"))
    for field, key in parts:
        ours = [value for answer in answers for value in values(getattr(answer, field))]
        reference = [value for case in cases for value in case[key]]
        assert_within_tolerance(ours, reference, expected["bf16_gap"], expected.get("mixture"))
