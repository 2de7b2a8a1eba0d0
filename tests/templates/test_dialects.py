"""Each dialect's grammar agrees with its parser, and every template takes an agent's history."""

import json

import jsonschema
import pytest
from conversations import NAMES_OF_TEMPLATES

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"enum": ["PAR", "ROM"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 3},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
# No grammar can enforce this.
UNENFORCEABLE = {"type": "object", "properties": {"a": {"$ref": "other.json"}}}
QUESTION = [{"role": "user", "content": "Go on."}]

JSON = '{"name": "NAME", "arguments": {"city": "ROM", "days": DAYS}}'
XML = "<function=NAME>\n<parameter=city>\nROM\n</parameter>\n<parameter=days>\nDAYS\n</parameter>\n"
GEMMA = '<|tool_call>call:NAME{city:<|"|>ROM<|"|>,days:DAYS}<tool_call|>'
# A template and flags, what the model writes first, a call, and the marker that a forced call has.
DIALECTS = {
    "hermes": ("qwen3", (), "<think>\nHm.\n</think>\n\n", f"<tool_call>\n{JSON}\n</tool_call>", ""),
    "qwen-xml": (
        *("qwen3_6", (), "Hm.\n</think>\n\n"),
        *(f"<tool_call>\n{XML}</function>\n</tool_call>", "<function="),
    ),
    "gemma4": ("gemma4_v10", (), "", GEMMA, "<|tool_call>call:"),
    "llama3": ("llama3_1", (), "", JSON.replace("arguments", "parameters"), ""),
    "mistral": ("mistral_nemo", (), "", f"[TOOL_CALLS][{JSON}]", "[TOOL_CALLS]"),
    "mistral-args": (
        *("mistral_medium_3_5", (), ""),
        *('[TOOL_CALLS]NAME[ARGS]{"city": "ROM", "days": DAYS}', "[ARGS]"),
    ),
    "granite": ("smollm2", ("--chat-dialect", "granite"), "", f"<tool_call>[{JSON}]", "tool_call"),
    "json": ("gemma3", (), "", JSON, ""),
}


def tool(name, parameters, **more):
    function = {"name": name, "description": f"About {name}.", "parameters": parameters}
    return {"type": "function", "function": function | more}


def allowed(mode, name):
    tools = [{"type": "function", "function": {"name": name}}]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_calls_under_a_grammar(scripted_chat, dialect):
    template, flags, start, call, marker = DIALECTS[dialect]
    tools = [tool("weather", WEATHER, strict=True), tool("loose", UNENFORCEABLE)]
    request = {"messages": QUESTION, "tools": tools}
    named = {"type": "function", "function": {"name": "weather"}}

    with scripted_chat(template, *flags) as chat:

        def calls(name, days, **more):
            chat.say(start + call.replace("NAME", name).replace("DAYS", str(days)))
            return chat.whole(request | more)["calls"]

        # A sound call passes unchanged.
        choices = ("auto", "required", named, allowed("auto", "weather"))
        for choice in choices:
            assert calls("weather", 2, tool_choice=choice) == [
                ["weather", {"city": "ROM", "days": 2}]
            ]
            assert chat.streamed(request | {"tool_choice": choice})["finish_reason"] == "tool_calls"
        for name in ("loose", "unlisted"):
            assert calls(name, 7) == [[name, {"city": "ROM", "days": 7}]]
        assert calls("loose", 7, tool_choice="required") == [["loose", {"city": "ROM", "days": 7}]]
        chat.say(start + "No call.")
        assert chat.whole(request)["content"] == "No call."

        # Any other is held to its schema, or to the allowed tools.
        for choice in choices:
            ((name, arguments),) = calls(
                "weather", 7, tool_choice=choice, parallel_tool_calls=False
            )
            jsonschema.validate(arguments, WEATHER)
        assert "loose" not in dict(calls("loose", 2, tool_choice=allowed("auto", "weather")))
        assert calls("weather", 2, tool_choice="none") == []

        # A model that writes at random is forced into its own syntax.
        chat.say(start, ends=False)
        grpc_tool = {"name": "weather", "parameters_json": json.dumps(WEATHER)}
        forced = {"messages": QUESTION, "tools": [grpc_tool], "tool_choice": {"name": "weather"}}
        for seed in range(10):
            answer = chat.server.generate(chat=forced, seed=seed, max_tokens=6000)
            if answer.reasoning not in ("", "Hm."):
                continue
            (made,) = answer.tool_calls
            jsonschema.validate(json.loads(made.arguments_json), WEATHER)
            assert not answer.text
            assert marker in chat.tokenizer.decode(list(answer.token_ids), False)

        tools[1]["function"]["strict"] = True
        assert "tools[1].parameters" in chat.post(request, status=400)


def calling(*calls):
    calls = [
        {"id": id_, "type": "function", "function": {"name": "weather", "arguments": arguments}}
        for id_, arguments in calls
    ]
    return {"role": "assistant", "tool_calls": calls}


def said(role, word, **more):
    return {"role": role, "content": word} | more


HISTORIES = [
    [said("system", "word1"), said("developer", "word2"), said("user", "word3")],
    [
        said("user", "word1"),
        said("assistant", "word2"),
        said("system", "word3"),
        said("user", "word4"),
    ],
    [said("assistant", "word1"), said("user", "word2"), said("user", "word3")],
    [said("user", "word1"), said("assistant", ""), said("user", "word2")],
    [
        said("user", "word1"),
        calling(("call_0123456789", '{"city": "word2'), ("toolu_01-x", "word3")),
        said("tool", "word4", tool_call_id="call_0123456789"),
        said("tool", "word5", tool_call_id="toolu_01-x"),
        said("user", "word6"),
    ],
    [said("user", "word1"), calling(("abcdefghi", '{"city": "word2"}')), said("user", "word3")],
    [said("user", "word1"), said("tool", "word2", tool_call_id="abcdefghi")],
    [said("system", "word1"), said("tool", "word2", tool_call_id="a"), said("user", "word3")],
]
# These render a late system message or an earlier call as nothing, as they do in transformers.
TAKE_MORE_THAN_THEY_SHOW = ("qwen3_vl", "smollm3", "smollm3_v2")


@pytest.mark.parametrize("name", NAMES_OF_TEMPLATES)
def test_an_agents_history_is_answered(scripted_chat, name):
    with scripted_chat(name) as chat:
        for messages in HISTORIES:
            request = {"messages": messages, "tools": [tool("weather", WEATHER)]}
            chat.post(request | {"reasoning_effort": "high", "max_tokens": 1})
            # Gemma 4 renders a result without a call as nothing, as it does in transformers.
            is_orphan = "tool_call_id" in str(messages) and "tool_calls" not in str(messages)
            if name in TAKE_MORE_THAN_THEY_SHOW or (is_orphan and name.startswith("gemma4")):
                continue
            prompt = chat.prompt(request)
            words = [f"word{index}" for index in range(7) if f"word{index}" in str(messages)]
            assert [word for word in [*words, "About weather."] if word not in prompt] == []


def test_a_strict_xml_call_may_lack_closing_tags(scripted_chat):
    strings = {"properties": {"path": {"type": "string"}, "text": {"type": "string"}}}
    tools = [tool("save", strings | {"required": ["path", "text"]}, strict=True)]
    call = "<function=save>\n<parameter=path>\na\n<parameter=text>\nb\n</function>\nc\n</function>"
    with scripted_chat("qwen3_coder") as chat:
        chat.say(f"<tool_call>\n{call}\n</tool_call>")
        answer = chat.whole({"messages": QUESTION, "tools": tools})
    assert answer["calls"] == [["save", {"path": "a", "text": "b\n</function>\nc"}]]


@pytest.mark.parametrize("strict", [False, True])
def test_an_xml_value_comes_back_as_written(scripted_chat, strict):
    properties = {"text": {"type": "string"}, "level": {"enum": ["1", "None", 3, None]}}
    request = {
        "messages": QUESTION,
        "tools": [tool("f", {"properties": properties}, strict=strict)],
    }
    texts = ["<cfg><parameter>1</parameter></cfg>", 'x = "</parameter>";', "End with </parameter>"]
    cases = [("text", text, text) for text in [*texts, "Use <function=F> and <parameter=K> tags"]]
    cases += [("level", "1", "1"), ("level", "None", "None"), ("level", "3", 3)]
    with scripted_chat("qwen3_coder") as chat:

        def calls(parameters, choice):
            chat.say(f"<tool_call>\n<function=f>\n{parameters}\n</function>\n</tool_call>")
            return chat.whole(request | {"tool_choice": choice})["calls"]

        for choice in ("auto", "required"):
            for key, text, value in cases:
                written = f"<parameter={key}>\n{text}\n</parameter>"
                assert calls(written, choice) == [["f", {key: value}]]
            written = "<parameter=text>\na</parameter>\n<parameter=level>\n3</parameter>"
            assert calls(written, choice) == [["f", {"text": "a", "level": 3}]]


def test_a_strict_tool_leaves_the_others_calls_alone(scripted_chat):
    tools = [tool("weather", WEATHER, strict=True), tool("save", {"type": "object"})]
    with scripted_chat("qwen2_5") as chat:
        for call, arguments in [
            ('{"arguments": {"path": "a"}, "name": "save"}', {"path": "a"}),
            ('{"name": "save", "arguments": {"path": "a\nb"}}', {"path": "a\nb"}),
            ('{"name": "save", "arguments": {"path": "<tool_call>a"}}', {"path": "<tool_call>a"}),
            ('{"name": "save"}', {}),
        ]:
            chat.say(f"<tool_call>\n{call}\n</tool_call>")
            answer = chat.whole({"messages": QUESTION, "tools": tools})
            assert answer["calls"] == [["save", arguments]]


@pytest.mark.parametrize(
    ("template", "marker"), [("llama3_1", "<|python_tag|>"), ("gemma3", "<tool_call>")]
)
def test_a_strict_tool_leaves_text_alone_where_calls_have_no_marker(
    scripted_chat, template, marker
):
    request = {"messages": QUESTION, "tools": [tool("weather", WEATHER, strict=True)]}
    invalid = JSON.replace("NAME", "weather").replace("DAYS", "7")
    with scripted_chat(template) as chat:
        for text in [
            'User: {"name": "weather", "age": 3}',
            '{"name": "weather", "age": 3}',
            '{"parameters": {"days": 7}, "name": "weather"}',
            f"Never write {invalid}.",
        ]:
            chat.say(text)
            answer = chat.whole(request)
            assert (answer["content"], answer["calls"]) == (text, [])
        chat.say(f"I will look. {marker}{invalid}")
        ((_, arguments),) = chat.whole(request | {"parallel_tool_calls": False})["calls"]
        jsonschema.validate(arguments, WEATHER)
