"""What a checkpoint's generation_config.json asks for, and what its broken weights give."""

import json
import shutil

import grpc
import pytest

from api import eventually
from recorded import MODELS

A, B, C = 100, 101, 102
FAVOURING = {"prompt": "a", "temperature": 0, "logit_bias": {A: 3000, B: 2000, C: 1000}}


def with_config(tmp_path, **config):
    folder = shutil.copytree(MODELS / "llama-bf16", tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(config))
    return folder


def test_suppressed_tokens_are_not_generated(serve, tmp_path):
    folder = with_config(tmp_path, suppress_tokens=[A, 99999], begin_suppress_tokens=[B])
    with serve(folder) as server:
        assert server.generate(**FAVOURING, max_tokens=3).token_ids == [C, B, B]


def test_its_penalties_are_the_defaults_and_other_keys_are_logged(serve, tmp_path):
    penalties = {"presence_penalty": -2, "frequency_penalty": -1.5}
    request = {"prompt": "a", "temperature": 0, "max_tokens": 24, "ignore_eos": True}
    with serve(with_config(tmp_path, **penalties, num_beams=4, typical_p=1.0)) as server:
        default = server.generate(**request).token_ids
        assert default == server.generate(**request, **penalties).token_ids
        assert default != server.generate(**request, **dict.fromkeys(penalties, 0)).token_ids
        assert 'keys="num_beams"' in server.log()


def test_the_start_up_log_ends_with_the_url_the_dialect_and_the_defaults(serve, tmp_path):
    folder = with_config(tmp_path, top_k=20, top_p=0.8)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with serve(folder, "--chat-dialect=hermes") as server:
        eventually(lambda: "info serving" in server.log())
        defaults = "chat_dialect=hermes temperature=1 top_k=20 top_p=0.8"
        assert server.log().endswith(f"serving http://{server.http_address}/ {defaults}\n")
        assert server.get("/")[0] == 200
        assert server.get("/absent")[0] == server.get("/page/absent")[0] == 404


def test_a_nan_embedding_fails_only_the_requests_that_meet_it(serve, tmp_path):
    folder = shutil.copytree(MODELS / "mixtral-bf16", tmp_path / "model")
    weights = bytearray((folder / "model.safetensors").read_bytes())
    header_end = 8 + int.from_bytes(weights[:8], "little")
    embedding = json.loads(weights[8:header_end])["model.embed_tokens.weight"]
    at = header_end + embedding["data_offsets"][0] + 2 * A * embedding["shape"][1]
    weights[at : at + 2] = b"\xff\xff"
    (folder / "model.safetensors").write_bytes(weights)
    prefix, settings = list(range(3, 73)), {"max_tokens": 2, "temperature": 0, "logprobs": True}
    with serve(folder) as server:
        before = server.generate(token_ids=prefix, cache_salt="clean", **settings)
        with pytest.raises(grpc.RpcError, match="not finite") as failure:
            server.generate(token_ids=[*prefix, A], **settings)
        assert failure.value.code() == grpc.StatusCode.INTERNAL
        assert server.post({"prompt": [A], "max_tokens": 1})[0] == 500
        assert server.generate(token_ids=prefix, **settings).logprobs == before.logprobs
        assert server.metric("nibble_non_finite_logits_total") == 2
    assert server.log().count("logits are not finite") == 2
