import json
import re
import shutil
from contextlib import contextmanager

import pytest
from conversations import FOLDER
from scripted import ScriptedChat

from api import Server
from recorded import MODELS
from server_process import DEFAULT_BIN, ROOT

# Less the XML that Qwen3-Coder makes of a schema's keys, which is no token of its tokenizer.
TAG = re.compile(r"<(?!/?(?:description|type)>)[|｜/]?[\w▁\"]+[|｜]?>|\[/?[A-Z_]{4,}\]")


@pytest.fixture
def serve_template(tmp_path):
    """Serves a tiny model with a template, and a tokenizer that has the template's tags."""

    @contextmanager
    def start(template, *more_flags, kind="llama3", **keywords):
        for path in (MODELS / "llama-bf16").glob("*"):
            shutil.copy(path, tmp_path)
        tokenizer = json.loads((ROOT / f"tests/data/tokenizers/{kind}/tokenizer.json").read_bytes())
        added = tokenizer["added_tokens"]
        ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in added}
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        for tag in sorted({"<bos>", "<eos>", *TAG.findall(template)} - ids.keys()):
            ids[tag] = max(ids.values()) + 1
            # As Qwen's: <|im_end|> is special, and <think> is not.
            added.append({"id": ids[tag], "content": tag, "special": "|" in tag} | flags)
        (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
        config = {"bos_token": "<bos>", "eos_token": "<eos>"}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        (tmp_path / "chat_template.jinja").write_text(template)
        flags = ("--model", tmp_path, "--device", "cpu", "--threads", 1)
        with Server(DEFAULT_BIN, *flags, *more_flags, **keywords) as server:
            yield server, tmp_path

    return start


@pytest.fixture
def scripted_chat(serve_template, tmp_path):
    """Serves a model that says what it is told to, under the published template of this name."""

    @contextmanager
    def start(name, *flags):
        template = (FOLDER / f"{name}.jinja").read_text()
        script_file = tmp_path / "script"
        program = {"name": "scripted_server", "environment": {"SCRIPT_FILE": str(script_file)}}
        with serve_template(template, *flags, **program) as (server, folder):
            yield ScriptedChat(server, folder, script_file)

    return start


@pytest.fixture
def qwen(scripted_chat):
    """A scripted model called m, which reasons and calls tools as Qwen3 does."""
    with scripted_chat("qwen3", "--served-model-name=m", "--log-format=json") as chat:
        yield chat
