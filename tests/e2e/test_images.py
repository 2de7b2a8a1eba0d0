"""Images, against transformers with its own processors in fp32."""

import json
import re
import shutil
import struct

import grpc
import pytest

from recorded import MODELS, VISION, assert_answers_match, values
from vision import FAMILIES, as_chat, assert_cases_match, image, read_expected, request

ENCODED = "nibble_images_encoded_total"
for_each_family = pytest.mark.parametrize("name", FAMILIES)
QWEN = read_expected("qwen3.5")


@pytest.fixture(scope="module")
def serve_vision(serve):
    return lambda model, *flags: serve(VISION / model, "--threads=2", *flags)


def small_steps(name):
    """Steps that are shorter than an image, where the model allows that."""
    return ["--max-running", 8, "--max-batch-tokens", 78 if "two-way" in name else 19]


def assert_refuses_images(server, cause):
    assert not server.call("GetModelInfo").takes_images
    with pytest.raises(grpc.RpcError) as refusal:
        server.generate(**request(QWEN["cases"]["one"]))
    assert refusal.value.code() == grpc.StatusCode.UNIMPLEMENTED
    assert "chat.messages[0].parts[0] is an image" in refusal.value.details()
    assert cause in refusal.value.details()
    assert not re.search(r"[ \"]/\w", refusal.value.details())  # It has no absolute path.
    assert server.generate(prompt="Hi", max_tokens=2, ignore_eos=True).usage.generated_tokens == 2


@for_each_family
def test_alone_and_together(serve_vision, name):
    expected = read_expected(name)
    with serve_vision(name, "--no-prefix-cache") as server:
        assert server.call("GetModelInfo").takes_images
        for case in expected["cases"].values():
            assert server.call("Tokenize", chat=as_chat(case)).token_ids == case["prompt_ids"]
        assert server.metric(ENCODED) == 0
        assert_cases_match(server, expected)
        assert_cases_match(server, expected, list(expected["cases"].values()) * 3, together=True)


@for_each_family
def test_in_chunks(serve_vision, name):
    with serve_vision(name, *small_steps(name)) as server:
        assert_cases_match(server, read_expected(name), together=True)


@for_each_family
def test_prefix_hits_and_one_encoding_of_each_image(serve_vision, device, name):
    expected = read_expected(name)
    cases = [expected["cases"][key] for key in ("one", "next_turn", "other", "next_turn", "one")]
    with serve_vision(name) as server:
        answers, encoded = [], []
        for case in cases:
            answers.append(server.generate(**request(case)))
            encoded.append(server.metric(ENCODED))
        assert_answers_match(answers, cases, expected, prompts_scored=False)
        assert encoded == [1, 2, 3, 3, 3]
        # The third prompt begins with the same ids as the first, but they stand for another image.
        assert cases[2]["prompt_ids"][:64] == cases[0]["prompt_ids"][:64]
        hits = [answer.usage.cached_tokens >= 64 for answer in answers]
        # On a GPU these Gemmas resume at multiples of 128 tokens, and the first case has fewer.
        first_is_kept = device == "cpu" or "gemma" not in name
        assert hits == [False, first_is_kept, False, True, first_is_kept]
        assert answers[2].usage.cached_tokens == 0

        assert server.generate(**request(cases[0], cache_salt="a")).usage.cached_tokens == 0
        assert server.metric(ENCODED) == 4


@for_each_family
def test_deterministic_through_chunks_and_preemptions(serve_vision, name):
    expected = read_expected(name)
    cases = list(expected["cases"].values()) * 2
    requests = [
        request(case, ignore_eos=True, cache_salt=str(index))
        | {"max_tokens": 400 - len(case["prompt_ids"])}
        for index, case in enumerate(cases)
    ]
    with serve_vision(name, "--deterministic") as server:
        assert_cases_match(server, expected)
        alone = [server.generate(**fields) for fields in requests[: len(cases) // 2]] * 2
    limits = ["--kv-cache-tokens", 768, "--max-running", 8, "--max-batch-tokens", 78]
    with serve_vision(name, "--deterministic", *limits) as server:
        for answer, wanted in zip(server.generate_together(requests), alone, strict=True):
            assert answer.logprobs == wanted.logprobs
        assert server.metric("nibble_preemptions_total") > 0


@for_each_family
def test_drafts(serve_vision, name):
    expected = read_expected(name)
    cases = list(expected["cases"].values())
    requests = [request(case, max_tokens=60, ignore_eos=True) for case in cases]
    with serve_vision(name, "--deterministic", "--draft=none") as server:
        plain = server.generate_together(requests)
    with serve_vision(name, "--deterministic", "--draft=lookup", "--draft-tokens=3") as server:
        for answer, wanted in zip(server.generate_together(requests), plain, strict=True):
            assert answer.logprobs == wanted.logprobs
        assert server.metric("nibble_draft_accepted_tokens_total") > 0


def test_an_mtp_layer(serve_vision, tmp_path):
    folder = shutil.copytree(VISION / "qwen3.5", tmp_path / "model")
    shutil.copy(VISION.parent / "drafters/mtp/model_mtp.safetensors", folder)
    with serve_vision(folder, "--draft=mtp", "--draft-tokens=2") as server:
        assert_cases_match(server, QWEN, together=True)
        assert server.metric("nibble_drafts_total") > 0


# A GGUF file lacks the processor's limits, so only images that are scaled down get the same size.
@for_each_family
def test_gguf(serve_vision, name):
    expected = read_expected(name)
    with serve_vision(f"{name}/model.gguf", "--max-image-tokens=70") as server:
        cases = [case for key, case in expected["cases"].items() if key != "several"]
        assert_cases_match(server, expected, cases)


def test_the_choice_of_an_mmproj_file(serve_vision, tmp_path):
    model = shutil.copy(VISION / "qwen3.5/model.gguf", tmp_path / "a-BF16.gguf")
    with serve_vision(model) as server:
        assert_refuses_images(server, "no mmproj file beside the model; give")
    tower = shutil.copy(VISION / "qwen3.5/mmproj.gguf", tmp_path / "mmproj-F16.gguf")
    (tmp_path / "b-BF16.gguf").touch()
    with serve_vision(model) as server:
        assert_refuses_images(server, "not clear whether")
    with serve_vision(model, "--mmproj", VISION / "gemma4/mmproj.gguf") as server:
        assert_refuses_images(server, "needs one of type qwen3vl_merger")
    with serve_vision(model, "--mmproj", tower) as server:
        assert server.call("GetModelInfo").takes_images
    with serve_vision(MODELS / "llama-gguf", "--mmproj", tower) as server:
        assert "Images will be refused: --mmproj needs a model of" in server.log()
    tower.rename(tmp_path / "a.mmproj-f16.gguf")
    with serve_vision(model) as server:
        assert server.call("GetModelInfo").takes_images


def test_the_processors_older_file_and_none(serve_vision, tmp_path):
    folder = shutil.copytree(VISION / "qwen3.5", tmp_path / "model")
    settings = json.loads((folder / "processor_config.json").read_text())["image_processor"]
    (folder / "processor_config.json").unlink()
    with serve_vision(folder) as server:
        assert_refuses_images(server, "has neither preprocessor_config.json")
        assert server.log().count("Images will be refused") == 1
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    with serve_vision(folder) as server:
        assert_cases_match(server, QWEN)


@pytest.mark.parametrize(("key", "value"), [("do_resize", False), ("resample", 2)])
def test_a_processor_that_resizes_otherwise(serve_vision, tmp_path, key, value):
    folder = shutil.copytree(VISION / "qwen3.5", tmp_path / "model")
    path = folder / "processor_config.json"
    config = json.loads(path.read_text())
    config["image_processor"][key] = value
    path.write_text(json.dumps(config))
    with serve_vision(folder) as server:
        assert_refuses_images(server, key)
    path.write_text("{")
    with serve_vision(folder) as server:
        assert_refuses_images(server, ": processor_config.json is not valid JSON")


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("qwen3.5", ["--no-images"], "--no-images"),
        (
            "gemma4-two-way",
            ["--max-batch-tokens=64", "--max-running=4"],
            "--max-batch-tokens is 64",
        ),
    ],
)
def test_without_the_tower(serve_vision, name, flags, cause):
    with serve_vision(name, *flags) as server:
        assert_refuses_images(server, cause)


def test_a_tower_that_bitsandbytes_quantized(serve_vision, tmp_path):
    folder = shutil.copytree(MODELS / "gemma4-nf4", tmp_path / "model")
    (folder / "preprocessor_config.json").write_text('{"patch_size": 4, "max_soft_tokens": 2}')
    (folder / "chat_template.jinja").write_text("{{ '<unk>' if messages[0].content[0].type }}")
    ids = json.dumps({"image_token_id": 0, "boi_token_id": 1, "eoi_token_id": 1})
    with serve_vision(folder, "--config-overrides", ids) as server:
        answers = [server.generate(**request(QWEN["cases"][key])) for key in ("one", "other")]
    assert values(answers[0].logprobs) != values(answers[1].logprobs)


def write_adapter(folder, modules):
    """Rank 1, all ones, over modules that are given with their numbers of rows and columns."""
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": list(modules)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    header, end = {}, 0
    for module, (rows, columns) in modules.items():
        for part, shape in (("A", [1, columns]), ("B", [rows, 1])):
            start, end = end, end + 4 * max(shape)
            entry = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
            header[f"base_model.model.{module}.lora_{part}.weight"] = entry
    text = json.dumps(header).encode()
    data = struct.pack("<Q", len(text)) + text + struct.pack("<f", 1) * (end // 4)
    (folder / "adapter_model.safetensors").write_bytes(data)


def test_an_adapter_of_the_tower_refuses_images(serve_vision, tmp_path):
    decoder = {"model.language_model.layers.0.mlp.up_proj": (64, 64)}
    write_adapter(tmp_path / "text", decoder)
    write_adapter(tmp_path / "both", decoder | {"model.visual.blocks.0.attn.proj": (32, 32)})
    case = QWEN["cases"]["one"]
    with serve_vision("qwen3.5", "--lora-dir", tmp_path, f"--lora=fixed={tmp_path}/both") as server:
        adapted = server.generate(**request(case, model="text"))
        assert values(adapted.logprobs) != values(server.generate(**request(case)).logprobs)
        for model in ("both", "fixed"):
            with pytest.raises(grpc.RpcError, match="trained on the vision tower"):
                server.generate(**request(case, model=model))


@for_each_family
def test_text_cannot_spell_a_placeholder(serve_vision, name):
    config = json.loads((VISION / name / "config.json").read_text())
    spelling = "<|image_pad|>" if name == "qwen3.5" else "<|image|>"

    def placeholders(*parts):
        chat = {"messages": [{"role": "user", "parts": parts}]}
        return list(server.call("Tokenize", chat=chat).token_ids).count(config["image_token_id"])

    with serve_vision(name) as server:
        count = placeholders(image("wide.png"))
        assert count > 50
        halves = [{"text": spelling[:4]}, {"text": spelling[4:]}]
        assert placeholders({"text": spelling}, image("wide.png"), *halves) == count
        assert placeholders({"text": spelling}) == 0

        # As ids they are ordinary tokens, which find neither the image nor its pages.
        case = read_expected(name)["cases"]["one"]
        server.generate(**request(case))
        assert server.generate(token_ids=case["prompt_ids"], max_tokens=1).usage.cached_tokens == 0
