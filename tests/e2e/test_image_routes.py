"""Images on each HTTP API and in the client, and the refusals of bad ones."""

import base64
import json
import subprocess

import grpc
import pytest

from recorded import IMAGES, VISION
from vision import image, read_expected, request

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
CASES = read_expected("qwen3.5")["cases"]


@pytest.fixture(scope="module")
def server(serve):
    with serve(VISION / "qwen3.5", "--served-model-name=m") as running:
        yield running


def image_part(path, data):
    """The stated type is wrong for most files, as clients' often is."""
    text = base64.b64encode(data).decode()
    url = f"data:image/png;base64,{text}"
    source = {"type": "base64", "media_type": "image/png", "data": text}
    return {
        CHAT: {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
        RESPONSES: {"type": "input_image", "image_url": url},
        MESSAGES: {"type": "image", "source": source},
    }[path]


def as_items(path, message):
    """Turns a message in transformers' form into what the API has for it."""
    content, call_id = message["content"], message.get("tool_call_id")
    if not isinstance(content, str):
        content = [
            image_part(path, image(part["path"])["image"]) if "path" in part else part
            for part in content
        ]
    if path == CHAT or not (call_id or "tool_calls" in message):
        return message | {"content": content}
    if path == RESPONSES and call_id:
        return {"type": "function_call_output", "call_id": call_id, "output": content}
    if path == RESPONSES:
        return {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    if call_id:
        result = {"type": "tool_result", "tool_use_id": call_id, "content": content}
        return {"role": "user", "content": [result]}
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    return {"role": "assistant", "content": [call]}


def send(server, path, items, **fields):
    keys = ("input", "max_output_tokens") if path == RESPONSES else ("messages", "max_tokens")
    body = {"model": "m", "temperature": 0, keys[0]: items, keys[1]: 6}
    return server.post(body | fields, path=path)


def ask(server, path, messages, **fields):
    status, answer = send(server, path, [as_items(path, item) for item in messages], **fields)
    assert status == 200, answer
    return answer


def text_of(path, answer):
    if path == CHAT:
        return answer["choices"][0]["message"]["content"]
    return (answer["output"][0] if path == RESPONSES else answer)["content"][0]["text"]


def user(*parts, role="user"):
    return [{"role": role, "content": parts}]


# Every key of a prefix hit stands for the tokens and the files before it.
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_each_api_gives_the_prompt_of_grpc(server, path):
    for key, case in CASES.items():
        salt = path + key
        answer = ask(server, path, case["messages"], cache_salt=salt)
        encoded = server.metric("nibble_images_encoded_total")
        wanted = server.generate(**request(case, cache_salt=salt))
        assert wanted.token_ids == case["greedy_ids"]
        assert text_of(path, answer).strip() == wanted.text.strip()
        assert wanted.usage.cached_tokens >= 64
        assert server.metric("nibble_images_encoded_total") == encoded


def test_counting_tokens(server):
    case = CASES["several"]
    chat, blocks = (
        [as_items(path, item) for item in case["messages"]] for path in (CHAT, MESSAGES)
    )
    assert server.post({"messages": chat}, path="/tokenize")[1]["tokens"] == case["prompt_ids"]
    _, count = server.post({"model": "m", "messages": blocks}, path=f"{MESSAGES}/count_tokens")
    assert count == {"input_tokens": len(case["prompt_ids"])}


def test_a_stored_response_keeps_its_images(server):
    first, _, question = CASES["next_turn"]["messages"]
    earlier = ask(server, RESPONSES, [first])
    stored = ask(server, RESPONSES, [question], previous_response_id=earlier["id"])
    answer = {"role": "assistant", "content": text_of(RESPONSES, earlier)}
    whole = ask(server, RESPONSES, [first, answer, question])
    assert stored["usage"]["input_tokens"] == whole["usage"]["input_tokens"] > 130
    assert text_of(RESPONSES, stored) == text_of(RESPONSES, whole)


def test_a_prompt_is_not_cut_inside_an_image(server):
    case = CASES["next_turn"]
    ids = case["prompt_ids"]
    placeholder = json.loads((VISION / "qwen3.5/config.json").read_text())["image_token_id"]
    first = ids.index(placeholder)
    after = next(at for at in range(first, len(ids)) if ids[at] != placeholder)
    for cut, start in ((first, first), (first + 1, after), (after, after)):
        answer = ask(server, CHAT, case["messages"], truncate_prompt_tokens=len(ids) - cut)
        assert answer["usage"]["prompt_tokens"] == len(ids) - start


def test_images_may_pass_the_limit_on_text(server):
    data = image("tall.jpg")["image"] + bytes(12 << 20)
    for path in (CHAT, RESPONSES, MESSAGES):
        assert send(server, path, user(image_part(path, data)))[0] == 200
    chat = {"messages": [{"role": "user", "parts": [{"image": data}]}]}
    assert server.generate(chat=chat, max_tokens=1).usage.prompt_tokens > 60


def test_too_much_text_counts_as_invalid_and_not_as_a_full_queue(server):
    text = "a" * (9 << 20)
    before = server.metric("nibble_refusals_total", "invalid")
    assert send(server, CHAT, [{"role": "user", "content": text}])[0] == 413
    with pytest.raises(grpc.RpcError, match="beside its images"):
        server.generate(prompt=text)
    assert server.metric("nibble_refusals_total", "invalid") == before + 2
    assert server.metric("nibble_refusals_total", "queue_full") == 0


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize("stream", [False, True])
def test_bad_files_are_refused_by_name(server, path, stream):
    good = image_part(path, image("rgb.png")["image"])
    for data, cause in [
        (b"", "the image is empty"),
        (image("refused.gif")["image"], "in GIF format"),
        (image("tall.jpg")["image"][:30], "cannot read the JPEG file"),
        # Only decoding finds these two.
        (image("tall.jpg")["image"][:-900], "cannot read the JPEG file"),
        (image("wide.png")["image"][:-200], "cannot read the PNG file"),
    ]:
        status, answer = send(server, path, user(good, image_part(path, data)), stream=stream)
        assert status == 400
        assert "[0].content[1]." in answer["error"]["message"]
        assert cause in answer["error"]["message"]
    assert send(server, path, user(good))[0] == 200


def test_bad_requests_are_refused_by_name(server):
    def at(url):
        return {"type": "image_url", "image_url": url}

    address = f"http://{server.http_address}/a.png"
    good = image_part(CHAT, image("rgb.png")["image"])
    for path, items, cause in [
        (CHAT, user(at({"url": address})), "fetches nothing"),
        (CHAT, user(at("file:///a.png")), "fetches nothing"),
        (CHAT, user(at("data:image/png,abc")), ";base64,"),
        (CHAT, user(at("data:image/png;base64,?")), "not valid base64"),
        (CHAT, user(good, role="system"), "only a user's message or a tool's result"),
        (CHAT, user(good, role="assistant"), "only a user's message or a tool's result"),
        (CHAT, user(*[good] * 257), "at most 256 images"),
        (CHAT, user(*[good] * 256), "prompt is too long"),
        (RESPONSES, user({"type": "input_image", "image_url": address}), "fetches nothing"),
        (RESPONSES, user({"type": "input_image", "file_id": "a"}), "file_id is not supported"),
        (MESSAGES, user({"type": "image", "source": {"type": "url", "url": address}}), "fetches"),
        (MESSAGES, user({"type": "image", "source": {"type": "file"}}), 'source.type is "file"'),
    ]:
        status, answer = send(server, path, items)
        assert (status, cause in answer["error"]["message"]) == (400, True), answer
    for path in (CHAT, RESPONSES, MESSAGES):
        items = user(image_part(path, image("rgb.png")["image"]))
        _, answer = send(server, path, items, mm_processor_kwargs={"max_pixels": 1})
        assert "mm_processor_kwargs is not supported" in answer["error"]["message"]
    both = {"role": "user", "content": "a", "parts": [image("rgb.png")]}
    with pytest.raises(grpc.RpcError, match="both content and parts"):
        server.generate(chat={"messages": [both]})


def test_the_client(server, bin_folder):
    def chat(*arguments):
        options = ["--address", server.grpc_address, "--max-tokens=6", "--temperature=0"]
        command = [bin_folder / "nibble", "chat", *options, *arguments]
        return subprocess.run(command, capture_output=True, check=False)

    case = CASES["one"]
    done = chat("--image", IMAGES / "wide.png", "--", case["messages"][0]["content"][1]["text"])
    assert done.stdout.decode().strip() == server.generate(**request(case)).text.strip()
    for path in (IMAGES, IMAGES / "absent.png"):
        done = chat("--image", path, "Hi")
        assert (done.returncode, done.stderr) == (
            2,
            f"nibble: --image: cannot read {path}\n".encode(),
        )
