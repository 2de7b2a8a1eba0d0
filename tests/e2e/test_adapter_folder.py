"""--lora-dir: adapters that come, go and change while the server runs."""

import json
import os
import random
import re
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from api import eventually
from recorded import ADAPTERS, assert_answers_match, greedy_request, longest_case, values
from test_adapters import BY_BASE, EXPECTED, check

BASE = "llama-nf4"
WEIGHTS = "adapter_model.safetensors"
CASE = longest_case(EXPECTED["llama-nf4-all"])
SAVES_A_MODULE = {"llama-bf16-embedding", "llama-bf16-tied", "llama-nf4-saved"}


def write_adapter(folder, seed, like="llama-nf4-all"):
    """A copy of a recorded adapter, in which the seed flips the sign of some values."""
    shutil.copytree(ADAPTERS / like, folder, dirs_exist_ok=True)
    data = bytearray((folder / WEIGHTS).read_bytes())
    start = 8 + struct.unpack_from("<Q", data)[0]
    # Every fourth byte has a sign bit, in 32-bit floats and in 16-bit ones.
    signs = range(start + 3, len(data), 4)
    for at in random.Random(seed).sample(signs, 2000):
        data[at] ^= 0x80
    (folder / WEIGHTS).write_bytes(data)
    return folder


def ask(server, name, **fields):
    return server.generate(**greedy_request(CASE, model=name) | fields)


def bits(answer):
    return list(answer.token_ids), values(answer.logprobs)


def refusal(server, name, **fields):
    with pytest.raises(grpc.RpcError) as raised:
        ask(server, name, **fields)
    return raised.value.code().name, raised.value.details()


def stream(server, name, **fields):
    """A request with more output than any buffer holds, so that it lasts until it is cancelled."""
    request = {"token_ids": [5], "max_tokens": 1500, "ignore_eos": True, "n": 128}
    scores = {"logprobs": True, "top_logprobs": 20}
    return server.call("GenerateStream", model=name, **request | scores | fields)


@pytest.fixture
def root(tmp_path):
    folder = tmp_path / "adapters"
    folder.mkdir()
    return folder


@pytest.fixture
def server(serve, root):
    flags = ["--lora-dir", root, "--max-loras", 2, "--deterministic", "--vllm-metrics"]
    with serve(BASE, *flags) as server:
        yield server


@pytest.mark.parametrize("base", BY_BASE)
def test_recorded_adapters_match_peft_through_one_place(serve, base):
    with serve(base, "--lora-dir", ADAPTERS, "--max-loras", 1, "--max-lora-rank", 128) as server:
        for name in BY_BASE[base]:
            if name in SAVES_A_MODULE:
                assert "start the server with this adapter in --lora" in refusal(server, name)[1]
                continue
            cases = EXPECTED[name]["cases"]
            answers = [
                server.generate(**greedy_request(case, model=name, prompt_logprobs=True))
                for case in cases
            ]
            assert_answers_match(answers, cases, EXPECTED[name], prompts_scored=True)


def test_100_adapters_through_8_places_answer_as_if_loaded_at_the_start(serve, root):
    names = [f"a{index}" for index in range(100)]
    for index, name in enumerate(names):
        # The second kind leaves matrices out and has other ranks, so a place's layout changes.
        write_adapter(root / name, index, ["llama-nf4-all", "llama-nf4-patterns"][index % 2])
    fixed = [f"--lora={name}={root / name}" for name in names]
    with serve(BASE, "--deterministic", *fixed) as server:
        expected = {name: bits(ask(server, name)) for name in [BASE, *names]}
    assert len({str(answer) for answer in expected.values()}) == 101
    for name in names[:2]:
        with serve(BASE, "--deterministic", f"--lora={name}={root / name}") as server:
            assert bits(ask(server, name)) == expected[name]

    order = names * 4 + [BASE] * 40 + names[:3] * 40
    random.Random(0).shuffle(order)
    flags = ["--lora-dir", root, "--max-loras", 8, "--max-lora-rank", 128, fixed[-1]]
    with serve(BASE, "--deterministic", *flags) as server, ThreadPoolExecutor(24) as callers:

        def answer(turn):
            # A request that leaves in mid-step must spoil neither its place nor the cache.
            if turn % 5 == 0:
                call = stream(server, order[-turn], token_ids=CASE["prompt_ids"], n=1)
                next(call)
                call.cancel()
            return bits(ask(server, order[turn]))

        assert list(callers.map(answer, range(len(order)))) == [expected[name] for name in order]
        loads = server.metric("nibble_adapter_loads_total")
        assert loads >= 99
        assert server.metric("nibble_adapter_evictions_total") == loads - 8


def test_an_adapter_comes_and_goes_with_its_folder(server, root):
    def listed():
        over_http = [model["id"] for model in json.loads(server.get("/v1/models")[1])["data"]]
        return server.call("GetModelInfo").models == over_http and over_http

    assert refusal(server, "new")[0] == "NOT_FOUND"
    for name in ("new", ".partial", BASE):
        write_adapter(root / name, 1)
    (root / "notes").mkdir()
    assert bits(ask(server, "new")) != bits(ask(server, BASE)) == bits(ask(server, ""))
    eventually(lambda: listed() == [BASE, "new"])
    assert server.get("/v1/models/new")[0] == 200
    shutil.rmtree(root / "new")
    assert refusal(server, "new")[0] == "NOT_FOUND"
    assert server.post({"model": "new", "prompt": "a"})[0] == 404
    eventually(lambda: listed() == [BASE])


def overwrite(folder, new):
    """Keeps the file's size and its time of modification, as `rsync --inplace --times` can."""
    before = (folder / WEIGHTS).stat()
    (folder / WEIGHTS).write_bytes((new / WEIGHTS).read_bytes())
    os.utime(folder / WEIGHTS, ns=(before.st_atime_ns, before.st_mtime_ns))


def swap_link(folder, new):
    (folder.parent / ".link").symlink_to(new.name)
    (folder.parent / ".link").replace(folder)


@pytest.mark.parametrize("replace", [overwrite, swap_link])
def test_a_replaced_adapter_misses_its_predecessors_cache(server, root, replace):
    (root / "tuned").symlink_to(write_adapter(root / "old", 1).name)
    new = write_adapter(root / "new", 2)
    old_bits, new_bits = bits(ask(server, "tuned")), bits(ask(server, "new"))
    assert old_bits != new_bits
    assert ask(server, "tuned").usage.cached_tokens > 0
    replace(root / "tuned", new)
    answer = ask(server, "tuned")
    assert (answer.usage.cached_tokens, bits(answer)) == (0, new_bits)


def test_requests_get_one_whole_version_while_versions_change(server, root):
    versions = [write_adapter(root / f"v{seed}", seed) for seed in range(3)]
    expected = [bits(ask(server, folder.name)) for folder in versions]
    (root / "tuned").symlink_to("v0")
    with ThreadPoolExecutor(4) as callers:
        for turn in range(30):
            answers = [callers.submit(ask, server, "tuned") for _ in range(4)]
            swap_link(root / "tuned", versions[turn % 3])
            assert bits(ask(server, "tuned")) == expected[turn % 3]
            assert all(bits(answer.result()) in expected for answer in answers)


def test_the_cache_belongs_to_the_adapter_and_not_to_its_place(server, root):
    for seed, name in enumerate("abc"):
        write_adapter(root / name, seed)
        assert ask(server, name).usage.cached_tokens == 0
    # A trainer's own files are no part of the adapter.
    (root / "a/trainer_state.json").write_text("{}")
    (root / "a/wandb-summary.json").symlink_to("/absent")
    assert ask(server, "a").usage.cached_tokens > 0
    assert server.metric("nibble_adapter_evictions_total") == 2


def test_no_name_reaches_outside_the_folder(server, root):
    outside = write_adapter(root.parent / "outside", 1)
    write_adapter(root.parent / "adapters-too", 1)
    write_adapter(write_adapter(root / "inside", 1) / "nested", 1)
    write_adapter(root, 1)
    write_adapter(root.parent, 1)
    (root / "link").symlink_to(outside)
    (root / "sibling").symlink_to("../adapters-too")
    (root / "self").symlink_to(".")
    names = ["..", ".", "../outside", str(outside), "inside/../../outside", "inside/nested"]
    for name in [*names, "inside/", "inside\0", "link", "sibling", "self", "a" * 5000]:
        assert refusal(server, name)[0] == "NOT_FOUND", name
        assert server.post({"model": name, "prompt": "a"})[0] == 404
        with pytest.raises(grpc.RpcError, match="is not served here"):
            server.call("Tokenize", prompt="a", model=name)
    assert server.get("/v1/models/..%2Foutside")[0] == 404
    write_adapter(root / "last", 1)
    eventually(lambda: server.call("GetModelInfo").models == [BASE, "inside", "last"])
    assert "adapter=" not in server.get("/metrics")[1]


def edit_config(folder, **changes):
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


def link_outside(folder):
    secret = folder.parent.parent / "secret"
    secret.write_text("{{ messages }}")
    (folder / "chat_template.jinja").symlink_to(secret)


def spoil_values(folder):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-4] + b"\xff" * 4)


def test_a_broken_adapter_fails_only_its_own_requests(server, root):
    faults = {
        "has no place|another base": lambda folder: write_adapter(folder, 0, "qwen3.5-all"),
        "--max-lora-rank is 64": lambda folder: write_adapter(folder, 0, "llama-nf4-patterns"),
        "there is no adapter_model": lambda folder: (folder / WEIGHTS).unlink(),
        WEIGHTS: lambda folder: os.truncate(folder / WEIGHTS, 9000),
        "DoRA": lambda folder: edit_config(folder, use_dora=True),
        "adapter_config.json": lambda folder: (folder / "adapter_config.json").write_text("{"),
        "tokenizer.json": lambda folder: (folder / "tokenizer.json").write_text("[]"),
        "not a regular file": lambda folder: os.mkfifo(folder / "generation_config.json"),
        "no file within --lora-dir": link_outside,
        "larger than 128 MiB": lambda folder: os.truncate(folder / "adapter_config.json", 1 << 28),
        "not finite": spoil_values,
    }
    good = {name: bits(ask(server, write_adapter(root / name, name).name)) for name in "ab"}
    for cause, spoil in faults.items():
        spoil(write_adapter(root / "broken", 0))
        code, message = refusal(server, "broken")
        assert code == "FAILED_PRECONDITION"
        assert re.search(cause, message), message
        assert str(root) not in message
        assert server.post({"model": "broken", "prompt": "a"})[0] == 500
        assert {name: bits(ask(server, name)) for name in good} == good
        shutil.rmtree(root / "broken")
    assert server.metric("nibble_adapter_evictions_total") == 0
    for name, label in [
        ("nibble_refusals_total", 'reason="broken_adapter"'),
        ("nibble_adapter_requests_total", 'adapter="broken",outcome="refused"'),
    ]:
        assert server.metric(name, label) == 2 * len(faults)
    assert server.metric("nibble_requests_total", 'outcome="error"') == 0
    assert ask(server, write_adapter(root / "broken", 0).name).token_ids


def test_its_own_small_files_apply(server, root):
    folder = write_adapter(root / "tuned", 1)
    chat = {"messages": [{"role": "user", "content": "Hello"}]}
    with pytest.raises(grpc.RpcError, match="no chat template"):
        server.generate(chat=chat, model="tuned")
    (folder / "chat_template.json").write_text("{")
    with pytest.raises(grpc.RpcError, match="conversations: chat_template.json"):
        server.generate(chat=chat, model="tuned")
    (folder / "chat_template.json").unlink()
    assert server.metric("nibble_adapter_loads_total") == 0
    (folder / "chat_template.jinja").write_text("{{ messages[0].content * 2 }}")
    (folder / "generation_config.json").write_text('{"eos_token_id": 77}')
    twice = server.call("Tokenize", prompt="HelloHello").token_ids
    assert server.call("Tokenize", chat=chat, model="tuned").token_ids == twice
    answer = server.generate(chat=chat, model="tuned", logit_bias={77: 100}, max_tokens=3)
    assert (answer.usage.prompt_tokens, list(answer.token_ids)) == (len(twice), [77])
    formatted = {"prompt": "a", "output_format": {"choices": ["b"]}, "max_tokens": 9}
    assert server.generate(**formatted, model="tuned").text == "b"
    status, body = server.post({"model": "tuned", "prompt": ["a", "b"], "n": 2, "logprobs": 1})
    assert (status, body["model"], len(body["choices"])) == (200, "tuned", 4)


def test_metrics_count_each_adapter(server, root):
    name = 'say "hi"\\\n'
    label = r'adapter="say \"hi\"\\\n"'
    write_adapter(root / name, 1)
    usage = ask(server, name).usage
    assert refusal(server, name, top_logprobs=999)[0] == "INVALID_ARGUMENT"
    ask(server, BASE)
    for outcome in ("ok", "refused"):
        assert server.metric("nibble_adapter_requests_total", f'{label},outcome="{outcome}"') == 1
    assert server.metric("nibble_adapter_prompt_tokens_total") == usage.prompt_tokens
    assert server.metric("nibble_adapter_generated_tokens_total", label) == usage.generated_tokens


def test_a_request_waits_for_a_place_and_gateways_see_it(serve, root):
    def in_use():
        line = re.search(r"^vllm:lora_requests_info.*", server.get("/metrics")[1], re.MULTILINE)
        labels = dict(re.findall(r'(\w+)="(.*?)"', line[0]))
        return labels["max_lora"], labels["running_lora_adapters"], labels["waiting_lora_adapters"]

    for name in "abc":
        write_adapter(root / name, name)
    flags = ["--lora-dir", root, "--max-loras", 1, f"--lora=fixed={root / 'c'}", "--vllm-metrics"]
    with serve(BASE, *flags) as server, ThreadPoolExecutor(1) as caller:
        assert in_use() == ("2", "", "")
        assert server.metric("nibble_adapter_requests_total", 'adapter="fixed"') == 0
        holder = stream(server, "a")
        next(holder)
        waiter = caller.submit(ask, server, "b")
        eventually(lambda: in_use() == ("2", "a", "b"))
        holder.cancel()
        assert waiter.result().token_ids
        assert in_use() == ("2", "", "")


def test_check_counts_the_reserved_memory(bin_folder, root):
    def weights_kib(*flags):
        model = ADAPTERS.parent / "models" / BASE
        status, report = check(bin_folder, "--model", model, *flags)
        assert status == 0
        size, unit = re.search(r"^weights +(\S+) (\w+)", report, re.MULTILINE).groups()
        return float(size) * {"KiB": 1, "MiB": 1024}[unit]

    # The recorded adapter has rank 16 in every projection, and so fills a place of that rank.
    fixed = [f"--lora={name}={ADAPTERS / 'llama-nf4-all'}" for name in "abc"]
    reserved = weights_kib("--lora-dir", root, "--max-loras", 3, "--max-lora-rank", 16)
    assert reserved == weights_kib(*fixed) > weights_kib()
