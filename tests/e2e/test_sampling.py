import pytest

from recorded import assert_answers_match, greedy_request, read_config, read_expected

MODEL = "llama-affine4"  # Its head has more rows than its tokenizer has tokens.
TOKENIZER_SIZE = 384
# So hot that the random numbers alone choose, and every token is about as likely.
FLAT = 1e6


@pytest.fixture(scope="module")
def server(serve):
    with serve(MODEL) as server:
        yield server


def sampled(seed, temperature, **fields):
    request = {"prompt": "The tide", "max_tokens": 64, "ignore_eos": True}
    return request | {"seed": seed, "temperature": temperature} | fields


def test_a_seed_does_not_depend_on_the_batch(server, device):
    # A GPU's rounding does depend on the batch, and could tip a choice at an ordinary temperature.
    for temperature in (FLAT, 1) if device == "cpu" else (FLAT,):
        requests = [sampled(seed, temperature) for seed in (0, 1, 2, 2**32, 2**64 - 1)]
        alone = [list(server.generate(**request).token_ids) for request in requests]
        assert len(set(map(tuple, alone))) == len(requests)

        others = [sampled(9, 0.7, prompt="Rain " * n, max_tokens=8 * n, top_k=n) for n in (1, 5, 9)]
        answers = server.generate_together([*others, *reversed(requests), *others])
        assert [a.token_ids for a in answers[len(others) : -len(others)]] == alone[::-1]


def test_the_reported_seed_repeats_an_answer(server):
    first, second = (server.generate(**sampled(None, FLAT)) for _ in range(2))
    assert first.token_ids != second.token_ids
    assert server.generate(**sampled(first.seed, FLAT)).token_ids == first.token_ids


@pytest.mark.parametrize("filters", [{}, {"top_k": 5, "top_p": 0.9, "min_p": 0.1}], ids=str)
@pytest.mark.parametrize("temperature", [1e-4, 1e-20, 1e-38, 1e-45])
def test_a_tiny_temperature_is_greedy(server, temperature, filters):
    expected = read_expected(MODEL)
    cases = expected["cases"]
    requests = [greedy_request(case, temperature=temperature, **filters) for case in cases]
    answers = server.generate_together(requests)
    assert_answers_match(answers, cases, expected, prompts_scored=False)


@pytest.mark.parametrize("filters", [{}, {"top_k": 440}, {"top_p": 0.999}], ids=str)
def test_padding_ids_are_never_sampled(server, filters):
    assert read_config(MODEL)["vocab_size"] > TOKENIZER_SIZE
    answers = server.generate_together(sampled(seed, FLAT, **filters) for seed in range(32))
    seen = {token for answer in answers for token in answer.token_ids}
    assert max(seen) < TOKENIZER_SIZE
    assert len(seen) > 0.9 * TOKENIZER_SIZE  # Had padding been allowed, it would have come up.
