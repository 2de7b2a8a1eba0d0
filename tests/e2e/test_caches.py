"""Neither a prefix hit nor a preemption changes an answer, with or without a sliding window."""

import pytest

from recorded import (
    assert_answers_match,
    assert_within_tolerance,
    greedy_request,
    read_config,
    read_expected,
    values,
)

WINDOWED_MODELS = ["mistral-fp4", "qwen2-bf16-window", "qwen3-bf16-window"]
pytestmark = pytest.mark.parametrize("name", ["llama-nf4", *WINDOWED_MODELS])


def window(name):
    return read_config(name)["sliding_window"] if name in WINDOWED_MODELS else 0


def test_prefix_hit(serve, name):
    expected = read_expected(name)
    cases = expected["cases"]
    with serve(name) as server:

        def run(salt):
            requests = (greedy_request(c, cache_salt=f"{salt}{i}") for i, c in enumerate(cases))
            answers = [server.generate(**request) for request in requests]
            assert_answers_match(answers, cases, expected, prompts_scored=False)
            return [answer.usage.cached_tokens for answer in answers]

        assert not any(run("first"))
        hits = run("first")
        assert max(hits) > window(name)
        assert not any(run("other"))
        assert server.metric("nibble_cached_tokens_total") == sum(hits)


@pytest.mark.parametrize("flags", [[], ["--no-prefix-cache"]], ids=["cached", "recomputed"])
def test_preemption(serve, name, device, flags):
    expected = read_expected(name)
    cases = expected["cases"] * 2
    # Each fits the cache alone, and together they outgrow it. Where every layer has a window, that
    # takes a cache of little more than a window and two steps.
    limits = ["--kv-cache-tokens", 512]
    if name == "mistral-fp4":
        limits = ["--kv-cache-tokens", 192, "--max-batch-tokens", 16]
    requests = [
        greedy_request(case, max_tokens=300, ignore_eos=True, prompt_logprobs=True)
        for case in cases
    ]
    with serve(name, *limits, *flags) as server:
        answers = server.generate_together(requests)
        preemptions = server.metric("nibble_preemptions_total")
        assert preemptions > 0

        ours, undisturbed = [], []
        for case, request, answer in zip(cases, requests, answers, strict=True):
            assert answer.token_ids[: len(case["greedy_ids"])] == case["greedy_ids"]
            assert len(answer.token_ids) == request["max_tokens"]
            # Scoring the same tokens compares every position, where generating again on a GPU
            # could part ways at a near tie.
            tokens = [*case["prompt_ids"], *answer.token_ids]
            alone = server.generate(token_ids=tokens, max_tokens=0, prompt_logprobs=True)
            ours += values(answer.prompt_logprobs) + values(answer.logprobs)
            undisturbed += values(alone.prompt_logprobs)
            if device == "cpu":
                assert server.generate(**request).token_ids == answer.token_ids
        assert_within_tolerance(ours, undisturbed, expected["bf16_gap"])
        assert server.metric("nibble_preemptions_total") == preemptions
