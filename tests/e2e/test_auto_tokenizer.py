"""Tokenizer files that AutoTokenizer repairs give the ids that it gives."""

import json
import shutil

import pytest

from recorded import MODELS

transformers = pytest.importorskip("transformers")

TOKENIZERS = MODELS.parent / "tokenizers"
WEIGHTS = {
    "llama": "llama-bf16",
    "mistral": "mistral-fp4",
    "qwen2": "qwen2-nf4",
    "qwen3": "qwen3-affine4",
    "qwen3_5": "qwen3.5-nf4",
    "qwen3_5_text": "qwen3.5-bf16",
    "qwen3_5_moe": "qwen3.5-moe-bf16",
}
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
# Qwen's classes would otherwise add <|endoftext|>, which these small vocabularies lack.
QWEN = {"tokenizer_class": "Qwen2Tokenizer", "unk_token": None, "pad_token": None}


def read(family):
    return json.loads((TOKENIZERS / family / "tokenizer.json").read_bytes())


def with_stages_of(family, other):
    """The vocabulary of one family, saved through the tokenizer class of another."""
    stages = {key: read(other)[key] for key in ("normalizer", "pre_tokenizer", "decoder")}
    return read(family) | stages


def without_think(family):
    """The file less its <think> and </think>, and the added_tokens_decoder that has them."""
    file = read(family)
    declared = {token.pop("id"): token for token in read(family)["added_tokens"]}
    file["added_tokens"] = [t for t in file["added_tokens"] if "think" not in t["content"]]
    return file, declared


def cases():
    """By name: the model_type, tokenizer.json, tokenizer_config.json and any other files."""
    base, declared = without_think("qwen")
    stripping = {id_: token | {"rstrip": True} for id_, token in declared.items()}
    old_list = {"added_tokens.json": {token["content"]: id_ for id_, token in declared.items()}}
    resaved = with_stages_of("qwen3_5", "qwen")
    return {
        "declared": ("qwen3", base, QWEN | {"added_tokens_decoder": declared}),
        "declared-generic": ("llama", base, GENERIC | {"added_tokens_decoder": declared}),
        "declared-flags": ("llama", read("qwen"), GENERIC | {"added_tokens_decoder": stripping}),
        "added_tokens.json": ("llama", base, GENERIC, old_list),
        "only-named": ("llama", read("llama3") | {"added_tokens": []}, GENERIC),
        "qwen3.5-resaved": ("qwen3_5", resaved, QWEN),
        "qwen3.5-resaved-generic": ("qwen3_5_moe", resaved, QWEN | GENERIC),
        "qwen3.5-class": ("qwen3_5_text", resaved, QWEN | {"tokenizer_class": "Qwen3_5Tokenizer"}),
        "qwen-under-metaspace": ("qwen2", with_stages_of("qwen", "mistral"), QWEN | LLAMA),
        "legacy-false": ("llama", read("llama2"), LLAMA | {"legacy": False}),
        "legacy-true": ("llama", read("llama2"), LLAMA | {"legacy": True}),
        "legacy-absent": ("llama", read("llama2"), {"tokenizer_class": "LlamaTokenizerFast"}),
        "no-prefix-space": ("llama", read("llama2"), LLAMA | {"add_prefix_space": False}),
        "split-special": ("llama", read("llama3"), GENERIC | {"split_special_tokens": True}),
        "split-special-spaces": ("llama", read("llama2"), GENERIC | {"split_special_tokens": True}),
        "kept-mistral": ("mistral", read("llama2"), LLAMA | {"legacy": False}),
        "kept-byte-level": ("llama", read("llama3"), LLAMA),
    }


def make_folder(tmp_path, model_type, tokenizer, config, others=None):
    folder = shutil.copytree(MODELS / WEIGHTS[model_type], tmp_path / "model")
    assert json.loads((folder / "config.json").read_bytes())["model_type"] == model_type
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    files = {"tokenizer.json": tokenizer, "tokenizer_config.json": named | config} | (others or {})
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def texts():
    return [text for text in json.loads((TOKENIZERS / "texts.json").read_bytes())["texts"] if text]


def ids_of(server):
    return [list(server.call("Tokenize", prompt=text).token_ids) for text in texts()]


@pytest.mark.parametrize("name", cases())
def test_the_ids_are_those_of_auto_tokenizer(serve, tmp_path, name):
    folder = make_folder(tmp_path, *cases()[name])
    expected = transformers.AutoTokenizer.from_pretrained(folder)(texts()).input_ids
    as_it_is = transformers.TokenizersBackend(tokenizer_file=str(folder / "tokenizer.json"))
    assert (as_it_is(texts()).input_ids == expected) == name.startswith("kept")
    with serve(folder) as server:
        assert ids_of(server) == expected


def test_a_tekken_vocabulary_gets_its_own_regex_back(serve, tmp_path):
    right = transformers.TokenizersBackend(tokenizer_file=str(TOKENIZERS / "nemo/tokenizer.json"))
    folder = make_folder(tmp_path, "mistral", with_stages_of("nemo", "llama3"), LLAMA)
    wrong = transformers.TokenizersBackend(tokenizer_file=str(folder / "tokenizer.json"))
    assert wrong(texts()).input_ids != right(texts()).input_ids
    with serve(folder) as server:
        assert ids_of(server) == right(texts()).input_ids
