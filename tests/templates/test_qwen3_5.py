"""Qwen3.5's tokenizer as transformers saves it, and the published templates, on a tiny model."""

import json
import random
import shutil

import pytest
from conversations import FOLDER
from transformers import Qwen3_5Tokenizer

from api import Server
from recorded import MODELS
from server_process import DEFAULT_BIN, ROOT

VOCABULARY_SIZE = 384  # The model's.
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# Letters, combining marks of each category, and what the regex treats apart from both.
CHARACTERS = "aq é\u0301\u0323\u0307\u20dd\ufe0fनावि्สวัสดี1٣'s.-\n\r🙂"
QUESTION = {"messages": [{"role": "user", "content": "Hi"}]}


def make_tokenizer(size=None):
    """With the first `size` tokens of the fixture, and then Qwen's added ones."""
    path = ROOT / "tests/data/tokenizers/qwen3_5/tokenizer.json"
    model = json.loads(path.read_bytes())["model"]
    vocabulary = dict(list(model["vocab"].items())[:size])
    merges = [tuple(pair) for pair in model["merges"] if "".join(pair) in vocabulary]
    tokenizer = Qwen3_5Tokenizer(
        vocabulary, merges, eos_token="<|im_end|>", extra_special_tokens=["<|im_start|>"]
    )
    tokenizer.add_tokens(TAGS)
    return tokenizer


def serve(folder, tokenizer, template="qwen3_6"):
    """As in Qwen's repositories, config.json has <|endoftext|> alone as the end."""
    for path in (MODELS / "llama-bf16").glob("model*"):
        shutil.copy(path, folder)
    config = json.loads((MODELS / "llama-bf16/config.json").read_bytes())
    config["eos_token_id"] = tokenizer.convert_tokens_to_ids("<|endoftext|>")
    (folder / "config.json").write_text(json.dumps(config))
    if template:
        tokenizer.chat_template = (FOLDER / f"{template}.jinja").read_text()
    tokenizer.save_pretrained(folder)
    return Server(DEFAULT_BIN, "--model", folder, "--device", "cpu", "--threads", 1)


@pytest.fixture
def small_tokenizer():
    return make_tokenizer(VOCABULARY_SIZE - 16)


def test_combining_marks_count_as_letters(tmp_path):
    tokenizer = make_tokenizer()
    assert len(tokenizer.encode(" नाव")) == 1
    words = [*CHARACTERS, " नाव", " สวัสดี"]
    # The model cannot reach this tokenizer's end-of-text id, so it may not be a chat model.
    with serve(tmp_path, tokenizer, template=None) as server:
        for seed in range(300):
            text = "".join(random.Random(seed).choices(words, k=12))
            assert server.call("Tokenize", prompt=text).token_ids == tokenizer.encode(text), text


def test_the_ends_of_the_config_and_of_the_tokenizer_both_stop(tmp_path, small_tokenizer):
    ends = small_tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"])
    with serve(tmp_path, small_tokenizer) as server:
        assert server.call("GetModelInfo").eos_token_ids == sorted(ends)
        for end in ends:
            answer = server.generate(chat=QUESTION, logit_bias={end: 100}, max_tokens=4)
            assert answer.token_ids == [end]


@pytest.mark.parametrize("template", ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8"])
def test_an_answer_starts_where_the_prompt_leaves_off(tmp_path, small_tokenizer, template):
    letter, close = small_tokenizer.convert_tokens_to_ids(["a", "</think>"])
    schema = {"properties": {"on": {"const": True}}, "required": ["on"]}
    tools = [{"name": "light", "parameters_json": json.dumps(schema)}]
    with serve(tmp_path, small_tokenizer, template) as server:
        for arguments in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
            thinks = arguments.get("enable_thinking", template != "qwen3_5_nothink")
            chat = QUESTION | {"template_arguments_json": json.dumps(arguments)}
            answer = server.generate(chat=chat, logit_bias={letter: 100}, max_tokens=3)
            assert (answer.reasoning, answer.text) == (("aaa", "") if thinks else ("", "aaa"))

            chat |= {"tools": tools, "tool_choice": {"name": "light"}}
            answer = server.generate(chat=chat, logit_bias={close: 100}, max_tokens=99, seed=1)
            assert (answer.token_ids[0] == close) == thinks
            [call] = answer.tool_calls
            assert (call.name, json.loads(call.arguments_json)) == ("light", {"on": True})
