"""The budget for reasoning, the server's defaults, and the options and routes for tokens."""

import json
import subprocess

import pytest
from scripted import thought

from server_process import DEFAULT_BIN

HELLO = [{"role": "user", "content": "Hello"}]
CHAT = "/v1/chat/completions"


def ids(chat, text):
    return chat.tokenizer.encode(text, add_special_tokens=False).ids


def start_of(chat, text, tokens):
    return chat.tokenizer.decode(ids(chat, text)[:tokens]).strip()


@pytest.mark.parametrize(
    ("name", "opening"), [("qwen3", "<think>"), ("qwen3_6", ""), ("gemma4", "<|channel>")]
)
def test_a_budget_closes_the_reasoning(scripted_chat, name, opening):
    label = "thought\n" if name == "gemma4" else ""
    endless = label + "on and " * 40
    request = {"messages": HELLO, "chat_template_kwargs": {"enable_thinking": True}}
    with scripted_chat(name) as chat:
        chat.say(opening + endless)
        for budget in (0, 12, 30):
            answer = chat.whole(request | {"thinking_token_budget": budget})
            assert answer["reasoning"] == start_of(chat, endless, budget).removeprefix(label)
            assert answer["content"].endswith("on and ") and answer["finish_reason"] == "stop"
        assert chat.whole(request | {"reasoning_budget": -1})["content"] == ""

        choice = {"structured_outputs": {"choice": ["yes", "no"]}, "reasoning_budget": 12}
        answer = chat.whole(request | choice)
        assert answer["reasoning"] == start_of(chat, endless, 12).removeprefix(label)
        assert answer["content"] in ("yes", "no")


def test_a_budget_leaves_other_answers_alone(qwen):
    for script in (thought("Hm.") + "word " * 40, "No <think> here, " + "word " * 40):
        qwen.say(script)
        free = qwen.whole({"messages": HELLO})
        assert qwen.whole({"messages": HELLO, "thinking_token_budget": 8}) == free
    for fields, words in [
        ({"thinking_token_budget": -2}, "thinking_token_budget must be"),
        ({"thinking_token_budget": 1, "ignore_eos": True}, "ignore_eos cannot be used"),
    ]:
        assert words in qwen.post({"messages": HELLO} | fields, status=400)


def test_defaults_fill_only_what_a_request_leaves_out(scripted_chat):
    defaults = {
        "max_tokens": 20,
        "temperature": 0,
        "thinking_token_budget": 3,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    with scripted_chat("qwen3", "--request-defaults", json.dumps(defaults)) as chat:

        def tokens(**fields):
            return chat.ask("/tokenize", messages=HELLO, **fields)["tokens"]

        chat.say("word " * 40)
        off, on = (tokens(chat_template_kwargs={"enable_thinking": on}) for on in (False, True))
        assert tokens() == tokens(chat_template_kwargs={"other": 1}) == off != on
        assert tokens(reasoning_effort="high") == on
        assert list(chat.server.call("Tokenize", chat={"messages": HELLO}).token_ids) == off

        usage = chat.ask(CHAT, messages=HELLO)["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(off), 20)
        assert chat.ask(CHAT, messages=HELLO, max_tokens=30)["usage"]["completion_tokens"] == 30
        assert chat.ask("/v1/completions", prompt="a")["usage"]["completion_tokens"] == 20
        assert chat.ask("/v1/responses", input="a")["usage"]["output_tokens"] == 20
        assert chat.server.generate(prompt="a", ignore_eos=True).usage.generated_tokens == 20

        chat.say(thought("on and " * 40))
        usage = chat.ask("/v1/messages", messages=HELLO, thinking={"type": "adaptive"})["usage"]
        assert usage["output_tokens_details"]["thinking_tokens"] == 3 + 2

        # Without a script the tokens depend on the seed, unless they are greedy.
        chat.say("", ends=False)
        for fields, answers in [({}, 1), ({"temperature": 1}, 2)]:
            replies = (chat.server.generate(prompt="a", seed=seed, **fields) for seed in (1, 2))
            assert len({tuple(reply.token_ids) for reply in replies}) == answers


@pytest.mark.parametrize(
    ("flag", "value", "words"),
    [
        ("--request-defaults", "temperature=1", "must be a JSON object"),
        ("--request-defaults", '{"temprature": 1}', 'has "temprature", but takes only'),
        ("--request-defaults", '{"top_p": 2}', "top_p must be above 0"),
        ("--request-defaults", '{"max_tokens": 0}', "max_tokens must be at least 1"),
        ("--request-defaults", '{"chat_template_kwargs": {"tools": []}}', "must not set tools"),
        ("--config-overrides", "[]", "must be a JSON object"),
    ],
)
def test_bad_json_flags_stop_the_start(flag, value, words):
    command = [DEFAULT_BIN / "nibble-server", "--model=none", flag, value]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 2 and flag in done.stderr and words in done.stderr


def test_tokenize_and_detokenize(qwen):
    text = "Grüße<|im_end|> 日本"
    expected = qwen.tokenizer.encode(text).ids
    assert qwen.ask("/tokenize", model="m", prompt=text) == {
        "count": len(expected),
        "max_model_len": 8192,
        "tokens": expected,
        "token_strs": None,
    }
    bare = qwen.ask("/tokenize", prompt=text, add_special_tokens=False, return_token_strs=True)
    assert bare["tokens"] == ids(qwen, text) != expected
    assert len(bare["token_strs"]) == bare["count"] and "<|im_end|>" in bare["token_strs"]
    assert qwen.ask("/detokenize", tokens=bare["tokens"]) == {"prompt": text}
    assert qwen.ask("/tokenize", prompt="", add_special_tokens=False)["tokens"] == []

    chat = qwen.ask("/tokenize", messages=HELLO, add_generation_prompt=False)["tokens"]
    assert qwen.ask("/detokenize", tokens=chat)["prompt"] == "<|im_start|>user\nHello<|im_end|>\n"
    for path, body, status, words in [
        ("/tokenize", {}, 400, "exactly one of prompt and messages"),
        ("/tokenize", {"prompt": [1]}, 400, "prompt must be a string"),
        ("/tokenize", {"prompt": "a", "model": "x"}, 404, '"x" is not served'),
        ("/tokenize", {"prompt": "a", "content": "b"}, 400, '"content"'),
        ("/detokenize", {}, 400, "tokens is missing"),
        ("/detokenize", {"tokens": [-1]}, 400, "tokens must hold token ids"),
    ]:
        got, answer = qwen.send(path, body)
        assert got == status and words in answer["error"]["message"]


def test_special_tokens_and_truncation(qwen):
    def count(path, **fields):
        return qwen.ask(path, **{"max_tokens": 1} | fields)["usage"]["prompt_tokens"]

    def echo(**fields):
        return qwen.ask("/v1/completions", echo=True, max_tokens=0, **fields)["choices"][0]["text"]

    text = "one two three four"
    bare = ids(qwen, text)
    assert count("/v1/completions", prompt=text) == len(bare) + 1
    assert count("/v1/completions", prompt=text, add_special_tokens=False) == len(bare)
    assert count(CHAT, messages=HELLO, add_special_tokens=True) == count(CHAT, messages=HELLO) + 1

    for prompt in (text, bare):
        assert echo(prompt=prompt, truncate_prompt_tokens=3) == qwen.tokenizer.decode(bare[-3:])
        assert echo(prompt=prompt, truncate_prompt_tokens=99) == text
    assert count(CHAT, messages=HELLO, truncate_prompt_tokens=5) == 5
    for prompt in (text * 20_000, bare * 9000):
        assert (
            count("/v1/completions", prompt=prompt, truncate_prompt_tokens=-1, max_tokens=92)
            == 8100
        )
        status, answer = qwen.send("/v1/completions", {"prompt": prompt})
        assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
        assert answer["error"]["message"].startswith("prompt is too long")
    assert "truncate_prompt_tokens must be" in qwen.post(
        {"messages": HELLO, "truncate_prompt_tokens": 0}, status=400
    )


def test_a_reply_has_the_request_id_of_its_log_line(qwen):
    qwen.say("Yes")
    client = qwen.openai()
    given = ["", "mine-1", "x" * 257]
    replies = [
        client.chat.completions.create(
            model="m", messages=HELLO, extra_headers={"x-request-id": id}
        )._request_id
        for id in given
    ]
    assert replies[1] == "mine-1" and replies[0] != replies[2] and replies[2].startswith("req_")
    assert [line["x_request_id"] for line in qwen.server.events("request", at_least=3)] == replies
    assert client.models.list()._request_id.startswith("req_")
