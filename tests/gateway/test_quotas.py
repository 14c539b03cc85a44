"""A quota holds however many requests arrive before the first has made a token."""

from concurrent.futures import ThreadPoolExecutor

from shoal.services.config.authentication import key_digest
from shoal.services.engine.model import Model
from support.faults import gate_before
from support.services import LocalService, wait_until


def test_of_twelve_requests_at_once_only_one_overdraws_an_output_quota(tiny, monkeypatch):
    computing = gate_before(monkeypatch, Model, "embed")
    tiers = {"terse": {"output_tokens_per_minute": 10}}
    tenants = {"one": {"tier": "terse", "key_sha256": key_digest("a")}}
    body = {"prompt": "a", "max_tokens": 15, "ignore_eos": True}
    with (
        LocalService(tiny, prefill=0, tiers=tiers, tenants=tenants) as service,
        ThreadPoolExecutor(12) as pool,
    ):
        computing.shut()
        asked = [pool.submit(service.http, "/v1/completions", body, "a") for _ in range(12)]
        wait_until(lambda: sum(one.done() for one in asked) == 11)
        computing.open()
        statuses = sorted(one.result()[0] for one in asked)
    assert statuses == [200] + 11 * [429]
