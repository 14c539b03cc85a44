"""A short run of the fuzzer, without its limits on time."""

import pytest

from shoal.loadtest.fuzz.growth import case_of
from shoal.loadtest.fuzz.run import fuzz
from shoal.loadtest.fuzz.samples import ROUTES
from shoal.proto import inference_pb2 as pb
from shoal.services.gateway.messages_api.bodies import CountTokensBody, MessagesBody
from shoal.services.gateway.openai_api import bodies
from shoal.services.gateway.responses_api.bodies import ResponsesBody
from shoal.services.gateway.tokenizing import TokenizerApi
from support.models import SHALLOW
from support.services import LocalService

METHODS = pb.DESCRIPTOR.services_by_name["Inference"].methods
BODIES = {
    "/v1/completions": bodies.CompletionBody,
    "/v1/chat/completions": bodies.ChatBody,
    "/v1/tokenize": bodies.TokenizeBody,
    "/v1/detokenize": bodies.DetokenizeBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/v1/messages/count_tokens": CountTokensBody,
}


@pytest.fixture(scope="module")
def small(tiny):
    with LocalService(tiny, SHALLOW) as running:
        yield running


def test_every_field_of_every_route_has_a_sample():
    fields = {one.name: one.input_type.fields_by_name for one in METHODS}
    fields |= {path: body.model_fields for path, body in BODIES.items()}
    missing = {route.name: set(fields[route.name]) - set(route.fields) for route in ROUTES}
    assert missing == {name: set() for name in fields}


def test_grown_requests_are_served_or_refused_and_hurt_no_other(small):
    outcomes = list(fuzz(small.address, small.url, (case_of(seed, 2**19) for seed in range(40))))
    assert [f"{one.case}: {one.fault}" for one in outcomes if one.fault] == []
    assert 0 < sum(one.is_refusal for one in outcomes) < len(outcomes)


def test_a_server_error_is_a_fault(small, monkeypatch):
    monkeypatch.setattr(TokenizerApi, "tokenize", None)
    cases = (case_of(seed, 8) for seed in range(1000))
    case = next(one for one in cases if one.route.name == "Tokenize")
    [outcome] = fuzz(small.address, small.url, [case])
    assert outcome.fault.startswith("it ended in UNKNOWN")
