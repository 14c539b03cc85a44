from dataclasses import replace
from functools import partial

import pytest

from shoal import admin
from shoal.cli.status import describe
from shoal.services.infra.errors import ShoalError
from shoal.services.workers.prefill.core import PrefillCore
from support.metrics import scrape
from support.models import ANSWER, SHALLOW, TOKENS
from support.services import LocalService, failure_of, wait_until

KEY_SHA256 = "ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb"  # of "a"


def test_metrics_count_what_happened_and_gain_no_series(tiny, slow_steps):
    with LocalService(tiny, SHALLOW, deepen_after_hits=0) as service:
        before = scrape(service)
        replies = [
            service.generate(token_ids=TOKENS[:400], recipe=r, **ANSWER)
            for r in ("fast", "fast", "exact")
        ]
        failure_of(service.generate, prompt="a", recipe="a label of my own")
        stream = service.stream(token_ids=TOKENS[400:500], max_tokens=1500, ignore_eos=True)
        next(stream)
        during = scrape(service)
        stream.cancel()
        service.wait_for_rest()
        wait_until(lambda: scrape(service)["request_success_total abort"] == 1)
        wait_until(lambda: scrape(service)["busy_seconds_total decode"] > 0)
        after, status = scrape(service), service.status()
        service.stop("scheduler")
        without_scheduler = scrape(service)

    assert after.keys() == before.keys()
    expected = {
        "request_success_total length": 3,
        "request_failure_total invalid": 1,
        "prompt_tokens_total fast": 800,
        "prompt_tokens_total exact": 500,
        "generation_tokens_total fast": 16,
        "prefix_cache_queries_total": 1300,
        "prefix_cache_hits_total": replies[1].report.cached_tokens,
        "filled_tokens_total fast": 2 * replies[0].report.filled_tokens,
        "time_to_first_token_seconds_count": 4,
        "e2e_request_latency_seconds_count": 3,
        "request_generation_tokens_sum": 24,
        "stale_index_hits_total": 0,
        "pinned_blocks decode": 0,
        "workers prefill": 1,
    }
    assert {name: after[name] for name in expected} == expected
    assert after["prefix_cache_hits_total"] > 300
    assert 3 <= after["time_to_second_token_seconds_count"] <= 4
    tokens = after["generation_tokens_total fast"] + after["generation_tokens_total exact"]
    assert after["inter_token_latency_seconds_count"] == tokens - 4
    phases = ("queue", "prefill", "handoff", "first_token")
    assert sum(after[f"request_{phase}_time_seconds_sum"] for phase in phases) == pytest.approx(
        after["time_to_first_token_seconds_sum"]
    )
    moved = after[f"handoff_bytes_total {replies[0].report.transport}"]
    assert moved > 1024 * sum(reply.report.handoff_kib for reply in replies)
    assert during["num_requests_running"] == 1
    assert (
        during["kv_cache_usage_perc"]
        == during["pinned_blocks decode"] / during["blocks decode"]
        > 0
    )
    assert status["recent"]["requests"] == 4
    assert {"decode", "chunk full/1", "finish full/1", "restore full/1"} <= status[
        "step_costs"
    ].keys()
    assert (without_scheduler["scheduler_up"], without_scheduler["prompt_tokens_total fast"]) == (
        0,
        800,
    )


def test_only_an_admin_sees_tokens_by_tenant_and_latency_by_worker(tiny):
    tenants = {"acme": {"key_sha256": KEY_SHA256}}
    with LocalService(tiny, SHALLOW, admin_key="secret", tenants=tenants) as service:
        for _ in range(2):
            reply = service.generate(token_ids=TOKENS[:400], recipe="exact", key="a", **ANSWER)
        prefill, decode = (service.workers(role)[0]["address"] for role in ("prefill", "decode"))
        wait_until(
            lambda: scrape(service, "secret").get("tenant_generation_tokens_total acme") == 16
        )
        private = scrape(service, "secret")
        for key in ("", "a", "wrong"):
            assert [name for name in scrape(service, key) if "acme" in name or decode in name] == []
        service.stop("prefill")
        wait_until(lambda: not any(prefill in name for name in scrape(service, "secret")))
    assert private["tenant_prompt_tokens_total acme"] == 800
    assert private["tenant_cached_tokens_total acme"] == reply.report.cached_tokens > 0
    assert private[f"worker_time_to_first_token_seconds_count exact decode {decode}"] == 2
    assert private[f"worker_time_to_first_token_seconds_count exact prefill {prefill}"] >= 1
    assert private[f"worker_time_per_output_token_seconds_count exact decode {decode}"] == 2


def test_a_stale_hit_and_a_failed_handoff_are_counted(tiny, monkeypatch):
    with LocalService(tiny, SHALLOW, recipe="fast") as service:
        catalog = service.local("prefill")[0].worker.membership.catalog
        service.generate(token_ids=TOKENS[:400], **ANSWER)
        wait_until(lambda: not catalog.has_news)
        monkeypatch.setattr(PrefillCore, "_hits", lambda *_: 0)

        def is_stale():  # the index may not have heard of the blocks yet
            service.generate(token_ids=TOKENS[:400], **ANSWER)
            return scrape(service)["stale_index_hits_total"] > 0

        wait_until(is_stale)
        monkeypatch.setattr("shoal.services.recipes.prefill.Prefiller.finish", lambda *_: 1 / 0)
        retries = service.generate(token_ids=TOKENS[400:800], **ANSWER).report.retries
        assert scrape(service)["handoff_failures_total"] == retries == 1


def test_a_link_too_slow_to_use_is_the_verdict(tiny):
    with LocalService(tiny, handoff="auto", max_link_mb_s=0.1, max_context=256) as service:
        assert service.status()["verdict"]["limit"] == "transfer"


def test_scaling_is_checked_and_with_status_needs_the_admin_key_where_there_are_tenants(tiny):
    tenants = {"prefill": 0, "tenants": {"one": {"key_sha256": KEY_SHA256}}}
    with LocalService(tiny, admin_key="secret", **tenants) as service:
        for counts, key, message in [
            ({"decode": 2}, "", "the admin key is needed"),
            ({"decode": 2}, "a", "the admin key is wrong"),
            ({"decode": 0}, "secret", "decode: input should be greater"),
            ({"decode": True}, "secret", "decode: input should be a valid integer"),
            ({"decoder": 2}, "secret", "decoder: extra inputs"),
        ]:
            with pytest.raises(ShoalError, match=message):
                admin.scale(service.url, counts, key)
        admin.scale(service.url, {"prefill": 3}, "secret")
        assert service.resizings == [{"prefill": 3, "decode": 1}]
        assert [service.http("/status", key=key)[0] for key in ("", "a", "secret")] == [
            401,
            401,
            200,
        ]
        service.authenticator.access = replace(service.authenticator.access, admin_keys=())
        for call in (partial(admin.scale, counts={"decode": 2}), admin.status):
            with pytest.raises(ShoalError, match="SHOAL_ADMIN_KEY"):
                call(service.url, key="a")


def test_speculations_acceptance_is_in_the_metrics_and_the_status(tiny):
    """The bias makes the answer repeat one token, so that every draft of it stands."""
    with LocalService(tiny, prefill=0) as service:
        assert service.status()["recent"]["draft_acceptance"] is None
        service.generate(token_ids=[5] * 40, logit_bias={5: 100}, max_tokens=40)
        speculation = service.local("decode")[0].worker.membership.speculation
        drafted, _ = speculation()
        wait_until(lambda: scrape(service)["spec_decode_num_draft_tokens_total"] == drafted)
        metrics, status = scrape(service), service.status()
    assert 0 < metrics["spec_decode_num_accepted_tokens_total"] == drafted < 40
    assert "100% of drafts accepted" in describe(status)
