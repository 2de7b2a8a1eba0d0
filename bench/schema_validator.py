"""The jsonschema package, made exact where Python's floats and regular expressions are not."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

import jsonschema

SPACES = r"\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"
FORMATS = ("date", "date-time", "email", "ipv4", "ipv6", "time", "uuid")
Errors = Iterator[jsonschema.ValidationError]


def load(text: str) -> Any:
    """Refuses a repeated key and half of a surrogate pair, and keeps every digit of a number."""

    def members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise ValueError(f"a key is repeated in {text}")
        return dict(pairs)

    value = json.loads(text, parse_float=Decimal, object_pairs_hook=members)
    json.dumps(value, ensure_ascii=False, default=str).encode()
    return value


def as_python(pattern: str) -> str:
    """Rewrites what ECMA-262 reads differently: $, the dot, \\s, and the ASCII-only classes."""
    outside = {"$": r"\Z", ".": r"[^\n\r\u2028\u2029]", r"\s": f"[{SPACES}]", r"\S": f"[^{SPACES}]"}

    def rewrite(part: re.Match[str]) -> str:
        if not part[0].startswith("["):
            return outside.get(part[0], part[0])
        return re.sub(r"\\.", lambda escape: SPACES if escape[0] == r"\s" else escape[0], part[0])

    return "(?a)" + re.sub(r"\\.|\[(?:\\.|[^]\\])*\]|[$.]", rewrite, pattern)


def with_python_patterns(schema: Any) -> Any:
    if isinstance(schema, list):
        return [with_python_patterns(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    # A $schema below the root would switch back to a validator that is not exact.
    copy = {key: with_python_patterns(value) for key, value in schema.items()}
    if isinstance(copy.get("$schema"), str):
        del copy["$schema"]
    if isinstance(copy.get("pattern"), str):
        copy["pattern"] = as_python(copy["pattern"])
    if isinstance(patterns := copy.get("patternProperties"), dict):
        copy["patternProperties"] = {f"(?a:{as_python(p)[4:]})": v for p, v in patterns.items()}
    return copy


def canonical(value: Any) -> Any:
    if isinstance(value, list):
        return ("array", *map(canonical, value))
    if isinstance(value, dict):
        return frozenset((key, canonical(part)) for key, part in value.items())
    return (isinstance(value, bool), value)


def unique_items(_: Any, unique: bool, value: Any, __: Any) -> Errors:
    if unique and isinstance(value, list) and len(set(map(canonical, value))) < len(value):
        yield jsonschema.ValidationError("an item is repeated")


def multiple_of(validator: Any, step: Any, value: Any, _: Any) -> Errors:
    if validator.is_type(value, "number") and Fraction(value) % Fraction(step):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


def is_integer(_: Any, value: Any) -> bool:
    return type(value) is int or (isinstance(value, Decimal) and value == int(value))


def validator_for(schema_text: str) -> Any:
    """Its values must come from `load`."""
    schema = json.loads(schema_text, parse_float=Decimal)
    draft = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    exact = jsonschema.validators.extend(
        draft,
        {"multipleOf": multiple_of, "uniqueItems": unique_items},
        type_checker=draft.TYPE_CHECKER.redefine("integer", is_integer),
    )
    known = jsonschema.Draft202012Validator.FORMAT_CHECKER.checkers
    formats = jsonschema.FormatChecker([])
    formats.checkers = {name: known[name] for name in FORMATS}
    return exact(with_python_patterns(schema), format_checker=formats)
