"""With any drafter, an answer has the bits that it has with --draft none.

A tiny checkpoint writes noise, so logit_bias narrows its answers to a few letters. Drafts are then
right about as often as wrong.
"""

import json
import random
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace

import pytest

from api import eventually
from random_adapter import write_adapter
from recorded import ADAPTERS, MODELS, read_config

DRAFTERS = MODELS.parent / "drafters"
# Dense, a mixture, sliding windows, and recurrent states.
LOOKUP_MODELS = ["llama-nf4", "qwen3-moe-affine4", "gemma4-moe-nf4", "qwen3.5-affine4"]
LOOKUP_MODELS += ["gpt-oss-mxfp4"]  # Its attention has sinks.
# These drafters score every token, so logit_bias narrows their drafts as it does the answers.
STEERED = ["mtp", "mtp-moe", "eagle3-speculators", "dflash", "assistant"]
OTHERS = sorted({path.parent.name for path in DRAFTERS.glob("*/expected.json")} - set(STEERED))
# These have the sizes of llama-bf16, and so take its drafters.
OTHER_TARGETS = ["gpt-oss-mxfp4", "ministral3-fp8", "qwen3-next-affine4"]
SCORES = {"logprobs": True, "top_logprobs": 3}
SETTINGS = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.01, "frequency_penalty": 0.3},
    {"temperature": 0, "presence_penalty": 0.5, "frequency_penalty": 0.1},
]
SCHEMA = json.dumps(
    {
        "type": "object",
        "properties": {key: {"type": "string", "maxLength": 30} for key in "st"},
        "required": ["s", "t"],
        "additionalProperties": False,
    }
)
ACCEPTED = "nibble_draft_accepted_tokens_total"


def device_flags(device):
    return ["--max-running", 8, *(["--threads", 1] if device == "cpu" else ["--deterministic"])]


def find_pair(name, scratch, target=None):
    """Returns the model's name, its folder and the value of --draft."""
    if name in LOOKUP_MODELS:
        return name, MODELS / name, "lookup"
    target = target or json.loads((DRAFTERS / name / "expected.json").read_bytes())["target"]
    layer = DRAFTERS / name / "model_mtp.safetensors"
    if not layer.exists():
        return target, MODELS / target, DRAFTERS / name
    for file in (*(MODELS / target).iterdir(), layer):
        (scratch / file.name).symlink_to(file)
    return target, scratch, "mtp"


def find_adapters(name, scratch):
    if name == "qwen3.5-bf16":
        return [write_adapter(read_config(name), 8, scratch / "random")]
    return [ADAPTERS / f"{name}-{kind}" for kind in ("all", "saved") if name == "llama-nf4"]


@pytest.fixture(scope="module", params=[*LOOKUP_MODELS, *STEERED])
def model(request, serve, device, tmp_path_factory):
    """Servers of one model: without drafts, with a fixed or a chosen number, and short of pages."""
    name, folder, drafter = find_pair(request.param, tmp_path_factory.mktemp("model"))
    template = tmp_path_factory.mktemp("chat") / "template.jinja"
    template.write_text("{{ messages[-1].content }}")
    adapters = find_adapters(name, tmp_path_factory.mktemp("adapters"))
    flags = ["--chat-template", template, "--chat-dialect", "hermes", *device_flags(device)]
    flags += [f"--lora={adapter.name}={adapter}" for adapter in adapters]
    drafts = [*flags, "--draft", drafter]
    with ExitStack() as stack:
        servers = {
            "plain": [*flags, "--draft", "none"],
            "fixed": [*drafts, "--draft-tokens", 3],
            "chosen": drafts,
            "small": [*drafts, "--draft-tokens", 2, "--kv-cache-tokens", 512],
        }
        servers = {kind: stack.push(serve(folder, *more)) for kind, more in servers.items()}
        for server in servers.values():
            server.wait_for("/health")
        vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
        yield SimpleNamespace(**servers, adapters=adapters, a=vocabulary["a"], b=vocabulary["b"])


def make_requests(model, prompt_lengths, max_tokens):
    generator = random.Random(max_tokens)
    return [
        {"token_ids": generator.choices(range(3, 300), k=length), "seed": index}
        | {"max_tokens": max_tokens, "logit_bias": {model.a: 40, model.b: 40}}
        | SCORES
        | SETTINGS[index % len(SETTINGS)]
        for index, length in enumerate(prompt_lengths)
    ]


def essence(answer):
    """All of an answer but its ids, its times and what the cache gave."""
    assert len(answer.logprobs) == len(answer.token_ids) == answer.usage.generated_tokens > 0
    return {
        "tokens": list(answer.token_ids),
        "scores": [
            [(each.token_id, each.logprob.hex()) for each in (score, *score.top)]
            for score in answer.logprobs
        ],
        "text": answer.text,
        "calls": [(call.name, call.arguments_json) for call in answer.tool_calls],
        "finish": answer.finish_reason,
    }


def assert_same(answers, expected):
    assert [essence(answer) for answer in answers] == [essence(answer) for answer in expected]


@contextmanager
def accepting(server):
    before = server.metric(ACCEPTED)
    yield
    assert server.metric(ACCEPTED) > before


def compare(model, requests):
    """Runs the requests alone and together on each server, and returns the plain answers."""
    expected = [model.plain.generate(**fields) for fields in requests]
    for server in (model.fixed, model.chosen):
        generated = server.metric("nibble_generated_tokens_total")
        with accepting(server) if server is model.fixed else nullcontext():
            assert_same([server.generate(**fields) for fields in requests], expected)
        assert_same(server.generate_together(requests), expected)
        generated = server.metric("nibble_generated_tokens_total") - generated
        assert generated == 2 * sum(len(answer.token_ids) for answer in expected)
    return expected


def test_seeds_and_penalties(model):
    # The answers pass the edge of a page, and every window.
    with accepting(model.chosen):
        compare(model, make_requests(model, [1, 64, 2, 129], max_tokens=100))
    assert model.plain.metric("nibble_draft_tokens_total") == 0
    assert model.fixed.metric(ACCEPTED) < model.fixed.metric("nibble_draft_tokens_total")


def test_a_verification_is_one_qmm_step(model):
    server = model.fixed
    before = *server.steps(), server.metric(ACCEPTED)
    server.generate(prompt="baaa", max_tokens=41, temperature=0, logit_bias={model.a: 100})
    after = *server.steps(), server.metric(ACCEPTED)
    assert [now - then for now, then in zip(after, before, strict=True)] == [0, 11, 30]


def test_ends_inside_a_run(model):
    """Every draft is right, and the ends fall on each position of a step in turn."""
    base = {"prompt": "baaa", "temperature": 0, "logit_bias": {model.a: 50}} | SCORES
    b_first = {"logit_bias": {model.a: 50, model.b: 100}, "stop_token_ids": [model.b]}
    lengths = range(6, 10)
    for ends in (
        [{"max_tokens": n} for n in lengths],
        [{"stop": ["a" * n], "max_tokens": 30} for n in lengths],
        [{"min_tokens": n - 1, "max_tokens": 30} | b_first for n in lengths],
    ):
        answers = compare(model, [base | end for end in ends])
        assert [len(answer.token_ids) for answer in answers] == list(lengths)


def test_adapters(model):
    if not model.adapters:
        pytest.skip("has no adapters")
    (fields,) = make_requests(model, [20], max_tokens=40)
    names = [*(adapter.name for adapter in model.adapters), ""]
    answers = compare(model, [fields | {"model": name} for name in names])
    assert len({answer.logprobs[0].logprob for answer in answers}) == len(answers)


def test_prefix_hits(model):
    requests = make_requests(model, [330, 400], max_tokens=70)
    turns = [
        fields | {"token_ids": [*fields["token_ids"], *answer.token_ids, 5], "max_tokens": 30}
        for fields, answer in zip(requests, compare(model, requests), strict=True)
    ]
    misses = [model.plain.generate(**fields, cache_salt="other") for fields in turns]
    with accepting(model.fixed):
        hits = [model.fixed.generate(**fields) for fields in turns]
    assert_same(hits, misses)
    assert all(hit.usage.cached_tokens >= 256 for hit in hits)


def test_preemption(model):
    requests = make_requests(model, [9, 30], max_tokens=280)
    expected = [model.plain.generate(**fields) for fields in requests]
    # Where a cache holds only one recurrent state, it takes a better priority to preempt.
    with accepting(model.small):
        streams = [model.small.call("GenerateStream", **fields, priority=1) for fields in requests]
        first = next(streams[0])
        assert_same(model.small.generate_together(requests * 3), expected * 3)
    for stream, start, answer in zip(streams, ([first], []), expected, strict=True):
        scores = [score for delta in (*start, *stream) for score in delta.logprobs]
        assert scores == list(answer.logprobs)
    assert model.small.metric("nibble_preemptions_total") > 0


def test_cancellation(model):
    requests = make_requests(model, [7, 70, 3], max_tokens=60)
    expected = [model.plain.generate(**fields) for fields in requests]
    server = model.fixed
    with accepting(server):
        for deltas, (fields, answer) in enumerate(zip(requests, expected, strict=True), start=1):
            doomed = server.call("GenerateStream", **fields | {"max_tokens": 1900})
            beside = server.call("GenerateStream", **fields)
            for _ in range(deltas):
                next(doomed, None)
            doomed.cancel()
            # This one may get the slot and the pages of drafts that are still in flight.
            assert_same([server.generate(**fields)], [answer])
            assert [score for delta in beside for score in delta.logprobs] == list(answer.logprobs)
    eventually(lambda: server.metric("nibble_kv_cache_usage_ratio") == 0)


def test_schemas(model):
    requests = make_requests(model, [5, 40, 9], max_tokens=400)
    formatted = [fields | {"output_format": {"json_schema": SCHEMA}} for fields in requests]
    for answer in compare(model, formatted):
        assert sorted(json.loads(answer.text)) == ["s", "t"]
    # A free request shares the steps of constrained ones.
    compare(model, [requests[1], formatted[0]])


def test_strict_tools(model):
    chat = {
        "messages": [{"role": "user", "content": "Call it."}],
        "tools": [{"name": "note", "parameters_json": SCHEMA, "strict": True}],
        "tool_choice": {"name": "note"},
    }
    requests = make_requests(model, [0, 0], max_tokens=400)
    for answer in compare(model, [fields | {"chat": chat} for fields in requests]):
        (call,) = answer.tool_calls
        assert sorted(json.loads(call.arguments_json)) == ["s", "t"]


@pytest.mark.parametrize(
    ("name", "target", "quantize"),
    [
        *((name, None, None) for name in OTHERS),
        ("mtp", "qwen3.5-nvfp4", None),  # It shares that model's FP8 head.
        *(
            (name, target, None)
            for name in ("eagle3-narrow", "dflash-speculators")
            for target in OTHER_TARGETS
        ),
        ("eagle3-narrow", None, "fp8"),
        ("dflash-speculators", None, "nvfp4"),
    ],
)
def test_the_other_drafters(serve, device, tmp_path, name, target, quantize):
    """Their drafts are seldom right."""
    _, folder, drafter = find_pair(name, tmp_path, target)
    requests = make_requests(SimpleNamespace(a=70, b=71), [1, 64, 2, 129], max_tokens=60)
    flags = device_flags(device) + (["--quantize", quantize] if quantize else [])
    with (
        serve(folder, *flags, "--draft", "none") as plain,
        serve(folder, *flags, "--draft", drafter, "--draft-tokens", 3) as server,
    ):
        assert_same(server.generate_together(requests), plain.generate_together(requests))
        assert server.metric("nibble_draft_tokens_total") > 0


@pytest.mark.parametrize(
    "name", ["gemma4-moe-nf4", "mtp", "eagle3-speculators", "dflash", "assistant"]
)
def test_drafts_over_an_fp8_cache(serve, device, tmp_path, name):
    _, folder, drafter = find_pair(name, tmp_path)
    requests = make_requests(SimpleNamespace(a=70, b=71), [1, 64, 2, 129], max_tokens=60)
    flags = [*device_flags(device), "--kv-cache-type", "fp8"]
    with (
        serve(folder, *flags, "--draft", "none") as plain,
        serve(folder, *flags, "--draft", drafter, "--draft-tokens", 3) as server,
        accepting(server),
    ):
        assert_same(server.generate_together(requests), plain.generate_together(requests))


def test_a_seed_repeats_its_answer_on_an_idle_server_without_deterministic_mode(serve, device):
    request = {"token_ids": [5, 6, 7], "max_tokens": 200, "temperature": 1, "seed": 3}
    request |= {"logit_bias": {20: 40, 21: 36}, **SCORES}
    with serve(MODELS / "llama-nf4") as server:
        first, *others = (server.generate(**request) for _ in range(3))
        assert_same(others, [first, first])
        # The CPU's bits are the same in any step, so it has no need to go without drafts.
        assert (server.metric("nibble_draft_tokens_total") > 0) == (device == "cpu")
