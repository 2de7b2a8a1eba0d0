"""Conversations with real models, through gRPC and the nibble command."""

import ast
import os
import pty
import re
import signal
import subprocess
import sys

import pytest

from recorded import GRANITE, SMOLLM2
from server_process import ROOT, ServerError

QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}


@pytest.fixture(scope="module", params=[SMOLLM2])
def server(serve, request):
    with serve(request.param) as server:
        yield server


def test_the_example(server):
    command = [sys.executable, ROOT / "examples/grpc_chat.py", server.grpc_address]
    *answer, value = subprocess.check_output(command, text=True).splitlines()
    assert "Paris" in answer[0]
    assert list(ast.literal_eval(value)) == ["city"]


def test_ctrl_c_stops_an_answer_and_the_conversation_goes_on(server, bin_folder):
    keyboard, terminal = pty.openpty()
    command = [bin_folder / "nibble", "chat", "--address", server.grpc_address, "--ignore-eos"]
    pipes = {"stdin": terminal, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as chat:
        os.write(keyboard, b"Tell me a story.\n")
        assert chat.stdout.read(40)
        chat.send_signal(signal.SIGINT)
        os.write(keyboard, b"/exit\n")
        _, errors = chat.communicate(timeout=60)
    assert chat.returncode == 0
    assert re.search(rb"\[\d+ tokens, [\d.]+ tokens/s; stopped\]\n\n> $", errors)


def test_a_flag_replaces_the_template(serve, tmp_path):
    template = tmp_path / "mine.jinja"
    template.write_text("{{ messages[0].content[:4] }}")
    with serve("llama-bf16", "--chat-template", template) as server:
        ids = server.call("Tokenize", chat=QUESTION).token_ids
        assert server.call("Detokenize", token_ids=ids).text == "What"

    template.write_text("\n\n{% for %}")
    with serve("llama-bf16", "--chat-template", template) as server:
        assert "mine.jinja: line 3" in server.log()
        assert not server.call("GetModelInfo").takes_chat
        assert server.generate(prompt="Hello", max_tokens=1).token_ids

    with (
        pytest.raises(ServerError, match="--chat-template.*absent"),
        serve("llama-bf16", "--chat-template", tmp_path / "absent"),
    ):
        pass


@pytest.mark.parametrize("model", [GRANITE])
def test_a_model_that_knows_tools_calls_one_by_itself(serve, model):
    parameters = '{"type": "object", "properties": {"city": {"type": "string"}}}'
    tool = {"name": "get_weather", "description": "Gives the weather in a city."}
    chat = {
        "messages": [{"role": "user", "content": "What is the weather in Rome?"}],
        "tools": [tool | {"parameters_json": parameters}],
    }
    with serve(model) as server:
        answer = server.generate(chat=chat, temperature=0, max_tokens=48)
    assert [call.name for call in answer.tool_calls] == ["get_weather"], answer.text
    assert "Rome" in answer.tool_calls[0].arguments_json
