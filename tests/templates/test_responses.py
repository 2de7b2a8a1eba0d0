"""/v1/responses, through OpenAI's SDK."""

import json

import openai
import pydantic
import pytest
from scripted import WEATHER, call_text, thought

from api import eventually

TOOL = {"type": "function", "name": "weather", "description": "Looks out.", "parameters": WEATHER}
CHAT_TOOL = {"type": "function", "function": {k: v for k, v in TOOL.items() if k != "type"}}


def whole(client, **fields):
    return client.responses.create(model="m", **fields)


def streamed(client, **fields):
    """Checks that the events tell the final response, in order."""
    events = list(client.responses.create(model="m", stream=True, **fields))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    response = events[-1].response
    assert events[-1].type == f"response.{response.status}"
    for index, item in enumerate(response.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[0].item.id) == ("response.output_item.added", item.id)
        assert (own[-1].type, own[-1].item) == ("response.output_item.done", item)
        assert {event.item_id for event in own[1:-1]} == {item.id}
        assert "".join(event.delta for event in own if event.type.endswith("delta")) == text(item)
    return response


def text(item):
    if item.type in ("message", "reasoning"):
        return "".join(part.text for part in item.content)
    return item.arguments if item.type == "function_call" else item.input


def items(response):
    return [(item.type, text(item)) for item in response.output]


both_ways = pytest.mark.parametrize("create", [whole, streamed])


@both_ways
def test_reasoning_text_and_usage(qwen, create):
    client = qwen.openai()
    qwen.say(thought("Hm.") + 'Grüße,\n"you"')
    response = create(client, instructions="Be brief.", input="Hi", metadata={"a": "b"})
    assert items(response) == [("reasoning", "Hm."), ("message", 'Grüße,\n"you"')]
    assert (response.status, response.model, response.metadata) == ("completed", "m", {"a": "b"})
    assert response.instructions == "Be brief."
    usage = response.usage
    assert usage.output_tokens_details.reasoning_tokens == len(
        qwen.tokenizer.encode(thought("Hm.").strip(), add_special_tokens=False)
    )
    (line,) = qwen.server.events("request", at_least=1)
    assert response.id.endswith(line["id"]) and line["outcome"] == "ok"
    assert (usage.input_tokens, usage.output_tokens) == (
        line["prompt_tokens"],
        line["generated_tokens"],
    )
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    qwen.assert_last_prompt(usage.input_tokens, messages=messages)

    cut = create(client, input="Hi", max_output_tokens=3)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert cut.usage.output_tokens == 3
    qwen.say("")
    assert items(create(client, input="Hi")) == [("message", "")]


@both_ways
@pytest.mark.parametrize("chained", [False, True])
def test_a_tool_round_trip(qwen, create, chained):
    client = qwen.openai()
    question = {"role": "user", "content": [{"type": "input_text", "text": "Rain?"}]}
    calls = call_text("weather", town="Oslo", days=2) + "\n" + call_text("weather", town="Rome")
    qwen.say(thought("Look.") + "Wait.\n" + calls)
    tools = [{"type": "web_search"}, TOOL]
    first = create(client, input=[question], tools=tools, instructions="First only.")
    _, _, oslo, rome = first.output
    assert json.loads(oslo.arguments) == {"town": "Oslo", "days": 2}
    assert (rome.name, json.loads(rome.arguments)) == ("weather", {"town": "Rome"})

    outputs = [
        {"type": "function_call_output", "call_id": oslo.call_id, "output": "Wet"},
        {
            "type": "function_call_output",
            "call_id": rome.call_id,
            "output": [{"type": "input_text", "text": "Dry"}],
        },
    ]
    qwen.say("In Oslo.")
    if chained:
        second = create(client, input=outputs, tools=tools, previous_response_id=first.id)
    else:
        second = create(client, input=[question, *first.output, *outputs], tools=tools)
    assert second.output_text == "In Oslo."
    made = [{"function": {"name": c.name, "arguments": c.arguments}} for c in (oslo, rome)]
    messages = [
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": "Wait.", "reasoning": "Look.", "tool_calls": made},
        {"role": "tool", "content": "Wet"},
        {"role": "tool", "content": "Dry"},
    ]
    qwen.assert_last_prompt(second.usage.input_tokens, messages=messages, tools=[CHAT_TOOL])


@both_ways
def test_custom_tools_and_namespaces(qwen, create):
    client = qwen.openai()
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "namespace", "name": "sky", "description": "Above.", "tools": [TOOL]},
    ]
    qwen.say(call_text("patch", input='a\n"b"') + call_text("sky__weather", town="Oslo"))
    first = create(client, input="Go", tools=tools)
    patch, weather = first.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", 'a\n"b"')
    assert (weather.type, weather.namespace, weather.name) == ("function_call", "sky", "weather")

    output = {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done"}
    chained = create(client, input=[output], tools=tools, previous_response_id=first.id).usage
    resent = create(
        client, input=[{"role": "user", "content": "Go"}, *first.output, output], tools=tools
    ).usage
    assert resent.input_tokens == chained.input_tokens
    assert resent.input_tokens_details.cached_tokens == (resent.input_tokens - 1) // 16 * 16

    grammar |= {"syntax": "regex", "definition": "yes|no"}
    qwen.say(call_text("patch", input="maybe"))
    choice = {"type": "custom", "name": "patch"}
    (forced,) = create(client, input="Go", tools=tools, tool_choice=choice).output
    assert forced.input in ("yes", "no")


@both_ways
def test_a_call_that_breaks_off_is_no_item(qwen, create):
    qwen.say(call_text("weather", town="a long name " * 20))
    response = create(qwen.openai(), input="Go", tools=[TOOL], max_output_tokens=60)
    assert [item.type for item in response.output] == ["message"]
    assert response.status == "incomplete" and "weather" in response.output_text


def test_the_stream_helper_parses_a_format(qwen):
    class Verdict(pydantic.BaseModel):
        wet: bool

    qwen.say("Not JSON")
    options = {
        "model": "m",
        "input": "Rain?",
        "text_format": Verdict,
        "reasoning": {"effort": "none"},
    }
    with qwen.openai().responses.stream(**options) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        response = stream.get_final_response()
    assert response.output_parsed == Verdict.model_validate_json("".join(deltas))
    assert response.text.format.schema_["required"] == ["wet"]


def is_kept(client, response):
    try:
        whole(
            client, input="More", previous_response_id=response.id, store=False, max_output_tokens=1
        )
    except openai.BadRequestError as error:
        assert error.code == "previous_response_not_found"
        assert "previous_response_id" in error.message
        return False
    return True


def test_the_store_keeps_keys_apart_and_within_its_size(scripted_chat, tmp_path):
    keys = tmp_path / "keys"
    keys.write_text("one\ntwo\n")
    flags = ("--served-model-name=m", "--api-key-file", keys, "--response-store-mib=1")
    with scripted_chat("qwen3", *flags) as chat:
        chat.say("Yes")
        one, two = chat.openai("one"), chat.openai("two")
        with pytest.raises(openai.AuthenticationError):
            whole(chat.openai("three"), input="Hi")
        small = whole(one, input="Hi")
        assert small.store and is_kept(one, small) and not is_kept(two, small)
        unkept = whole(one, input="Hi", store=False)
        assert not unkept.store and not is_kept(one, unkept)

        def large(kib):
            # The template leaves out the reasoning of earlier turns, but the store holds it.
            part = {"type": "reasoning_text", "text": "x" * (kib << 10)}
            hello = {"role": "user", "content": "Hi"}
            return whole(two, input=[hello, {"type": "reasoning", "content": [part]}, hello])

        responses = [large(400) for _ in range(3)]
        assert [is_kept(two, response) for response in responses] == [False, True, True]
        assert not large(1100).store
        assert is_kept(one, small) and is_kept(two, responses[2])


@pytest.mark.parametrize("flag", ["--response-store-seconds=1", "--response-store-mib=0"])
def test_responses_expire(scripted_chat, flag):
    with scripted_chat("qwen3", "--served-model-name=m", flag) as chat:
        chat.say("Yes")
        client = chat.openai()
        response = whole(client, input="Hi")
        assert response.store == ("seconds" in flag)
        eventually(lambda: not is_kept(client, response))


def test_refusals_name_their_field(qwen):
    file = {"role": "user", "content": [{"type": "input_file", "file_id": "x"}]}
    for fields, words in [
        ({"input": None}, "input must have at least 1 message"),
        ({"input": 1}, "input must be a string or a list"),
        ({"input": [file]}, 'input[0].content[0].type is "input_file"'),
        ({"input": [{"role": "tool", "content": "x"}]}, "input[0].role must be"),
        ({"input": [{"role": "user", "text": "x"}]}, "input[0].content must be"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, 'input[0].type is "item_reference"'),
        (
            {"input": [{"type": "function_call_output", "output": ""}]},
            "input[0].call_id is missing",
        ),
        ({"input": "word " * 9000}, "prompt is too long"),
        ({"max_output_tokens": -1}, "max_output_tokens must be at least 0"),
        ({"temperature": -1}, "temperature must be"),
        ({"tools": {}}, "tools must be a list"),
        ({"tools": [CHAT_TOOL]}, "tools[0].name is missing"),
        ({"tools": [{"type": "fucntion", "name": "f"}]}, 'tools[0].type is "fucntion"'),
        ({"tools": [{"type": "function", "name": "f", "input_schema": {}}]}, "must be parameters"),
        ({"tools": [{"type": "web_search"}, TOOL, TOOL]}, "tools[2].name is that of an earlier"),
        ({"tools": [{"type": "namespace", "name": "n" * 257}]}, "tools[0].name may have at most"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema is missing"),
        ({"text": "json"}, "text must be an object"),
        ({"reasoning": "high"}, "reasoning must be an object"),
        ({"include": ["message.output_text.logprobs"]}, "include[0]"),
        ({"background": True}, '"background"'),
        ({"truncation": "auto"}, '"truncation"'),
        ({"messages": []}, '"messages"'),
    ]:
        status, answer = qwen.send("/v1/responses", {"input": "Hi", "stream": True} | fields)
        assert (status, answer["error"]["type"]) == (400, "invalid_request_error"), fields
        assert words in answer["error"]["message"]
