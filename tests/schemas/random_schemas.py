"""Seeded random JSON Schemas, in the keywords that docs/structured-output.md lists."""

import random

NAMES = ["a", "b", "name", "title", "type", "$ref", "", "x y", 'q"\\/', "é漢", "😀", "\n\0"]
VALUES = [
    *NAMES,
    0,
    1,
    -7,
    2**63 - 1,
    0.5,
    1e-7,
    1e18,
    True,
    False,
    None,
    [],
    [1, "a"],
    {"k": [{}]},
]
BOUNDS = [0, 1, 9, 10, 11, 99, 100, 255, 1000, 12345, 2**31, 2**53 - 1, 0.1, 0.5, 2.75, 1e-7, 1e12]


class Schemas(random.Random):
    def document(self):
        names = [f"d{i}" for i in range(self.randint(0, 2))]
        self.references = ["#", *(f"#/$defs/{name}" for name in names)]
        return self.schema(3) | {"$defs": {name: self.schema(2) for name in names}}

    def one_in(self, n):
        return self.randrange(n) == 0

    def schema(self, depth):
        kinds = [self.string, self.number, self.number, self.literal, self.plain]
        if depth > 0:
            kinds += [self.object, self.array] * 2 + [self.tuple, self.union, self.tagged]
        if depth < 3:
            kinds.append(self.reference)
        schema = self.choice(kinds)(depth - 1)
        return schema | {"description": "Ignored."} if self.one_in(6) else schema

    def counts(self, least, most):
        low = self.choice([0, 0, 1, 2, 3])
        bounds = {least: low, most: low + self.choice([0, 1, 2, 5, 200])}
        return {key: bound for key, bound in bounds.items() if not self.one_in(3)}

    def string(self, _):
        if self.one_in(5):
            return {"type": "string", "format": self.choice(["date", "time", "date-time", "uuid"])}
        return {"type": "string"} | self.counts("minLength", "maxLength")

    def number(self, _):
        low, high = sorted(self.choice(BOUNDS) * self.choice([1, -1]) for _ in range(2))
        lower = self.choice([{}, {"minimum": low}, {"exclusiveMinimum": low}])
        upper = self.choice([{}, {"maximum": high}, {"exclusiveMaximum": high}])
        return {"type": self.choice(["integer", "number"])} | lower | upper

    def literal(self, _):
        if self.one_in(3):
            return {"const": self.choice(VALUES)}
        typed = {"type": ["string", "integer"]} if self.one_in(3) else {}
        return {"enum": self.sample(VALUES, self.randint(1, 6))} | typed

    def plain(self, _):
        types = ["null", "boolean", "string", "integer", "array", "object"]
        return {} if self.one_in(5) else {"type": self.sample(types, self.randint(1, 3))}

    def reference(self, _):
        return {"$ref": self.choice(self.references)}

    def object(self, depth):
        names = self.sample(NAMES, self.randint(0, 4))
        required = [name for name in names if not self.one_in(3)]
        if self.one_in(8):
            required.append("unlisted")
        others = self.choice([{}, {}, False, True, self.schema(0)])
        properties = {name: self.schema(depth) for name in names}
        schema = {"type": "object", "properties": properties, "required": required}
        return schema if others == {} else schema | {"additionalProperties": others}

    def array(self, depth):
        return {"type": "array", "items": self.schema(depth)} | self.counts("minItems", "maxItems")

    def tuple(self, depth):
        items = [self.schema(depth) for _ in range(self.randint(1, 3))]
        others = self.choice([{}, {"items": False}, {"items": self.schema(0)}])
        return {"prefixItems": items} | others | self.counts("minItems", "maxItems")

    def union(self, depth):
        options = [self.schema(depth) for _ in range(self.randint(1, 3))]
        return {"allOf" if len(options) == 1 else "anyOf": options}

    def tagged(self, depth):
        options = [self.object(depth) for _ in range(2)]
        for option in options:
            option["properties"]["kind"] = {"const": self.choice(VALUES)}
            option["required"].append("kind")
        return {"oneOf": options}
