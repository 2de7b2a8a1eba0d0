"""The masks must agree with the jsonschema package in both directions: every answer of a random
walk is valid, and every valid instance passes."""

import contextlib
import datetime
import enum
import itertools
import json
import re
import subprocess
import uuid
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, Field, TypeAdapter
from random_instances import Instances
from random_schemas import Schemas

from schema_validator import load, validator_for
from server_process import DEFAULT_BIN, ROOT

# A random schema may be refused because it has no value, or for a stated limit of negation.
NO_VALUE = "allows no value|requires itself|too few distinct"
UNSUPPORTED = "comes back to itself|needs the negation of|second contains|contains beside a tuple"


def add_punctuation(tokenizer):
    """Adds tokens that span the parts of a value, which the small vocabularies lack."""
    runs = ["".join(run) for size in (2, 3) for run in itertools.product('",:]}ab1\\', repeat=size)]
    runs += ['a","a"', 'a":1,"a"', '"},{"a":"a"}', '"],["a"]', "true,true", '":true}', "10,10]"]
    vocabulary = tokenizer["model"]["vocab"]
    ids = itertools.count(
        max(*vocabulary.values(), *(t["id"] for t in tokenizer["added_tokens"])) + 1
    )
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocabulary |= {run: next(ids) for run in runs if run not in vocabulary}


@pytest.fixture(scope="module", params=["qwen", "gemma"])  # Byte-level, and byte-fallback.
def walk(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    source = ROOT / "tests/data/tokenizers" / request.param / "tokenizer.json"
    tokenizer = json.loads(source.read_bytes())
    if request.param == "qwen":
        add_punctuation(tokenizer)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')

    def run(cases, walks):
        """Each case is a schema, and the texts to offer to its masks."""
        command = [DEFAULT_BIN / "grammar_walk", folder, str(walks), "400"]
        lines = "\n".join(json.dumps([json.dumps(schema), *texts]) for schema, texts in cases)
        output = subprocess.check_output(command, input=lines.encode())
        return [json.loads(line) for line in output.splitlines()]

    return run


def check(schema, result):
    """Returns the answers' texts."""
    validator = validator_for(json.dumps(schema))
    texts = [bytes.fromhex(answer).decode() for answer in result["answers"]]
    for text in texts:
        assert validator.is_valid(load(text)), f"{text!r} under {json.dumps(schema)}"
        assert text == text.strip()
    return texts


@pytest.mark.parametrize("seed", range(3))
def test_every_answer_is_valid(walk, seed):
    schemas = [Schemas(1000 * seed + i).document(exact=i % 2 == 0) for i in range(300)]
    refused, texts = 0, set()
    for schema, result in zip(schemas, walk([(s, []) for s in schemas], 10), strict=True):
        if "error" in result:
            assert re.search(f"{NO_VALUE}|{UNSUPPORTED}", result["error"]), json.dumps(schema)
            refused += 1
        else:
            texts.update(check(schema, result))
    assert refused < len(schemas) / 3
    assert len(texts) > 4 * len(schemas)


@pytest.mark.parametrize("seed", range(3, 6))
def test_an_instance_passes_exactly_if_it_is_valid(walk, seed):
    dice = Instances(seed)
    schemas = [Schemas(1000 * seed + i).document(exact=True) for i in range(300)]
    cases = [(s, sorted({dice.spell(dice.guess(s, s)) for _ in range(25)})) for s in schemas]
    verdicts = []
    for (schema, texts), result in zip(cases, walk(cases, 0), strict=True):
        if re.search(f"{UNSUPPORTED}|too few distinct", result.get("error", "")):
            continue
        assert "passes" in result or re.search(NO_VALUE, result["error"]), json.dumps(schema)
        validator = validator_for(json.dumps(schema))
        for text, passes in zip(texts, result.get("passes", [False] * len(texts)), strict=True):
            # A schema that tests a value against itself has no meaning, and the validator loops.
            with contextlib.suppress(RecursionError):
                valid = validator.is_valid(load(text))
                assert passes == valid, f"{text!r} under {json.dumps(schema)}"
                verdicts.append(passes)
    assert min(verdicts.count(True), verdicts.count(False)) > 4 * len(schemas)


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
    (result,) = walk([(adapter.json_schema(), [])], 100)
    texts = check(adapter.json_schema(), result)
    assert len(set(texts)) > 20
    for text in texts:
        adapter.validate_json(text)
