"""Output formats through OpenAI's SDK, on the real server and a real model."""

import datetime
import decimal
import enum
import ipaddress
import pathlib
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import grpc
import openai
import pydantic
import pytest
from pydantic import BaseModel, Field

from recorded import SMOLLM2

GREEDY = {"model": "m", "temperature": 0, "max_tokens": 80}
AN_ID = "123e4567-e89b-42d3-a456-426614174000"


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Chain(BaseModel):
    next: "Chain | None"


# Each type has a value for the prompt to suggest.
FIELDS = {
    "str": (str, "hello"),
    "int": (int, 42),
    "float": (float, 2.5),
    "bool": (bool, True),
    "bytes": (bytes, "abc"),
    "optional": (int | None, 7),
    "union": (int | str, 7),
    "literal": (Literal["a", 1], "a"),
    "enum": (Colour, "green"),
    "length": (Annotated[str, Field(min_length=1, max_length=8)], "hello"),
    "pattern": (Annotated[str, Field(pattern=r"^[A-Z]{3}-\d+$")], "ABC-12"),
    "bounds": (Annotated[float, Field(gt=0, le=1)], 0.0003),
    "multiple": (Annotated[int, Field(multiple_of=5)], 25),
    "positive": (pydantic.PositiveInt, 3),
    "decimal": (decimal.Decimal, "1.25"),
    "money": (Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)], "19.99"),
    "date": (datetime.date, "2024-02-29"),
    "time": (datetime.time, "10:30:00Z"),
    "datetime": (datetime.datetime, "2024-02-29T10:30:00Z"),
    "timedelta": (datetime.timedelta, "PT1H30M"),
    "uuid": (uuid.UUID, AN_ID),
    "uuid4": (pydantic.UUID4, AN_ID),
    "url": (pydantic.AnyUrl, "https://example.com/a"),
    "http_url": (pydantic.HttpUrl, "https://example.com/a"),
    "email": (Annotated[str, Field(json_schema_extra={"format": "email"})], "ann@example.com"),
    "ipv4": (ipaddress.IPv4Address, "192.0.2.1"),
    "ipv6": (ipaddress.IPv6Address, "2001:db8::1"),
    "any_ip": (pydantic.IPvAnyAddress, "192.0.2.1"),
    "network": (ipaddress.IPv4Network, "192.0.2.0/24"),
    "path": (pathlib.Path, "/tmp/a"),
    "secret": (pydantic.SecretStr, "hello"),
    "regex": (re.Pattern, "a+"),
    "list": (list[int], [1, 2]),
    "set": (set[str], ["a", "b"]),
    "frozenset": (frozenset[Colour], ["red", "green"]),
    "tuple": (tuple[int, str], [1, "a"]),
    "dict": (dict[str, int], {"a": 1}),
    "described": (Annotated[Cat, Field(description="A cat.")], {"kind": "cat"}),
    "tagged": (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog"}),
    "recursive": (Chain, {"next": None}),
}


@pytest.fixture(scope="module", params=[SMOLLM2])
def server(serve, request):
    with serve(request.param, "--served-model-name", "m", "--max-context", 2048) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    url = f"http://{server.http_address}/v1"
    with openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client:
        yield client


def test_the_sdk_parses_every_pydantic_type(client):
    def parse(name):
        kind, example = FIELDS[name]
        model = pydantic.create_model(name, value=(kind, ...))
        text = pydantic.TypeAdapter(dict).dump_json({"value": example}).decode()
        messages = [{"role": "user", "content": f"Repeat this JSON exactly: {text}"}]
        answer = client.chat.completions.parse(messages=messages, response_format=model, **GREEDY)
        return answer.choices[0].message.parsed == model.model_validate_json(text)

    # `parse` raises unless an answer is valid. So small a model does not repeat every value.
    with ThreadPoolExecutor(len(FIELDS)) as pool:
        assert sum(pool.map(parse, FIELDS)) > len(FIELDS) * 3 / 4


def ask(client, max_tokens, **fields):
    messages = [{"role": "user", "content": "Hi"}]
    return client.chat.completions.create(
        messages=messages, **GREEDY | {"max_tokens": max_tokens}, **fields
    )


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "value", "schema": schema}}


def test_a_choice_that_the_tokens_cannot_spell_is_the_callers_error(server, client):
    choices = ["yes", "a\x1db"]
    with pytest.raises(openai.BadRequestError, match="choice 1 .* cannot spell"):
        ask(client, 4, extra_body={"structured_outputs": {"choice": choices}})
    with pytest.raises(grpc.RpcError, match="choice 1 .* cannot spell") as raised:
        server.generate(prompt="Hi", output_format={"choices": choices})
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_format_that_fails_while_generating_is_the_callers_error(client):
    schema = {"anyOf": [{"type": "string", "pattern": f"x{i}"} for i in range(1000)]}
    with pytest.raises(openai.BadRequestError, match="too many alternatives open"):
        ask(client, 4, response_format=schema_format(schema))


def test_a_large_format_is_compiled_or_refused_and_no_name_reaches_the_log(server, client):
    def having(pattern):
        return schema_format({"properties": {"secret_name": {"pattern": pattern}}})

    assert ask(client, 1, response_format=having("a[ab]{12}$")).usage.completion_tokens == 1
    with pytest.raises(openai.BadRequestError, match="secret_name/pattern needs more work"):
        ask(client, 1, response_format=having("a.{40}$"))
    assert ask(client, 1).usage.completion_tokens == 1  # The refusal's line is written by now.
    assert "secret_name" not in server.log()
