"""A checkpoint's small files, as editors and scripts save them, give the answers of clean ones."""

import json
import shutil

import pytest

from recorded import MODELS

OPTIONAL_KEYS = {
    "config.json": ["hidden_act", "quantization_config", "mlp_bias", "text_config"],
    "generation_config.json": ["top_k", "top_p", "do_sample", "repetition_penalty"],
    "tokenizer_config.json": ["pad_token", "chat_template", "added_tokens_decoder"],
    "model.safetensors.index.json": ["metadata"],
}
TEMPLATE = "{% for m in messages %}\n{{ m.role }}:\n{{ m.content }}{{ eos_token }}\n{% endfor %}\n"


def respelled(value, spell):
    """JSON with its keys in reverse order, and each whole number as `spell` writes it."""
    if isinstance(value, dict):
        members = (
            f"{json.dumps(key)} :\t{respelled(value[key], spell)}" for key in reversed(value)
        )
        return "{\n" + ",\n".join(members) + "\n}\n"
    if isinstance(value, list):
        return "[" + ", ".join(respelled(item, spell) for item in value) + "]"
    if type(value) in (int, float) and value == int(value):
        return spell(int(value))
    return json.dumps(value, ensure_ascii=False)


def answers(server):
    settings = {"max_tokens": 8, "seed": 1, "logprobs": True}
    chat = {"messages": [{"role": "user", "content": "café"}]}
    both = server.generate(prompt="Hello", **settings), server.generate(chat=chat, **settings)
    return [(answer.text, list(answer.logprobs), answer.usage) for answer in both]


@pytest.mark.parametrize("spell", ["{}.0".format, "{:.15e}".format], ids=["point", "exponent"])
@pytest.mark.parametrize("model", ["llama-bf16", "gemma4-moe-nf4", "qwen3-moe-affine4"])
def test_resaved_files_change_no_answer(serve, tmp_path, model, spell):
    folder = shutil.copytree(MODELS / model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with serve(folder) as server:
        clean = answers(server)

    texts = {folder / "chat_template.jinja": TEMPLATE}
    for path in folder.glob("*.json"):
        nulls = dict.fromkeys(OPTIONAL_KEYS.get(path.name, []))
        texts[path] = respelled(nulls | json.loads(path.read_bytes()), spell)
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    with serve(folder) as server:
        assert answers(server) == clean
