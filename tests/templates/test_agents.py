"""Agent libraries with their defaults, and requests of the shapes that coding agents send."""

import asyncio

import agents
import pydantic
import pydantic_ai
import pytest
from conversations import NAMES_OF_TEMPLATES
from scripted import WEATHER, call_text, thought


class Verdict(pydantic.BaseModel):
    wet: bool


@pytest.fixture
def weather(qwen, monkeypatch):
    """A tool that the model calls first. It records its towns, and scripts the `next` answer."""
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://{qwen.server.http_address}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", f"http://{qwen.server.http_address}")
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, "any")
    agents.set_tracing_disabled(True)  # It would upload each run.
    qwen.say(thought("Look.") + call_text("weather", town="Oslo"))

    def weather(town: str) -> str:
        """Looks out."""
        weather.towns.append(town)
        qwen.say(weather.next)
        return "Rain"

    weather.towns = []
    yield weather
    assert weather.towns == ["Oslo"]
    first, second = qwen.server.events("request", at_least=2)
    assert second["cached_tokens"] >= first["prompt_tokens"] // 16 * 16


@pytest.mark.parametrize("stream", [False, True])
def test_openai_agents(weather, stream):
    weather.next = '{"wet": true}'
    agent = agents.Agent(
        name="a", model="m", tools=[agents.function_tool(weather)], output_type=Verdict
    )

    async def run():
        if not stream:
            return await agents.Runner.run(agent, "Rain?")
        result = agents.Runner.run_streamed(agent, "Rain?")
        async for _ in result.stream_events():
            pass
        return result

    assert asyncio.run(run()).final_output == Verdict(wet=True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_pydantic_ai(qwen, weather, provider, stream):
    weather.next = call_text("final_result", wet=True)
    if provider == "anthropic":  # It forces a call, and does not ask for thinking.
        qwen.say(call_text("weather", town="Oslo"))
    agent = pydantic_ai.Agent(f"{provider}:m", tools=[weather], output_type=Verdict)

    async def run():
        if not stream:
            return (await agent.run("Rain?")).output
        async with agent.run_stream("Rain?") as result:
            return await result.get_output()

    assert asyncio.run(run()) == Verdict(wet=True)


def claude_code(turn, rules="Rules", place="Place"):
    """Its first line differs between requests, and its parts lose their list in later turns."""

    def text(words):
        return {"type": "text", "text": words}

    place += " of work. " * 20
    messages = [
        {"role": "user", "content": [text("Reminder"), text("Task")]},
        {"role": "system", "content": place if turn else [text(place)]},
    ]
    for index in range(turn):
        call = {
            "type": "tool_use",
            "id": f"call0000{index}",
            "name": "weather",
            "input": {"town": "Oslo"},
        }
        result = {
            "type": "tool_result",
            "tool_use_id": call["id"],
            "content": "Rain",
            "is_error": False,
        }
        messages += [
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [result]},
        ]
    return {
        "system": [text(f"x-anthropic-billing-header: cc_version=2.1.{turn};"), text(rules)],
        "messages": messages,
        "tools": [{"name": "weather", "description": "Looks out.", "input_schema": WEATHER}],
        "metadata": {"user_id": "u"},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "max_tokens": 1,
    }


def codex(turn, rules="Rules", place="Place"):
    def message(role, words):
        return {
            "type": "message",
            "id": f"msg_{turn}",
            "role": role,
            "content": [{"type": "input_text", "text": words}],
        }

    items = [message("developer", rules), message("developer", place + " of work. " * 20)]
    items += [message("user", "Reminder"), message("user", "Task")]
    for index in range(turn):
        call = {"call_id": f"call0000{index}"}
        items.append(call | {"type": "function_call", "name": "weather", "arguments": "{}"})
        items.append(call | {"type": "function_call_output", "output": "Rain"})
    tool = {"type": "function", "name": "weather", "strict": False, "parameters": WEATHER}
    return {
        "input": items,
        "tools": [tool, {"type": "web_search", "external_web_access": False}],
        "tool_choice": "auto",
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k",
        "client_metadata": {"turn_id": str(turn)},
        "max_output_tokens": 1,
    }


@pytest.mark.parametrize("name", NAMES_OF_TEMPLATES)
def test_a_coding_agent_keeps_its_text_and_its_cache(scripted_chat, name):
    with scripted_chat(name, "--log-format=json") as chat:
        chat.say("Yes")
        requests = 0

        def tokens(path, body):
            nonlocal requests
            chat.ask(path, **body)
            requests += 1
            line = chat.server.events("request", at_least=requests)[-1]
            return line["prompt_tokens"], line["cached_tokens"]

        for path, agent in [("/v1/messages", claude_code), ("/v1/responses", codex)]:
            turns = [tokens(path, agent(turn)) for turn in range(3)]
            for (before, _), (_, cached) in zip(turns, turns[1:], strict=False):
                # The last page is partial, and a template may end a prompt as it ends no turn.
                assert cached > before - 2 * 16
            for longer in ({"rules": "Rules and more"}, {"place": "Place and more"}):
                assert tokens(path, agent(1, **longer))[0] > turns[1][0], longer
