"""`/v1/messages`, through the real Anthropic client, which here validates all that it is sent."""

import json
from typing import Literal

import anthropic
import pydantic
import pytest

from shoal.services.config.authentication import key_digest
from shoal.services.gateway.messages_api.bodies import MessagesBody
from support.chats import ANSWER, ARGUMENTS, THOUGHT, WEATHER
from support.services import LocalService

USER = {"role": "user", "content": "How is Oslo?"}
CACHED = {"cache_control": {"type": "ephemeral"}}
TOOLS = [{"name": "weather", "input_schema": WEATHER, "eager_input_streaming": True, **CACHED}]
PLAIN = {"model": "", "max_tokens": 4096, "messages": [USER]}
ASK = PLAIN | {"tools": TOOLS, "thinking": {"type": "enabled", "budget_tokens": 1024}}


def messages_of(service, key="unused"):
    options = {"api_key": key, "max_retries": 0, "_strict_response_validation": True}
    return anthropic.Anthropic(base_url=service.url, **options).messages


@pytest.fixture(scope="module")
def messages(reciter):
    return messages_of(reciter)


def test_a_loop_of_thinking_calling_and_answering_with_its_cache_counts(reciter, messages):
    ask = ASK | {"system": [{"type": "text", "text": "Be brief", **CACHED}]}
    first = messages.create(**ask, metadata={"user_id": "me"})
    thought, call = first.content
    assert (thought.thinking, call.input, first.stop_reason) == (THOUGHT, ARGUMENTS, "tool_use")

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sleet", **CACHED}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    ask["messages"] = [USER, *turns]
    reciter.wait_for_index()
    second = messages.create(**ask)
    assert ([block.text for block in second.content], second.stop_reason) == ([ANSWER], "end_turn")
    del ask["max_tokens"]
    usage, count = second.usage, messages.count_tokens(**ask).input_tokens
    assert usage.cache_read_input_tokens > 0
    assert (
        usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens
        == count
    )


def test_the_events_come_in_order_and_add_up_to_the_message(messages):
    events = [
        (e.type, getattr(getattr(e, "delta", None), "type", ""))
        for e in messages.create(**ASK, stream=True)
    ]
    assert [delta or kind for kind, delta in events] == [
        *("message_start", "content_block_start", "thinking_delta", "thinking_delta"),
        *("signature_delta", "content_block_stop", "content_block_start"),
        *(*["input_json_delta"] * 4, "content_block_stop", "message_delta", "message_stop"),
    ]
    with messages.stream(
        **ASK | {"tools": [{"name": "weather", "input_schema": WEATHER}]}
    ) as stream:
        message = stream.get_final_message()
    assert (message.content[0].thinking, message.content[1].input) == (THOUGHT, ARGUMENTS)
    assert (message.usage.output_tokens, message.stop_reason) == (11, "tool_use")


@pytest.mark.parametrize(
    ("thinking", "thoughts", "tokens"),
    [
        ({"type": "enabled", "budget_tokens": 1}, ["Hm, I"], 3),
        ({"type": "adaptive"}, [THOUGHT], 4),
        ({"type": "disabled"}, [], 2),
        (anthropic.omit, [], 4),
    ],
)
def test_thoughts_are_as_the_request_allows(messages, thinking, thoughts, tokens):
    message = messages.create(**ASK | {"thinking": thinking}, tool_choice={"type": "any"})
    assert [block.thinking for block in message.content[:-1]] == thoughts
    assert message.usage.output_tokens_details.thinking_tokens == tokens


def test_an_answer_says_why_it_stopped_and_may_be_begun_for_the_model(messages):
    def ending(**fields):
        message = messages.create(**PLAIN | fields)
        return message.content[0].text, message.stop_reason, message.stop_sequence

    assert ending(stop_sequences=["ee"]) == ("It is sl", "stop_sequence", "ee")
    assert ending(max_tokens=1) == ("It is s", "max_tokens", None)
    begun = {"role": "assistant", "content": "It is s"}
    assert ending(messages=[USER, begun]) == ("leeting.", "end_turn", None)
    full = [{"role": "user", "content": " a" * 2042}]
    assert ending(messages=full) == ("It is s", "model_context_window_exceeded", None)


def test_structured_output_is_parsed(messages):
    class Sky(pydantic.BaseModel):
        kind: Literal["sleet", "snow"]

    assert isinstance(messages.parse(**PLAIN, output_format=Sky).parsed_output, Sky)


def test_blocks_become_messages_in_their_order():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
    text, header = ({"type": "text", "text": t} for t in ("Go on", "x-anthropic-billing-header: 1"))
    result = {"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": [text, image]}
    body = PLAIN | {
        "system": [header, text],
        "messages": [{"role": "user", "content": [result, text]}],
    }
    body["context_management"] = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    system, tool, user = MessagesBody.parse(json.dumps(body).encode()).request().messages
    assert (system.content, user.role, user.content) == ("Go on", "user", "Go on")
    assert (tool.role, tool.tool_call_id, tool.content) == ("tool", "1", "The tool failed.\nGo on")
    assert [media.at for media in tool.media] == [len(tool.content)]


def test_the_key_is_read_from_x_api_key_and_the_quota_is_the_same(reciter_checkpoint):
    tiers = {"metered": {"prompt_tokens_per_minute": 100}}
    tenants = {"one": {"key_sha256": key_digest("key"), "tier": "metered"}}
    with LocalService(reciter_checkpoint, prefill=0, tiers=tiers, tenants=tenants) as service:
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            messages_of(service, "wrong").create(**PLAIN)
        messages_of(service, "key").create(**PLAIN, system=" a" * 1500)
        with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
            messages_of(service, "key").create(**PLAIN)
        assert service.http("/v1/responses", {"input": "a"}, key="key")[0] == 429


def test_a_stream_that_fails_ends_with_an_error(messages, failing_streams):
    events = messages.create(**PLAIN, stream=True)
    with pytest.raises(anthropic.APIStatusError, match=r"the worker has gone.*overloaded_error"):
        list(events)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            {"tools": [{"type": "bash_20250124", "name": "bash"}]},
            "tools.0: a tool of the type 'bash_",
        ),
        (
            {"messages": [USER | {"content": [{"type": "document"}]}]},
            "messages.0.content.0: input tag 'document'",
        ),
        ({"system": " a" * 3000}, "prompt is too long: messages: 30"),
        ({"max_tokens": None}, "max_tokens: input should be"),
        ({"stop_sequences": [""]}, "stop_sequences: each string must"),
        ({"mcp_servers": [{}]}, "mcp_servers: this field is not supported"),
        ({"context_management": {"edits": [{"type": "compact"}]}}, "context_management: this"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_not_supported_is_refused_by_name(reciter, fields, cause):
    status, body, _ = reciter.http("/v1/messages", PLAIN | fields)
    assert (status, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert body["error"]["message"].startswith(cause)
