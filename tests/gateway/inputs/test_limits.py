"""Past each stated limit, the refusal names it, and the other streams go on."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal.services.config.authentication import key_digest
from shoal.services.engine.tokenizer import Tokenizer
from support.faults import Gate
from support.models import ANSWER, TOKENS
from support.services import Caller, LocalService, failure_of, tokens_of

USER = {"role": "user", "content": "a"}


def nested(levels):
    return json.loads('{"items": ' * levels + "{}" + "}" * levels)


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"metadata": nested(64)}, "body: 66 levels of nesting; the limit is 64"),
        ({"metadata": [0] * 2**20}, "JSON values; the limit is 1048576"),
        ({"metadata": [{"a": 0}] * 2**16}, "JSON names; the limit is 65536"),
        ({"guided_json": nested(32)}, "guided_json: 33 levels of nesting; the limit is 32"),
        ({"guided_regex": "a" * 300_000}, "guided_regex: 300000 characters; the limit is 262144"),
        ({"messages": [USER] * 8193}, "messages: list should have at most 8192 items"),
        ({"stop": ["a"] * 17}, "stop: 17 strings; the limit is 16"),
        ({"stop": "a" * 257}, "stop: each string must have 1 to 256 characters"),
        ({"n": 17}, "n: must be from 1 to 16"),
        ({"stop_token_ids": [1] * 257}, "stop_token_ids: 257 tokens; the limit is 256"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs: must be from 0 to 20"),
        ({"logit_bias": {"1": 101}}, "logit_bias.1: must be from -100 to 100"),
        ({"tools": [{"function": {"name": "a"}}] * 129}, "tools: list should have at most 128"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_limit_is_named(small, fields, limit):
    status, body, _ = small.http("/v1/chat/completions", {"messages": [USER], **fields})
    assert status == 400
    assert limit in body["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"response_format": {"type": "json_object", "schema": nested(1)}}, "'schema' is not supp"),
        ({"response_format": {"type": "text", "json_schema": {"schema": {}}}}, "needs the type"),
        ({"messages": [USER | {"prefix": True}]}, "messages.0: the field 'prefix' is not"),
        ({"tools": [{"function": {"name": "a", "paramters": nested(1)}}]}, "mean parameters?"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_unsupported_field_within_another_is_named(small, fields, cause):
    status, body, _ = small.http("/v1/chat/completions", {"messages": [USER], **fields})
    assert (status, cause in body["error"]["message"]) == (400, True)


def test_grpc_has_the_same_limits(small):
    assert failure_of(small.generate, messages=[USER] * 8193) == (
        "INVALID_ARGUMENT",
        "messages: 8193 messages; the limit is 8192",
    )
    refusal = failure_of(small.generate, batch=[{"prompt": "a"}] * 9, n=16)
    assert refusal == ("INVALID_ARGUMENT", "batch: 144 answers; the limit is 128")


def test_streams_flow_while_a_long_prompt_is_tokenised(small, monkeypatch, expected):
    gate, encode = Gate(), Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda *given, **named: gate.wait() or encode(*given, **named)
    )
    gate.shut()
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(small.http, "/v1/completions", {"prompt": " word" * 3000})
        assert gate.reached.wait(30)
        assert tokens_of(small.stream(token_ids=TOKENS[:9], **ANSWER)) == expected(TOKENS[:9])
        assert not long.done()
        gate.open()
        assert "3000 tokens are too many" in long.result()[1]["error"]["message"]


def test_a_quota_holds_across_gateways_and_answers(tiny):
    tiers = {"metered": {"prompt_tokens_per_minute": 1000}}
    tenants = {"one": {"key_sha256": key_digest("key"), "tier": "metered"}}
    with LocalService(tiny, prefill=0, tiers=tiers, tenants=tenants) as service:
        added = service.add_gateway()
        other, fields = Caller(added.grpc, added.http), {"key": "key", "max_tokens": 1}
        service.generate(token_ids=TOKENS[:450], n=2, **fields)
        overdrawing = other.generate(token_ids=TOKENS[:200], n=3, **fields)
        assert len(overdrawing.answers) == 3
        for gateway in service, other:
            code, message = failure_of(gateway.generate, token_ids=TOKENS[:9], **fields)
            assert (code, "prompt tokens" in message) == ("RESOURCE_EXHAUSTED", True)
