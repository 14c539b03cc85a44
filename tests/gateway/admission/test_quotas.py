"""A quota holds however many requests or answers arrive before the first has made a token."""

from concurrent.futures import ThreadPoolExecutor

from shoal.services.config.authentication import key_digest
from shoal.services.engine.model import Model
from shoal.services.gateway import planner, scheduler_client
from shoal.services.scheduler.core import attempts, quotas
from support.faults import gate_before
from support.services import LocalService, failure_of, wait_until

TERSE = {
    "tiers": {"terse": {"output_tokens_per_minute": 10}},
    "tenants": {"one": {"tier": "terse", "key_sha256": key_digest("a")}},
}


def test_of_twelve_requests_at_once_only_one_overdraws_an_output_quota(tiny, monkeypatch):
    computing = gate_before(monkeypatch, Model, "embed")
    body = {"prompt": "a", "max_tokens": 15, "ignore_eos": True}
    with (
        LocalService(tiny, prefill=0, **TERSE) as service,
        ThreadPoolExecutor(12) as pool,
    ):
        computing.shut()
        asked = [pool.submit(service.http, "/v1/completions", body, "a") for _ in range(12)]
        wait_until(lambda: sum(one.done() for one in asked) == 11)
        computing.open()
        statuses = sorted(one.result()[0] for one in asked)
    assert statuses == [200] + 11 * [429]


def test_a_call_with_several_answers_overdraws_an_output_quota_by_one_of_them_at_most(tiny):
    body = {"prompt": "a", "max_tokens": 4, "ignore_eos": True}
    with LocalService(tiny, prefill=0, **TERSE) as service:
        for too_many in ({"n": 4}, {"prompt": ["a", "b"], "n": 2}):
            status, reply, _ = service.http("/v1/completions", body | too_many, "a")
            assert status == 400
            assert reply["error"]["message"].startswith("max_tokens: the answers may use 16 tokens")
        status, reply, _ = service.http("/v1/completions", body | {"n": 3}, "a")
        assert (status, reply["usage"]["completion_tokens"]) == (200, 12)
        assert service.http("/v1/completions", body | {"n": 3}, "a")[0] == 429


def test_answers_with_no_limit_go_on_only_while_the_quota_has_more(tiny, monkeypatch):
    for module in (attempts, planner, scheduler_client):
        monkeypatch.setattr(module, "OPEN_ENDED_TOKENS", 128)
    monkeypatch.setattr(quotas, "_MINUTE_S", 10**6)  # so that nothing comes back meanwhile
    monkeypatch.setattr(
        planner.RequestPlanner, "_within_calibration", lambda _, first, adapter: (first, "too long")
    )
    tiers = {"metered": {"output_tokens_per_minute": 300}}
    tenants = {"one": {"key_sha256": key_digest("key"), "tier": "metered"}}
    endless = {"messages": [{"role": "user", "content": "a"}], "key": "key", "n": 2}
    with LocalService(
        tiny, prefill=0, tiers=tiers, tenants=tenants, speculative_tokens=0
    ) as service:
        assert "ask for fewer" in failure_of(service.generate, ignore_eos=True, **endless)[1]
        answers = service.generate(allowed_token_ids=[500], **endless).answers
        service.wait_for_rest()
    short, long = sorted(answer.usage.completion_tokens for answer in answers)
    assert short >= 128 and 256 <= long < 1500  # noqa: PT018  (the context would allow 2,000)
    assert {(one.finish_reason, one.report.note[:20]) for one in answers} == {
        ("length", "too long; rate limit")
    }
