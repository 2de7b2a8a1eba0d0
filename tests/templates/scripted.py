"""Chats over HTTP with a model whose words are known, under a published template."""

import json
from contextlib import closing
from http.client import HTTPConnection

import anthropic
import openai
from tokenizers import Tokenizer

# The keys are not in alphabetical order, which a prompt must keep.
WEATHER = {
    "type": "object",
    "properties": {"town": {"type": "string"}, "days": {"type": "integer"}},
}


def call_text(name, **arguments):
    """A call as Qwen3 writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


class ScriptedChat:
    def __init__(self, server, folder, script_file):
        self.server = server
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.script_file = script_file

    def say(self, text, ends=True):
        """The model writes this, as far as no mask stops it, and random tokens after that."""
        ids = self.tokenizer.encode(text + "<eos>" * ends, add_special_tokens=False).ids
        self.script_file.write_text(" ".join(map(str, ids)))

    def openai(self, key="any"):
        """The SDK's client, which checks every answer against its types."""
        url = f"http://{self.server.http_address}/v1"
        return openai.OpenAI(
            base_url=url, api_key=key, max_retries=0, _strict_response_validation=True
        )

    def anthropic(self, key="any"):
        url = f"http://{self.server.http_address}"
        return anthropic.Anthropic(
            base_url=url, api_key=key, max_retries=0, _strict_response_validation=True
        )

    def send(self, path, body, headers=None, method="POST"):
        """The status and the JSON of the reply. `body` is bytes, or a value to write as JSON."""
        with closing(HTTPConnection(self.server.http_address)) as connection:
            data = body if isinstance(body, bytes) else json.dumps(body)
            connection.request(method, path, data, headers or {})
            response = connection.getresponse()
            assert response.headers["x-request-id"]
            return response.status, json.load(response)

    def ask(self, path, **fields):
        status, answer = self.send(path, fields)
        assert status == 200, answer
        return answer

    def assert_last_prompt(self, tokens, **chat):
        """Checks that the last request had `tokens` tokens, and the prompt of this chat completion.

        A hit in the prefix cache proves that the ids are the same, up to the last whole page.
        """
        usage = self.ask("/v1/chat/completions", max_tokens=1, **chat)["usage"]
        assert usage["prompt_tokens"] == tokens
        assert usage["prompt_tokens_details"]["cached_tokens"] == (tokens - 1) // 16 * 16

    def post(self, request, status=200):
        with closing(HTTPConnection(self.server.http_address)) as connection:
            body = json.dumps({"max_tokens": 600, "seed": 1} | request)
            connection.request("POST", "/v1/chat/completions", body)
            response = connection.getresponse()
            text = response.read().decode()
        assert response.status == status, text
        return text

    def whole(self, request):
        (choice,) = json.loads(self.post(request))["choices"]
        calls = [call["function"] for call in choice["message"].get("tool_calls", ())]
        return summary([choice], "message", calls)

    def streamed(self, request):
        *events, done, _ = self.post(request | {"stream": True}).split("\n\n")
        assert done == "data: [DONE]"
        choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
        calls = {}
        for piece in (p for choice in choices for p in choice["delta"].get("tool_calls", ())):
            call = calls.setdefault(piece["index"], {"name": "", "arguments": ""})
            for key, text in piece["function"].items():
                call[key] += text
        return summary(choices, "delta", calls.values())

    def prompt(self, request):
        """The prompt of the same messages and tools, through gRPC."""

        def call(function, id="", type=None):
            return {"id": id, "name": function["name"], "arguments_json": function["arguments"]}

        def message(tool_calls=(), **rest):
            return rest | {"tool_calls": [call(**fields) for fields in tool_calls]}

        def tool(parameters, **rest):
            return rest | {"parameters_json": json.dumps(parameters)}

        chat = {
            "messages": [message(**fields) for fields in request["messages"]],
            "tools": [tool(**fields["function"]) for fields in request.get("tools", ())],
        }
        ids = self.server.call("Tokenize", chat=chat).token_ids
        return self.tokenizer.decode(list(ids), skip_special_tokens=False)


def summary(choices, key, calls):
    scores = [
        score for choice in choices for score in (choice["logprobs"] or {}).get("content", ())
    ]
    return {
        "content": "".join(choice[key]["content"] or "" for choice in choices),
        "reasoning": "".join(choice[key].get("reasoning", "") for choice in choices),
        "calls": [[call["name"], json.loads(call["arguments"])] for call in calls],
        "finish_reason": choices[-1]["finish_reason"],
        "logprob_text": "".join(score["token"] for score in scores),
    }
