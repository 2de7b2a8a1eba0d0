"""OpenAI's own SDK against the real server and a real model."""

import json
import subprocess
import sys
import time
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from recorded import SMOLLM2
from server_process import ROOT

NAME = "org/model"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": NAME, "temperature": 0, "max_tokens": 24}


class Place(BaseModel):
    city: str = Field(min_length=1, max_length=20)
    unit: Literal["celsius", "fahrenheit"]


class Trip(BaseModel):
    stops: list[Place] = Field(min_length=1, max_length=2)
    days: int = Field(ge=1, le=14)
    booked: bool | None


@pytest.fixture(scope="module", params=[SMOLLM2])
def server(serve, request):
    with serve(request.param, "--served-model-name", NAME, "--max-context", 2048) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    # Strict validation checks every answer against the SDK's types.
    with openai.OpenAI(
        base_url=f"http://{server.http_address}/v1",
        api_key="unused",
        max_retries=0,
        _strict_response_validation=True,
    ) as client:
        yield client


def test_models(client):
    assert [model.id for model in client.models.list()] == [NAME]
    assert client.models.retrieve(NAME).id == NAME


def test_chat_whole_and_streamed(client):
    request = GREEDY | {"messages": QUESTION, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request)
    (choice,) = whole.choices
    assert "Paris" in choice.message.content
    scores = choice.logprobs.content
    assert len(scores) == whole.usage.completion_tokens - 1  # The end of the turn is no content.
    assert bytes(b for score in scores for b in score.bytes) == choice.message.content.encode()
    for score in scores:
        best, second = score.top_logprobs
        assert (score.token, score.logprob) == (best.token, best.logprob)
        assert second.logprob <= best.logprob <= 0

    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as s:
        chunks = [event.chunk for event in s if event.type == "chunk"]
        joined = s.current_completion_snapshot
    first = chunks[0].choices[0].delta
    assert first.role == "assistant" and first.content
    assert chunks[-1].choices == []
    assert joined.choices[0].message.content == choice.message.content
    assert joined.choices[0].finish_reason == choice.finish_reason
    assert [s.token for s in joined.choices[0].logprobs.content] == [s.token for s in scores]
    assert joined.usage.total_tokens == whole.usage.total_tokens
    assert joined.usage.prompt_tokens_details.cached_tokens > 0


def test_a_conversation_goes_on_with_parts_of_text(client):
    messages = [{"role": "user", "content": [{"type": "text", "text": "My name is Zelda."}]}]
    messages.append(client.chat.completions.create(**GREEDY, messages=messages).choices[0].message)
    messages.append({"role": "user", "content": "What is my name?"})
    answer = client.chat.completions.create(**GREEDY, messages=messages)
    said = {"role": "assistant", "content": messages[1].content}
    plain = [{"role": "user", "content": "My name is Zelda."}, said, messages[2]]
    expected = client.chat.completions.create(**GREEDY, messages=plain)
    assert answer.usage.prompt_tokens == expected.usage.prompt_tokens
    assert answer.choices[0].message.content == expected.choices[0].message.content


def test_several_choices(client):
    request = {"model": NAME, "messages": QUESTION, "temperature": 2, "max_tokens": 8, "seed": 1}
    answer = client.chat.completions.create(**request, n=3, extra_body={"ignore_eos": True})
    assert [choice.index for choice in answer.choices] == [0, 1, 2]
    assert len({choice.message.content for choice in answer.choices}) == 3
    assert answer.usage.completion_tokens == 24
    one = client.chat.completions.create(**request)
    assert answer.usage.prompt_tokens == one.usage.prompt_tokens

    request |= {"n": 3, "logprobs": True, "extra_body": {"ignore_eos": True}}
    with client.chat.completions.stream(**request) as stream:
        joined = stream.until_done().current_completion_snapshot
    assert [len(choice.logprobs.content) for choice in joined.choices] == [8, 8, 8]


def test_completions_agree_with_grpc(client, server):
    prompt = "Rome is the capital of Italy. The capital of France is"
    expected = server.generate(prompt=prompt, temperature=0, max_tokens=24, prompt_logprobs=True)
    answer = client.completions.create(**GREEDY, prompt=prompt)
    assert answer.choices[0].text == expected.text

    # The SDK's types lack the nulls that OpenAI too sends in a stream and for the first token.
    lenient = openai.OpenAI(base_url=client.base_url, api_key="unused")
    chunks = lenient.completions.create(**GREEDY, prompt=prompt, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text
    ids = list(server.call("Tokenize", prompt=prompt).token_ids)
    echoed = lenient.completions.create(
        model=NAME, prompt=[ids], max_tokens=0, echo=True, logprobs=1
    ).choices[0]
    assert echoed.text == "".join(echoed.logprobs.tokens) == prompt
    assert echoed.logprobs.token_logprobs == pytest.approx(
        [None, *(score.logprob for score in expected.prompt_logprobs)]
    )


def test_parse_with_a_pydantic_model(client):
    messages = [{"role": "user", "content": "Plan a trip to Rome, as JSON."}]
    request = {"model": NAME, "messages": messages, "response_format": Trip, "seed": 1}
    for choice in client.chat.completions.parse(**request, n=2).choices:
        assert isinstance(choice.message.parsed, Trip)
    with client.chat.completions.stream(**request) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, Trip)
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(**request, max_tokens=2)


def test_a_list_of_choices(client):
    extra = {"structured_outputs": {"choice": ["Lyon", "Nice"]}}
    answer = client.chat.completions.create(**GREEDY, messages=QUESTION, extra_body=extra)
    assert answer.choices[0].message.content in ("Lyon", "Nice")


def test_tools(client):
    tools = [openai.pydantic_function_tool(Place, name=name) for name in ("time", "weather")]
    messages = [{"role": "user", "content": "How warm is it in Rome?"}]
    request = {"model": NAME, "messages": messages, "tools": tools, "temperature": 0}
    named = {"type": "function", "function": {"name": "weather"}}

    (choice,) = client.chat.completions.parse(**request, tool_choice=named).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "weather"
    assert isinstance(call.function.parsed_arguments, Place)

    with client.chat.completions.stream(
        **request, tool_choice="required", parallel_tool_calls=False
    ) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.id not in ("", call.id)
    assert isinstance(streamed.function.parsed_arguments, Place)

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "21"}]
    after = client.chat.completions.create(**request, tool_choice="none", max_tokens=8)
    assert after.choices[0].message.content
    assert after.choices[0].message.tool_calls is None


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "value", "schema": schema}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "status", "code", "text"),
    [
        ({"model": "other"}, 404, "model_not_found", NAME),
        ({"top_p": 2}, 400, None, "top_p"),
        ({"extra_body": {"beams": 2}}, 400, "unsupported_parameter", "beams"),
        (
            {"messages": [{"role": "user", "content": "word " * 3000}]},
            400,
            "context_length_exceeded",
            "2048",
        ),
        ({"response_format": schema_format({"$dynamicRef": "#a"})}, 400, None, "$dynamicRef"),
        ({"tool_choice": "required"}, 400, None, "no tools"),
    ],
)
def test_errors(client, stream, fields, status, code, text):
    with pytest.raises(openai.APIStatusError) as raised:
        client.chat.completions.create(**GREEDY | {"messages": QUESTION} | fields, stream=stream)
    error = raised.value
    assert (error.status_code, error.type, error.code) == (status, "invalid_request_error", code)
    assert text in error.body["message"]


def test_leaving_a_stream_cancels_it(client, server):
    def cancelled():
        return server.metric("nibble_requests_total", 'outcome="cancelled"')

    before = cancelled()
    with client.chat.completions.create(
        model=NAME, messages=QUESTION, stream=True, extra_body={"ignore_eos": True}
    ) as stream:
        next(stream)
    deadline = time.monotonic() + 60
    while cancelled() == before or server.metric("nibble_requests_running") > 0:
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_example(client):
    command = [sys.executable, ROOT / "examples/openai_chat.py", str(client.base_url)]
    *answer, city, call = subprocess.check_output(command, text=True).splitlines()
    assert "Paris" in answer[0]
    assert city.startswith("City(name=")
    name, arguments = call.split(" ", 1)
    assert (name, list(json.loads(arguments))) == ("get_weather", ["name", "continent"])
