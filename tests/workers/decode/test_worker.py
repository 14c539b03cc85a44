"""What a decode worker must not do on a request's way, in a whole service."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from shoal.services.config.authentication import key_digest
from shoal.services.engine.decoder import Decoder
from shoal.services.engine.weights.loader import ModelLoader
from shoal.services.kv_cache import threads
from shoal.services.recipes.prefill import Prefiller
from shoal.services.scheduler.core.attempts import GROWTH_TOKENS
from shoal.services.workers.decode import handoff, reuse
from support.faults import gate_before
from support.methods import CHECKED, profile_of
from support.models import ANSWER, TOKENS
from support.services import LocalService


def test_a_handoff_of_lower_priority_loses_its_blocks_before_a_stream_does(
    tiny, expected, monkeypatch
):
    """The stream outgrows the pool while the other request waits for its prefill worker."""
    prefilling = gate_before(monkeypatch, Prefiller, "advance")
    options = {
        "max_context": 1024,
        "cache_gib": 1024 * 2**-20,
        "short_prompt_tokens": 64,
        "tiers": {"gold": {"priority": 2}},
        "tenants": {
            "low": {"key_sha256": key_digest("low")},
            "high": {"key_sha256": key_digest("high"), "tier": "gold"},
        },
    }
    with LocalService(tiny, **options) as service, ThreadPoolExecutor(1) as pool:
        prefilling.shut()
        waiting = pool.submit(service.generate, key="low", token_ids=TOKENS[:700], **ANSWER)
        assert prefilling.reached.wait(30)
        high = service.generate(key="high", token_ids=TOKENS[-16:], max_tokens=330, ignore_eos=True)
        prefilling.open()
        low = waiting.result()
        service.wait_for_rest()
    assert (high.report.retries, low.report.retries) == (0, 1)
    assert list(low.token_ids) == expected(TOKENS[:700])


def is_on_event_loop():
    with suppress(RuntimeError):
        return bool(asyncio.get_running_loop())
    return False


def test_a_long_prompt_is_hashed_once_and_its_pages_listed_off_the_event_loop(tiny, monkeypatch):
    hashed, listed, chain, page_ids = [], [], reuse.chain, handoff.page_ids

    def noted_chain(root, tokens, block_size):
        if len(tokens) > 2 * block_size:
            hashed.append((len(tokens), is_on_event_loop()))
        return chain(root, tokens, block_size)

    def noted_page_ids(blocks, *rest):
        listed.append((len(blocks), is_on_event_loop()))
        return page_ids(blocks, *rest)

    with LocalService(tiny, chunk_tokens=512) as service:
        monkeypatch.setattr(threads, "_INLINE_ITEMS", 100)
        monkeypatch.setattr(reuse, "chain", noted_chain)
        monkeypatch.setattr(handoff, "page_ids", noted_page_ids)
        service.generate(token_ids=TOKENS[:1024], **ANSWER)
    assert hashed == [(1024, False)]
    assert listed == [(32, False)] * 2


def test_a_worker_that_can_fill_from_seams_loads_each_layer_once(tiny, monkeypatch):
    loaded, real = [], ModelLoader.layer

    def noted(loader, index, *rest):
        loaded.append(index)
        return real(loader, index, *rest)

    monkeypatch.setattr(ModelLoader, "layer", noted)
    with LocalService(tiny, profile_of(tiny.spec, {"checked": CHECKED}), prefill=0):
        assert loaded == list(range(tiny.spec.layers))


def test_an_answer_that_may_fill_the_context_reserves_only_its_first_blocks(tiny, monkeypatch):
    stepping = gate_before(monkeypatch, Decoder, "forward")
    with LocalService(tiny, prefill=0) as service:
        stepping.shut()
        stream = service.stream(token_ids=TOKENS[:32], max_tokens=tiny.spec.context - 32)
        assert stepping.reached.wait(30)
        [worker] = service.workers()
        stream.cancel()
        stepping.open()
    assert worker["pinned_blocks"] == (32 + GROWTH_TOKENS) // 16
