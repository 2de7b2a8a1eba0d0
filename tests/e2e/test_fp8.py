"""--kv-cache-type fp8 and --activations fp8, each against the same rounding in transformers."""

import json
import re
import shutil
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest

from random_checkpoint import Tensor, write_shard
from recorded import (
    MODELS,
    assert_within_tolerance,
    gap,
    greedy_request,
    longest_case,
    read_config,
    read_expected,
    values,
)
from server_process import ServerError

RECORDED = json.loads((MODELS / "fp8.json").read_bytes())
CACHE, ACTIVATIONS = ("--kv-cache-type", "fp8"), ("--activations", "fp8")
ATTENTION = "model.layers.0.self_attn."


def score(server, cases):
    """The log-probabilities of the cases' prompts and recorded continuations, read as prompts."""
    scoring = {"max_tokens": 0, "prompt_logprobs": True}
    answers = [
        server.generate(token_ids=c["prompt_ids"] + c["greedy_ids"], **scoring) for c in cases
    ]
    return [value for answer in answers for value in values(answer.prompt_logprobs)]


def recorded_scores(cases):
    return [value for case in cases for value in case["prompt_logprobs"] + case["greedy_logprobs"]]


def assert_cache_is_within_tolerance(server, name):
    expected = read_expected(name)
    cases, limits = expected["cases"], (RECORDED["cache"][name], expected.get("mixture"))
    assert_within_tolerance(score(server, cases), recorded_scores(cases), *limits)

    # FP8 may turn a close choice, after which an answer has no recorded scores.
    ours, reference = [], []
    answers = server.generate_together(map(greedy_request, cases))
    for answer, case in zip(answers, cases, strict=True):
        recorded = zip(case["greedy_ids"], case["greedy_logprobs"], strict=True)
        for generated, (token, logprob) in zip(answer.logprobs, recorded, strict=False):
            if generated.token_id != token:
                break
            ours.append(generated.logprob)
            reference.append(logprob)
    assert len(ours) >= sum(len(case["greedy_ids"]) for case in cases) / 3
    assert_within_tolerance(ours, reference, *limits)
    return answers


def read_tensors(name):
    tensors = {}
    for shard in (MODELS / name).glob("*.safetensors"):
        data = shard.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        for key, entry in json.loads(data[8:start]).items():
            if key != "__metadata__":
                begin, end = (start + offset for offset in entry["data_offsets"])
                tensors[key] = Tensor(key, entry["dtype"], tuple(entry["shape"]), data[begin:end])
    return tensors


def write_copy(name, tensors, folder):
    shutil.copytree(MODELS / name, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    write_shard(folder / "model.safetensors", list(tensors))
    return folder


def floats(name, numbers):
    numbers = np.asarray(numbers, np.float32)
    return Tensor(name, "F32", numbers.shape, numbers.tobytes())


def check(bin_folder, model, *flags):
    command = [bin_folder / "nibble-server", "--check", "--model", model, *flags]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def refusal(serve, model, *flags, **keywords):
    with pytest.raises(ServerError) as error, serve(model, *flags, **keywords):
        pass
    return str(error.value)


@pytest.mark.parametrize("name", RECORDED["cache"])
def test_the_cache(serve, name):
    expected = read_expected(name)
    with serve(name, *CACHE) as server:
        assert "FP8, with scales of 1" in server.log()
        answers = assert_cache_is_within_tolerance(server, name)
        # These began with what scoring had left in the prefix cache. A recurrent model needs more.
        assert name.startswith("qwen3.5") or any(a.usage.cached_tokens for a in answers)
        if name == "llama-bf16":
            ours = gap(score(server, expected["cases"]), recorded_scores(expected["cases"]))
            assert ours["mean"] > 2 * expected["bf16_gap"]["mean"], "nothing was rounded"


def test_the_cache_holds_twice_the_tokens(serve, bin_folder):
    pattern = r"KV cache holds (\d+) tokens in ([\d.]+ \w+)"
    with serve("llama-bf16", "--kv-cache-tokens", 4096) as server:
        plain = re.search(pattern, server.log())
    with serve("llama-bf16", "--kv-cache-tokens", 8192, *CACHE) as server:
        assert re.search(pattern, server.log()).groups() == (str(2 * int(plain[1])), plain[2])
    sizes = [
        re.search(r"kv_cache +(.*) for", check(bin_folder, MODELS / "llama-bf16", *flags).stdout)[1]
        for flags in (["--max-context", "1024"], ["--max-context", "2048", *CACHE])
    ]
    assert sizes[0] == sizes[1]


def llama_out_of_range(key_factors, value_factors):
    """llama-bf16 with each KV head's keys and values multiplied by a power of two.

    The queries and the output projection undo that, so the model's answers stay the same.
    """
    tensors, config = read_tensors("llama-bf16"), read_config("llama-bf16")
    for name, tensor in tensors.items():
        if not (part := re.search(r"\.([qkvo])_proj", name)):
            continue
        factors = np.array(key_factors if part[1] in "qk" else value_factors, np.float32)
        factors = 1 / factors if part[1] in "qo" else factors
        bits = np.frombuffer(tensor.pattern, np.uint16).astype(np.uint32) << 16
        heads = config["num_key_value_heads"]
        rows = config["hidden_size"] if part[1] == "o" else 1
        weights = bits.view(np.float32).reshape(rows, heads, -1) * factors[:, None]
        data = (weights.view(np.uint32) >> 16).astype(np.uint16).tobytes()
        tensors[name] = Tensor(name, tensor.dtype, tensor.shape, data)
    return list(tensors.values())


# The factors of the keys' heads and of the values' heads, and the tensors that give them.
NAMINGS = {
    "compressed-tensors": ([2**12] * 2, [2**-12] * 2, {"k_scale": [2**12], "v_scale": [2**-12]}),
    "by-head": (
        [2**12, 2**-12],
        [2**-13, 2**11],
        {"k_scale": [[[2**12]], [[2**-12]]], "v_scale": [2**-13, 2**11]},
    ),
    "modelopt": ([2**-12] * 2, [2**12] * 2, {"k_proj.k_scale": 2**-12, "v_proj.v_scale": 2**12}),
    "one-for-both": ([2**12] * 2, [2**12] * 2, {"kv_scale": 2**12}),
    "values-alone": ([1, 1], [2**12] * 2, {"v_scale": 2**12}),
}


@pytest.mark.parametrize("naming", NAMINGS)
def test_the_checkpoints_scales(serve, naming, tmp_path):
    *factors, named = NAMINGS[naming]
    weights = llama_out_of_range(*factors)
    scales = [
        floats(f"model.layers.{layer}.self_attn.{name}", numbers)
        for layer in range(2)
        for name, numbers in named.items()
    ]
    with serve(write_copy("llama-bf16", weights + scales, tmp_path / "with"), *CACHE) as server:
        assert "scales in 2 of 2 layers" in server.log()
        assert_cache_is_within_tolerance(server, "llama-bf16")
    if naming == "by-head":
        cases = read_expected("llama-bf16")["cases"]
        with serve(write_copy("llama-bf16", weights, tmp_path / "without"), *CACHE) as server:
            ours = gap(score(server, cases), recorded_scores(cases))
        assert ours["mean"] > 4 * RECORDED["cache"]["llama-bf16"]["mean"]


def test_a_shared_cache_has_the_scales_of_its_writer(serve, tmp_path):
    """The last two layers read others' caches, and so does the drafter. Their own are not used."""
    name, tensors = "gemma4-bf16", read_tensors("gemma4-bf16")
    modules = sorted(key.removesuffix("q_proj.weight") for key in tensors if "q_proj.w" in key)
    scales = [
        floats(module + part, 2.0 ** -(2 + layer) if layer < 3 else 2.0**20)
        for layer, module in enumerate(modules)
        for part in ("k_scale", "v_scale")
    ]
    folder = write_copy(name, [*tensors.values(), *scales], tmp_path / name)
    drafts = ["--draft", MODELS.parent / "drafters/assistant", "--draft-tokens", 3]
    with serve(folder, *CACHE, *drafts) as server:
        assert "scales in 5 of 5 layers" in server.log()
        assert_cache_is_within_tolerance(server, name)
        assert server.metric("nibble_draft_tokens_total") > 0


@pytest.mark.parametrize("scheme", ["FP8", "NVFP4"])
def test_only_scales_for_fp8_are_used(serve, scheme, tmp_path):
    folder = shutil.copytree(MODELS / "qwen3.5-moe-nvfp4", tmp_path / "model")
    settings = json.loads((folder / "hf_quant_config.json").read_bytes())
    settings["quantization"]["kv_cache_quant_algo"] = scheme
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    with serve(folder, *CACHE) as server:
        assert ("scales in 1 of 2 layers" if scheme == "FP8" else "scales of 1") in server.log()


def test_scales_with_offsets_are_not_used(serve, tmp_path):
    more = [floats(ATTENTION + "k_proj.k_scale", 1e-4), floats(ATTENTION + "k_proj.k_bias", [3])]
    folder = write_copy("llama-bf16", [*read_tensors("llama-bf16").values(), *more], tmp_path / "m")
    with serve(folder, *CACHE) as server:
        assert "scales of 1" in server.log()


BAD_SCALES = {
    "holds 0,": [floats(ATTENTION + "k_scale", 0)],
    "holds -1,": [floats(ATTENTION + "v_scale", [1, -1])],
    "holds nan,": [floats(ATTENTION + "kv_scale", np.nan)],
    "holds inf,": [floats(ATTENTION + "v_proj.v_scale", np.inf)],
    "is F32 [3], but": [floats(ATTENTION + "k_scale", [1, 1, 1])],
    "is I32 [1], but": [Tensor(ATTENTION + "k_scale", "I32", (1,), b"\1\0\0\0")],
    "differs from": [floats(ATTENTION + "kv_scale", 2), floats(ATTENTION + "k_scale", 1)],
}


@pytest.mark.parametrize("cause", BAD_SCALES, ids=lambda cause: re.sub(r"[^\w-]+", "_", cause))
def test_a_bad_scale_is_refused_only_with_the_flag(serve, bin_folder, cause, tmp_path):
    tensors = [*read_tensors("llama-bf16").values(), *BAD_SCALES[cause]]
    folder = write_copy("llama-bf16", tensors, tmp_path / "model")
    message = f"model.safetensors: tensor {BAD_SCALES[cause][0].name} {cause}"
    assert message in check(bin_folder, folder, *CACHE).stderr
    assert check(bin_folder, folder).returncode == 0
    if cause == "holds 0,":
        assert message in refusal(serve, folder, *CACHE)
        with serve(folder) as server:
            assert "scale" not in server.log().replace(str(folder), "")


def test_a_head_size_that_the_cache_cannot_hold(serve):
    message = refusal(serve, "llama-f32-eps", *CACHE)
    assert re.search(r"--kv-cache-type fp8 needs a head_dim .* is 24", message)


@contextmanager
def serve_activations(serve, *arguments):
    server = serve(*arguments, *ACTIVATIONS)
    try:
        server.wait_for("/health")
    except ServerError as error:
        server.stop()
        if "needs the tensor cores of a Hopper GPU" in str(error):
            pytest.skip("needs a Hopper GPU")
        raise
    with server:
        yield server


@pytest.mark.parametrize("name", RECORDED["activations"])
def test_activations(serve, name):
    expected, recorded = read_expected(name), RECORDED["activations"][name]
    cases, mixture = [longest_case(expected)], expected.get("mixture")
    model = [name] if "fp8" in expected["formats"] else [name, "--quantize", "fp8"]
    with serve(*model) as server:
        plain = score(server, cases)
    assert_within_tolerance(plain, recorded["logprobs"], recorded["bf16_gap"], mixture)

    for flags, key in (([], "gap"), (CACHE, "gap_with_cache")):
        with serve_activations(serve, *model, *flags) as server:
            assert "no effect" not in server.log()
            ours = score(server, cases)
        assert_within_tolerance(ours, recorded["logprobs"], recorded[key], mixture)
        assert gap(ours, plain)["mean"] > recorded["bf16_gap"]["mean"] / 2, "nothing was rounded"


def test_activations_without_fp8_weights(serve):
    expected = read_expected("llama-bf16")
    cases = expected["cases"]
    with serve_activations(serve, "llama-bf16") as server:
        assert "--activations fp8 has no effect" in server.log()
        assert_within_tolerance(score(server, cases), recorded_scores(cases), expected["bf16_gap"])


@pytest.mark.parametrize("choice", ["cpu", "auto"])
def test_activations_are_refused_on_the_cpu(serve, choice):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "NIBBLE_ACTIVATIONS": "fp8"}
    message = refusal(serve, "qwen3-fp8", "--device", choice, environment=hidden)
    assert re.search(r"--activations fp8 needs .* but the device is the CPU", message)


@pytest.mark.parametrize("flags", [["--gpu-limits", "l4"], ["--deterministic"]])
def test_activations_are_refused_on_an_older_gpu_and_beside_deterministic(serve, bin_folder, flags):
    checked = check(bin_folder, MODELS / "qwen3-fp8", *ACTIVATIONS, *flags)
    assert checked.returncode == 1
    assert flags[0] in checked.stderr
    assert "--activations fp8" in refusal(
        serve, "qwen3-fp8", "--device", "auto", *ACTIVATIONS, *flags
    )
