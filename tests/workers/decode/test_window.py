"""A model with a sliding window: blocks that it has passed are neither sent nor held."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal.services.kv_cache.allocation import Allocation
from shoal.services.recipes.prompt import Prompt
from support.methods import REPAIRED, lab_of, profile_of
from support.models import ANSWER, BLOCKS, TOKENS, WINDOW, Oracle
from support.services import LocalService, tokens_of

PROMPT = TOKENS[:900]


@pytest.fixture(scope="module")
def model(tiny_of):
    return tiny_of("mistral")


@pytest.fixture(scope="module")
def oracle(model):
    return Oracle(model.folder)


@pytest.fixture(scope="module")
def service(model):
    with LocalService(model, short_prompt_tokens=64) as running:
        yield running
        running.wait_for_rest()


def test_only_the_blocks_within_the_window_are_sent(service, model, oracle):
    reply = service.generate(token_ids=PROMPT, **ANSWER)
    assert list(reply.token_ids) == oracle.greedy(PROMPT, 8)
    blocks = (912 - 768) // 16
    assert reply.report.handoff_kib == blocks * model.spec.layers * 16 * model.spec.kv_width // 256


def test_a_new_question_goes_to_the_worker_that_has_the_start_of_its_document(service, oracle):
    first, second = TOKENS[1000:1900], TOKENS[1000:1870] + TOKENS[:10]
    service.generate(token_ids=first, **ANSWER)
    reply = service.generate(token_ids=second, **ANSWER)
    assert list(reply.token_ids) == oracle.greedy(second, 8)
    assert (reply.report.transport, reply.report.cached_tokens) == ("nixl", 864)


def test_long_answers_run_together_in_less_room_than_their_lengths(model, oracle, monkeypatch):
    held, real = [], Allocation.grow

    def grow(allocation, count):
        real(allocation, count)
        held.append((allocation.skipped, len(allocation.blocks) - allocation.skipped))

    monkeypatch.setattr(Allocation, "grow", grow)
    prompts = [TOKENS[start : start + 700] for start in (100, 200)]

    def ask(prompt):
        return list(small.stream(token_ids=prompt, max_tokens=300, ignore_eos=True))

    cache_gib = 1024 * model.spec.layers * model.spec.kv_width * 4 / 2**30
    with LocalService(model, max_context=1024, cache_gib=cache_gib) as small:
        with ThreadPoolExecutor(2) as pool:
            streams = list(pool.map(ask, prompts))
        small.wait_for_rest()
    for prompt, replies in zip(prompts, streams, strict=True):
        answer = tokens_of(replies)
        assert answer == oracle.logits(prompt + answer)[699:-1].argmax(1).tolist()
        assert replies[-1].report.retries == 0
    assert sorted(pair for pair in held if pair[0]) == [(36, 24)] * 2 + [(52, 11)] * 2


def test_a_colocated_worker_still_shares_the_blocks_that_it_has_let_go(model, oracle):
    with LocalService(model, prefill=0) as colocated:
        first = colocated.generate(token_ids=PROMPT, max_tokens=40, ignore_eos=True)
        longer = [*PROMPT, *first.token_ids]
        second = colocated.generate(token_ids=longer, **ANSWER)
        colocated.wait_for_rest()
    assert [*first.token_ids, *second.token_ids] == oracle.greedy(PROMPT, 48)
    assert second.report.cached_tokens == 928


def test_repair_is_spent_on_the_rows_that_decode_will_see(model):
    engine = lab_of(model, profile_of(model.spec, {"repaired": REPAIRED}))
    outcome = engine.prefiller.run(Prompt(PROMPT, BLOCKS, REPAIRED), 512)
    chosen = [row for row in outcome.rewritten if 4 <= row < len(PROMPT) - REPAIRED.tail]
    assert min(chosen) >= len(PROMPT) - WINDOW
    assert 8 <= len(chosen) <= 16
