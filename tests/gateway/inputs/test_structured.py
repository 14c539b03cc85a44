"""Grammars and tool calls. The weights are random, so only a grammar can give an answer form."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import pydantic
import pytest

from shoal.services.workers.decode.grammar import GrammarMatcher
from support.faults import gate_before
from support.models import ANSWER, TOKENS
from support.services import LocalService, failure_of, tokens_of

CHAT = {"model": "", "messages": [{"role": "user", "content": "Hello"}], "seed": 3}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Łódź"]}, "days": {"enum": [1, 7]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]


class Fish(pydantic.BaseModel):
    kind: Literal["cod", "eel"]
    is_alive: bool
    fins: int = pydantic.Field(ge=0, le=9)


def test_the_sdk_parses_an_answer_into_its_model(sdk):
    choices = sdk.chat.completions.parse(response_format=Fish, n=4, **CHAT).choices
    assert all(isinstance(one.message.parsed, Fish) for one in choices)
    assert len({one.message.content for one in choices}) > 1


@pytest.mark.parametrize(
    ("extra", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d{3}/[a-cé]{2}"}}, r"[0-9]{3}/[a-cé]{2}"),
        ({"guided_choice": ['say "🐟"', "a|b\n"]}, r'say "🐟"|a\|b\n'),
        ({"guided_json": CITY}, r'\{"city": "(Oslo|Łódź)", "days": [17]\}'),
        ({"guided_choice": [f"n{at}" for at in range(5000)]}, r"n\d{1,4}"),
        ({"guided_regex": r"<filename>a<\|im_end\|>b"}, r"<filename>a<\|im_end\|>b"),
        ({"guided_grammar": 'root ::= "(" root ")" ")" | [a-c]'}, r"\(*[a-c]\)*"),
        ({"structured_outputs": {"grammar": 'start: "a" B\nB: /b{2,3}/'}}, "abbb?"),
    ],
    ids=["regex", "choice", "schema", "many choices", "spelt control tokens", "GBNF", "Lark"],
)
def test_an_answer_keeps_to_its_form_and_then_ends(sdk, extra, pattern):
    for choice in sdk.chat.completions.create(n=3, extra_body=extra, **CHAT).choices:
        assert re.fullmatch(pattern, choice.message.content)
        assert choice.finish_reason == "stop"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"regex": "(a"}, "regex: cannot be enforced"),
        ({"grammar": "root ::= ("}, "grammar: it is neither Lark nor GBNF"),
        ({"grammar": "start: missing"}, "grammar: cannot be enforced"),
        ({"json_schema": "{"}, "json_schema: invalid JSON"),
        ({"json_schema": '{"type": "array", "uniqueItems": true}'}, "json_schema: cannot be enf"),
        ({"json_schema": '{"$ref": "https://example.invalid/a"}'}, "json_schema: cannot be enf"),
        ({"regex": "a", "choice": ["a"]}, "regex: cannot be given together with choice"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos: an answer that keeps to regex has to"),
        ({"tool_choice": "required"}, "tool_choice: a call is required, but there are no tools"),
        ({"tools": [{"name": "a"}], "tool_name": "b"}, "tool_name: 'b' is not among the tools"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_form_that_cannot_be_kept_is_refused(small, fields, cause):
    code, message = failure_of(small.generate, messages=CHAT["messages"], **fields)
    assert (code, message[: len(cause)]) == ("INVALID_ARGUMENT", cause)
    assert "x-guidance" not in message


def test_a_named_tool_is_called_whole_or_streamed_and_its_result_goes_back(sdk):
    named = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    [whole] = sdk.chat.completions.create(**CHAT, **named).choices
    events = sdk.chat.completions.create(stream=True, **CHAT, **named)
    deltas = [chunk.choices[0].delta for chunk in events]
    [call], pieces = whole.message.tool_calls, [c for d in deltas for c in d.tool_calls or ()]
    jsonschema.validate(json.loads(call.function.arguments), CITY)
    assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
    assert [(one.index, one.function.name) for one in pieces[:2]] == [(0, "weather"), (0, None)]
    assert "".join(one.function.arguments for one in pieces) == call.function.arguments
    assert not any(delta.content for delta in deltas)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Sleet"}
    messages = [*CHAT["messages"], whole.message, result]
    [after] = sdk.chat.completions.create(
        model="", messages=messages, tools=TOOLS, tool_choice="none", max_tokens=3
    ).choices
    assert (after.finish_reason, after.message.tool_calls) == ("length", None)


def test_a_required_call_is_of_any_tool_and_there_may_be_several(sdk, tiny_tokenizer):
    def called(**options):
        reply = sdk.chat.completions.create(tools=TOOLS, tool_choice="required", **CHAT, **options)
        return [[call.function.name for call in one.message.tool_calls] for one in reply.choices]

    for name in ("weather", "time"):
        liking = dict.fromkeys(tiny_tokenizer.encode(name), 50)
        assert called(logit_bias=liking, parallel_tool_calls=False) == [[name]]
    assert len(called(logit_bias={"2": -100}, max_tokens=200)[0]) > 1
    line_then_end = {str(tiny_tokenizer.encode("\n")[0]): 100, "2": 50}
    only_weather = {"tools": TOOLS[:1], "tool_choice": "required", "max_tokens": 200}
    [one] = sdk.chat.completions.create(logit_bias=line_then_end, **only_weather, **CHAT).choices
    assert (len(one.message.tool_calls), one.message.content) == (1, None)


def test_a_slow_grammar_holds_up_only_its_own_answer(small, monkeypatch, expected):
    fields = {"prompt": "a", "regex": "[a-z]{40}"}
    undisturbed = small.generate(**fields).text
    gate = gate_before(monkeypatch, GrammarMatcher, "_mask_after")
    gate.shut(after=2)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(small.generate, **fields)
        assert gate.reached.wait(30)
        gate.let_others_pass()
        assert small.generate(token_ids=TOKENS[:50], **ANSWER).token_ids == expected(TOKENS[:50])
        assert small.generate(**fields).text == undisturbed
        assert not slow.done()
        gate.open()
        assert slow.result().text == undisturbed


def test_a_grammar_and_penalties_carry_on_after_the_workers_death(tiny, monkeypatch):
    fields = {"prompt": "a", "regex": "[a-z]{60}", "frequency_penalty": 2, "logprobs": 1}
    with LocalService(tiny, prefill=0, decode=2) as service:
        undisturbed = service.generate(**fields)
        gate = gate_before(monkeypatch, GrammarMatcher, "_mask_after")
        gate.shut(after=3)
        stream = service.stream(**fields)
        replies = [next(stream) for _ in range(3)]
        service.stop(service.busy("decode"))
        gate.open()
        replies += stream
    assert (tokens_of(replies), replies[-1].report.retries) == (undisturbed.token_ids, 1)
