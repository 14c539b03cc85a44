"""`/v1/responses`, through the real OpenAI client, which here validates all that it is sent."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from shoal.services.config.authentication import key_digest
from shoal.services.gateway.frontend import Frontend
from shoal.services.gateway.scheduler_client import SchedulerClient
from shoal.services.infra.errors import UnavailableError
from support.chats import ANSWER, ARGUMENTS, THOUGHT, WEATHER
from support.services import LocalService

TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER, "strict": True}]
ASK = {"model": "", "input": "How is Oslo?", "tools": TOOLS}


def responses_of(url, key="unused"):
    options = {"api_key": key, "max_retries": 0, "_strict_response_validation": True}
    return openai.OpenAI(base_url=f"{url}/v1", **options).responses


@pytest.fixture(scope="module")
def responses(reciter):
    return responses_of(reciter.url)


@pytest.fixture
def requests(monkeypatch):
    """The requests that reach the one request path."""
    seen, stream = [], Frontend.stream
    monkeypatch.setattr(
        Frontend,
        "stream",
        lambda own, request, call: seen.append(request) or stream(own, request, call),
    )
    return seen


def result_of(response):
    return {
        "type": "function_call_output",
        "call_id": response.output[-1].call_id,
        "output": "Sleet",
    }


def test_a_loop_is_the_same_by_its_items_or_by_the_previous_response(responses, requests):
    first = responses.create(**ASK, instructions="Be old", include=["reasoning.encrypted_content"])
    thought, call = first.output
    assert (thought.content[0].text, json.loads(call.arguments)) == (THOUGHT, ARGUMENTS)
    assert (first.status, first.usage.output_tokens_details.reasoning_tokens) == ("completed", 4)

    items = [{"role": "user", "content": ASK["input"]}, thought, call, result_of(first)]
    for given in ({"input": items}, {"input": items[-1:], "previous_response_id": first.id}):
        assert responses.create(**ASK | given, instructions="Be new").output_text == ANSWER
    assert requests[1] == requests[2]
    system, _, turn, result = requests[1].messages
    assert (system.content, turn.reasoning, result.tool_call_id) == (
        "Be new",
        THOUGHT,
        call.call_id,
    )


@pytest.mark.parametrize(
    ("tools", "middle"),
    [
        ([], ["output_text.delta"] * 2 + ["output_text.done", "content_part.done"]),
        (TOOLS, ["reasoning_text.delta"] * 2 + ["reasoning_text.done", "content_part.done",
                 "output_item.done", "output_item.added", *["function_call_arguments.delta"] * 4,
                 "function_call_arguments.done"]),
    ],
    ids=["an answer", "a thought and a call"],
)  # fmt: skip
def test_the_events_come_in_order_and_add_up_to_the_response(responses, tools, middle):
    events = list(responses.create(**ASK | {"tools": tools}, stream=True))
    assert [event.type.removeprefix("response.") for event in events] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *(*middle, "output_item.done", "completed"),
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    whole = events[-1].response
    assert [e.item for e in events if e.type == "response.output_item.done"] == whole.output
    pieces = "".join(event.delta for event in events if event.type.endswith(".delta"))
    assert pieces == (THOUGHT + json.dumps(ARGUMENTS) if tools else ANSWER)
    assert responses.retrieve(whole.id) == whole


def test_a_function_in_a_namespace_is_called_and_sent_back_by_both_names(responses, requests):
    function = {"type": "function", "name": "now", "description": "Own"}
    group = {"type": "namespace", "name": "sky", "description": "All", "tools": [function]}
    ask = ASK | {"tools": [*TOOLS, group], "tool_choice": {"type": "function", "name": "sky.now"}}
    *_, done, last = responses.create(**ask, stream=True)
    call = last.response.output[-1]
    assert (call.namespace, call.name, done.item) == ("sky", "now", call)

    result = result_of(last.response) | {"namespace": "sky", "name": "now"}
    label = {"internal_chat_message_metadata_passthrough": {"turn_id": "1"}}
    responses.create(**ask | {"input": [{"role": "user", "content": "a"} | label, call, result]})
    assert requests[1].messages[1].tool_calls[0].name == "sky.now"
    assert requests[1].tools[1].description == "All\n\nOwn"


def test_structured_output_is_parsed_and_a_cut_answer_is_incomplete(responses):
    class Sky(pydantic.BaseModel):
        kind: Literal["sleet"]

    with responses.stream(model="", input="a", text_format=Sky) as stream:
        assert stream.get_final_response().output_parsed == Sky(kind="sleet")
    cut = responses.create(model="", input="a", max_output_tokens=1)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert responses.create(model="", input="a", max_output_tokens=10**6).output_text == ANSWER


def test_a_response_is_found_by_any_gateway_and_only_by_its_tenant(reciter_checkpoint):
    tenants = {name: {"key_sha256": key_digest(name)} for name in ("one", "two")}
    with LocalService(reciter_checkpoint, prefill=0, tenants=tenants) as service:
        here, url = responses_of(service.url, "one"), service.add_gateway().http
        there, others = responses_of(url, "one"), responses_of(url, "two")
        kept, unkept = (here.create(model="", input="a", store=store) for store in (True, False))
        later = there.create(model="", input="b", previous_response_id=kept.id)
        assert later.usage.input_tokens > kept.usage.total_tokens
        for client, name in (others, kept.id), (there, unkept.id):
            with pytest.raises(openai.NotFoundError, match="previous_response_id: the response"):
                client.create(model="", input="b", previous_response_id=name)
        with pytest.raises(openai.NotFoundError):
            others.delete(kept.id)
        there.delete(kept.id)
        with pytest.raises(openai.NotFoundError):
            here.retrieve(kept.id)


def test_an_answer_that_cannot_be_stored_is_still_sent_and_says_so(responses, monkeypatch):
    async def fail(*given):
        raise UnavailableError("the scheduler is not answering")

    monkeypatch.setattr(SchedulerClient, "store_response", fail)
    response = responses.create(model="", input="a")
    assert (response.output_text, response.store) == (ANSWER, False)


def test_a_stream_that_fails_ends_with_an_error(responses, failing_streams):
    events = responses.create(model="", input="a", stream=True)
    with pytest.raises(openai.APIError, match="the worker has gone"):
        list(events)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools.0: a tool of the type 'web_search' is not"),
        (
            {"tools": [{"type": "namespace", "name": "a", "tools": [{"type": "custom"}]}]},
            "tools.0.namespace.tools.0: a tool of the type 'custom' is not",
        ),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice: a tool of the type 'file_search'"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input.0: input tag 'item_reference'"),
        ({"input": []}, "input: it is empty"),
        ({"input": " a" * 3000}, "input: 3005 tokens are too many; this model's maximum context"),
        ({"background": True}, "background: this field is not supported"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort: 'some' is not one of none, "),
        ({"max_output_tokens": 0}, "max_output_tokens: must be 1 or more"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format: a schema goes with"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_not_supported_is_refused_by_name(reciter, fields, cause):
    status, body, _ = reciter.http("/v1/responses", {"input": "a"} | fields)
    assert (status, body["error"]["message"][: len(cause)]) == (400, cause)
