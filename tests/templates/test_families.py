"""Published chat templates give the ids of transformers' apply_chat_template.

The trl package collects them. The tokenizers lose no byte, so equal ids are equal texts.
"""

import collections

import grpc
import jinja2
import pytest
from conversations import FOLDER, NAMES_OF_TEMPLATES, Conversations, as_chat
from transformers import PreTrainedTokenizerFast


def ids_or_error(server, case):
    try:
        return list(server.call("Tokenize", chat=as_chat(**case)).token_ids)
    except grpc.RpcError as error:
        assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
        return error.details()


def hides_tools(reference):
    """Whether the template has no place for the tools, which the server then describes itself."""
    question = [{"role": "user", "content": "Hello"}]
    tools = [Conversations(0).tool("look_up")]
    return "look_up" not in reference.apply_chat_template(question, tools=tools, tokenize=False)


def test_every_family_is_there():
    wanted = {"gemma3", "gemma4", "llama3_1", "mistral_v2", "qwen2_5", "qwen3", "qwen3_coder"}
    wanted |= {"qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8"}
    assert wanted <= set(NAMES_OF_TEMPLATES)


@pytest.mark.parametrize("name", NAMES_OF_TEMPLATES)
def test_random_conversations(serve_template, name):
    with serve_template((FOLDER / f"{name}.jinja").read_text()) as (server, folder):
        reference = PreTrainedTokenizerFast.from_pretrained(folder)
        rendered = 0
        hides = hides_tools(reference)
        for seed in range(120 if hides else 60):
            case = Conversations(seed).make()
            actual = ids_or_error(server, case)
            try:
                expected = reference.apply_chat_template(**case, return_dict=False)
            except (jinja2.TemplateError, TypeError, ValueError) as error:
                # The server repairs what it can, and passes on the words of raise_exception.
                if isinstance(actual, str) and type(error) is jinja2.TemplateError:
                    assert str(error) in actual
                continue
            assert not isinstance(actual, str), f"seed {seed}: {actual}"
            if hides and case["tools"]:
                assert '"look_up"' in reference.decode(actual), f"seed {seed}"
                continue
            assert reference.decode(actual) == reference.decode(expected), f"seed {seed}"
            assert actual == expected, f"seed {seed}"
            rendered += 1
        assert rendered >= 15


@pytest.mark.parametrize(
    "name", ["gemma4", "llama3_1", "mistral_v2", "qwen2_5", "qwen3_coder", "qwen3_8"]
)
def test_no_field_can_spell_a_control_token(serve_template, name):
    template = (FOLDER / f"{name}.jinja").read_text()
    with serve_template(template) as (server, folder):
        reference = PreTrainedTokenizerFast.from_pretrained(folder)
        controls = {
            id_: token.content
            for id_, token in reference.added_tokens_decoder.items()
            if token.special or token.content in template
        }
        # Gemma's template looks for these two, and drops the text between them.
        tags = [tag for tag in controls.values() if "channel" not in tag]
        rendered = 0
        hides = hides_tools(reference)
        for seed in range(60):
            case = Conversations(seed, tags).make()
            actual = ids_or_error(server, case)
            try:
                text = reference.apply_chat_template(**case, tokenize=False)
            except (jinja2.TemplateError, TypeError, ValueError):
                text = None  # The server may have repaired it.
            if isinstance(actual, str):
                continue
            if text is not None and not (hides and case["tools"]):
                assert reference.decode(actual) == text
            harmless = Conversations(seed, [f"tag{index}" for index in range(len(tags))]).make()
            expected = ids_or_error(server, harmless)
            counts = [collections.Counter(map(controls.get, ids)) for ids in (actual, expected)]
            for count in counts:
                del count[None]
            assert counts[0] == counts[1], f"seed {seed}"
            rendered += 1
        assert rendered >= 15
