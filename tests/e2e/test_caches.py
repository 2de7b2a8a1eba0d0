"""Neither a prefix hit nor a preemption changes an answer, with a sliding window or a state too."""

import pytest

from recorded import (
    HYBRIDS,
    assert_answers_match,
    assert_within_tolerance,
    greedy_request,
    longest_case,
    read_config,
    read_expected,
    values,
)

DENSE_MODELS = [
    *("llama-nf4", "mistral-fp4", "qwen2-bf16-window", "qwen3-bf16-window"),
    *("gemma3-nf4", "gemma4-bf16"),
]
# Their routes are clear of ties only on the recorded tokens, which a preemption would outrun.
MIXTURES = ["mixtral-bf16", "gemma4-moe-nf4"]
PREEMPTED_LENGTH = 470


def window(name):
    return 0 if name in ("llama-nf4", *HYBRIDS) else read_config(name)["sliding_window"]


@pytest.mark.parametrize("name", [*DENSE_MODELS, *MIXTURES, *HYBRIDS])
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


@pytest.mark.parametrize("name", HYBRIDS)
def test_the_tokens_right_after_a_snapshot(serve, name):
    """A wrong state fades with every token, so the end of a prompt would hardly show it."""
    expected = read_expected(name)
    case = longest_case(expected)
    prompt = case["prompt_ids"]
    with serve(name) as server:
        server.generate(**greedy_request(case))
        hit = server.generate(**greedy_request(case)).usage.cached_tokens
        assert hit > 0
        ours = []
        for end in range(hit + 1, len(prompt)):
            forced = {"token_ids": prompt[:end], "max_tokens": 1, "logit_bias": {prompt[end]: 100}}
            answer = server.generate(**greedy_request(case, **forced))
            assert answer.usage.cached_tokens >= hit
            ours += values(answer.logprobs)
    reference = case["prompt_logprobs"][hit:]
    assert_within_tolerance(ours, reference, expected["bf16_gap"], expected.get("mixture"))


with_and_without_prefix_cache = pytest.mark.parametrize(
    "flags", [[], ["--no-prefix-cache"]], ids=["cached", "recomputed"]
)


@with_and_without_prefix_cache
@pytest.mark.parametrize("name", HYBRIDS)
def test_preemption_within_the_recorded_tokens(serve, name, flags):
    expected = read_expected(name)
    # They fill the cache, and then each needs another page for its 65th token.
    cases = [case for case in expected["cases"] if len(case["prompt_ids"]) == 61] * 64
    limits = ["--kv-cache-tokens", 4096, "--max-batch-tokens", 4096, "--max-running", 64]
    with serve(name, *limits, *flags) as server:
        requests = (greedy_request(c, cache_salt=str(i)) for i, c in enumerate(cases))
        answers = server.generate_together(requests)
        assert server.metric("nibble_preemptions_total") > 0
    # One by one, or those that were not preempted would hide the others.
    for answer, case in zip(answers, cases, strict=True):
        assert_answers_match([answer], [case], expected, prompts_scored=False)


@with_and_without_prefix_cache
@pytest.mark.parametrize("name", [*DENSE_MODELS, "qwen3.5-bf16", "qwen3.5-affine4"])
def test_preemption(serve, name, device, flags):
    expected = read_expected(name)
    # Each fits the cache alone, and together they far outgrow it. The prompts are longer than the
    # window, so whichever is preempted resumes past it.
    cache_tokens = 512
    first, *others = (case for case in expected["cases"] if len(case["prompt_ids"]) > window(name))
    cases = [first] * 5 + others
    if name == "mistral-fp4":
        # Where every layer has a window, only short prompts grow. The cache holds little more than
        # a window and two steps, and far less than a whole sequence.
        cache_tokens = 144
        cases = expected["cases"][:2] * 4
    # A window's pages for two steps are taken at admission, so large steps would admit too few.
    limits = ["--kv-cache-tokens", cache_tokens, "--max-batch-tokens", 16]
    requests = [
        greedy_request(case, ignore_eos=True, prompt_logprobs=True)
        | {"max_tokens": PREEMPTED_LENGTH - len(case["prompt_ids"])}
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
