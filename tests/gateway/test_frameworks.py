"""Agents' frameworks, given only our address. They come with the extra `clients`."""

import asyncio
import json
import socket
from typing import Literal

import openai
import pydantic
import pytest

from support.chats import ANSWER, ARGUMENTS, THOUGHT, WEATHER

pytestmark = pytest.mark.long
USER = {"role": "user", "content": "How is Oslo?"}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Turns off telemetry and remote look-ups, and fails a test that tries one all the same."""
    for name in ("LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"):
        monkeypatch.setenv(name, "True")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    hosts, resolve = set(), socket.getaddrinfo

    def resolve_only_loopback(host, *given, **named):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            hosts.add(host)
            raise socket.gaierror("the tests are offline")
        return resolve(host, *given, **named)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_only_loopback)
    yield
    assert not hosts


@pytest.fixture
def litellm(offline):
    module = pytest.importorskip("litellm")
    module.telemetry, module.disable_hf_tokenizer_download = False, True
    return module


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_the_agents_sdk_runs_a_tool_and_gets_its_answer(reciter, api, is_streamed):
    agents, asked = pytest.importorskip("agents"), []
    agents.set_tracing_disabled(True)

    @agents.function_tool
    def weather(city: str, days: int) -> str:
        """Gives the forecast."""
        asked.append({"city": city, "days": days})
        return "Sleet"

    class Sky(pydantic.BaseModel):
        kind: Literal["sleet"]

    async def run(**options):
        async with openai.AsyncOpenAI(base_url=f"{reciter.url}/v1", api_key="unused") as client:
            model = getattr(agents, api)(reciter.settings.model, client)
            agent = agents.Agent(name="Forecaster", instructions="Be brief", model=model, **options)
            if not is_streamed:
                return await agents.Runner.run(agent, USER["content"])
            result = agents.Runner.run_streamed(agent, USER["content"])
            async for _ in result.stream_events():
                pass
            return result

    result = asyncio.run(run(tools=[weather]))
    assert (asked, result.final_output) == ([ARGUMENTS], ANSWER)
    assert THOUGHT in json.dumps(result.to_input_list())
    assert asyncio.run(run(output_type=Sky)).final_output == Sky(kind="sleet")


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("provider", ["hosted_vllm", "openai", "openai/responses", "anthropic"])
def test_litellm_runs_a_loop_and_knows_an_overlong_prompt(reciter, litellm, provider, is_streamed):
    is_anthropic = provider == "anthropic"
    options = {"model": f"{provider}/{reciter.settings.model}", "api_key": "unused"}
    options["api_base"] = reciter.url + "/v1" * (not is_anthropic)
    options["tools"] = [
        {"type": "function", "function": {"name": "weather", "parameters": WEATHER}}
    ]
    if is_anthropic:
        options |= {"thinking": {"type": "adaptive"}, "allowed_openai_params": ["thinking"]}

    def complete(*messages):
        reply = litellm.completion(messages=list(messages), stream=is_streamed, **options)
        return (
            (litellm.stream_chunk_builder(list(reply)) if is_streamed else reply).choices[0].message
        )

    first = complete(USER)
    [call] = first.tool_calls
    assert json.loads(call.function.arguments) == ARGUMENTS
    if provider != "openai/responses":  # whose thoughts LiteLLM reads only from summaries
        assert first.reasoning_content == THOUGHT
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sleet"}
    assert complete(USER, first, result).content == ANSWER
    with pytest.raises(litellm.ContextWindowExceededError):
        complete({"role": "user", "content": " a" * 3000})
