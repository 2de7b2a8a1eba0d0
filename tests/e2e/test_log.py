"""The log holds no caller's text, and never holds up the server."""

import json
import os
import re
from contextlib import contextmanager
from http.client import HTTPConnection

import grpc
import pytest

from api import eventually

MODEL = "llama-bf16"
REQUEST = {"prompt": "Hello", "max_tokens": 2, "ignore_eos": True}
BAD_SCHEMA = {"type": "object", "properties": {"Private": {"$ref": "#/Private"}}}


def send_bad_requests(server):
    """Each is refused with a message that quotes it. Returns how many there were."""
    tools = [{"name": "Private", "parameters_json": json.dumps(BAD_SCHEMA), "strict": True}]
    messages = [{"role": "user", "content": "Hello"}]
    over_grpc = [
        {"prompt": "a", "output_format": {"json_schema": json.dumps(BAD_SCHEMA)}},
        {"chat": {"messages": messages, "tools": tools, "tool_choice": {"name": "Private"}}},
        {"chat": {"messages": messages, "tools": tools, "tool_choice": {"name": "Private2"}}},
        {"prompt": "a", "model": "Private"},
    ]
    over_http = [{"Private": 1}, {"logit_bias": {"Private": 1}}, {"temperature": "Private"}]
    for fields in over_grpc:
        with pytest.raises(grpc.RpcError, match="Private"):
            server.generate(**fields)
    for fields in over_http:
        assert "Private" in server.post(REQUEST | fields)[1]["error"]["message"]
    return len(over_grpc) + len(over_http)


@pytest.fixture
def chat_flags(tmp_path):
    (template := tmp_path / "template").write_text("{{ tools }}{{ messages[0].content }}")
    return ("--chat-template", template, "--log-format=json", "--log-level=debug")


def test_a_refusal_is_logged_without_its_message(serve, chat_flags):
    with serve(MODEL, *chat_flags) as server:
        count = send_bad_requests(server)
    assert "Private" not in server.log()
    statuses = [line["status"] for line in server.events("request")]
    assert len(statuses) == count
    assert set(statuses) == {"INVALID_ARGUMENT", "NOT_FOUND", "UNIMPLEMENTED"}


def test_an_operator_can_ask_for_the_messages(serve, chat_flags):
    with serve(MODEL, *chat_flags, "--log-error-messages") as server:
        count = send_bad_requests(server)
    assert ["Private" in line["status"] for line in server.events("request")] == [True] * count


@contextmanager
def unread_pipe():
    reader, writer = os.pipe()
    with open(reader, "rb") as output, open(writer, "wb") as _:
        yield output, writer


def refuse_many(server, count):
    """Each request writes a line, and needs no step."""
    http = HTTPConnection(server.http_address, timeout=60)
    for _ in range(count):
        http.request("POST", "/v1/completions", "{")
        response = http.getresponse()
        assert response.read() and response.status == 400


def test_a_log_that_nobody_reads_stops_neither_calls_nor_sigterm(serve):
    with unread_pipe() as (_, writer), serve(MODEL, stderr=writer) as server:
        refuse_many(server, 1000)  # A pipe holds about 300 lines.
        assert len(server.generate(**REQUEST).token_ids) == 2
        assert server.post(REQUEST)[0] == 200
        assert server.metric("nibble_dropped_log_lines_total") == 0  # They are still queued.
        assert server.stop() == 0


def test_every_line_is_written_or_counted(serve):
    sent = 10_000
    with unread_pipe() as (output, writer), serve(MODEL, stderr=writer) as server:
        refuse_many(server, sent - 1)
        server.generate(request_id="last", **REQUEST)
        dropped = server.metric("nibble_dropped_log_lines_total")
        lines = []
        while b'id="last"' not in (line := output.readline()):
            lines.append(line.decode())
    assert dropped > 0
    assert sum("outcome=" in line for line in lines) + 1 + dropped == sent
    assert re.findall(r"warning Dropped (\d+) log lines", "".join(lines)) == [str(int(dropped))]


def test_lines_that_a_full_disk_refuses_are_counted(serve):
    with open("/dev/full", "wb") as full, serve(MODEL, stderr=full.fileno()) as server:
        refuse_many(server, 100)
        eventually(lambda: server.metric("nibble_dropped_log_lines_total") > 100)
