"""A few layers of each benchmark shape against transformers; most of them past 8,192 tokens.

Tiny models never select the kernels that the benchmarks time. On the CPU a narrow shape stands in,
where torch and transformers are installed, so that this test can be worked on without a GPU.
"""

import random
import re
import tempfile
from pathlib import Path

import pytest

from recorded import assert_within_tolerance, gap, values
from shape import is_hybrid, read_cut

NARROW = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "vocab_size": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
NARROW_EXPERTS = {"num_experts": 32, "moe_intermediate_size": 128}
NARROW_RECURRENCE = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
NARROW_GEMMA = {"num_global_key_value_heads": 1, "num_attention_heads": 2}
ORIGINAL_CONTEXT = 8192
# Each takes more than one step on a GPU.
LONG_PROMPTS = {
    "llama-3.1-8b": 8400,
    "qwen3-30b-a3b": 4300,
    "qwen3.5-27b": 8400,
    "qwen3.5-35b-a3b": 8400,
}
# The whole batch fits, even where each request's recurrent state takes as much as 3,300 tokens.
LIMITS = ["--max-context", 9216, "--max-running", 64, "--kv-cache-tokens", 160_000]


def make_requests(vocabulary_size, long_prompt):
    """One to run alone, and a batch whose decode steps shrink from 40 rows to 1.

    Wherever a mixture's switch is, one row takes the selected kernels and 40 the grouped ones.
    """
    generator = random.Random(0)

    def request(prompt_tokens, max_tokens):
        prompt = generator.choices(range(vocabulary_size), k=prompt_tokens)
        scoring = {"logprobs": True, "prompt_logprobs": True, "temperature": 0, "ignore_eos": True}
        return {"token_ids": prompt, "max_tokens": max_tokens} | scoring

    short = [request(generator.randint(2, 200), 10 + 2 * index) for index in range(39)]
    return request(long_prompt, 64), [request(long_prompt, 96), *short]


@pytest.mark.large
@pytest.mark.parametrize("weight_format", ["bf16", "nf4", "affine4"])
@pytest.mark.parametrize(("shape", "long_prompt"), LONG_PROMPTS.items(), ids=LONG_PROMPTS)
def test_full_width(serve, device, shape, long_prompt, weight_format):
    compare(serve, device, shape, long_prompt, weight_format)


@pytest.mark.large
@pytest.mark.parametrize("shape", ["gemma-4-31b", "gemma-4-26b-a4b"])
def test_full_width_gemma(serve, device, shape):
    compare(serve, device, shape, 8400, "affine4")


@pytest.mark.large
def test_full_width_gpt_oss(serve, device):
    compare(serve, device, "gpt-oss-20b", 8400, "mxfp4")


@pytest.mark.large
@pytest.mark.parametrize(
    ("shape", "weight_format"),
    [("llama-3.1-8b", "fp8"), ("qwen3-30b-a3b", "fp8"), ("gemma-4-26b-a4b", "affine4")],
)
def test_full_width_in_fp8(serve, device, shape, weight_format):
    """With an FP8 cache, and with FP8 activations where the weights and the device allow them."""
    activations = False
    if weight_format == "fp8" and device != "cpu":
        import torch

        activations = torch.cuda.get_device_capability() == (9, 0)
    compare(serve, device, shape, 4300, weight_format, fp8_cache=True, fp8_activations=activations)


def compare(
    serve, device, shape, long_prompt, weight_format, fp8_cache=False, fp8_activations=False
):
    config = read_cut(shape)
    mixture, gemma = (
        "num_experts" in config or "num_local_experts" in config,
        shape.startswith("gemma"),
    )
    if gemma:
        config |= {"dtype": "float32"}  # Or the reference would round the embedding's scale.
    flags = ["--quantize", "fp8"] if weight_format == "fp8" else []
    flags += ["--kv-cache-type", "fp8"] if fp8_cache else []
    flags += ["--activations", "fp8"] if fp8_activations else []
    if device == "cpu":
        pytest.importorskip("torch", reason="needs a GPU, or `scripts/setup torch`")
        config |= NARROW | (NARROW_EXPERTS if "num_experts" in config else {})
        config |= NARROW_RECURRENCE if is_hybrid(config) else {}
        config |= NARROW_GEMMA if gemma else {}
    import full_width

    alone, batch = make_requests(config["vocab_size"], long_prompt)
    with tempfile.TemporaryDirectory() as folder:  # pytest's would keep the gigabytes.
        model = full_width.write_model(config, weight_format, Path(folder), device)
        full_width.torch.cuda.empty_cache()  # Other tests share the GPU.
        with serve(Path(folder), *LIMITS, *flags) as server:
            answers = [server.generate(**alone), *server.generate_together(batch)]
            if mixture:
                switch = re.search(r"grouped kernels from (\d+) tokens", server.log())
                assert 1 < int(switch[1]) < len(batch)

    prompts = [request["token_ids"] for request in (alone, *batch)]
    sequences = [[*p, *answer.token_ids] for p, answer in zip(prompts, answers, strict=True)]
    exact, rounded = full_width.score_in_both_precisions(
        model, sequences, fp8_cache, fp8_activations
    )
    del model
    ours = [values(answer.prompt_logprobs) + values(answer.logprobs) for answer in answers]

    def check(name, spans, generated=False):
        """`spans` maps a request's index to a slice of its scores."""

        def pick(rows):
            return [value for index, span in spans.items() for value in rows[index][span]]

        print(name)
        reference = pick([actual for actual, _ in exact])
        bf16_gap = gap(pick([actual for actual, _ in rounded]), reference)
        assert_within_tolerance(pick(ours), reference, bf16_gap, mixture)
        if generated:  # Each greedy choice is the likeliest token, or within rounding of it.
            likeliest = pick([best for _, best in exact])
            assert gap(reference, likeliest)["worst"] <= 4 * bf16_gap["worst"]

    in_prompt = [slice(len(prompt) - 1) for prompt in prompts]
    in_output = [slice(len(prompt) - 1, None) for prompt in prompts]
    batched = range(1, len(prompts))
    check("prompt, alone", {0: in_prompt[0]})
    if long_prompt > ORIGINAL_CONTEXT:
        check("prompt past the original context", {0: slice(ORIGINAL_CONTEXT, long_prompt - 1)})
    check("prompts, batched", {index: in_prompt[index] for index in batched})
    check("output, alone", {0: in_output[0]}, generated=True)
    check("output of the long prompt, batched", {1: in_output[1]}, generated=True)
    check("outputs, batched", {index: in_output[index] for index in batched}, generated=True)
