"""Random walks through the server's masks must give JSON that the jsonschema package accepts."""

import datetime
import enum
import json
import re
import shutil
import subprocess
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, TypeAdapter
from random_schemas import Schemas

from server_process import DEFAULT_BIN, ROOT

# Why a random schema may be refused: it allows no value, or none that can be told apart.
EXCUSES = (
    "leave no|has no value|minItems above|which is not allowed|itself through|oneOf is supported"
)


@pytest.fixture(scope="module", params=["qwen", "gemma"])  # Byte-level, and byte-fallback.
def walk(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    shutil.copy(ROOT / "tests/data/tokenizers" / request.param / "tokenizer.json", folder)
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')

    def run(schemas, walks):
        command = [DEFAULT_BIN / "grammar_walk", folder, str(walks), "400"]
        lines = subprocess.check_output(command, input="\n".join(map(json.dumps, schemas)).encode())
        return [json.loads(line) for line in lines.splitlines()]

    return run


def check(schema, result):
    """Returns the answers' texts."""
    draft = jsonschema.Draft202012Validator
    validator = draft(schema, format_checker=draft.FORMAT_CHECKER)
    texts = [bytes.fromhex(answer).decode() for answer in result["answers"]]
    for text in texts:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False).encode()  # Fails on half of a surrogate pair.
        assert validator.is_valid(value), f"{text!r} under {json.dumps(schema)}"
        outside_strings = re.sub(r'"([^"\\]|\\.)*"', '""', text)
        assert not re.search(r"^ | $|  |[^\S ]", outside_strings), text
    return texts


@pytest.mark.parametrize("seed", range(3))
def test_random_schemas(walk, seed):
    schemas = [Schemas(1000 * seed + index).document() for index in range(300)]
    refused, texts = 0, set()
    for schema, result in zip(schemas, walk(schemas, 10), strict=True):
        if "error" in result:
            assert re.search(EXCUSES, result["error"]), json.dumps(schema)
            refused += 1
        else:
            texts.update(check(schema, result))
    assert refused < len(schemas) / 3
    assert len(texts) > 4 * len(schemas)


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog", "puppy"]
    weight: float = Field(gt=0, lt=120.5, description="In kg.")


class Person(BaseModel):
    name: str = Field(min_length=1, max_length=12)
    colour: Colour = Colour.RED
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(max_length=2)
    parent: "Person | None" = None


class Event(BaseModel):
    id: uuid.UUID
    at: datetime.datetime
    day: datetime.date
    time: datetime.time
    place: tuple[float, bool]
    counts: dict[str, int]
    shares: dict[Colour, bool]
    extra: Any = None


@pytest.mark.parametrize("model", [Person, Event, list[Colour | None]], ids=str)
def test_pydantic_reads_the_answers_to_its_schemas(walk, model):
    adapter = TypeAdapter(model)
    (result,) = walk([adapter.json_schema()], 100)
    texts = check(adapter.json_schema(), result)
    assert len(set(texts)) > 20
    for text in texts:
        adapter.validate_json(text)
