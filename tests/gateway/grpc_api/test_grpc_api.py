import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from shoal.services.evaluation.needles import make_needle
from support.services import LocalService, failure_of, wait_until

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = "1, 2, 3, 4, 5,"


def health_of(service):
    stub = health_pb2_grpc.HealthStub(service.channel)
    status = stub.Check(health_pb2.HealthCheckRequest(service="shoal.v1.Inference")).status
    return health_pb2.HealthCheckResponse.ServingStatus.Name(status)


def test_a_chat_ends_by_itself_and_the_stream_joins_to_the_same_reply(service):
    whole, pieces = service.generate(messages=FRANCE), list(service.stream(messages=FRANCE))
    assert (whole.text, whole.finish_reason) == ("The capital of France is Paris.", "stop")
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
    assert [bool(piece.finish_reason) for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    assert pieces[-1].usage == whole.usage
    assert whole.usage.completion_tokens == len(whole.token_ids)


def test_a_short_prompt_skips_the_handoff_and_the_report_says_so(service):
    report = service.generate(messages=FRANCE, recipe="fast", max_tokens=1).report
    assert (report.recipe, report.transport, report.filled_tokens) == ("exact", "none", 0)


@pytest.mark.parametrize("recipe", ["exact", "balanced", "fast", ""])
def test_each_recipe_finds_a_buried_fact(service, tokenizer, recipe):
    needle = make_needle(tokenizer, 800, seed=500)
    reply = service.generate(
        token_ids=needle.prompt(tokenizer), recipe=recipe, max_tokens=9, cache_salt=recipe
    )
    report = reply.report
    assert needle.is_answered_by(reply.text)
    assert report.recipe == (recipe or "balanced")
    assert (report.filled_tokens > 400, report.repaired_tokens > 0) == (recipe != "exact",) * 2
    phases = ("queue_s", "prefill_s", "handoff_s", "first_token_s", "decode_s")
    assert all(getattr(report, phase) > 0 for phase in phases)


def test_ignore_eos_runs_to_the_limit(service):
    reply = service.generate(messages=FRANCE, max_tokens=12, ignore_eos=True)
    assert (len(reply.token_ids), reply.finish_reason) == (12, "length")


def test_a_stop_string_across_tokens_ends_the_answer_and_frees_the_worker(service):
    reply = service.generate(prompt=COUNTING, stop=["never", ", 8"], max_tokens=2000)
    assert (reply.text, reply.finish_reason) == (" 6, 7", "stop")
    service.wait_for_rest()


def test_a_seed_gives_the_same_answer_alone_and_in_company(service):
    def ask(seed):
        options = {"temperature": 1.2, "top_p": 0.95, "max_tokens": 10, "ignore_eos": True}
        return service.generate(prompt="Once upon a time", seed=seed, **options).text

    with ThreadPoolExecutor(5) as pool:
        together = list(pool.map(ask, [0, 1, 0, None, None]))
    assert ask(0) == together[0] == together[2]
    assert len(set(together)) == 4


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "prompt: it is empty"),
        ({"prompt": "a", "token_ids": [1]}, "prompt: cannot be given together with token_ids"),
        (
            {"prompt": " word" * 2048},
            "prompt: 2048 tokens are too many; this model's maximum context length is 2048",
        ),
        ({"prompt": "x" * 5_000_000}, "prompt: 5000000 characters are too many"),
        ({"token_ids": [5, 49152]}, "token_ids: token id 49152, at index 1, is out of range"),
        ({"token_ids": [-1]}, "token_ids: token id -1, at index 0, is out of range"),
        ({"prompt": "a", "recipe": "quick"}, "recipe: unknown recipe 'quick'; this service has"),
        ({"prompt": "a", "recipe": "é\n" * 50_000}, "recipe: unknown recipe"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens: must be 1 or more"),
        ({"prompt": "a", "max_tokens": 2048}, "max_tokens: 2048 is more than the 2047"),
        ({"prompt": "a", "temperature": math.nan}, "temperature:"),
        ({"prompt": "a", "top_p": 1.5}, "top_p:"),
        ({"prompt": "a", "stop": [""]}, "stop:"),
        (
            {"prompt": "a", "cache_salt": "s" * 2000},
            "cache_salt: 2000 characters; the limit is 1024",
        ),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "messages.0.role: 'wizard'"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_gets_one_line_and_the_service_goes_on(service, fields, cause):
    for call in (service.generate, lambda **given: list(service.stream(**given))):
        code, message = failure_of(call, **fields)
        assert (code, message[: len(cause)]) == ("INVALID_ARGUMENT", cause)
        assert "\n" not in message
    assert service.generate(prompt=COUNTING, max_tokens=2).text == " 6"


def test_an_unknown_model_and_a_huge_body_have_their_own_codes(service):
    assert failure_of(service.generate, prompt="a", model="other")[0] == "NOT_FOUND"
    assert failure_of(service.generate, prompt="x" * (17 * 2**20))[0] == "RESOURCE_EXHAUSTED"


def test_a_deadline_or_a_cancellation_frees_the_workers(service):
    endless = {"prompt": COUNTING, "max_tokens": 2000, "ignore_eos": True}
    assert failure_of(service.generate, timeout_s=0.5, **endless)[0] == "DEADLINE_EXCEEDED"
    wait_until(lambda: not service.workers("decode")[0]["running_requests"], timeout_s=10)
    call = service.stream(**endless)
    next(call)
    assert service.workers("decode")[0]["pinned_blocks"] > 0
    call.cancel()
    wait_until(lambda: not service.workers("decode")[0]["pinned_blocks"], timeout_s=10)


def test_reflection_is_enough_to_call_the_service(service):
    database = ProtoReflectionDescriptorDatabase(service.channel)
    assert {"shoal.v1.Inference", "grpc.health.v1.Health"} <= set(database.get_services())
    found = DescriptorPool(database).FindServiceByName("shoal.v1.Inference")
    assert list(found.methods_by_name) == ["Generate", "GenerateStream", "Tokenize", "Detokenize"]
    method = found.methods_by_name["Generate"]
    request, reply = map(GetMessageClass, (method.input_type, method.output_type))
    call = service.channel.unary_unary(
        "/shoal.v1.Inference/Generate", request.SerializeToString, reply.FromString
    )
    assert call(request(prompt=COUNTING, max_tokens=2, temperature=0)).text == " 6"


def test_health_follows_the_decode_workers(tiny):
    with LocalService(tiny, prefill=0) as service:
        assert health_of(service) == "SERVING"
        service.stop("decode")
        wait_until(lambda: health_of(service) == "NOT_SERVING")
        assert service.http("/health")[0] == 503
        assert failure_of(service.generate, prompt="a") == (
            "UNAVAILABLE",
            "no decode worker is running",
        )
        service.add("decode")
        wait_until(lambda: health_of(service) == "SERVING")
        assert service.http("/health")[0] == 200


def test_an_answer_without_a_limit_ends_with_the_context(tiny):
    with LocalService(tiny, max_context=40) as service:
        reply = service.generate(token_ids=[7] * 33, ignore_eos=True)
    assert (len(reply.token_ids), reply.finish_reason) == (7, "length")
