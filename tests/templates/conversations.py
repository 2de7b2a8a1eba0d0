"""Seeded random conversations, in the form that transformers takes."""

import importlib.util
import json
import random
from pathlib import Path

# The published templates that the trl package collects.
FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
# The families that nibble serves, and the models that borrow their architectures.
PREFIXES = ("deepseek_r1", "gemma", "llama", "mistral", "phi", "qwen", "smollm")
NAMES_OF_TEMPLATES = sorted(
    path.stem
    for path in FOLDER.glob("*.jinja")
    if path.stem.startswith(PREFIXES) and not path.stem.endswith("_training")
)
WORDS = (
    *("Hello", "the", "weather", "42", "-1.5", "Grüße", "日本語", "🙂", "e\u0301", "{{ 1 }}"),
    *("{% raw %}", '"quoted"', "it's", "back\\slash", "a<b&c>d", "{", "}", "None", "%s", "\x01"),
    *("", " ", "\n", "\n\n", "\t", "\r\n", "\u00a0", "\u2028", "/think", "/no_think"),
)
NAMES = ("city", "unit", "Zone", "count", "größe", "type", "items", "description", "a_1")


class Conversations:
    def __init__(self, seed, extra_words=()):
        self.random = random.Random(seed)
        self.words = [*WORDS, *extra_words]

    def chance(self, share):
        return self.random.random() < share

    def text(self):
        return " ".join(self.random.choices(self.words, k=self.random.randint(0, 5)))

    def names(self):
        return self.random.sample(NAMES, self.random.randint(0, 3))

    def value(self, depth=0):
        kind = self.random.randrange(5 if depth < 2 else 3)
        if kind == 3:
            return [self.value(depth + 1) for _ in range(self.random.randrange(3))]
        if kind == 4:
            return {name: self.value(depth + 1) for name in self.names()}
        scalars = (None, True, False, 0, -7, 10**22, 2.0, 0.1, 1e-7, 1e21)
        return self.random.choice(scalars) if kind == 0 else self.text()

    def schema(self, kind=None, depth=0):
        kinds = ("string", "integer", "number", "boolean", "array", "object")
        kind = kind or self.random.choice(kinds if depth < 3 else kinds[:4])
        schema = {"type": kind}
        if self.chance(0.7):
            schema["description"] = self.text()
        if kind == "string" and self.chance(0.4):
            schema["enum"] = [self.text(), self.text()]
        elif kind == "array":
            schema["items"] = self.schema(depth=depth + 1)
        elif kind == "object":
            names = self.names()
            schema["properties"] = {name: self.schema(depth=depth + 1) for name in names}
            schema["required"] = names[: self.random.randint(0, 3)]
        elif self.chance(0.2):
            schema |= {"default": self.value(2), "nullable": True}
        return schema

    def tool(self, name):
        described = {"name": name, "description": f"Does {self.text()}"}
        return {"type": "function", "function": described | {"parameters": self.schema("object")}}

    def call(self):
        arguments = {name: self.value() for name in self.names()}
        function = {"name": self.random.choice(("look_up", "send")), "arguments": arguments}
        id_ = str(self.random.randrange(10**8, 10**9))
        return {"id": id_, "type": "function", "function": function}

    def answer(self, calls=()):
        message = {
            "role": "assistant",
            "content": "" if calls and self.chance(0.7) else self.text(),
        }
        if self.chance(0.4):
            message["reasoning_content"] = message["reasoning"] = f"Well {self.text()}"
        return message | ({"tool_calls": calls} if calls else {})

    def make(self):
        """The arguments of apply_chat_template."""
        tools = [self.tool("look_up"), self.tool("send")] if self.chance(0.5) else None
        messages = [{"role": "system", "content": self.text()}] if self.chance(0.5) else []
        for _ in range(self.random.randint(1, 3)):
            messages.append({"role": "user", "content": self.text()})
            if tools and self.chance(0.6):
                calls = [self.call() for _ in range(self.random.choice((1, 1, 2)))]
                messages.append(self.answer(calls))
                for call in calls:
                    result = {"tool_call_id": call["id"], "name": call["function"]["name"]}
                    messages.append({"role": "tool", "content": self.text()} | result)
            messages.append(self.answer())
        options = {"add_generation_prompt": self.chance(0.7)}
        if options["add_generation_prompt"]:
            messages.pop()
        elif self.chance(0.5):
            options["continue_final_message"] = True
        if self.chance(0.1):  # Many templates refuse this.
            stray = {"role": self.random.choice(("system", "user", "critic")), "content": "Hm."}
            messages.insert(self.random.randrange(len(messages)), stray)
        if self.chance(0.5):
            options["enable_thinking"] = self.chance(0.5)
        return {"conversation": messages, "tools": tools} | options


def as_chat(conversation, tools, add_generation_prompt, continue_final_message=False, **arguments):
    """The same as a Chat message."""

    def call(id, function, type):
        arguments_json = json.dumps(function["arguments"])
        return {"id": id, "name": function["name"], "arguments_json": arguments_json}

    def message(tool_calls=(), reasoning_content=None, **rest):
        return rest | {"tool_calls": [call(**fields) for fields in tool_calls]}

    def tool(parameters, **rest):
        return rest | {"parameters_json": json.dumps(parameters)}

    return {
        "messages": [message(**fields) for fields in conversation],
        "tools": [tool(**fields["function"]) for fields in tools or ()],
        "add_generation_prompt": add_generation_prompt,
        "continue_final_message": continue_final_message,
        "template_arguments_json": json.dumps(arguments),
    }
