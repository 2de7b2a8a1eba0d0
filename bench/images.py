#!/usr/bin/env python3
"""Measures the first token for an image with a short question, beside a text of as many tokens.

  bench/images.py                    a JPEG of 1,920 x 1,080, on the Qwen3.5-27B shape in affine4
  bench/images.py --image FILE       another image

Each prompt is sent alone, and then while other callers stream, whose longest wait for a token is
timed. The calls are chat completions, so the time includes the base64. Each has a salt of its own,
so nothing is cached. The weights are random, and the tower has the sizes of the 27B's. Without
--image it needs Pillow.
"""

import base64
import io
import itertools
import json
import secrets
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path

from server_process import NO_DRAFTS, ServerError, ServerProcess, bench_parser, run_main
from shape import read_shape, write_tokenizer
from table import print_table

QUESTION = "What does this picture show?"
PLACEHOLDER, PLACEHOLDER_ID = "<|image_pad|>", 256
TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    f"{{% for part in message.content %}}{{{{ part.text or '{PLACEHOLDER}' }}}}{{% endfor %}}"
    "{% endif %}{% endfor %}"
)
PROCESSOR = {
    "patch_size": 16,
    "merge_size": 2,
    "size": {"shortest_edge": 65_536, "longest_edge": 16_777_216},
}
# Once a stream has so many tokens, no step holds its prompt.
SETTLED_TOKENS = 4


def write_model(folder: Path, shape: str, tower: dict[str, object]) -> None:
    """The tokenizer has no merges, so each letter of a message is a token."""
    text = read_shape(shape)
    config = {
        "model_type": text["model_type"].removesuffix("_text"),
        "text_config": text,
        "vision_config": {"out_hidden_size": text["hidden_size"]} | tower,
        "image_token_id": PLACEHOLDER_ID,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 0}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    write_tokenizer(folder, PLACEHOLDER_ID)
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer["added_tokens"] = [
        {"id": PLACEHOLDER_ID, "content": PLACEHOLDER, "special": True} | flags
    ]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def make_jpeg() -> bytes:
    """Its blotches and grain take about as many bytes as a photograph does."""
    from PIL import Image

    def noise(width: int, height: int) -> "Image.Image":
        values = Image.frombytes("RGB", (width, height), secrets.token_bytes(3 * width * height))
        return values.resize((1920, 1080))

    file = io.BytesIO()
    Image.blend(noise(160, 90), noise(1920, 1080), 0.07).save(file, "JPEG", quality=90)
    return file.getvalue()


def body_of(content: object, **fields: object) -> bytes:
    fields |= {"messages": [{"role": "user", "content": content}], "temperature": 0}
    return json.dumps(fields | {"cache_salt": secrets.token_hex(8), "ignore_eos": True}).encode()


def post(connection: HTTPConnection, body: bytes) -> HTTPResponse:
    connection.request("POST", "/v1/chat/completions", body)
    response = connection.getresponse()
    if response.status != 200:
        raise ServerError(f"a call failed: {response.read().decode()}")
    return response


def first_token(server: ServerProcess, content: object) -> tuple[float, int]:
    """Returns the seconds to it, and the prompt's tokens."""
    body = body_of(content, max_tokens=1)
    with closing(HTTPConnection(server.http_address)) as connection:
        start = time.perf_counter()
        answer = json.load(post(connection, body))
        return time.perf_counter() - start, answer["usage"]["prompt_tokens"]


def longest_wait(server: ServerProcess, content: object, streams: int) -> float:
    """Of any stream, in seconds, from when the prompt is sent until its first token."""
    settled, over = threading.Barrier(streams + 1, timeout=600), threading.Event()

    def read_stream() -> list[float]:
        # A token may be part of a character and have no text yet, but its score makes an event.
        body = body_of(QUESTION, stream=True, logprobs=True)
        times = []
        # A caller whose answer fills the context asks again, and the time between counts as a wait.
        while True:
            with closing(HTTPConnection(server.http_address)) as connection:
                for _ in filter(bytes.strip, post(connection, body)):
                    times.append(time.perf_counter())
                    if len(times) == SETTLED_TOKENS:
                        settled.wait()
                    if over.is_set():
                        return times

    with ThreadPoolExecutor(streams) as pool:
        readers = [pool.submit(read_stream) for _ in range(streams)]
        try:
            settled.wait()
            time.sleep(0.1)  # The readers catch up.
            start = time.perf_counter()
            first_token(server, content)
        finally:
            over.set()
        pairs = (pair for reader in readers for pair in itertools.pairwise(reader.result()))
        return max(after - max(before, start) for before, after in pairs)


def measure(server: ServerProcess, image: bytes, runs: int, streams: int) -> None:
    url = "data:image/jpeg;base64," + base64.b64encode(image).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    _, tokens = first_token(server, parts)
    rows = []
    for name, content in (("Image", parts), ("Text", secrets.token_urlsafe(tokens)[:tokens])):
        _, counted = first_token(server, content)
        alone = statistics.median(first_token(server, content)[0] for _ in range(runs))
        wait = statistics.median(longest_wait(server, content, streams) for _ in range(runs))
        rows.append([name, f"{counted:,}", f"{alone * 1e3:.0f}", f"{wait * 1e3:.0f}"])
    print_table(["Prompt", "Tokens", "First token, ms", "Longest wait of a stream, ms"], rows)


def main() -> None:
    parser = bench_parser(__doc__)
    parser.add_argument("--shape", default="qwen3.5-27b", help="of Qwen3.5, or a path")
    parser.add_argument("--tower", type=json.loads, default={}, help="keys of vision_config")
    parser.add_argument("--image", type=Path, help="a JPEG, PNG or WebP file")
    parser.add_argument("--streams", type=int, default=8, help="default: 8")
    parser.add_argument("--runs", type=int, default=5, help="for each median; default: 5")
    parser.add_argument("server_flags", nargs="*", help="after --, for nibble-server")
    options = parser.parse_args()
    image = options.image.read_bytes() if options.image else make_jpeg()
    with tempfile.TemporaryDirectory(prefix="nibble-bench-") as folder:
        write_model(Path(folder), options.shape, options.tower)
        flags = ["--model", folder, "--random-weights", "--quantize", "affine4"]
        flags += ["--chat-template", f"{folder}/chat_template.jinja"]
        with ServerProcess(
            options.bin, *flags, *options.server_flags, environment=NO_DRAFTS
        ) as server:
            measure(server, image, options.runs, options.streams)


if __name__ == "__main__":
    run_main(main)
