"""With --deterministic, an answer has the bits that it has alone, whatever path it takes.

Tiny checkpoints never select a GPU's tuned kernels, so a cut of each benchmark shape runs too.
"""

import json
import random
import re
import subprocess
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

from random_adapter import write_adapter
from recorded import ADAPTERS, MODELS, read_config
from shape import read_cut

# Dense, a mixture, and both with sliding windows.
TINY = ["llama-nf4", "qwen3-moe-affine4", "gemma3-nf4", "gemma4-moe-nf4", "qwen3-fp8"]
CUTS = [f"{s}:{f}" for s in ("llama-3.1-8b", "qwen3-30b-a3b") for f in ("affine4", "nf4")]
CUTS += ["qwen3-30b-a3b:affine4:l4"]  # With the kernels of Ampere and Ada.
CUTS += ["llama-3.1-8b:fp8", "qwen3-30b-a3b:nvfp4"]
CUTS += ["gemma-4-31b:affine4", "gemma-4-26b-a4b:affine4"]
# Requests then take turns with adapters and the base.
TINY += ["llama-nf4+lora"]
CUTS += ["llama-3.1-8b:affine4+lora"]
# With an FP8 cache.
TINY += ["gemma4-moe-nf4+cache"]
CUTS += ["llama-3.1-8b:fp8+cache"]
# With recurrent layers. A cut's state takes as much of the cache as this many tokens.
TINY += ["qwen3.5-affine4", "qwen3.5-moe-affine4"]
TINY += ["qwen3.5-moe-nvfp4"]  # It has FP8 too.
TINY += ["qwen3-next-affine4"]
# With sinks and biased experts, with a gate of its own, and with a factor by position.
TINY += ["gpt-oss-mxfp4", "muse-glimmer-nf4", "ministral3-fp8"]
CUTS += ["gpt-oss-20b:affine4"]  # Its experts stay in MXFP4.
STATE_TOKENS = {"qwen3.5-27b:affine4": 2432, "qwen3.5-35b-a3b:affine4": 3264}
CUTS += STATE_TOKENS
CONTEXT = 32768
OUTPUT_TOKENS = 70  # Crosses the edge of a page.
CHUNKS = {"short": 7, "long": 200}
RECURRENT_CHUNKS = {"short": 23, "long": 200}  # Their prompts are cut at multiples of 16.
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "frequency_penalty": 0.3},
    {"temperature": 0, "presence_penalty": 0.5},
    {"temperature": 1},
]


def write_model(name, folder):
    """Returns the model's flags and its vocabulary's size."""
    if name in CUTS:
        shape, weight_format, *limits = name.split(":")
        config = read_cut(shape)
        (folder / "config.json").write_text(json.dumps(config))
        flags = ["--random-weights", "--quantize", weight_format]
        return flags + [f"--gpu-limits={name}" for name in limits], config["vocab_size"]
    # A longer context, so that on a GPU the other callers outlast a test.
    config = (MODELS / name / "config.json").read_text()
    limit = '"max_position_embeddings": '
    (folder / "config.json").write_text(re.sub(rf"{limit}\d+", f"{limit}{CONTEXT}", config))
    for file in (MODELS / name).iterdir():
        if file.name != "config.json":
            (folder / file.name).symlink_to(file)
    return [], read_config(name)["vocab_size"]


def adapters_of(name, folder):
    if name in TINY:
        return [ADAPTERS / f"llama-nf4-{kind}" for kind in ("all", "patterns", "saved")]
    config = json.loads((folder / "config.json").read_bytes())
    return [write_adapter(config, rank, folder / f"rank{rank}") for rank in (16, 40)]


def make_requests(prompt_lengths, max_tokens, vocabulary_size, models):
    generator = random.Random(max_tokens)
    scores = {"logprobs": True, "prompt_logprobs": True, "top_logprobs": 3}
    return [
        {"token_ids": generator.choices(range(vocabulary_size), k=length), "seed": index}
        | {"max_tokens": max_tokens, "ignore_eos": True, "model": models[index % len(models)]}
        | scores
        | SETTINGS[index % len(SETTINGS)]
        for index, length in enumerate(prompt_lengths)
    ]


def as_large(cut):
    """The servers of Gemma's 31B need too much of the GPU to run beside a full-width reference."""
    group = {"among": "test_full_width"} if cut.startswith("gemma-4-31b") else {}
    return pytest.param(cut, marks=pytest.mark.large(**group))


@pytest.fixture(scope="module", params=[*TINY, *map(as_large, CUTS)])
def model(request, serve, device, tmp_path_factory):
    """Servers of one model, and its answers to requests that ran alone."""
    cut = request.param in CUTS
    if cut and device == "cpu":
        pytest.skip("needs a GPU")
    folder = tmp_path_factory.mktemp("model")
    name, _, extra = request.param.partition("+")
    flags, vocabulary_size = write_model(name, folder)
    flags += ["--kv-cache-type", "fp8"] if extra == "cache" else []
    adapters = adapters_of(name, folder) if extra == "lora" else []
    flags += [f"--lora={adapter.name}={adapter}" for adapter in adapters]
    models = [*(adapter.name for adapter in adapters), ""]
    lengths = [1, 64, 129, 700, 4500, 2500] if cut else [1, 64, 2, 129, 600, 333]
    requests = make_requests(lengths, OUTPUT_TOKENS, vocabulary_size, models)
    growing = make_requests([40, 600 if cut else 128], 400, vocabulary_size, models)
    recurrent = name.startswith(("qwen3.5", "qwen3-next"))
    chunks = RECURRENT_CHUNKS if recurrent else CHUNKS
    large_cache, small_cache = 1 << (17 if device == "cpu" else 20), 1536 if cut else 640
    if name.startswith("gemma-4-31b"):
        large_cache //= 2  # That is 20 GiB, and its windows leave most of it unused.
    if state := STATE_TOKENS.get(name):
        # A cache has room for one state anyway. Nine growing requests then start, and outgrow it.
        large_cache, small_cache = large_cache + 256 * state, 5312 + 8 * state

    with ExitStack() as stack:

        def start(batch_tokens, running, cache_tokens, drafts=("--draft", "lookup")):
            limits = ["--max-batch-tokens", batch_tokens, "--max-running", running]
            limits += ["--kv-cache-tokens", cache_tokens]
            return stack.push(serve(folder, "--deterministic", *flags, *limits, *drafts))

        # The tests count this one's steps, and hold the servers that draft to its answers.
        server = start(4096, 256, large_cache, ["--draft", "none"])
        chunked = {tokens: start(tokens, 6, 16384) for tokens in chunks.values()}
        small = start(48, 48, small_cache)
        for started in (server, *chunked.values(), small):
            started.wait_for("/health")

        alone = [server.generate(**fields) for fields in requests]
        # A prompt of one token is a gemv step. Scoring cuts a long one into several qmm steps.
        gemv, qmm = server.steps()
        assert gemv == len(requests) * (OUTPUT_TOKENS - 1) + 1
        assert qmm >= len(requests) if cut else qmm == len(requests) - 1
        yield SimpleNamespace(
            server=server,
            chunks=chunks,
            chunked=chunked,
            # A longer prompt leaves something in the prefix cache. A snapshot must save more.
            uncached_tokens=320 if recurrent else 128,
            small=small,
            serve=lambda *more: serve(folder, "--deterministic", *flags, *more),
            requests=requests,
            alone=alone,
            growing=growing,
        )


def bits(score):
    return [(each.token_id, each.logprob.hex()) for each in (score, *score.top)]


def assert_same_bits(answers, expected, fields=("prompt_logprobs", "logprobs")):
    for answer, alone in zip(answers, expected, strict=True):
        assert len(alone.logprobs) == len(alone.token_ids) > 0
        assert len(alone.logprobs[0].top) == 3
        for field in fields:
            pairs = zip(getattr(answer, field), getattr(alone, field), strict=True)
            for index, (ours, theirs) in enumerate(pairs):
                assert bits(ours) == bits(theirs), (
                    f"{field}[{index}] with a prompt of {alone.usage.prompt_tokens}"
                )
        assert answer.token_ids == alone.token_ids


def steps_of_size(server, above, up_to):
    """Both are bounds of the histogram's buckets."""
    more, fewer = (server.metric("nibble_step_tokens_bucket", f'le="{n}"') for n in (up_to, above))
    return more - fewer


def wait_until_running(server, count):
    deadline = time.monotonic() + 60
    while server.metric("nibble_requests_running") != count:
        assert time.monotonic() < deadline, f"never {count} requests running"
        time.sleep(0.005)


@contextmanager
def other_callers(server, count):
    """They generate from before the block until after it."""
    load = ["--callers", count, "--prompt-tokens", 9, "--output-tokens", CONTEXT - 9]
    command = [server.bin_folder / "nibble", "bench", "--address", server.grpc_address, *load]
    with subprocess.Popen(list(map(str, command))) as callers:
        try:
            wait_until_running(server, count)
            yield
            assert server.metric("nibble_requests_running") >= count
        finally:
            callers.terminate()
    wait_until_running(server, 0)


# The others and the six requests together fall into one bucket of the histogram.
@pytest.mark.parametrize(
    ("others", "bucket"), [(9, 16), (20, 32), (50, 64), (100, 128), (240, 256)]
)
def test_batches(model, others, bucket):
    server = model.server
    with other_callers(server, others):
        gemv, qmm = server.steps()
        sized = steps_of_size(server, bucket // 2, bucket)
        answers = server.generate_together(model.requests)
        assert steps_of_size(server, bucket // 2, bucket) - sized >= OUTPUT_TOKENS // 4
        gemv_after, qmm_after = server.steps()
    assert gemv_after == gemv
    assert qmm_after - qmm >= OUTPUT_TOKENS
    assert_same_bits(answers, model.alone)


@pytest.mark.parametrize("size", CHUNKS)
def test_chunks(model, size):
    tokens = model.chunks[size]
    server = model.chunked[tokens]
    assert_same_bits(server.generate_together(model.requests), model.alone)
    bucket = 1 << tokens.bit_length()
    longest = max(len(fields["token_ids"]) for fields in model.requests)
    assert steps_of_size(server, bucket, "+Inf") == 0
    assert steps_of_size(server, 1, bucket) >= longest / tokens
    assert steps_of_size(model.server, bucket * 2, "+Inf") > 0


@pytest.mark.parametrize(("drafter", "drafts"), [("auto", 3), ("lookup", 7)])
def test_drafts(model, drafter, drafts):
    flags = ["--draft", drafter, "--draft-tokens", drafts, "--max-running", 6]
    with model.serve(*flags, "--kv-cache-tokens", 32768) as server:
        assert_same_bits(server.generate_together(model.requests), model.alone)
        assert_same_bits([server.generate(**model.requests[0])], model.alone[:1])
        assert server.metric("nibble_draft_tokens_total") > OUTPUT_TOKENS // 2


def test_prefix_hits(model):
    server = model.server
    before = server.metric("nibble_cached_tokens_total")
    requests = [fields | {"prompt_logprobs": False} for fields in model.requests]
    answers = [server.generate(**fields) for fields in requests]
    assert_same_bits(answers, model.alone, ["logprobs"])
    usages = (a.usage for a in answers if a.usage.prompt_tokens > model.uncached_tokens)
    assert all(usage.cached_tokens > 0 for usage in usages)

    # A conversation's next turn. Its prompt holds tokens that were generated before.
    turns = [
        fields | {"token_ids": [*fields["token_ids"], *answer.token_ids, 5]}
        for fields, answer in zip(requests, answers, strict=True)
    ]
    hits = [server.generate(**fields) for fields in turns]
    misses = [server.generate(**fields, cache_salt="other") for fields in turns]
    assert_same_bits(hits, misses)
    for hit, miss, first in zip(hits, misses, answers, strict=True):
        assert miss.usage.cached_tokens == 0
        assert first.usage.cached_tokens <= hit.usage.cached_tokens <= first.usage.prompt_tokens
    cached = sum(answer.usage.cached_tokens for answer in (*answers, *hits))
    assert server.metric("nibble_cached_tokens_total") - before == cached


def test_preemption(model):
    copies = 5
    alone = [model.server.generate(**fields) for fields in model.growing]
    assert_same_bits(model.small.generate_together(model.growing * copies), alone * copies)
    assert model.small.metric("nibble_preemptions_total") > 0
    # Some tokens were computed twice.
    needed = copies * sum(a.usage.prompt_tokens + a.usage.generated_tokens for a in alone)
    assert model.small.metric("nibble_step_tokens_sum") > needed
