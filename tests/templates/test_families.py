"""Published chat templates give the ids of transformers' apply_chat_template.

The trl package collects them. The tokenizers lose no byte, so equal ids are equal texts.
"""

import collections

import grpc
import jinja2
import pytest
from conversations import FOLDER, Conversations, as_chat
from transformers import PreTrainedTokenizerFast

# The families that nibble serves, and the models that borrow their architectures.
PREFIXES = ("deepseek_r1", "gemma", "llama", "mistral", "phi", "qwen", "smollm")
NAMES = sorted(
    path.stem
    for path in FOLDER.glob("*.jinja")
    if path.stem.startswith(PREFIXES) and not path.stem.endswith("_training")
)


def ids_or_error(server, case):
    try:
        return list(server.call("Tokenize", chat=as_chat(**case)).token_ids)
    except grpc.RpcError as error:
        assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
        return error.details()


def test_every_family_is_there():
    wanted = {"gemma3", "gemma4", "llama3_1", "mistral_v2", "qwen2_5", "qwen3", "qwen3_coder"}
    wanted |= {"qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8"}
    assert wanted <= set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_random_conversations(serve_template, name):
    with serve_template((FOLDER / f"{name}.jinja").read_text()) as (server, folder):
        reference = PreTrainedTokenizerFast.from_pretrained(folder)
        rendered = 0
        for seed in range(60):
            case = Conversations(seed).make()
            actual = ids_or_error(server, case)
            try:
                expected = reference.apply_chat_template(**case, return_dict=False)
            except (jinja2.TemplateError, TypeError, ValueError) as error:
                assert isinstance(actual, str), f"seed {seed}: {error}"
                if type(error) is jinja2.TemplateError:  # From raise_exception.
                    assert str(error) in actual
                continue
            assert not isinstance(actual, str), f"seed {seed}: {actual}"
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
        for seed in range(60):
            case = Conversations(seed, tags).make()
            actual = ids_or_error(server, case)
            if isinstance(actual, str):
                continue
            assert reference.decode(actual) == reference.apply_chat_template(**case, tokenize=False)
            harmless = Conversations(seed, [f"tag{index}" for index in range(len(tags))]).make()
            expected = reference.apply_chat_template(**harmless, return_dict=False)
            counts = [collections.Counter(map(controls.get, ids)) for ids in (actual, expected)]
            for count in counts:
                del count[None]
            assert counts[0] == counts[1], f"seed {seed}"
            rendered += 1
        assert rendered >= 15
