"""Keys, tiers and what one client can do to another."""

import hashlib
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from shoal.proto.inference_pb2 import GenerateRequest
from shoal.proto.inference_pb2_grpc import InferenceStub
from shoal.services.engine.decoder import Decoder
from support.faults import gate_before
from support.models import ANSWER, SHALLOW, TOKENS
from support.services import LocalService, failure_of, tokens_of, wait_until

TIERS = {
    "strict": {"recipes": ["exact"]},
    "hurried": {"recipe": "auto", "ttft_target_s": 1e-6},
    "patient": {"recipe": "auto", "ttft_target_s": 500},
    "metered": {"prompt_tokens_per_minute": 300},
    "terse": {"output_tokens_per_minute": 10},
    "capped": {"cache_gib": 160 / 2**20},
    "gold": {"priority": 2},
}


def tenant(key, **fields):
    return {"key_sha256": hashlib.sha256(key.encode()).hexdigest(), **fields}


TENANTS = {
    **{name: tenant(name, tier=name) for name in TIERS},
    **{name: tenant(name) for name in ("a", "ab", "b")},
    **{name: tenant(name, cache_group="a") for name in ("friend", "partner")},
}


@pytest.fixture(scope="module")
def service(tiny):
    with LocalService(tiny, SHALLOW, recipe="fast", tiers=TIERS, tenants=TENANTS) as running:
        yield running


@pytest.mark.parametrize(("key", "cause"), [(None, "an API key is needed"), ("x", "is not known")])
def test_a_missing_or_wrong_key_is_refused(service, key, cause):
    for call in (service.generate, lambda **given: list(service.stream(**given))):
        code, message = failure_of(call, prompt="a", key=key)
        assert (code, cause in message) == ("UNAUTHENTICATED", True)
    for path, body in (("/v1/completions", {"prompt": "a"}), ("/v1/models", None)):
        status, reply, headers = service.http(path, body, key)
        assert (status, headers["WWW-Authenticate"]) == (401, "Bearer")
        assert cause in reply["error"]["message"]
        assert service.http(path, body, "a")[0] == 200
    assert service.http("/health")[0] == 200


@pytest.mark.parametrize("recipe", ["exact", "fast"])
def test_caches_are_private_to_a_tenant_or_a_group_and_a_salt(service, recipe):
    prompt = TOKENS[:200] if recipe == "exact" else TOKENS[200:400]  # fast may use exact's blocks

    def hits(key, salt=""):
        fields = {"token_ids": prompt, "recipe": recipe, "cache_salt": salt, "max_tokens": 1}
        return service.generate(key=key, **fields).report.cached_tokens > 0

    assert [hits("a"), hits("a"), hits("b")] == [False, True, False]
    assert [hits("friend"), hits("partner")] == [False, True]
    assert [hits("a", "bc"), hits("a", "bc"), hits("ab", "c")] == [False, True, False]


def test_a_tier_is_never_served_by_a_recipe_that_it_does_not_allow(service):
    def ran(recipe):
        fields = {"token_ids": TOKENS[:300], "max_tokens": 1, "recipe": recipe}
        return service.generate(key="strict", **fields).report.recipe

    assert [ran(""), ran("auto")] == ["exact", "exact"]
    assert failure_of(ran, recipe="fast") == (
        "INVALID_ARGUMENT",
        "recipe: fast is not allowed for this key; use exact, auto",
    )


@pytest.mark.parametrize(("key", "recipe"), [("patient", "exact"), ("hurried", "fast")])
def test_auto_follows_the_tiers_target(service, expected, key, recipe):
    reply = service.generate(key=key, token_ids=TOKENS[:1500], **ANSWER)
    assert reply.report.recipe == recipe
    assert list(reply.token_ids) == expected(TOKENS[:1500], recipe=recipe)


@pytest.mark.parametrize(
    ("key", "cause"), [("metered", "300 prompt tokens a minute"), ("terse", "10 output tokens")]
)
def test_a_tenant_over_its_rate_is_told_when_to_return(service, key, cause):
    body = {"prompt": TOKENS[:600], "max_tokens": 20, "ignore_eos": True}
    assert service.http("/v1/completions", body, key)[0] == 200
    status, reply, headers = service.http("/v1/completions", body, key)
    assert (status, cause in reply["error"]["message"]) == (429, True)
    assert 30 < int(headers["Retry-After"]) <= 60
    assert failure_of(service.generate, key=key, prompt="a")[0] == "RESOURCE_EXHAUSTED"
    assert service.http("/v1/completions", body, "b")[0] == 200


def test_an_answer_that_a_stop_string_ends_is_counted(tiny):
    request = {"prompt": "a", "max_tokens": 100, "ignore_eos": True}
    with LocalService(tiny, prefill=0, tiers=TIERS, tenants=TENANTS) as service:
        text = service.generate(key="a", **request | {"max_tokens": 14}).text
        stopped = service.generate(key="terse", stop=[text[-12:]], **request)
        service.wait_for_rest()
        code = failure_of(service.generate, key="terse", prompt="a", max_tokens=1)[0]
    assert (stopped.finish_reason, stopped.usage.completion_tokens) == ("stop", 14)
    assert code == "RESOURCE_EXHAUSTED"


def test_memory_is_taken_from_the_lower_priority(tiny, slow_steps):
    """The second fills the pool, and the first then has to grow."""
    options = {"max_context": 1024, "cache_gib": 1024 / 2**20, "tiers": TIERS, "tenants": TENANTS}
    with LocalService(tiny, prefill=0, **options) as service:
        high = service.stream(key="gold", token_ids=TOKENS[:16], max_tokens=300, ignore_eos=True)
        next(high)
        low = service.stream(key="a", token_ids=TOKENS[-480:], max_tokens=256, ignore_eos=True)
        assert [list(stream)[-1].report.retries for stream in (high, low)] == [0, 1]


def test_a_tenant_caches_no_more_than_its_cap(tiny, expected):
    with LocalService(tiny, tiers=TIERS, tenants=TENANTS) as service:
        for start in (0, 500, 500):
            reply = service.generate(key="capped", token_ids=TOKENS[start:][:400], **ANSWER)
        service.wait_for_rest()
        cached = [worker["cached_bytes"] for worker in service.workers()]
    assert cached == 2 * [160 * 1024]
    assert (reply.report.cached_tokens, list(reply.token_ids)) == (160, expected(TOKENS[500:900]))


def test_a_higher_tier_takes_a_place_in_a_full_queue_and_goes_first(tiny, monkeypatch):
    stepping, order = gate_before(monkeypatch, Decoder, "forward"), []
    options = {"prefill": 0, "max_batch": 1, "max_requests": 4, "tiers": TIERS, "tenants": TENANTS}

    def ask(key):
        status = service.http("/v1/completions", {"prompt": "a", "max_tokens": 20}, key)[0]
        order.append((key, status))

    with LocalService(tiny, **options) as service, ThreadPoolExecutor(5) as pool:
        stepping.shut()
        asked = [pool.submit(ask, "a") for _ in range(4)]
        wait_until(lambda: service.status()["scheduler"]["waiting_requests"] == 3)
        asked.append(pool.submit(ask, "gold"))
        wait_until(lambda: order)
        stepping.open()
        for one in asked:
            one.result()
    assert order == [("a", 429), ("a", 200), ("gold", 200), ("a", 200), ("a", 200)]


@pytest.mark.parametrize("api", ["grpc", "http"])
def test_a_client_that_stops_reading_holds_nothing_on_the_workers(tiny, api):
    with LocalService(tiny, prefill=0, max_requests=1) as service, socket.socket() as connection:
        if api == "grpc":
            no_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 16)]
            channel = grpc.insecure_channel(service.gateway.grpc, no_window)
            request = GenerateRequest(prompt="a", max_tokens=500, ignore_eos=True)
            stream = InferenceStub(channel).GenerateStream(request)
            next(stream)
        else:
            body = b'{"prompt": "a", "max_tokens": 500, "ignore_eos": true, "stream": true}'
            head = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n"
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
            connection.connect(("127.0.0.1", int(service.http_port)))
            connection.sendall(head % len(body) + body)
            assert connection.recv(12) == b"HTTP/1.1 200"
        service.wait_for_rest()
        wait_until(lambda: service.http("/v1/completions", {"prompt": "a"})[0] == 200)
        if api == "grpc":
            assert len(tokens_of(stream)) == 499


def test_a_draining_gateway_refuses_new_requests_and_finishes_the_others(tiny, monkeypatch):
    stepping = gate_before(monkeypatch, Decoder, "forward")
    with LocalService(tiny, prefill=0) as service:
        stepping.shut()
        stream = service.stream(prompt="a", **ANSWER)
        assert stepping.reached.wait(30)
        draining = service.start(service.gateway.drain())
        wait_until(lambda: service.http("/health")[0] == 503)
        refusal, drained_early = failure_of(service.generate, prompt="a"), draining.done()
        stepping.open()
        assert len(tokens_of(stream)) == 8
        draining.result(30)
    assert (refusal, drained_early) == (("UNAVAILABLE", "the service is stopping"), False)
