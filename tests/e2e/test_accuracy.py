"""The real server against what transformers, bitsandbytes and MLX compute."""

from statistics import correlation, fmean

import pytest

from recorded import (
    GRANITE,
    SMOLLM2,
    TINY_MODELS,
    assert_answers_match,
    greedy_request,
    longest_case,
    read_config,
    read_expected,
    values,
)

# Without the first sentence, SmolLM2 in NF4 prefers " the" to " Paris", in bitsandbytes too.
CAPITALS = "The capital of Italy is Rome. The capital of France is"


@pytest.mark.parametrize("name", [*TINY_MODELS, SMOLLM2, GRANITE], scope="class")
class TestCheckpoint:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(serve, name):
        with serve(name, "--no-prefix-cache") as server:
            yield server

    @pytest.fixture
    def expected(self, name):
        return read_expected(name)

    def test_keeps_the_stored_formats(self, server, expected):
        assert server.call("GetModelInfo").weight_formats == expected["formats"]

    def test_tokenizes_as_recorded(self, server, expected):
        for case in expected["cases"]:
            assert server.call("Tokenize", prompt=case["text"]).token_ids == case["prompt_ids"]

    def test_alone(self, server, expected):
        cases = expected["cases"]
        answers = [server.generate(**greedy_request(c, prompt_logprobs=True)) for c in cases]
        assert_answers_match(answers, cases, expected, prompts_scored=True)

    def test_batched(self, server, expected):
        cases = expected["cases"] * 3
        steps_before = sum(server.steps())
        answers = server.generate_together(greedy_request(c, prompt_logprobs=True) for c in cases)
        assert sum(server.steps()) - steps_before < sum(len(a.token_ids) for a in answers)
        assert_answers_match(answers, cases, expected, prompts_scored=True)

    def test_streams_the_same_answer_from_text(self, server, expected):
        case = expected["cases"][1]
        request = greedy_request(case, token_ids=[], prompt=case["text"])
        deltas = list(server.call("GenerateStream", **request))
        assert [token for delta in deltas for token in delta.token_ids] == case["greedy_ids"]
        assert "".join(delta.text for delta in deltas) == server.generate(**request).text


def test_there_are_tiny_models():
    dense = {"llama", "mistral", "qwen2", "qwen3", "gemma3_text", "gemma4_text"}
    mixtures = {"qwen3_moe", "mixtral", "granitemoe"}
    assert dense | mixtures <= {read_config(name)["model_type"] for name in TINY_MODELS}


@pytest.mark.parametrize("name", ["llama-nf4", "qwen2-bf16-window"])
def test_a_prompt_read_in_chunks(serve, name):
    expected = read_expected(name)
    cases = expected["cases"]
    with serve(name, "--max-batch-tokens", 23, "--max-running", 4) as server:
        answers = server.generate_together(greedy_request(c, prompt_logprobs=True) for c in cases)
    assert_answers_match(answers, cases, expected, prompts_scored=True)


@pytest.mark.parametrize(("quantize", "stored"), [("nf4", "nf4"), ("affine4", "affine4-g64")])
@pytest.mark.parametrize("name", ["llama-bf16", SMOLLM2, GRANITE])
def test_quantizing_at_load_keeps_the_model(serve, name, quantize, stored):
    case = longest_case(read_expected(name))
    with serve(name, "--quantize", quantize) as server:
        assert stored in server.call("GetModelInfo").weight_formats
        answer = server.generate(token_ids=case["prompt_ids"], max_tokens=0, prompt_logprobs=True)
        capital = server.generate(prompt=CAPITALS, max_tokens=8, temperature=0)
    # Four bits move single scores by a few tenths. A matrix that is packed wrongly leaves no
    # likeness at all, and costs a real model several nats a token.
    ours, reference = values(answer.prompt_logprobs), case["prompt_logprobs"]
    assert correlation(ours, reference) > 0.9
    assert fmean(reference) - fmean(ours) < 0.5
    if name not in TINY_MODELS:
        assert "Paris" in capital.text
