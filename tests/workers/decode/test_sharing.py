"""What a decode worker shares between requests, and what it does when memory runs short."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal.services.engine.decoder import Decoder
from support.faults import gate_before
from support.models import ANSWER, SHALLOW, TOKENS
from support.services import LocalService, tokens_of, wait_until

TOKEN_GIB = 2**-20


@pytest.fixture
def fed(monkeypatch):
    """For each step, the tokens that each request ran."""
    steps, real = [], Decoder.forward

    def counted(decoder, batch, watch=None):
        steps.append([len(chunk.tokens) for chunk in batch])
        return real(decoder, batch, watch)

    monkeypatch.setattr(Decoder, "forward", counted)
    return steps


def test_a_chats_next_turn_reuses_the_last_answer_and_needs_no_handoff(tiny, expected):
    with LocalService(tiny, short_prompt_tokens=64, decode=2) as service:
        first = service.generate(token_ids=TOKENS[:400], max_tokens=60, ignore_eos=True)
        wait_until(
            lambda: not any(w.worker.membership.catalog.has_news for w in service.local("decode"))
        )
        history = [*TOKENS[:400], *first.token_ids, *TOKENS[-30:]]
        second = service.generate(token_ids=history, **ANSWER)
    assert list(second.token_ids) == expected(history)
    assert (first.report.handoff_kib, second.report.transport) == (400, "none")
    assert second.report.cached_tokens == 448


def test_running_requests_hold_one_copy_of_their_prefix(tiny, monkeypatch):
    stepping = gate_before(monkeypatch, Decoder, "forward")
    with LocalService(tiny) as service:
        service.generate(token_ids=TOKENS[:641], max_tokens=1)
        stepping.shut()
        calls = [service.stream(token_ids=[*TOKENS[:640], n, n], **ANSWER) for n in range(8)]
        wait_until(lambda: service.workers("decode")[0]["running_requests"] == 8)
        pinned = service.workers("decode")[0]["pinned_blocks"]
        stepping.open()
        assert [len(tokens_of(call)) for call in calls] == 8 * [8]
    assert pinned == 40 + 8


def test_a_colocated_worker_also_computes_a_cold_prefix_once(tiny, expected, fed, monkeypatch):
    prompts = [TOKENS[:640] + TOKENS[start : start + 20] for start in (700, 800, 900)]
    stepping = gate_before(monkeypatch, Decoder, "forward")
    with LocalService(tiny, prefill=0, chunk_tokens=64) as service:
        stepping.shut()
        fed.clear()
        calls = [service.stream(token_ids=prompt, **ANSWER) for prompt in prompts]
        wait_until(lambda: service.workers()[0]["running_requests"] == 3)
        stepping.open()
        assert [*map(tokens_of, calls)] == [*map(expected, prompts)]
    assert sum(map(sum, fed)) <= 640 + 3 * (20 + 8) + 2 * 64


def test_a_prompt_is_scored_in_small_chunks_only_beside_a_stream(tiny, monkeypatch):
    chunks, real = [], Decoder.forward

    def counted(decoder, batch, watch=None):
        chunks.extend(len(chunk.tokens) for chunk in batch)
        return real(decoder, batch, watch)

    scored = {"token_ids": TOKENS[:600], "prompt_logprobs": 0, "max_tokens": 1}
    with LocalService(tiny, prefill=0, chunk_tokens=512) as service:
        monkeypatch.setattr(Decoder, "forward", counted)
        service.generate(**scored)
        assert max(chunks) == 512
        stream = service.stream(token_ids=TOKENS[:9], max_tokens=2000, ignore_eos=True)
        next(stream)
        chunks.clear()
        service.generate(**scored)
        assert max(chunks) == 64


def test_evicted_blocks_come_back_from_the_host_tier(tiny, expected):
    options = {"max_context": 512, "cache_gib": 512 * TOKEN_GIB, "host_cache_gib": 1024 * TOKEN_GIB}
    with LocalService(tiny, prefill=0, **options) as service:
        service.generate(token_ids=TOKENS[:400], **ANSWER)
        service.generate(token_ids=TOKENS[500:1000], **ANSWER)
        salted = service.generate(token_ids=TOKENS[:100], cache_salt="other", **ANSWER)
        again = service.generate(token_ids=TOKENS[:400], **ANSWER)
        service.wait_for_rest()
    assert (salted.report.cached_tokens, again.report.cached_tokens) == (0, 384)
    assert list(again.token_ids) == expected(TOKENS[:400])


@pytest.mark.parametrize(("recipe", "temperature"), [("exact", 0), ("fast", 1)])
def test_a_preempted_request_resumes_with_the_same_output(tiny, recipe, temperature):
    """Both fit at first, and then outgrow the pool."""
    options = {"max_context": 1024, "cache_gib": 1024 * TOKEN_GIB, "recipe": recipe}
    prompts = [TOKENS[:240], TOKENS[300:540]]

    def ask(prompt):
        fields = {"max_tokens": 400, "ignore_eos": True, "temperature": temperature, "seed": 1}
        return service.generate(token_ids=prompt, **fields)

    with LocalService(tiny, SHALLOW, **options) as service, ThreadPoolExecutor(2) as pool:
        together = list(pool.map(ask, prompts))
        alone = list(map(ask, prompts))
        service.wait_for_rest()
    assert sorted(reply.report.retries for reply in together) == [0, 1]
    assert [reply.report.retries for reply in alone] == [0, 0]
    assert [reply.token_ids for reply in together] == [reply.token_ids for reply in alone]


@pytest.mark.parametrize(("target_s", "chunk"), [(None, 512), (1e-6, 16)])
def test_a_streams_target_shrinks_the_chunks_beside_it(tiny, fed, target_s, chunk):
    with LocalService(tiny, prefill=0, tbt_target_s=target_s) as service:
        stream = service.stream(token_ids=[5], max_tokens=2000, ignore_eos=True)
        next(stream)
        fed.clear()
        service.generate(token_ids=TOKENS[:600], max_tokens=1)
        stream.cancel()
    assert max(max(step) for step in fed if len(step) == 2) == chunk


@pytest.mark.parametrize("prefill", [0, 1])
def test_a_short_prompt_does_not_wait_for_a_whole_long_one(tiny, prefill):
    options = {"prefill": prefill, "chunk_tokens": 16, "deepen_after_hits": 0}
    with LocalService(tiny, **options) as service, ThreadPoolExecutor(4) as pool:
        long = [pool.submit(service.generate, token_ids=TOKENS[n:], max_tokens=1) for n in range(4)]
        wait_until(lambda: service.workers()[0]["running_requests"] >= 2)
        service.generate(token_ids=TOKENS[-40:], max_tokens=1)
        assert not any(future.done() for future in long)
