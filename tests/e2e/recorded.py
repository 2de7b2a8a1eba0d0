"""The producers' recorded answers (see tests/data/models/README.md), and how close ours must be."""

import json
import math
from statistics import fmean

from server_process import ROOT

MODELS = ROOT / "tests/data/models"
TINY_MODELS = sorted(path.parent.name for path in MODELS.glob("*/config.json"))
SMOLLM2 = "smollm2-135m-instruct"


def read_expected(name):
    return json.loads((MODELS / name / "expected.json").read_bytes())


def read_config(name):
    return json.loads((MODELS / name / "config.json").read_bytes())


def longest_case(expected):
    return max(expected["cases"], key=lambda case: len(case["prompt_ids"]))


def greedy_request(case, **fields):
    count = len(case["greedy_ids"])
    request = {"token_ids": case["prompt_ids"], "max_tokens": count, "temperature": 0}
    return request | {"logprobs": True} | fields


def values(scores):
    return [score.logprob for score in scores]


def gap(ours, reference):
    distances = [abs(a - b) for a, b in zip(ours, reference, strict=True)]
    assert all(map(math.isfinite, distances))
    return {"mean": fmean(distances), "worst": max(distances)}


def assert_within_tolerance(ours, reference, bf16_gap):
    """At most 2 times as far as transformers in bf16 on average, and 4 times at the worst."""
    our_gap = gap(ours, reference)
    print(f"{len(ours)} positions: our gap is {our_gap}, and bf16's {bf16_gap}")
    assert our_gap["mean"] <= 2 * bf16_gap["mean"]
    assert our_gap["worst"] <= 4 * bf16_gap["worst"]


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
        assert_within_tolerance(ours, reference, expected["bf16_gap"])
