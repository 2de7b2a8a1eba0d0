"""Seeded random Jinja against Jinja2, in the environment that transformers builds."""

import json
import random
import re

import grpc
import jinja2
import pytest
from transformers import PreTrainedTokenizerFast

VARIABLES = {
    "s": "  Grüße, wide World\n",
    "n": 7,
    "words": ["pear", "Apple", "fig", "apple"],
    "rows": [{"k": "b", "v": 2}, {"k": "a", "v": 0}, {"k": "c", "v": -1, "extra": None}],
    "d": {"z": 1.5, "A": [True, None, "it's"], "m": {"é": 'say "hi"', "empty": []}},
}
# By type, the ways to make a value. S, I, B, L (of strings), R (of rows) and A (any) are holes.
LEAVES = {
    "S": ["s", "'a,b,,c'", "''", '"x\\ny"', "rows[0].k", "d.m['é']", "' '", "'a'"],
    "I": ["n", "0", "1", "2", "-1", "-3", "rows[2].v"],
    "B": ["true", "False"],
    "L": ["words", "[]", "['b', 'a']"],
    "R": ["rows"],
    "A": ["d", "d.m", "d.A", "none", "missing", "d.z", "(1, 'a')", "{'b': 1, 'a': [2]}"],
}
FORMS = {
    "S": [
        *("S + S", "A ~ A", "S[I:I]", "S[::-1]", "S[I]", "L[I]", "S * 2", "S if B else S"),
        *("S | trim", "S | upper", "S | lower", "S | capitalize", "S | title", "A | string"),
        *("S | replace(S, S)", "S | indent(2)", "L | join(S)", "L | first", "L | last"),
        *("A | tojson", "A | tojson(indent=2)", "d | tojson(sort_keys=B, ensure_ascii=B)"),
        *("S.strip()", "S.lstrip(S)", "S.rstrip(S)", "S.replace(S, S, 1)", "S.join(L)"),
        *("'%s=%d' % (S, I)", "'{} {}'.format(S, I)", "missing | default(S)", "S | default(S, B)"),
        *("S or S", "S if B", "R | map(attribute='k') | join", "S | safe"),
    ],
    "I": [
        *("I + I", "I - I", "I * I", "I // I", "I % I", "-I", "I | abs", "S | length", "S | int"),
        *("L | length", "S.find(S)", "S.count(S)", "[I, I] | max", "R | sum(attribute='v')"),
    ],
    "B": [
        *("B and B", "B or B", "not A", "A == A", "A != A", "I < I <= I", "S >= S", "S in S"),
        *("S not in L", "S in d", "S.startswith(S)", "S.endswith((S, S))", "I is odd"),
        *(f"A is {test}" for test in ("defined", "none", "string", "mapping", "iterable")),
        *(f"A is not {test}" for test in ("sequence", "number", "boolean", "true", "undefined")),
    ],
    "L": [
        *("L + L", "L[I:]", "L[:I]", "L[::-1]", "[S, S]", "S.split()", "S.split(S)", "S | list"),
        *("S.rsplit(S, 1)", "S.splitlines()", "L | sort", "L | unique | list", "d.keys() | list"),
        *("L | reverse | list", "L | map('upper') | list", "L | reject('equalto', S) | list"),
        *("L | select | list", "R | map(attribute='k') | list"),
    ],
    "R": [
        *("R | selectattr('v') | list", "R | rejectattr('extra', 'defined') | list", "R[I:]"),
        *("R | selectattr('k', 'in', L) | list", "R | sort(attribute='v', reverse=B)"),
    ],
    "A": ["S", "I", "B", "L", "R", "I / 4", "d.get(S, A)", "d | dictsort", "d.m | items | list"],
}
# T is a further hole, for statements. A tilde is a place for a sign that controls white space.
STATEMENTS = [
    *("{{~ A ~}}", "{{ S }}", "{{ L }}", "text", " \n", "\n  ", "{#~ note ~#}", "TT", "TTT"),
    "{%~ if B ~%}T{%~ elif A ~%}T{% else ~%}T{%~ endif ~%}",
    "{%~ for s in L if B ~%}{{ loop.index }}{{ loop.last }}{{ loop.previtem }}T"
    "{% else %}T{%~ endfor ~%}",
    "{% for s, n in {'a': I, 'b': I}.items() %}T{% if B %}{% continue %}{% endif %}T{% endfor %}",
    "{% for n in range(I % 4) %}{% if B %}{% break %}{% endif %}T{{ loop.revindex0 }}{% endfor %}",
    "{%~ set s = S ~%}T",
    "{% set s ~%}T{%~ endset %}{{ s | length }}",
    "{% set ns = namespace(x=I) %}{% for w in L %}{% set ns.x = ns.x + I %}{% endfor %}{{ ns.x }}",
    "{% macro m(s, n=2) ~%}{{ A }}{%~ endmacro %}{{ m(S) }}{{ m(n=I, s=S) | upper }}",
    "{% generation %}T{% endgeneration %}",
]


class Programs:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def fill(self, form, depth):
        def hole(match):
            return self.statement(depth - 1) if match[0] == "T" else self.value(match[0], depth - 1)

        return re.sub(r"T|(?<![\w.'])[SIBLRA](?![\w'])", hole, form)

    def value(self, kind, depth):
        if depth <= 0 or self.random.random() < 0.25:
            return self.random.choice(LEAVES[kind])
        return f"({self.fill(self.random.choice(FORMS[kind]), depth)})"

    def statement(self, depth):
        form = self.random.choice(STATEMENTS if depth > 0 else STATEMENTS[:7])
        form = re.sub("~", lambda _: self.random.choice(("", "-")), form)
        return self.fill(form, max(depth, 3) if "T" not in form else depth)


@pytest.mark.parametrize("seed", range(4))
def test_random_programs(serve_template, seed):
    programs = [Programs(1000 * seed + index).statement(3) for index in range(400)]
    template = "".join(f"{{% if case == {i} %}}<{p}>{{% endif %}}" for i, p in enumerate(programs))
    messages = [{"role": "user", "content": "Hello"}]
    with serve_template(template) as (server, folder):
        reference = PreTrainedTokenizerFast.from_pretrained(folder)
        rendered = 0
        for case, program in enumerate(programs):
            arguments = VARIABLES | {"case": case}
            chat = {"messages": messages, "template_arguments_json": json.dumps(arguments)}
            try:
                expected = reference.apply_chat_template(messages, tokenize=False, **arguments)
            except (jinja2.TemplateError, ArithmeticError, TypeError, ValueError):
                with pytest.raises(grpc.RpcError, match="fails on this conversation: line"):
                    server.call("Tokenize", chat=chat)
                continue
            ids = server.call("Tokenize", chat=chat).token_ids
            assert reference.decode(list(ids)) == expected, program
            rendered += 1
        assert rendered > 300
