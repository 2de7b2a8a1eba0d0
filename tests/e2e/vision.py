"""The recorded conversations with images: see tests/data/vision/README.md."""

import json

from recorded import IMAGES, VISION, assert_answers_match

FAMILIES = ["qwen3.5", "gemma4", "gemma4-two-way"]


def read_expected(name):
    return json.loads((VISION / name / "expected.json").read_bytes())


def image(name):
    return {"image": (IMAGES / name).read_bytes()}


def as_message(message):
    """Turns a message in transformers' form into one of gRPC."""
    fields = {"role": message["role"], "tool_call_id": message.get("tool_call_id")}
    calls = message.get("tool_calls", [])
    fields["tool_calls"] = [{"id": call["id"], "name": call["function"]["name"]} for call in calls]
    content = message["content"]
    if isinstance(content, str):
        return fields | {"content": content}
    parts = [image(part["path"]) if "path" in part else {"text": part["text"]} for part in content]
    return fields | {"parts": parts}


def as_chat(case):
    return {"messages": [as_message(message) for message in case["messages"]]}


def request(case, **fields):
    count = len(case["greedy_ids"])
    return {"chat": as_chat(case), "max_tokens": count, "temperature": 0, "logprobs": True} | fields


def assert_cases_match(server, expected, cases=None, together=False):
    """Scores the prompts too, so that each of an image's positions is compared."""
    cases = cases or list(expected["cases"].values())
    requests = [request(case, prompt_logprobs=True) for case in cases]
    if together:
        answers = server.generate_together(requests)
    else:
        answers = [server.generate(**fields) for fields in requests]
    assert_answers_match(answers, cases, expected, prompts_scored=True)
