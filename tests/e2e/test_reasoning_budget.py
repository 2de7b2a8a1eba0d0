"""A budget for reasoning on a real back end, with a marker that takes several tokens."""

import json

import pytest

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}<think>"


@pytest.mark.parametrize("budget", [30, 31, 32])
def test_the_budget_holds_against_drafts(serve, tmp_path, budget):
    """The model says one token over and over, so every draft is right until the budget ends."""
    template = tmp_path / "template"
    template.write_text(TEMPLATE)
    defaults = json.dumps({"thinking_token_budget": budget})
    flags = ("--chat-template", template, "--request-defaults", defaults)
    with serve("llama-bf16", *flags, "--draft=lookup", "--draft-tokens=4") as server:
        token = server.call("Tokenize", prompt="a").token_ids[-1]
        chat = {"messages": [{"role": "user", "content": "Hello"}]}
        answer = server.generate(chat=chat, max_tokens=60, logit_bias={token: 100})
        marker = [other for other in answer.token_ids if other != token]
        assert server.call("Detokenize", token_ids=marker).text == "</think>"
        assert answer.token_ids[budget : budget + len(marker)] == marker
        assert (answer.reasoning, answer.text) == ("a" * budget, "a" * (60 - budget - len(marker)))
        assert server.metric("nibble_draft_accepted_tokens_total") > 0
