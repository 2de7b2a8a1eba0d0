"""Seeded guesses at a schema's instances, which know nothing of the masks. Many are invalid."""

import json
import random

from random_schemas import NAMES, NUMBERS, VALUES

TEXTS = [*NAMES, "abab", "ba", "C:\\Users\\bob", 'import os\nprint("hi")', "\x7f\u2028"]
BOUNDS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"]
TYPES = ["null", "boolean", "number", "string", "array", "object"]


class Instances(random.Random):
    def guess(self, schema, root, depth=5):
        if not isinstance(schema, dict) or depth == 0 or self.randrange(25) == 0:
            return self.choice(VALUES)
        if "$ref" in schema:
            return self.guess(
                root["$defs"].get(schema["$ref"].split("/")[-1], root), root, depth - 1
            )
        options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
        if options and ("type" not in schema or self.randrange(2)):
            return self.guess(self.choice(options), root, depth)
        if "const" in schema or "enum" in schema:
            return self.choice(schema.get("enum") or [schema["const"]])
        kind = schema.get("type", "array" if "prefixItems" in schema else TYPES)
        kind = kind if isinstance(kind, str) else self.choice(kind)
        if kind in ("number", "integer"):
            near = self.choice(
                [schema[key] for key in BOUNDS if key in schema] + [self.choice(NUMBERS)]
            )
            number = near * self.choice([1, 1, 1, 3, -1]) + self.choice([0, 0, 1, -1, 1e-8, -3e-4])
            return int(number) if kind == "integer" or number == int(number) else number
        if kind == "array":
            prefix = schema.get("prefixItems", [])
            size = schema.get("minItems", 0) + self.randrange(3)
            items = [*prefix, *[schema.get("items", {})] * size][:size]
            return [self.guess(item, root, depth - 1) for item in items]
        if kind == "object":
            listed = schema.get("properties", {})
            keys = schema.get("required", []) + [key for key in listed if self.randrange(2)]
            keys += self.sample(NAMES, self.choice([0, 0, 0, 1, 2]))
            other = schema.get("additionalProperties")
            return {key: self.guess(listed.get(key, other), root, depth - 1) for key in keys}
        return self.choice({"null": [None], "boolean": [False, True], "string": TEXTS}[kind])

    def shuffled(self, value):
        if isinstance(value, dict):
            return {key: self.shuffled(value[key]) for key in self.sample(list(value), len(value))}
        return [self.shuffled(item) for item in value] if isinstance(value, list) else value

    def spell(self, value):
        """One of the usual spellings, with the keys in any order."""
        layout = self.choice([{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": "\t"}])
        return json.dumps(self.shuffled(value), ensure_ascii=self.randrange(2) == 0, **layout)
