"""Hits, misses and deepening, in a whole service. No hit may change an answer."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal.services.recipes.prefill import Prefiller
from support.faults import gate_before
from support.models import ANSWER, SHALLOW, TOKENS
from support.services import LocalService, wait_until

PREFIX = TOKENS[:640]
TOKEN_GIB = 2**-20  # the tiny model caches 1 KiB for a token
# The prefill worker computes in 1,280 tokens of this, and stores 768.
SMALL = {"max_context": 1024, "cache_gib": 2048 * TOKEN_GIB}


def question(number, length=40):
    return PREFIX + TOKENS[1000 + 100 * number :][:length]


@pytest.fixture
def computed(monkeypatch):
    """The tokens of each chunk that prefill workers compute."""
    counts, real = [], Prefiller.advance

    def counted(prefiller, batch):
        counts.extend(batch.values())
        real(prefiller, batch)

    monkeypatch.setattr(Prefiller, "advance", counted)
    return counts


@pytest.mark.parametrize("recipe", ["exact", "fast"])
@pytest.mark.parametrize(("transport", "chunk_tokens"), [("grpc", 24), ("nixl", 512)])
def test_a_hit_saves_the_work_and_keeps_the_answer(
    tiny, expected, computed, recipe, transport, chunk_tokens
):
    options = {"transport": transport, "chunk_tokens": chunk_tokens, "deepen_after_hits": 0}
    prompts = [
        question(0),
        question(1),
        question(1),
        PREFIX[:333] + TOKENS[-300:],
        question(2, 200),
    ]
    answers = [expected(prompt, recipe=recipe) for prompt in prompts]
    with LocalService(tiny, SHALLOW, **options) as service:
        replies, work = [], []
        for prompt in prompts:
            computed.clear()
            replies.append(service.generate(token_ids=prompt, recipe=recipe, **ANSWER))
            work.append(sum(computed))
        service.wait_for_rest()
    assert [list(reply.token_ids) for reply in replies] == answers
    cached = [reply.report.cached_tokens for reply in replies]
    assert cached == [0, 640, 672 if recipe == "exact" else 640, 320, 640]
    held_back = 0 if recipe == "exact" else 32
    assert work == [len(p) - hit - held_back for p, hit in zip(prompts, cached, strict=True)]
    moved = [reply.report.handoff_kib for reply in replies]
    assert moved[0] >= 680
    assert moved[1] <= (48 if recipe == "exact" else 0.6 * moved[0])


@pytest.mark.parametrize("length", [17, 32, 33, 48])
@pytest.mark.parametrize("prefill", [0, 1])
def test_a_full_hit_leaves_the_last_token_to_run(tiny, expected, length, prefill):
    prompt = TOKENS[:length]
    with LocalService(tiny, prefill=prefill) as service:
        replies = [service.generate(token_ids=prompt, **ANSWER) for _ in range(2)]
        longer = service.generate(token_ids=TOKENS[:80], **ANSWER)
    assert [list(reply.token_ids) for reply in replies] == 2 * [expected(prompt)]
    assert [reply.report.cached_tokens for reply in replies] == [0, (length - 1) // 16 * 16]
    assert list(longer.token_ids) == expected(TOKENS[:80])


def test_cached_tokens_are_real_hits_and_not_what_was_handed_off(tiny):
    with LocalService(tiny) as service:
        body = {"prompt": question(0), "max_tokens": 1}
        usages = [service.http("/v1/completions", body)[1]["usage"] for _ in range(2)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 672]


@pytest.mark.parametrize("restarted", ["prefill", "decode"])
@pytest.mark.parametrize("recipe", ["exact", "fast"])
def test_the_two_workers_may_hold_different_prefixes(tiny, expected, restarted, recipe):
    """Of six parts, one worker holds five and the other two."""
    part = 64

    def ask(parts):
        return service.generate(token_ids=TOKENS[: parts * part + 1], recipe=recipe, **ANSWER)

    with LocalService(tiny, SHALLOW, deepen_after_hits=0) as service:
        ask(5)
        service.stop(restarted)
        service.add(restarted)
        service.wait_for_workers(1, 1)
        service.generate(token_ids=TOKENS[: 2 * part + 2], recipe=recipe, max_tokens=1)
        reply = ask(6)
    assert list(reply.token_ids) == expected(TOKENS[: 6 * part + 1], recipe=recipe)
    assert reply.report.cached_tokens == (2 if restarted == "prefill" else 5) * part


@pytest.mark.parametrize("recipe", ["exact", "fast"])
def test_simultaneous_requests_compute_a_cold_prefix_once(
    tiny, expected, computed, monkeypatch, recipe
):
    prompts = [question(number) for number in range(6)]
    answers = [expected(prompt, recipe=recipe) for prompt in prompts]
    computing = gate_before(monkeypatch, Prefiller, "advance")
    options = {"prefill": 3, "chunk_tokens": 64, "deepen_after_hits": 0}
    with LocalService(tiny, SHALLOW, **options) as service, ThreadPoolExecutor(6) as pool:
        computed.clear()
        computing.shut()
        asked = [
            pool.submit(service.generate, token_ids=p, recipe=recipe, **ANSWER) for p in prompts
        ]
        wait_until(
            lambda: sum(len(w.worker.membership.shares) for w in service.local("prefill")) == 6
        )
        computing.open()
        assert [list(future.result().token_ids) for future in asked] == answers
    assert sum(computed) <= len(PREFIX) + 6 * 40


def test_a_prompt_goes_to_the_worker_that_has_its_prefix(tiny):
    documents = [TOKENS[start : start + 400] for start in range(0, 1600, 400)]
    with LocalService(tiny, SHALLOW, prefill=4, recipe="fast") as service:
        for document in documents:
            service.generate(token_ids=[*document, *[5] * 40], max_tokens=1)
        held = [worker["shallow_blocks"] for worker in service.workers("prefill")]
        again = [service.generate(token_ids=[*d, *[6] * 40], max_tokens=1) for d in documents[::-1]]
    assert held == 4 * [27]
    assert [reply.report.cached_tokens for reply in again] == 4 * [400]


def test_the_least_recently_used_prefix_loses_its_end_first(tiny):
    first, second, third = (TOKENS[start : start + 321] for start in (0, 400, 800))
    with LocalService(tiny, **SMALL) as service:

        def hit(prompt):
            return service.generate(token_ids=[*prompt, 7], max_tokens=1).report.cached_tokens

        assert [*map(hit, [first, second, first, third])] == [0, 0, 320, 0]
        assert [hit(first), hit(second)] == [320, 768 - 2 * 320]


@pytest.mark.parametrize("recipe", ["exact", "fast"])
def test_evicted_blocks_spill_to_a_bounded_host_tier_and_keep_their_salt(tiny, expected, recipe):
    prompts = [TOKENS[start : start + 1000] for start in range(0, 800, 100)]
    options = SMALL | {"host_cache_gib": 2048 * TOKEN_GIB, "recipe": recipe}
    with LocalService(tiny, SHALLOW, **options) as service:

        def ask(prompt, salt=""):
            return service.generate(token_ids=prompt, cache_salt=salt, **ANSWER)

        short = prompts[0][:700]
        ask(short)
        for prompt in prompts[1 : 2 if recipe == "exact" else 3]:
            ask(prompt)
        spilled = service.workers("prefill")[0]["host_cached_bytes"]
        salted, again = ask(short[:100], "other"), ask(short)
        for prompt in prompts:
            ask(prompt)
        at_the_end = service.workers("prefill")[0]["host_cached_bytes"]
    assert 0 < spilled <= at_the_end <= 2048 * 1024
    assert salted.report.cached_tokens == 0
    assert again.report.cached_tokens >= 656
    assert list(again.token_ids) == expected(short, recipe=recipe)


def test_a_shallow_block_takes_less_room_than_a_deep_one(tiny):
    """One layer of four, and a seam as wide as a layer's keys and values."""
    used = {}
    for recipe in ("exact", "fast"):
        with LocalService(tiny, SHALLOW, recipe=recipe) as service:
            service.generate(token_ids=PREFIX, max_tokens=1)
            used[recipe] = service.workers("prefill")[0]["cached_bytes"]
    assert used == {"exact": 640 * 1024, "fast": 640 * 512}


def warm_up(service):
    for number in range(3):
        service.generate(token_ids=question(number), **ANSWER)


def test_an_idle_worker_deepens_a_hot_prefix_unless_asked_not_to_use_it(tiny, expected):
    prompt = question(5, 60)
    with LocalService(tiny, SHALLOW, recipe="fast") as service:
        warm_up(service)
        wait_until(lambda: service.workers("prefill")[0]["deep_blocks"] == 40)
        deep, again = (service.generate(token_ids=prompt, **ANSWER) for _ in range(2))
        fixed = service.generate(token_ids=prompt, deterministic=True, **ANSWER)
        longer = service.generate(token_ids=question(6, 400), **ANSWER)
        service.wait_for_rest()
    assert list(deep.token_ids) == list(again.token_ids) == expected(prompt)
    report = deep.report
    assert (report.deepened_tokens, report.filled_tokens, report.repaired_tokens) == (640, 0, 0)
    assert again.report.handoff_kib == report.handoff_kib - 640
    assert list(fixed.token_ids) == expected(prompt, recipe="fast") != expected(prompt)
    assert (fixed.report.deepened_tokens, fixed.report.cached_tokens) == (0, 656)
    assert list(longer.token_ids) == expected(question(6, 400), recipe="fast", deep=640)
    assert longer.report.filled_tokens + longer.report.repaired_tokens == 400 - 64


def test_deepening_gives_way_to_a_request_and_then_goes_on(tiny, monkeypatch):
    deepening = gate_before(monkeypatch, Prefiller, "deepen")
    with LocalService(tiny, SHALLOW, recipe="fast") as service, ThreadPoolExecutor(1) as pool:
        deepening.shut()
        warm_up(service)
        assert deepening.reached.wait(30)
        asking = pool.submit(service.generate, token_ids=question(4), **ANSWER)
        wait_until(lambda: service.workers("prefill")[0]["running_requests"] == 1)
        deepening.open()
        assert asking.result().report.deepened_tokens == 64  # the one step that had begun
        wait_until(lambda: service.workers("prefill")[0]["deep_blocks"] == 40)


def test_deepening_stops_where_it_would_push_its_own_prefix_out(tiny):
    """The store has 192 pages. A shallow block takes 2, and deepening it 3 more."""
    with LocalService(tiny, SHALLOW, recipe="fast", **SMALL) as service:
        reports = []
        for _ in range(6):
            reports.append(service.generate(token_ids=PREFIX + [5] * 32, max_tokens=1).report)
            time.sleep(0.3)
            service.wait_for_rest()
    assert [report.cached_tokens for report in reports] == [0] + 5 * [640]
    assert reports[-1].deepened_tokens == 16 * ((192 - 2 * 42) // 3)
