"""The conversations of cases.jsonl get the right answer, both whole and streamed.

A case has a published `template`, what the `model_says` if no mask stops it, a `request`, and what
to `want` of the answer. What `want` leaves out is free.
"""

import json
from pathlib import Path

import jsonschema
import pytest

CASES = [
    json.loads(line) for line in (Path(__file__).parent / "cases.jsonl").read_text().splitlines()
]


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_case(scripted_chat, case):
    request, want = case["request"], dict(case["want"])
    lacks, prompt_has = want.pop("content_lacks", ()), want.pop("prompt_has", ())
    fits_schema = want.pop("calls_fit_schema", False)
    with scripted_chat(case["template"]) as chat:
        chat.say(case["model_says"])
        for answer in (chat.whole(request), chat.streamed(request)):
            assert {key: answer[key] for key in want} == want
            assert not [text for text in lacks if text in answer["content"]]
            if fits_schema:
                tools = {t["function"]["name"]: t["function"] for t in request["tools"]}
                assert answer["calls"]
                for name, arguments in answer["calls"]:
                    jsonschema.validate(arguments, tools[name]["parameters"])
        for text in prompt_has:
            assert text in chat.prompt(request)
