"""Adapters on the real server, against what PEFT computes."""

import json
import shutil
import subprocess
from collections import defaultdict

import grpc
import pytest

from api import eventually
from recorded import (
    ADAPTERS,
    MODELS,
    assert_answers_match,
    greedy_request,
    longest_case,
    read_expected,
)
from server_process import ROOT

EXPECTED = {
    p.parent.name: json.loads(p.read_bytes()) for p in sorted(ADAPTERS.glob("*/expected.json"))
}
BY_BASE = defaultdict(list)
for name, expected in EXPECTED.items():
    BY_BASE[expected["base"]].append(name)


def lora_flags(base):
    return [f"--lora={name}={ADAPTERS / name}" for name in BY_BASE[base]]


def test_there_are_adapters_over_16_bits_and_nf4():
    assert {"llama-bf16", "llama-nf4"} <= BY_BASE.keys()


@pytest.mark.parametrize("base", BY_BASE, scope="class")
class TestBase:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(serve, base):
        with serve(base, *lora_flags(base), "--max-running", 32) as server:
            yield server

    @pytest.fixture
    def models(self, base):
        return {base: read_expected(base)} | {name: EXPECTED[name] for name in BY_BASE[base]}

    def test_lists_them(self, server, models):
        assert server.call("GetModelInfo").models == list(models)
        assert [item["id"] for item in json.loads(server.get("/v1/models")[1])["data"]] == list(
            models
        )
        with pytest.raises(grpc.RpcError, match=list(models)[-1]):
            server.generate(prompt="a", model="another")

    def test_alone(self, server, models):
        for name, expected in models.items():
            cases = expected["cases"]
            answers = [
                server.generate(**greedy_request(c, model=name, prompt_logprobs=True))
                for c in cases
            ]
            assert_answers_match(answers, cases, expected, prompts_scored=True)

    def test_one_batch_mixes_them_and_the_base(self, server, models):
        names = list(models)
        cases = [(name, models[name]["cases"][index]) for index in range(4) for name in names]

        # On a busy host, a tiny model can finish one request before the server has read the next.
        def shared_their_steps():
            steps_before = sum(server.steps())
            answers = server.generate_together(
                greedy_request(case, model=name, prompt_logprobs=True) for name, case in cases
            )
            for index, expected in enumerate(models.values()):
                assert_answers_match(
                    answers[index :: len(names)], expected["cases"], expected, prompts_scored=True
                )
            # Fewer than if they had taken turns.
            return sum(server.steps()) - steps_before < 12 + 12 * len(names)

        eventually(shared_their_steps)

    def test_the_prefix_cache_keeps_them_apart(self, server, models, base):
        request = greedy_request(longest_case(models[base]), cache_salt="new", max_tokens=1)
        for cached in (False, True):
            for name in models:
                assert (server.generate(**request, model=name).usage.cached_tokens > 0) == cached


def test_the_log_warns_of_a_tower(serve):
    base = EXPECTED["gemma4-wrapped"]["base"]
    with serve(base, f"--lora=a={ADAPTERS / 'gemma4-wrapped'}") as server:
        assert server.log().count("that text does not pass through") == 1


@pytest.fixture
def tuned(tmp_path):
    """An adapter that names its base by an absolute path."""
    folder = shutil.copytree(ADAPTERS / "llama-nf4-all", tmp_path / "tuned")
    config = json.loads((folder / "adapter_config.json").read_bytes())
    config["base_model_name_or_path"] = str(MODELS / "llama-nf4")
    (folder / "adapter_config.json").write_text(
        json.dumps(config, indent=1), "utf-8-sig", newline="\r\n"
    )
    return folder


@pytest.mark.parametrize("as_model", [True, False])
def test_its_own_template_and_stop_tokens_apply(serve, tuned, as_model):
    case = EXPECTED["llama-nf4-all"]["cases"][1]
    stop = case["greedy_ids"][3]
    (tuned / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    (tuned / "generation_config.json").write_text(json.dumps({"eos_token_id": stop}))
    (tuned / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "<unk>"}')
    flags = [tuned] if as_model else ["llama-nf4", f"--lora=tuned={tuned}"]
    chat = {"messages": [{"role": "user", "content": case["text"]}]}
    with serve(*flags) as server:
        answer = server.generate(**greedy_request(case, model="" if as_model else "tuned"))
        assert answer.token_ids == case["greedy_ids"][: case["greedy_ids"].index(stop) + 1]
        assert server.call("Tokenize", chat=chat, model="tuned").token_ids == [
            1,
            *case["prompt_ids"],
        ]
        for token, base_length in ((0, 3), (stop, 3), (2, 1)):
            forced = {"prompt": "a", "logit_bias": {token: 100}, "max_tokens": 3}
            assert len(server.generate(**forced, model="tuned").token_ids) == 1
            assert len(server.generate(**forced, model="llama-nf4").token_ids) == base_length
        formatted = {"prompt": "a", "output_format": {"choices": ["b"]}, "max_tokens": 9}
        assert server.generate(**formatted, model="tuned").text == "b"
        with pytest.raises(grpc.RpcError, match="no chat template"):
            server.generate(chat=chat, model="llama-nf4")
        status, body = server.post({"model": "tuned", "prompt": case["text"], "temperature": 0})
        assert (status, body["model"], body["choices"][0]["text"]) == (200, "tuned", answer.text)


def test_its_own_tokenizer_applies_if_it_frames_prompts_otherwise(serve, tuned):
    tokenizer = json.loads((MODELS / "llama-nf4/tokenizer.json").read_bytes())
    start = {"SpecialToken": {"id": "</s>", "type_id": 0}}
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [start, {"Sequence": {"id": "A", "type_id": 0}}],
        "special_tokens": {"</s>": {"id": "</s>", "ids": [2], "tokens": ["</s>"]}},
    }
    (tuned / "tokenizer.json").write_text(json.dumps(tokenizer))
    with serve(tuned) as server:
        counts = [
            server.generate(prompt="a", max_tokens=1, model=name).usage.prompt_tokens
            for name in ("llama-nf4", "tuned")
        ]
    assert counts[1] == counts[0] + 1


def test_its_added_tokens_are_not_sampled_for_the_base(serve, tuned):
    base = shutil.copytree(MODELS / "llama-nf4", tuned.parent / "base")
    tokenizer = json.loads((base / "tokenizer.json").read_bytes())
    shutil.copy(base / "tokenizer.json", tuned)
    vocabulary = tokenizer["model"]["vocab"]
    piece = max(vocabulary, key=vocabulary.get)
    added = vocabulary.pop(piece)
    tokenizer["model"]["merges"] = [m for m in tokenizer["model"]["merges"] if "".join(m) != piece]
    (base / "tokenizer.json").write_text(json.dumps(tokenizer))
    forced = {"prompt": "a", "logit_bias": {added: 100}, "max_tokens": 3, "ignore_eos": True}
    with serve(base, f"--lora=tuned={tuned}") as server:
        assert server.generate(**forced, model="tuned").token_ids == [added] * 3
        assert added not in server.generate(**forced).token_ids


def check(bin_folder, *flags):
    command = [bin_folder / "nibble-server", "--check", *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    return done.returncode, done.stdout + done.stderr


def test_check_exits_0_only_if_all_is_supported(bin_folder, tuned):
    status, report = check(bin_folder, "--model", tuned, "--max-context", 1024)
    lines = dict(line.split(maxsplit=1) for line in report.splitlines())
    assert (status, lines["supported"], lines["weight_formats"]) == (0, "yes", "bf16, nf4")
    # Two layers of two heads of 64, for keys and for values.
    assert lines["kv_cache"].startswith("1.00 MiB for one request of 1024")
    textless = shutil.copytree(MODELS / "llama-nf4", tuned.parent / "textless")
    (textless / "tokenizer.json").unlink()
    for flags, cause in [
        (["--model", textless], "tokenizer.json"),
        (["--model", MODELS / "llama-bf16", f"--lora=a={tuned}"], "another base"),
        (
            ["--model", MODELS / "llama-nf4", f"--lora=llama-nf4={tuned}"],
            "two models have the name",
        ),
        (["--model", tuned, "--max-context", 9999], "--max-context"),
    ]:
        status, report = check(bin_folder, *flags)
        assert status == 1
        assert cause in report
