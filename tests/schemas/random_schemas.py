"""Seeded random JSON Schemas, in the keywords that docs/structured-output.md lists."""

import random

NAMES = ["a", "b", "ab", "title", "type", "$ref", "", "x y", 'q"\\/', "é漢", "😀", "\n\0"]
NUMBERS = [0, 1, 2, 9, 10, 11, 99, 100, 255, 12345, 2**31, 2**53 - 1, 0.1, 0.5, 2.75, 1e-7, 1e12]
VALUES = [*NAMES, 0, 1, -7, 2**63 - 1, 0.5, 1e-7, True, False, None, [], [1, "a"], {"k": [{}]}]
PATTERNS = [
    "^a",
    "b$",
    "^[ab]{1,2}$",
    "^(ab)*$",
    r"\s",
    "^[^a]",
    "^.?$",
    r"^(?!a)\w+$",
    "é|😀",
    '"',
]
FORMATS = ["date", "time", "date-time", "uuid", "ipv4", "ipv6", "email"]


class Schemas(random.Random):
    def document(self, exact):
        """An exact schema has no format, and says of each object whether it allows other keys. Its
        masks must then allow just what a validator does."""
        self.exact = exact
        names = [f"d{i}" for i in range(self.randint(0, 2))]
        self.references = ["#", *(f"#/$defs/{name}" for name in names)]
        return self.schema(3) | {"$defs": {name: self.schema(2) for name in names}}

    def one_in(self, n):
        return self.randrange(n) == 0

    def sometimes(self, n, **keywords):
        return keywords if self.one_in(n) else {}

    def schema(self, depth):
        kinds = [self.string, self.number, self.number, self.literal, self.plain]
        if depth > 0:
            kinds += [self.object, self.array] * 2 + [self.tuple, self.union, self.tagged]
            kinds += [self.refined, self.small_set]
        if depth < 3:
            kinds.append(self.reference)
        return self.choice(kinds)(depth - 1) | self.sometimes(6, javaName="Ignored.")

    def counts(self, least, most):
        low = self.choice([0, 0, 1, 2, 3])
        bounds = {least: low, most: low + self.choice([0, 1, 2, 5, 200])}
        return {key: bound for key, bound in bounds.items() if not self.one_in(3)}

    def string(self, _):
        if not self.exact and self.one_in(4):
            return {"type": "string", "format": self.choice(FORMATS)}
        pattern = self.sometimes(3, pattern=self.choice(PATTERNS))
        return {"type": "string"} | self.counts("minLength", "maxLength") | pattern

    def number(self, _):
        low, high = sorted(self.choice(NUMBERS) * self.choice([1, -1]) for _ in range(2))
        lower = self.choice([{}, {"minimum": low}, {"exclusiveMinimum": low}])
        upper = self.choice([{}, {"maximum": high}, {"exclusiveMaximum": high}])
        step = self.sometimes(4, multipleOf=self.choice([2, 3, 0.25, 0.01, 1.1]))
        return {"type": self.choice(["integer", "number"])} | lower | upper | step

    def literal(self, _):
        if self.one_in(3):
            return {"const": self.choice(VALUES)}
        typed = self.sometimes(3, type=["string", "integer"])
        return {"enum": self.sample(VALUES, self.randint(1, 6))} | typed

    def plain(self, _):
        types = ["null", "boolean", "string", "integer", "array", "object"]
        return {} if self.one_in(5) else {"type": self.sample(types, self.randint(1, 3))}

    def reference(self, _):
        return {"$ref": self.choice(self.references)} | self.sometimes(4, maxLength=2, minimum=0)

    def object(self, depth):
        names = self.sample(NAMES[: self.choice([4, 99])], self.randint(0, 4))
        required = [name for name in names if not self.one_in(3)] + ["unlisted"] * self.one_in(12)
        properties = {name: self.schema(depth) for name in names}
        schema = {"type": "object", "properties": properties, "required": required}
        if self.exact or self.one_in(2):
            schema["additionalProperties"] = self.choice([False, False, True, self.schema(0)])
        return (
            schema
            | self.sometimes(5, patternProperties={self.choice(PATTERNS): self.schema(0)})
            | self.sometimes(12, propertyNames=self.string(0))
            | self.sometimes(8, dependentRequired={self.choice(NAMES[:4]): names[:1]})
            | (self.counts("minProperties", "maxProperties") if self.one_in(6) else {})
        )

    def array(self, depth):
        return (
            {"type": "array", "items": self.schema(depth)}
            | self.counts("minItems", "maxItems")
            | self.sometimes(3, uniqueItems=True)
            | self.sometimes(8, contains=self.plain(0))
        )

    def small_set(self, _):
        """Its items run out, so that a careless matcher would meet a dead end."""
        small = self.choice(
            [
                {"type": "boolean"},
                {"type": "integer", "minimum": 9, "maximum": 10},
                {"type": "string", "pattern": "^[ab]$"},
                {"enum": ["a", "ab", 1]},
            ]
        )
        record = {"type": "object", "properties": {"a": small, "b": small}, "required": ["a"]}
        record["additionalProperties"] = False
        items = self.choice([small, record, {"type": "array", "items": small, "maxItems": 2}])
        return {"type": "array", "items": items, "uniqueItems": True, "minItems": 2}

    def tuple(self, depth):
        items = [self.schema(depth) for _ in range(self.randint(1, 3))]
        others = self.choice([{}, {"items": False}, {"items": self.schema(0)}])
        return {"prefixItems": items} | others | self.counts("minItems", "maxItems")

    def union(self, depth):
        options = [self.schema(depth) for _ in range(self.randint(1, 3))]
        return {self.choice(["anyOf", "oneOf"]): options}

    def tagged(self, depth):
        options = [self.object(depth) for _ in range(2)]
        for option in options:
            option["properties"]["kind"] = {"const": self.choice(VALUES)}
            option["required"].append("kind")
        return {"oneOf": options}

    def refined(self, depth):
        kind = self.choice([self.string, self.number, self.object, self.array])
        first, second, third = (kind(min(depth, 1)) for _ in range(3))
        return first | self.choice(
            [
                {"allOf": [second]},
                {"anyOf": [second, third]},
                {"oneOf": [second, third]},
                {"not": second},
                {"if": second, "then": third},
            ]
        )
