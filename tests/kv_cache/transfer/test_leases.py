"""No stale, corrupt or unwritten block reaches an answer, and none stays lent."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shoal.proto import worker_pb2 as pb
from shoal.services.engine.cache import PagedCache
from shoal.services.kv_cache.transfer import endpoint, over_grpc
from shoal.services.kv_cache.transfer.over_grpc import GrpcReader
from shoal.services.recipes.prefill import Prefiller
from shoal.services.workers.decode.handoff import Handoffs
from support.faults import Proxy, gate_before
from support.models import ANSWER, SHALLOW, TOKENS
from support.services import LocalService, wait_until

PROMPT = TOKENS[:400]
QUICK = {"heartbeat_timeout_s": 2, "transport": "grpc", "chunk_tokens": 100}


@pytest.mark.parametrize("renews", [True, False])
def test_a_slow_read_renews_its_lease_or_is_thrown_away(tiny, expected, monkeypatch, renews):
    """The prefill worker has room for one prompt, so the next one overwrites the first."""
    options = QUICK | {"heartbeat_timeout_s": 1, "max_context": 512, "cache_gib": 512 / 2**20}
    real_read = GrpcReader.read

    async def late_read(*arguments):
        monkeypatch.setattr(GrpcReader, "read", real_read)
        await asyncio.sleep(3)
        await real_read(*arguments)

    async def without_renewing(handoffs, call, work):
        await work

    with LocalService(tiny, decode=2, **options) as service, ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(GrpcReader, "read", late_read)
        if not renews:
            monkeypatch.setattr(Handoffs, "_renewing", without_renewing)
        slow = pool.submit(service.generate, token_ids=PROMPT, **ANSWER)
        wait_until(lambda: GrpcReader.read is real_read)
        other = service.generate(token_ids=TOKENS[500:900], **ANSWER)
        reply = slow.result()
        service.wait_for_rest()
    assert [*reply.token_ids, *other.token_ids] == expected(PROMPT) + expected(TOKENS[500:900])
    assert reply.report.retries == (0 if renews else 1)


def test_blocks_are_reclaimed_when_the_notice_of_a_cancellation_is_lost(tiny, monkeypatch):
    options = QUICK | {"heartbeat_timeout_s": 1, "max_context": 512, "cache_gib": 512 / 2**20}
    unpacking = gate_before(monkeypatch, over_grpc, "unpack_frame")
    with LocalService(tiny, proxied=Proxy, **options) as service:
        [prefill] = service.local("prefill")
        unpacking.shut()
        calls = [service.stream(token_ids=TOKENS[n : n + 8], max_tokens=1) for n in range(50)]
        assert unpacking.reached.wait(30)
        wait_until(lambda: prefill.worker.membership.shares)
        prefill.proxy.frozen = True
        for call in calls:
            call.cancel()
        wait_until(lambda: not prefill.worker.membership.shares)
        prefill.proxy.frozen = False
        unpacking.open()
        service.wait_for_workers(1, 1)
        service.wait_for_rest()


def test_a_corrupt_frame_is_noticed_and_the_prefill_worker_lets_go(tiny, expected, monkeypatch):
    real, corrupt_frames = endpoint.send_pages, []

    async def corrupted(*arguments):
        async for frame in real(*arguments):
            corrupt_frames.append(frame)
            yield pb.Frame(data=frame.data[::-1], crc32=frame.crc32)

    with LocalService(tiny, transport="grpc") as service:
        monkeypatch.setattr(endpoint, "send_pages", corrupted)
        reply = service.generate(token_ids=PROMPT, **ANSWER)
        service.wait_for_rest()
    assert (list(reply.token_ids), reply.report.retries) == (expected(PROMPT), 1)
    assert corrupt_frames


@pytest.mark.parametrize("recipe", ["exact", "fast"])
def test_nothing_moves_before_it_is_written(tiny, expected, monkeypatch, recipe):
    caches, real_init, real_fill = [], PagedCache.__init__, Prefiller._fill

    def remembered(cache, *arguments):
        real_init(cache, *arguments)
        caches.append(cache)

    def slow_fill(*arguments):
        time.sleep(0.05)
        real_fill(*arguments)

    answers = [expected(prompt, recipe=recipe) for prompt in (PROMPT, TOKENS[:500])]
    monkeypatch.setattr(PagedCache, "__init__", remembered)
    with LocalService(tiny, SHALLOW, recipe=recipe, cache_gib=0.01, **QUICK) as service:
        monkeypatch.setattr(Prefiller, "_fill", slow_fill)
        for prompt, answer in zip((PROMPT, TOKENS[:500]), answers, strict=True):
            service.wait_for_rest()
            caches[0].layers.fill_(torch.nan)
            assert list(service.generate(token_ids=prompt, **ANSWER).token_ids) == answer
