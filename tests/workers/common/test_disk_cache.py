"""Prefixes that outlast their service. No state of the disk may change or hold up an answer."""

import errno
import os
from dataclasses import replace

import pytest

from shoal.cli import status
from shoal.services.config.plan import require_servable
from shoal.services.config.settings import Settings
from shoal.services.infra.errors import ShoalError
from shoal.services.kv_cache import disk_format
from shoal.services.kv_cache.disk_speed import DiskSpeed
from shoal.services.workers.common import setup
from support.faults import gate_before
from support.methods import CHECKED, profile_of
from support.models import ANSWER, TOKENS
from support.services import LocalService, tokens_of

PROMPT, OTHER = TOKENS[:330], TOKENS[500:830]
TOKEN_GIB = 2**-20  # the tiny model caches 1 KiB for a token


@pytest.fixture
def serve(tiny, tmp_path):
    def started(profile=None, **options):
        defaults = {"disk_cache": tmp_path, "disk_load": "always", "transport": "grpc"}
        return LocalService(tiny, profile, audit_share=0, **defaults | options)

    return started


def flush(service):
    service.wait_for_rest()
    for one in service.local("prefill") + service.local("decode"):
        service.run(one.worker.disk.flush())


def ask(service, prompt=PROMPT, **fields):
    reply = service.generate(token_ids=prompt, **ANSWER, **fields)
    return list(reply.token_ids), reply.report.cached_tokens


def test_every_kind_of_block_is_found_after_a_restart_into_another_release(
    tiny, serve, expected, monkeypatch
):
    packed = replace(CHECKED, sparsity="flashprefill", threshold=0.9, cache="int8")
    profile = profile_of(tiny.spec, {"balanced": CHECKED, "packed": packed})
    asks = [{"recipe": name, "cache_salt": name} for name in profile.recipes]
    with serve(profile) as service:
        before = [ask(service, **fields) for fields in asks]
        flush(service)
    monkeypatch.setattr(setup, "__version__", "99")
    with serve(profile) as service:
        workers = service.workers("prefill")
        after = [ask(service, **fields) for fields in asks]
        salted = ask(service, cache_salt="other")
    assert [tokens for tokens, _ in after] == [tokens for tokens, _ in before]
    assert [cached for _, cached in before + after] == [0, 0, 0, 320, 288, 192]
    assert salted == (expected(PROMPT), 0)
    assert workers[0]["deep_blocks"] == workers[0]["shallow_blocks"] == 0
    assert status._worker_row(workers[0])[-1] == "0 + 1 on disk"


def test_a_chat_goes_on_exactly_with_no_handoff_unless_it_must_keep_its_recipe(
    tiny, serve, expected
):
    profile = profile_of(tiny.spec, {"balanced": CHECKED})
    with serve(profile, prefill=0) as service:
        history = [*PROMPT, *ask(service)[0], *TOKENS[-30:]]
        flush(service)
    with serve(profile, recipe="balanced", short_prompt_tokens=64) as service:
        kept = service.generate(token_ids=history, deterministic=True, **ANSWER).report
        service.stop("decode")  # which forgets the blocks of that handoff
        service.add("decode")
        service.wait_for_workers(1, 1)
        reply = service.generate(token_ids=history, **ANSWER)
        service.wait_for_rest()
    assert (kept.recipe, kept.cached_tokens) == ("balanced", 0)
    report = reply.report
    assert (report.recipe, report.transport, report.cached_tokens) == ("exact", "none", 336)
    assert list(reply.token_ids) == expected(history)


def test_a_damaged_prefix_is_used_as_far_as_it_is_whole_and_then_mended(serve, expected, tmp_path):
    with serve(prefill=0) as service:
        ask(service)
        flush(service)
    files = sorted(tmp_path.rglob("*.kv"), key=lambda path: -path.stat().st_mtime_ns)
    os.truncate(files[5], 1000)
    files[9].write_bytes(files[8].read_bytes())
    for cached in (80, 320):
        with serve(prefill=0) as service:
            assert ask(service) == (expected(PROMPT), cached)
            flush(service)


def test_only_a_request_that_loads_waits_for_the_disk(serve, expected, monkeypatch):
    writing = gate_before(monkeypatch, disk_format, "write_block")
    reading = gate_before(monkeypatch, disk_format, "read_block")
    with serve(prefill=0, max_context=512, cache_gib=512 * TOKEN_GIB) as service:
        ask(service)
        flush(service)
        saved = service.workers()[0]["disk_cached_bytes"]
        writing.shut()
        reading.shut()
        ask(service, TOKENS[1000:1500])  # which evicts the first from memory
        assert writing.reached.wait(30)
        loading = service.stream(token_ids=PROMPT[:100], **ANSWER)
        assert reading.reached.wait(30)
        cold = OTHER[:100]  # it takes some of the blocks that are being saved
        assert ask(service, cold) == (expected(cold), 0)
        draining = service.start(service.local("decode")[0].running.drain(120))
        assert not loading.done()
        assert service.workers()[0]["disk_cached_bytes"] == saved
        reading.open()
        assert tokens_of(loading) == expected(PROMPT[:100])
        assert not draining.done()
        writing.open()
        draining.result(120)
        assert service.workers()[0]["disk_cached_bytes"] >= saved + (31 + 6) * 2**14


def test_a_disk_that_is_full_hung_or_slow_is_done_without(serve, expected, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with serve(prefill=0) as service:
        ask(service)
        ask(service, OTHER)
        flush(service)
    monkeypatch.setattr(disk_format, "write_block", full)
    reading = gate_before(monkeypatch, disk_format, "read_block")
    reading.shut()
    with serve(prefill=0, disk_load="auto") as service:
        assert ask(service) == (expected(PROMPT), 0)
        reading.open()
        monkeypatch.setattr(DiskSpeed, "beats", lambda *_: False)
        assert ask(service, OTHER) == (expected(OTHER), 0)
        for start in (1000, 1100):
            ask(service, TOKENS[start : start + 40])
        flush(service)
    assert caplog.text.count("No space left") == 1


def test_it_is_refused_where_it_cannot_work(tiny, tmp_path):
    with pytest.raises(ValueError, match="disk_cache cannot be used with a prefill_tp"):
        Settings(model="any", disk_cache=tmp_path, decode_tp=2)
    hybrid = replace(tiny, spec=replace(tiny.spec, recurrence=object()))
    with pytest.raises(ShoalError, match=r"disk_cache: .* recurrent layers"):
        require_servable(Settings(model="any", disk_cache=tmp_path), hybrid)
