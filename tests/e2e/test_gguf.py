"""What works with safetensors works with GGUF. test_accuracy.py has each architecture."""

import json

import pytest

from random_adapter import write_adapter
from recorded import (
    MODELS,
    SMOLLM2,
    assert_answers_match,
    greedy_request,
    longest_case,
    read_config,
    read_expected,
    values,
)
from server_process import ROOT

# The same weights in both containers. The second has an MTP layer too.
ORIGINAL, CONVERTED = "qwen3.5-bf16", "qwen3.5-gguf-bf16"
DRAFTERS = MODELS.parent / "drafters"


def scores(server, name, **fields):
    prompt = longest_case(read_expected(name))["prompt_ids"]
    answer = server.generate(token_ids=prompt, max_tokens=0, prompt_logprobs=True, **fields)
    return values(answer.prompt_logprobs)


def test_any_shard_serves_the_model_under_its_stem(serve):
    expected = read_expected("llama-gguf")
    with serve(MODELS / "llama-gguf/model-00002-of-00003.gguf", "--deterministic") as server:
        assert server.call("GetModelInfo").models == ["model"]
        requests = [greedy_request(case) for case in expected["cases"]]
        alone = [server.generate(**request) for request in requests]
        together = server.generate_together(requests)
    assert_answers_match(alone, expected["cases"], expected, prompts_scored=False)
    assert [values(a.logprobs) for a in together] == [values(a.logprobs) for a in alone]


@pytest.mark.parametrize("quantize", [[], ["--quantize", "nf4"]], ids=["bf16", "nf4"])
def test_quantizing_and_adapters_give_the_bits_of_safetensors(serve, tmp_path, quantize):
    adapter = write_adapter(read_config(ORIGINAL), 8, tmp_path / "later")
    flags = ["--deterministic", f"--lora=fixed={adapter}", "--lora-dir", tmp_path, *quantize]
    found = {}
    for name in (ORIGINAL, CONVERTED):
        with serve(name, "--draft", "none", *flags) as server:
            assert ("nf4" in server.call("GetModelInfo").weight_formats) == bool(quantize)
            found[name] = [scores(server, ORIGINAL, model=m) for m in (name, "fixed", "later")]
    base, fixed, later = found[CONVERTED]
    assert base != fixed and base != later
    assert found[CONVERTED] == found[ORIGINAL]


@pytest.mark.parametrize(
    ("name", "draft", "drafter"),
    [
        (CONVERTED, "auto", "mtp"),
        ("qwen3.5-moe-gguf", "auto", "mtp"),
        ("qwen3.5-gguf", MODELS / CONVERTED / "model.gguf", "mtp"),
        ("qwen3.5-gguf", DRAFTERS / "eagle3-speculators", "eagle3"),
    ],
    ids=["mtp", "mtp-moe", "mtp-of-another-file", "eagle3"],
)
def test_drafts_change_no_bit(serve, name, draft, drafter):
    # With two likely tokens, about half of the drafts are right.
    request = {"prompt": "The ferry", "max_tokens": 60, "temperature": 0, "logprobs": True}
    request["logit_bias"] = {70: 40, 71: 40}
    with serve(name, "--deterministic", "--draft", "none") as server:
        expected = server.generate(**request)
    with serve(name, "--deterministic", "--draft", draft, "--draft-tokens", 3) as server:
        answer = server.generate(**request)
        assert f"a step with {drafter}" in server.log()
        assert server.metric("nibble_draft_accepted_tokens_total") > 0
    assert answer.token_ids == expected.token_ids
    assert values(answer.logprobs) == values(expected.logprobs)


def test_config_overrides_apply(serve):
    name = "qwen2-gguf"
    with serve(name) as server:
        assert server.call("GetModelInfo").max_context == 2048
        plain = scores(server, name)
    yarn = json.dumps({"rope_scaling": {"rope_type": "yarn", "factor": 2}})
    with serve(name, "--config-overrides", yarn) as server:
        assert server.call("GetModelInfo").max_context == 4096
        assert scores(server, name) != plain


def test_smollm2_in_q4_k_m(serve, pytestconfig):
    file = pytestconfig.getoption("smollm2_gguf")
    if file is None:
        pytest.skip("needs --smollm2-gguf")
    texts = json.loads((ROOT / "tests/data/tokenizers/texts.json").read_bytes())["texts"]
    chat = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
    prompts = [{"chat": chat}, *({"prompt": text} for text in texts if text)]
    with serve(SMOLLM2) as server:
        original = [server.call("Tokenize", **prompt).token_ids for prompt in prompts]
    with serve(file) as server:
        assert {"q4_k", "q6_k"} <= set(server.call("GetModelInfo").weight_formats)
        assert [server.call("Tokenize", **prompt).token_ids for prompt in prompts] == original
        for case in read_expected(SMOLLM2)["cases"]:
            assert server.call("Tokenize", prompt=case["text"]).token_ids == case["prompt_ids"]
        answer = server.generate(chat=chat, max_tokens=100, temperature=0)
    print(answer.text)
    assert "Paris" in answer.text
    assert len(answer.token_ids) < 100
