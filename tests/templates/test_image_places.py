"""The published templates of Qwen3.5 and Gemma 4 give every image its place."""

import base64
import json

import pytest
from conversations import FOLDER

from api import Server
from recorded import IMAGES, VISION
from server_process import DEFAULT_BIN

TEMPLATES = [
    path
    for pattern in ("gemma4*", "qwen3_[5-9]*")
    for path in sorted(FOLDER.glob(pattern))
    if "training" not in path.name
]


def image(name):
    data = base64.b64encode((IMAGES / name).read_bytes()).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def text(words):
    return {"type": "text", "text": words}


def image_lengths(server, placeholder, messages):
    """The numbers of tokens of the prompt's images, in order."""
    status, answer = server.post({"messages": messages}, path="/tokenize")
    assert status == 200, answer
    marks = "".join("x" if token == placeholder else " " for token in answer["tokens"])
    _, prompt = server.post({"tokens": answer["tokens"]}, path="/detokenize")
    return [len(run) for run in marks.split()], prompt["prompt"]


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda path: path.stem)
def test_images_of_users_and_of_tools(template):
    folder = VISION / ("gemma4" if "gemma" in template.name else "qwen3.5")
    placeholder = json.loads((folder / "config.json").read_text())["image_token_id"]
    images = [image(name) for name in ("wide.png", "rgb.png", "tall.jpg")]
    calls = [{"id": key, "function": {"name": "look", "arguments": "{}"}} for key in "ab"]
    messages = [
        {"role": "system", "content": "First"},
        {"role": "system", "content": "Second"},
        {"role": "user", "content": [text("Before"), images[0], text("After")]},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": [text("Shot"), images[1]]},
        {"role": "tool", "tool_call_id": "b", "content": [images[2]]},
    ]
    with Server(
        DEFAULT_BIN, "--model", folder, "--device=cpu", "--chat-template", template
    ) as server:
        alone = [
            image_lengths(server, placeholder, [{"role": "user", "content": [part]}])[0][0]
            for part in images
        ]
        lengths, prompt = image_lengths(server, placeholder, messages)
    assert alone[0] != alone[1] != alone[2]
    assert lengths == alone
    assert 0 < prompt.index("Before") < prompt.index("After") < prompt.index("Shot")
