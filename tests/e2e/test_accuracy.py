"""The real server against what transformers, bitsandbytes and MLX compute."""

import json
import shutil
import subprocess
from statistics import correlation, fmean

import numpy as np
import pytest

from random_checkpoint import Tensor, write_shard
from recorded import (
    GGUF_MODELS,
    GRANITE,
    HYBRIDS,
    MODELS,
    SMOLLM2,
    TINY_MODELS,
    assert_answers_match,
    assert_within_tolerance,
    greedy_request,
    longest_case,
    read_config,
    read_expected,
    values,
)

# Without the first sentence, SmolLM2 in NF4 prefers " the" to " Paris", in bitsandbytes too.
CAPITALS = "The capital of Italy is Rome. The capital of France is"
STORED = {"nf4": "nf4", "affine4": "affine4-g64", "fp8": "fp8", "nvfp4": "nvfp4"}
QUANTIZED = [(name, quantize) for name in ("llama-bf16", SMOLLM2) for quantize in STORED]
QUANTIZED += [(GRANITE, "nf4"), (GRANITE, "affine4")]
# A random recurrent layer in affine4 is too unlike its original, in MLX too. So that format gets a
# checkpoint whose recurrent layer is packed already, and the test of weights on a grid.
QUANTIZED += [("qwen3.5-moe-bf16", "nf4"), ("qwen3.5-moe-w4a16", "affine4")]
QUANTIZED += [("qwen3.5-moe-bf16", "fp8"), ("qwen3-moe-bf16", "nvfp4")]


@pytest.mark.parametrize("name", [*TINY_MODELS, *GGUF_MODELS, SMOLLM2, GRANITE], scope="class")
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
    dense = {"llama", "mistral", "qwen2", "qwen3", "gemma3_text", "gemma4_text", "qwen3_5_text"}
    mixtures = {"qwen3_moe", "mixtral", "granitemoe", "qwen3_5_moe_text", "qwen3_next"}
    assert dense | mixtures <= {read_config(name)["model_type"] for name in TINY_MODELS}


@pytest.mark.parametrize("name", ["llama-nf4", "qwen2-bf16-window", *HYBRIDS])
def test_a_prompt_read_in_chunks(serve, name):
    expected = read_expected(name)
    cases = expected["cases"]
    with serve(name, "--max-batch-tokens", 23, "--max-running", 4) as server:
        answers = server.generate_together(greedy_request(c, prompt_logprobs=True) for c in cases)
    assert_answers_match(answers, cases, expected, prompts_scored=True)


def test_a_checkpoint_laid_out_as_qwen_publishes_it(serve, bin_folder, tmp_path):
    """Its shards have unusual names, and one holds a layer that drafts tokens."""
    name = "qwen3.5-moe-bf16"
    folder = shutil.copytree(MODELS / name, tmp_path / name)
    draft = Tensor("mtp.layers.0.self_attn.q_proj.weight", "BF16", (2, 2), b"\0")
    index = folder / "model.safetensors.index.json"
    files = json.loads(index.read_bytes())["weight_map"] | {draft.name: "draft"}
    write_shard(folder / "draft", [draft])
    renamed = {}
    for number, file in enumerate(sorted(set(files.values())), 1):
        renamed[file] = f"model.safetensors-{number:05}-of-00003.safetensors"
        (folder / file).rename(folder / renamed[file])
    index.write_text(json.dumps({"weight_map": {key: renamed[f] for key, f in files.items()}}))

    subprocess.run([bin_folder / "nibble-server", "--check", "--model", folder], check=True)
    expected = read_expected(name)
    with serve(folder) as server:
        answers = [server.generate(**greedy_request(case)) for case in expected["cases"]]
    assert_answers_match(answers, expected["cases"], expected, prompts_scored=False)


@pytest.mark.parametrize(("name", "quantize"), QUANTIZED)
def test_quantizing_at_load_keeps_the_model(serve, name, quantize):
    case = longest_case(read_expected(name))
    with serve(name, "--quantize", quantize) as server:
        assert STORED[quantize] in server.call("GetModelInfo").weight_formats
        answer = server.generate(token_ids=case["prompt_ids"], max_tokens=0, prompt_logprobs=True)
        capital = server.generate(prompt=CAPITALS, max_tokens=8, temperature=0)
    # Four bits move single scores by a few tenths. A matrix that is packed wrongly leaves no
    # likeness at all, and costs a real model several nats a token.
    ours, reference = values(answer.prompt_logprobs), case["prompt_logprobs"]
    assert correlation(ours, reference) > 0.9
    assert fmean(reference) - fmean(ours) < 0.5
    if name not in TINY_MODELS:
        assert "Paris" in capital.text


@pytest.mark.parametrize("quantize", ["fp8", "nvfp4"])
def test_random_weights_take_a_float_format(serve, quantize):
    request = {"token_ids": list(range(3, 90)), "max_tokens": 0, "prompt_logprobs": True}
    scores = []
    for flags, formats in (([], ["bf16"]), (["--quantize", quantize], ["bf16", quantize])):
        with serve("qwen3.5-moe-bf16", "--random-weights", *flags) as server:
            assert server.call("GetModelInfo").weight_formats == formats
            scores.append(values(server.generate(**request).prompt_logprobs))
    assert scores[0] != scores[1]
    assert correlation(*scores) > 0.9


def put_on_a_grid(shard):
    """Rounds each matrix so that its groups of 64 span 16 values that affine4 holds exactly."""
    data = bytearray(shard.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    for tensor in json.loads(data[8:start]).values():
        if len(shape := tensor.get("shape", [])) < 2 or shape[-1] % 64:
            continue
        begin, end = tensor["data_offsets"]
        bits = np.frombuffer(memoryview(data)[start + begin : start + end], np.uint16)
        groups = (bits.astype(np.uint32) << 16).view(np.float32).reshape(-1, 64)
        step = 2 ** np.round(np.log2(np.abs(groups).max(1, keepdims=True) / 8))
        codes = np.clip(np.round(groups / step), -8, 7)
        rows, order = np.arange(len(groups)), groups.argsort(1)
        codes[rows, order[:, 0]], codes[rows, order[:, -1]] = -8, 7
        bits[:] = (codes * step).view(np.uint32).ravel() >> 16
    shard.write_bytes(data)


@pytest.mark.parametrize("name", ["llama-bf16", "qwen3.5-bf16", "qwen3.5-moe-bf16"])
def test_quantizing_weights_on_a_grid_loses_nothing(serve, name, tmp_path):
    folder = shutil.copytree(MODELS / name, tmp_path / name)
    for shard in folder.glob("*.safetensors"):
        put_on_a_grid(shard)
    expected = read_expected(name)
    prompt = longest_case(expected)["prompt_ids"]
    scores = []
    for flags in ([], ["--quantize", "affine4"]):
        with serve(folder, *flags) as server:
            assert ("affine4-g64" in server.call("GetModelInfo").weight_formats) == bool(flags)
            answer = server.generate(token_ids=prompt, max_tokens=0, prompt_logprobs=True)
            scores.append(values(answer.prompt_logprobs))
    assert_within_tolerance(*scores, expected["bf16_gap"], expected.get("mixture"))
