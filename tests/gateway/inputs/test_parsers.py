"""Whatever a client sends is either planned as work, or refused in one line."""

import json
from collections import Counter
from contextlib import contextmanager, suppress

import pytest
from google.protobuf.message import DecodeError
from hypothesis import example, given, settings
from hypothesis import strategies as st

from shoal.proto.inference_pb2 import GenerateRequest
from shoal.services.config.hardware import Node
from shoal.services.config.plan import plan_service
from shoal.services.config.settings import Settings
from shoal.services.gateway.inputs import limits
from shoal.services.gateway.inputs.validation import check_options
from shoal.services.gateway.messages_api.bodies import MessagesBody
from shoal.services.gateway.openai_api.bodies import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from shoal.services.gateway.planner import RequestPlanner
from shoal.services.gateway.responses_api.bodies import ResponsesBody
from shoal.services.infra.errors import InvalidRequestError, UnknownModelError
from support.models import SHALLOW, TINY_VOCABULARY

WORDS = st.sampled_from(
    [
        "role",
        "user",
        "assistant",
        "tool",
        "content",
        "type",
        "text",
        "function",
        "name",
        "parameters",
        "arguments",
        "tool_calls",
        "json_schema",
        "schema",
        "json",
        "regex",
        "choice",
        "required",
        "1",
    ]
)
TEXTS = WORDS | st.text(max_size=6) | st.sampled_from(['"[', "\\", '\\"]{', "<|im_end|>"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 20) | st.integers() | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)
SOUND = {
    CompletionBody: {"prompt": "a"},
    ChatBody: {"messages": [{"role": "user", "content": "a"}]},
    TokenizeBody: {"prompt": "a"},
    DetokenizeBody: {"tokens": [1]},
    ResponsesBody: {"input": "a"},
    MessagesBody: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1},
}


@pytest.fixture(scope="module")
def plan(tiny, tiny_tokenizer):
    service = plan_service(Settings(model=tiny.name, recipe="exact"), tiny, SHALLOW, [Node(2, 0)])
    planner, tenant = RequestPlanner(service.offer, tiny_tokenizer), service.access.tenant(None)

    def check(request):
        check_options(request, service.offer)
        for work in (one.request for one in planner.plan(request, tenant, None, {})):
            assert 0 < len(work.tokens) < len(work.tokens) + work.max_tokens <= 2048
            assert all(
                0 <= token < TINY_VOCABULARY for token in (*work.tokens, *work.penalties.logit_bias)
            )
            assert work.temperature >= 0 <= work.top_p <= 1

    return check


class Outcomes(Counter):
    """Counts what became of a test's examples, so that refusing them all does not pass."""

    @contextmanager
    def of_one(self, fields=None):
        """A refusal must be one short line that begins by naming a field, one of these if given."""
        try:
            yield
        except (InvalidRequestError, UnknownModelError) as error:
            refusal = str(error)
            named, colon, _ = refusal.partition(": ")
            assert (colon, refusal.isprintable(), len(refusal) < 500) == (": ", True, True), refusal
            assert fields is None or named.partition(".")[0] in fields, refusal
            self["refused"] += 1
        else:
            self["planned"] += 1

    def assert_mixed(self):
        assert min(self["planned"], self["refused"]) >= 3, self


@pytest.mark.parametrize("form", SOUND)
def test_any_values_in_a_body(plan, form):
    outcomes, known = Outcomes(), sorted(form.model_fields)

    @given(st.dictionaries(st.sampled_from(known), VALUES, min_size=1, max_size=2))
    def send_known_fields(changes):
        with outcomes.of_one({"body", *SOUND[form], *changes}):
            send(changes)

    @given(st.dictionaries(TEXTS, VALUES, min_size=1, max_size=3))
    @settings(max_examples=settings().max_examples // 3)
    def send_any_fields(changes):
        with Outcomes().of_one():
            send(changes)

    def send(changes):
        body = form.parse(json.dumps(SOUND[form] | changes).encode())
        with body.renaming_errors():
            request = body.request()[0] if form is ResponsesBody else body.request()
            if isinstance(request, GenerateRequest):
                plan(request)

    send({})
    send_known_fields()
    send_any_fields()
    outcomes.assert_mixed()


def test_any_message_or_tool(plan):
    outcomes = Outcomes()

    @given(st.dictionaries(WORDS, VALUES, max_size=4), st.booleans())
    def send(fields, is_in_message):
        tool = {"function": {"name": "f", "parameters": fields}}
        message = {"role": "user", "content": "a"} | (fields if is_in_message else {})
        body = {"messages": [message], "tools": [tool], "tool_choice": "required"}
        with outcomes.of_one({"body", "messages", "tools"}):
            plan(ChatBody.parse(json.dumps(body).encode()).request())

    send()
    outcomes.assert_mixed()


def test_any_bytes(plan):
    outcomes = Outcomes()

    @given(st.binary(max_size=30))
    @example(GenerateRequest(max_tokens=0).SerializeToString())
    def send(data):
        with Outcomes().of_one():
            CompletionBody.parse(data).request()
        request = GenerateRequest(prompt="a")
        with suppress(DecodeError), outcomes.of_one():
            request.MergeFromString(data)
            plan(request)

    send()
    assert outcomes.keys() == {"planned", "refused"}


@given(VALUES)
def test_nesting_is_counted_without_parsing(value):
    def depth(one):
        inner = one.values() if isinstance(one, dict) else one
        return 1 + max(map(depth, inner), default=0) if isinstance(one, dict | list) else 0

    data = json.dumps([value]).encode()
    limits.check_json("body", data, depth([value]))
    with pytest.raises(InvalidRequestError, match="levels of nesting"):
        limits.check_json("body", data, depth([value]) - 1)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("banned_token_ids", None),
        ("min_completion_tokens", None),
        ("top_a", None),
        ("guided_format", None),
        ("length_penalty", None),
        ("stop_tokens_id", "stop_token_ids"),
        ("maxTokens", "max_tokens"),
        ("temprature", "temperature"),
        ("steram", "stream"),
        ("frequancy_penalty", "frequency_penalty"),
    ],
)
def test_another_field_is_suggested_only_for_a_misspelling(name, meant):
    with pytest.raises(InvalidRequestError) as caught:
        CompletionBody.parse(json.dumps({"prompt": "a", name: 7}).encode())
    hint = f"; did you mean {meant}?" if meant else ""
    assert str(caught.value) == f"{name}: this field is not supported{hint}"
