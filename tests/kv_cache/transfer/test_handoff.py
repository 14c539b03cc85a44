"""Handoffs in a whole service, and what becomes of them when something goes wrong."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import grpc
import pytest

from shoal.cli.status import describe
from shoal.services.engine.hardware.device import open_device
from shoal.services.evaluation.needles import make_needle
from shoal.services.kv_cache.transfer import over_grpc
from shoal.services.recipes.loading import load_prefiller
from shoal.services.recipes.prefill import Prefiller
from shoal.services.recipes.prompt import Prompt
from shoal.services.recipes.recipe import EXACT
from shoal.services.workers.decode.handoff import Handoffs
from support.faults import Proxy, gate_before
from support.models import ANSWER, BLOCKS, SHALLOW, TOKENS, continue_greedily, load_engine
from support.services import LocalService, wait_until


@pytest.mark.parametrize("transport", ["grpc", "nixl"])
@pytest.mark.parametrize("chunk_tokens", [7, 24, 512])
def test_blocks_that_straddle_chunks_arrive_whole(tiny, expected, transport, chunk_tokens):
    prompts = [TOKENS[n : 2 * n] for n in (1, 15, 16, 17, 24, 25, 48, 49, 600)]
    with LocalService(tiny, transport=transport, chunk_tokens=chunk_tokens) as service:

        def ask(prompt):
            return service.generate(token_ids=prompt, cache_salt=uuid.uuid4().hex, **ANSWER)

        with ThreadPoolExecutor(len(prompts)) as pool:
            replies = [*map(ask, prompts), *pool.map(ask, prompts)]
        service.wait_for_rest()
    assert [list(reply.token_ids) for reply in replies] == 2 * list(map(expected, prompts))
    assert {reply.report.transport for reply in replies} == {transport}


@pytest.mark.parametrize("transport", ["grpc", "nixl"])
def test_repaired_blocks_replace_the_fill_that_was_sent_before(
    tiny, expected, transport, monkeypatch
):
    prompt = TOKENS[:700]
    alone = expected(prompt, recipe="fast")
    finishing = gate_before(monkeypatch, Prefiller, "finish")
    reads = []
    real_read = Handoffs._read

    async def counted_read(*arguments):
        reads.append(await real_read(*arguments))
        return reads[-1]

    with (
        LocalService(tiny, SHALLOW, transport=transport, chunk_tokens=100) as service,
        ThreadPoolExecutor(1) as pool,
    ):
        monkeypatch.setattr(Handoffs, "_read", counted_read)
        finishing.shut()
        asking = pool.submit(service.generate, token_ids=prompt, recipe="fast", **ANSWER)
        wait_until(lambda: len(reads) == 7)  # so that every chunk has moved before its repair
        finishing.open()
        reply = asking.result()
    assert list(reply.token_ids) == alone
    assert reply.report.filled_tokens + reply.report.repaired_tokens == 700 - 64
    assert reply.report.repaired_tokens >= 70


@pytest.mark.parametrize("transport", ["grpc", "nixl"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_sixteen_bit_cache_is_handed_off_unchanged(tiny, transport, dtype):
    loader, decoder = load_engine(tiny, open_device(dtype=dtype))
    prompt = TOKENS[:200]
    load_prefiller(loader, decoder.model.cache, [EXACT], {}).run(Prompt(prompt, BLOCKS, EXACT), 512)
    with LocalService(tiny, transport=transport, dtype=dtype) as service:
        reply = service.generate(token_ids=prompt, **ANSWER)
    assert list(reply.token_ids) == continue_greedily(decoder, prompt, 8)
    assert reply.report.transport == transport


def test_a_chunk_moves_while_the_next_one_computes(tiny, monkeypatch):
    computing = gate_before(monkeypatch, Prefiller, "advance")
    unpacking = gate_before(monkeypatch, over_grpc, "unpack_frame")
    with LocalService(tiny, transport="grpc", chunk_tokens=64) as service:
        computing.shut(after=1)
        unpacking.shut()
        call = service.stream(token_ids=TOKENS[:256], **ANSWER)
        both_at_once = computing.reached.wait(30) and unpacking.reached.wait(30)
        computing.open()
        unpacking.open()
        assert both_at_once
        assert len(list(call)) == 8


def test_a_late_write_cannot_reach_the_next_request(tiny, expected, monkeypatch):
    """The pool holds one request, so the second would get the blocks of the first."""
    unpacking = gate_before(monkeypatch, over_grpc, "unpack_frame")
    options = {"transport": "grpc", "max_context": 256, "cache_gib": 256 / 2**20}
    with LocalService(tiny, **options) as service, ThreadPoolExecutor(1) as pool:
        unpacking.shut()
        first = service.stream(token_ids=TOKENS[:200], **ANSWER)
        assert unpacking.reached.wait(30)
        first.cancel()
        second = pool.submit(service.generate, token_ids=TOKENS[200:400], **ANSWER)
        wait_until(lambda: service.workers("prefill")[0]["pinned_blocks"] == 0)
        wait_until(lambda: service.workers("decode")[0]["waiting_requests"] == 1)
        unpacking.open()
        assert list(second.result().token_ids) == expected(TOKENS[200:400])
        service.wait_for_rest()


@pytest.mark.parametrize("transport", ["grpc", "nixl"])
def test_cancelling_at_any_moment_leaks_no_block(tiny, expected, transport):
    options = {"transport": transport, "chunk_tokens": 16, "max_context": 512}
    with LocalService(tiny, cache_gib=512 / 2**20, **options) as service:
        for attempt in range(50):
            with suppress(grpc.RpcError):
                prompt = TOKENS[attempt : attempt + 300]
                service.generate(0.001 + attempt * 0.004, token_ids=prompt, max_tokens=200)
        service.wait_for_rest()
        reply = service.generate(token_ids=TOKENS[-300:], **ANSWER)
    assert (list(reply.token_ids), reply.report.transport) == (expected(TOKENS[-300:]), transport)


def test_the_decode_worker_prefills_when_the_prefill_worker_fails(tiny, expected, monkeypatch):
    real = Prefiller.advance

    def fails_on_its_second_chunk(prefiller, counts):
        if any(prompt.done for prompt in counts):
            raise RuntimeError("out of memory")
        real(prefiller, counts)

    with LocalService(tiny, chunk_tokens=100) as service:
        monkeypatch.setattr(Prefiller, "advance", fails_on_its_second_chunk)
        reply = service.generate(token_ids=TOKENS[:400], **ANSWER)
        service.wait_for_rest()
    assert (list(reply.token_ids), reply.report.transport) == (expected(TOKENS[:400]), "none")


def test_a_link_too_slow_for_a_handoff_is_noticed_and_left_unused(checkpoint, tokenizer):
    options = {"transport": "grpc", "handoff": "auto"}
    with LocalService(
        checkpoint, proxied=partial(Proxy, bytes_per_s=500_000), **options
    ) as service:
        status = service.http("/status")[1]
        prompt = make_needle(tokenizer, 300, seed=0).prompt(tokenizer)
        report = service.generate(token_ids=prompt, max_tokens=1).report
    assert "too slow to be worth a handoff" in describe(status)
    assert status["links"][0]["bytes_per_s"] < 600_000
    assert (report.recipe, report.transport) == ("exact", "none")
