"""Chat, a stream, a tool call and structured output, through OpenAI's SDK.

pip install openai
python examples/openai_chat.py [http://127.0.0.1:8000/v1]
"""

import sys
from typing import Literal

import openai
from pydantic import BaseModel, Field


class City(BaseModel):
    name: str = Field(max_length=30)
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


base_url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
client = openai.OpenAI(base_url=base_url, api_key="unused")
model = client.models.list().data[0].id

for chunk in client.chat.completions.create(
    model=model,
    messages=[{"role": "user", "content": "What is the capital of France?"}],
    temperature=0,
    max_completion_tokens=64,
    stream=True,
):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()

parsed = client.chat.completions.parse(
    model=model,
    messages=[{"role": "user", "content": "Describe the capital of Japan in JSON."}],
    temperature=0,
    response_format=City,
)
print(repr(parsed.choices[0].message.parsed))

# Naming the tool makes any model call it. One that was trained on tools can decide by itself.
called = client.chat.completions.parse(
    model=model,
    messages=[{"role": "user", "content": "Look up the weather in Rome."}],
    temperature=0,
    tools=[openai.pydantic_function_tool(City, name="get_weather")],
    tool_choice={"type": "function", "function": {"name": "get_weather"}},
)
for call in called.choices[0].message.tool_calls or []:
    print(call.function.name, call.function.arguments)
