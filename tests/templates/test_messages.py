"""/v1/messages and its count_tokens, through Anthropic's SDK."""

import json
from contextlib import closing
from http.client import HTTPConnection

import anthropic
import pydantic
import pytest
from scripted import WEATHER, call_text, thought

TOOL = {"name": "weather", "description": "Looks out.", "input_schema": WEATHER}
CHAT_TOOL = {
    "type": "function",
    "function": {"name": "weather", "description": "Looks out.", "parameters": WEATHER},
}
HELLO = [{"role": "user", "content": "Hello, how is the weather?"}]
THINKING = {"type": "adaptive"}
OFF = {"enable_thinking": False}


def whole(client, max_tokens=500, **fields):
    return client.messages.create(model="m", max_tokens=max_tokens, **fields)


def streamed(client, max_tokens=500, **fields):
    with client.messages.stream(model="m", max_tokens=max_tokens, **fields) as stream:
        types = [event.type for event in stream]
        assert (types[0], *types[-2:]) == ("message_start", "message_delta", "message_stop")
        assert types.count("content_block_start") == types.count("content_block_stop")
        return stream.get_final_message()


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


both_ways = pytest.mark.parametrize("create", [whole, streamed])


@both_ways
def test_text_and_usage(qwen, create):
    client = qwen.anthropic()
    qwen.say('Grüße,\n"you"')
    system = [
        {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}
        for text in ("Be brief.", "Be kind.")
    ]
    first = create(client, system=system, messages=HELLO)
    assert [block.text for block in first.content] == ['Grüße,\n"you"']
    assert (first.stop_reason, first.model, first.usage.cache_read_input_tokens) == (
        "end_turn",
        "m",
        0,
    )
    (line,) = qwen.server.events("request", at_least=1)
    assert (first.id, first.usage.output_tokens) == (f"msg_{line['id']}", line["generated_tokens"])
    tokens = client.messages.count_tokens(model="m", system=system, messages=HELLO).input_tokens
    assert first.usage.input_tokens == tokens

    again = create(client, system=system, messages=HELLO).usage
    cached = (tokens - 1) // 16 * 16
    assert (again.cache_read_input_tokens, again.input_tokens) == (cached, tokens - cached)
    messages = [{"role": "system", "content": "Be brief.\nBe kind."}, *HELLO]
    qwen.assert_last_prompt(tokens, messages=messages, chat_template_kwargs=OFF)


@both_ways
def test_stop_reasons(scripted_chat, create):
    with scripted_chat("qwen3", "--served-model-name=m", "--max-context=128") as chat:
        client = chat.anthropic()
        chat.say("One, two. " * 100)
        stopped = create(client, messages=HELLO, stop_sequences=["never", "two"])
        assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "two")
        assert stopped.content[0].text == "One, "
        cut = create(client, messages=HELLO, max_tokens=3)
        assert (cut.stop_reason, cut.stop_sequence, cut.usage.output_tokens) == (
            "max_tokens",
            None,
            3,
        )
        assert create(client, messages=HELLO).stop_reason == "model_context_window_exceeded"
        chat.say("")
        assert [block.text for block in create(client, messages=HELLO).content] == [""]


@both_ways
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_round_trip_with_thinking(qwen, create, display):
    client = qwen.anthropic()
    options = {"tools": [TOOL], "thinking": THINKING | {"display": display}}
    qwen.say(thought("Look.") + "Wait.\n" + call_text("weather", town="Oslo", days=2))
    first = create(client, messages=HELLO, **options)
    thinking, text, call = first.content
    assert thinking.thinking == ("" if display == "omitted" else "Look.")
    assert (text.text, call.name, call.input) == ("Wait.", "weather", {"town": "Oslo", "days": 2})
    assert first.stop_reason == "tool_use"

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "No sky", "is_error": True}
    messages = [
        *HELLO,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    qwen.say("Sorry.")
    second = create(client, messages=messages, **options)
    assert second.content[0].text == "Sorry."
    assert second.usage.cache_read_input_tokens >= prompt_tokens(first) // 16 * 16
    count = client.messages.count_tokens(model="m", messages=messages, **options)
    made = {"function": {"name": "weather", "arguments": json.dumps(call.input)}}
    same = [
        *HELLO,
        {"role": "assistant", "content": "Wait.", "reasoning": "Look.", "tool_calls": [made]},
        {"role": "tool", "content": "Error: No sky"},
    ]
    assert count.input_tokens == prompt_tokens(second)
    qwen.assert_last_prompt(count.input_tokens, messages=same, tools=[CHAT_TOOL])


@both_ways
def test_a_call_that_breaks_off_is_no_block(qwen, create):
    qwen.say(call_text("weather", town="a long name " * 20))
    message = create(qwen.anthropic(), messages=HELLO, tools=[TOOL], max_tokens=60)
    assert ([block.type for block in message.content], message.stop_reason) == (
        ["text"],
        "max_tokens",
    )


def test_choices_formats_budgets_and_prefills(qwen):
    class Verdict(pydantic.BaseModel):
        wet: bool

    client = qwen.anthropic()
    qwen.say(call_text("weather", town="Oslo") + "\n" + call_text("weather", town="Rome"))
    for choice, calls in [
        ({"type": "auto"}, 2),
        ({"type": "any", "disable_parallel_tool_use": True}, 1),
        ({"type": "tool", "name": "weather"}, 1),
        ({"type": "none"}, 0),
    ]:
        content = whole(client, messages=HELLO, tools=[TOOL], tool_choice=choice).content
        assert [block.type for block in content].count("tool_use") == calls

    parsed = client.messages.parse(model="m", max_tokens=200, messages=HELLO, output_format=Verdict)
    assert isinstance(parsed.parsed_output, Verdict)

    qwen.say(thought("on and " * 30))
    limited = whole(client, messages=HELLO, thinking={"type": "enabled", "budget_tokens": 9})
    assert limited.usage.output_tokens_details.thinking_tokens == 9 + 2  # With both markers.

    qwen.say(" cold.")
    messages = [*HELLO, {"role": "assistant", "content": "It is"}]
    rest = whole(client, messages=messages)
    assert rest.content[0].text == " cold."
    qwen.assert_last_prompt(prompt_tokens(rest), messages=messages, continue_final_message=True)


def test_a_deferred_tool_is_loaded_without_losing_the_cache(scripted_chat):
    search = {"name": "search", "input_schema": {"type": "object"}}
    tools = [TOOL | {"defer_loading": True}, search]
    with scripted_chat("qwen3_6", "--served-model-name=m") as chat:
        client = chat.anthropic()
        chat.say("<tool_call>\n<function=search>\n</function>\n</tool_call>")
        first = whole(client, messages=HELLO, tools=[search])
        found = [{"type": "tool_reference", "tool_name": "weather"}]
        result = {"type": "tool_result", "tool_use_id": first.content[0].id, "content": found}
        messages = [
            *HELLO,
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": [result]},
        ]
        arguments = "<parameter=town>\n1\n</parameter>\n<parameter=days>\n2\n</parameter>"
        chat.say(f"<tool_call>\n<function=weather>\n{arguments}\n</function>\n</tool_call>")
        second = whole(client, messages=messages, tools=tools)
        assert second.content[0].input == {"town": "1", "days": 2}  # Its schema gave the types.
        assert second.usage.cache_read_input_tokens >= prompt_tokens(first) // 16 * 16
        assert second.usage.input_tokens > len(chat.tokenizer.encode(json.dumps(WEATHER)))


def test_keys(scripted_chat, tmp_path):
    keys = tmp_path / "keys"
    keys.write_text("right\n")
    with scripted_chat("qwen3", "--served-model-name=m", "--api-key-file", keys) as chat:
        chat.say("Yes")
        assert whole(chat.anthropic("right"), messages=HELLO).content[0].text == "Yes"
        with pytest.raises(anthropic.AuthenticationError) as caught:
            whole(chat.anthropic("wrong"), messages=HELLO)
        assert caught.value.body["error"]["type"] == "authentication_error"
        for path, body in [
            ("/v1/messages/count_tokens", {"messages": HELLO}),
            ("/tokenize", {"prompt": "a"}),
            ("/detokenize", {"tokens": [1]}),
        ]:
            assert chat.send(path, body)[0] == 401
            assert chat.send(path, body, {"Authorization": "Bearer right"})[0] == 200
        assert chat.server.metric("nibble_requests_total", 'outcome="refused"') == 1


def test_refusals_have_anthropics_shape_and_name_their_field(qwen):
    def refusal(status, answer):
        assert answer.keys() == {"type", "error"} and answer["type"] == "error"
        return status, answer["error"]["type"], answer["error"]["message"]

    def blocks(role, *content):
        return {"messages": [{"role": role, "content": content}]}

    call = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    for fields, words in [
        ({"messages": []}, "messages must have at least 1 message"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role must be"),
        ({"messages": [{"role": "user"}]}, "messages[0].content must be"),
        (blocks("user", {"type": "document"}), 'messages[0].content[0].type is "document"'),
        (blocks("user", {"type": "tool_result"}), "content[0].tool_use_id is missing"),
        (blocks("user", {"type": "tool_reference", "tool_name": "f"}), "content[0].tool_name"),
        (blocks("user", call), 'content[0].type is "tool_use"'),
        (blocks("assistant", call | {"input": [1]}), "content[0].input must be an object"),
        (blocks("assistant", call), "has no tool_result"),
        ({"system": 1}, "system must be"),
        ({"stop_sequences": [""]}, "stop_sequences[0] must have"),
        ({"thinking": {"type": "on"}}, "thinking.type must be"),
        ({"thinking": {"type": "enabled", "budget_tokens": -2}}, "thinking.budget_tokens must be"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
        ({"tools": [{"name": "f", "parameters": WEATHER}]}, "must be input_schema"),
        ({"tool_choice": "auto"}, "tool_choice must be an object"),
        ({"n": 2}, '"n"'),
    ]:
        for path in ("/v1/messages", "/v1/messages/count_tokens"):
            status, kind, message = refusal(*qwen.send(path, {"messages": HELLO} | fields))
            assert (status, kind) == (400, "invalid_request_error") and words in message

    long = {"messages": [{"role": "user", "content": "word " * 9000}], "stream": True}
    assert refusal(*qwen.send("/v1/messages", long))[2].startswith("prompt is too long")
    for (path, body, method), expected in [
        (("/v1/messages", b"{", "POST"), (400, "invalid_request_error")),
        (("/v1/messages", {"messages": HELLO, "model": "x"}, "POST"), (404, "not_found_error")),
        (("/v1/messages/batches", {}, "POST"), (404, "not_found_error")),
        (("/v1/messages", b"", "GET"), (405, "invalid_request_error")),
    ]:
        assert refusal(*qwen.send(path, body, method=method))[:2] == expected
    with closing(HTTPConnection(qwen.server.http_address)) as connection:
        headers = {"Content-Length": str(33 << 20), "x-request-id": "mine"}
        connection.request("POST", "/v1/messages?beta=true", headers=headers)
        response = connection.getresponse()
        assert refusal(response.status, json.load(response))[:2] == (413, "request_too_large")
        assert response.headers["x-request-id"] == "mine"
