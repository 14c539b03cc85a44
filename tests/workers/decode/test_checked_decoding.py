"""Tests checked decoding, drafts and warm conversations in a whole service.

The fill is noise, so an answer shows just which rows were repaired, and when.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from shoal.services.engine.decoder import Decoder
from shoal.services.engine.sampling.drafter import Drafter
from shoal.services.kv_cache.allocation import Allocation
from shoal.services.recipes.recipe import EXACT
from shoal.services.scheduler.core.costs import PrefillSpeed, filling_beats_reading
from shoal.services.workers.decode import filling
from shoal.services.workers.decode.core import DecodeCore
from support.methods import CHECKED, METHODS, greedy, lab_of, profile_of
from support.models import TOKENS
from support.services import LocalService

PROMPT = TOKENS[:777]
RECIPES = {
    "checked": CHECKED,
    "thin": replace(METHODS["thin"], decode_repair=32),
    "thrifty": replace(CHECKED, decode_repair=1),
    "sparse": METHODS["flashprefill"],
    "late": replace(CHECKED, fill_from=800),
    "partly-sparse": replace(METHODS["flashprefill"], dense_layers=2),
    "unchecked": replace(CHECKED, decode_repair=0),
}


@pytest.fixture(scope="module")
def noise_profile(tiny):
    return profile_of(tiny.spec, RECIPES)


@pytest.fixture(scope="module")
def engine(tiny, noise_profile):
    return lab_of(tiny, noise_profile)


@pytest.fixture(scope="module")
def service(tiny, noise_profile):
    options = {"recipe": "checked", "deepen_after_hits": 0, "short_prompt_tokens": 100}
    with LocalService(tiny, noise_profile, **options) as running:
        yield running
        running.wait_for_rest()


@pytest.fixture
def ask(service, request):
    def generate(prompt=PROMPT, **options):
        defaults = {"max_tokens": 40, "ignore_eos": True, "cache_salt": request.node.name}
        return service.generate(token_ids=prompt, **defaults | options)

    return generate


@pytest.mark.parametrize("name", ["checked", "thin", "thrifty"])
def test_repairs_change_the_answer_as_they_do_in_one_process(ask, engine, name):
    reply, recipe = ask(recipe=name), RECIPES[name]
    assert list(reply.token_ids) == greedy(engine, recipe, PROMPT, 40)
    assert list(reply.token_ids) != greedy(engine, replace(recipe, decode_repair=0), PROMPT, 40)
    assert 0 < reply.report.mended_tokens <= 64 + 40 * recipe.decode_repair


def test_requests_that_share_blocks_do_not_see_each_others_repairs(ask, engine, monkeypatch):
    copied, real = [], Allocation.replace
    monkeypatch.setattr(Allocation, "replace", lambda *given: copied.append(1) or real(*given))
    prompts = [PROMPT[:700] + TOKENS[start : start + 50] for start in range(900, 1200, 50)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda prompt: ask(prompt, deterministic=True), prompts))
    assert [list(reply.token_ids) for reply in replies] == [
        greedy(engine, CHECKED, p, 40) for p in prompts
    ]
    assert copied


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_prompt_too_short_to_pay_for_checks_runs_every_layer(ask, engine, deterministic):
    exact, late = greedy(engine, EXACT, PROMPT, 40), RECIPES["late"]
    reply = ask(recipe="late", deterministic=deterministic)
    assert (reply.report.recipe, reply.report.transport) == ("late", "nixl")
    assert (reply.report.filled_tokens, reply.report.mended_tokens) == (0, 0)
    assert list(reply.token_ids) == greedy(engine, late, PROMPT, 40) == exact

    longer = TOKENS[: late.fill_from]
    reply = ask(longer, recipe="late", deterministic=True)
    assert list(reply.token_ids) == greedy(engine, CHECKED, longer, 40)
    assert reply.report.filled_tokens > 600


def test_prompts_on_both_sides_of_that_length_can_share_a_local_prefill(engine):
    prompts, late = [PROMPT, TOKENS[:900]], RECIPES["late"]
    alone = [engine.read([prompt], late).continue_with(prompt).logits([]) for prompt in prompts]
    shared = engine.read(prompts, late)
    for prompt, expected in zip(prompts, alone, strict=True):
        torch.testing.assert_close(
            shared.continue_with(prompt).logits([]), expected, atol=1e-3, rtol=0
        )


def test_dense_layers_have_the_cache_of_exact_and_share_none_with_sparser_recipes(ask, engine):
    def keys(recipe):
        engine.read([PROMPT], recipe).continue_with(PROMPT)
        return engine.pages(768).clone()

    exact, partly = keys(EXACT), keys(RECIPES["partly-sparse"])
    is_same = [torch.allclose(a, b, atol=1e-3) for a, b in zip(exact, partly, strict=True)]
    assert is_same == [True, True, True, False]  # a layer's keys come from the attention below
    ask(recipe="sparse")
    assert ask(recipe="partly-sparse").report.cached_tokens == 0


def test_a_turn_that_takes_a_conversation_past_that_length_starts_warm(service, ask):
    second = second_turn(service, ask, "late", 30)[1]
    assert (second.transport, second.warm_tokens, second.filled_tokens) == ("none", 816, 0)


def test_a_grammar_binds_an_answer_that_is_checked(ask):
    reply = ask(regex="[0-9]{12}", ignore_eos=False)
    assert (len(reply.text), reply.text.isdigit()) == (12, True)
    assert reply.report.mended_tokens > 0


SAMPLED = {"temperature": 0.8, "seed": 5, "deterministic": True}


def test_a_resumed_stream_makes_the_same_repairs_and_tokens(ask, monkeypatch):
    expected, real, failures = ask(**SAMPLED), Decoder.forward, []

    def failing(decoder, chunks, watch=None):
        if chunks[0].start >= len(PROMPT) + 24 and not failures:
            failures.append(1)
            raise RuntimeError("injected")
        return real(decoder, chunks, watch)

    monkeypatch.setattr(Decoder, "forward", failing)
    reply = ask(**SAMPLED)
    assert (reply.report.retries, reply.token_ids) == (1, expected.token_ids)


@pytest.mark.parametrize("name", ["exact", "checked"])
@pytest.mark.parametrize("more", [{}, {"frequency_penalty": 0.7, "logprobs": 2}])
def test_drafts_right_or_wrong_do_not_change_a_seeded_answer(ask, monkeypatch, name, more):
    monkeypatch.setattr(Drafter, "draft", lambda *_: [])
    expected, kept, real = ask(recipe=name, **SAMPLED, **more), [], DecodeCore.apply
    guesses = [0 if at % 5 == 4 else token for at, token in enumerate(expected.token_ids)]

    def apply(core, result):
        events = real(core, result)
        kept.extend(len(event.tokens) for event in events)
        return events

    monkeypatch.setattr(DecodeCore, "apply", apply)
    monkeypatch.setattr(Drafter, "draft", lambda _, most, __: guesses[sum(kept) :][:most])
    reply = ask(recipe=name, **SAMPLED, **more)
    assert reply.token_ids == expected.token_ids
    assert [entry.chosen.logprob for entry in reply.logprobs] == pytest.approx(
        [entry.chosen.logprob for entry in expected.logprobs], abs=1e-3
    )
    assert max(kept) > 2


def second_turn(service, ask, name, new_tokens, **options):
    first = ask(recipe=name, **options)
    service.wait_for_index()
    prompt = [*PROMPT, *first.token_ids, *TOKENS[1000 : 1000 + new_tokens]]
    return first.report, ask(prompt, recipe=name, **options).report


@pytest.mark.parametrize("name", ["checked", "thin", "sparse"])
def test_a_short_turn_goes_straight_to_the_last_turns_blocks_and_repairs(service, ask, name):
    first, second = second_turn(service, ask, name, 30)
    assert (second.recipe, second.transport, second.warm_tokens) == (name, "none", 816)
    assert second.filled_tokens == first.filled_tokens - first.mended_tokens


def test_a_long_turn_is_prefilled_shallow_on_top_of_them(service, ask):
    first, second = second_turn(service, ask, "checked", 900)
    assert (second.transport, second.warm_tokens) == ("nixl", 816)
    assert second.filled_tokens > first.filled_tokens - first.mended_tokens + 600
    assert second.handoff_kib < 1.5 * first.handoff_kib


@pytest.mark.parametrize(
    ("name", "options"), [("checked", {"deterministic": True}), ("unchecked", {})]
)
def test_no_turn_starts_warm_if_it_must_be_repeatable_or_is_unchecked(service, ask, name, options):
    second = second_turn(service, ask, name, 30, **options)[1]
    assert (second.transport, second.warm_tokens) == ("nixl", 0)


def test_a_shallow_request_that_hits_exact_blocks_runs_exactly(service, ask, engine):
    expected = ask(recipe="exact")
    service.wait_for_index()
    reply = ask()
    assert (reply.report.recipe, reply.report.transport) == ("exact", "none")
    assert reply.token_ids == expected.token_ids


def test_warm_blocks_are_not_shared_across_salts(service, ask):
    ask()
    service.wait_for_index()
    assert ask(cache_salt="another").report.cached_tokens == 0


def test_seams_in_place_of_upper_pages_move_less_and_answer_alike(ask, monkeypatch):
    def handed_off(fills):
        monkeypatch.setattr(filling, "filling_beats_reading", lambda *_: fills)
        return ask(TOKENS[:1600], cache_salt=f"fills: {fills}")

    read, filled = handed_off(False), handed_off(True)
    assert filled.token_ids == read.token_ids
    assert filled.report.handoff_kib < 0.7 * read.report.handoff_kib


def test_only_a_slow_link_makes_filling_pay():
    speed = PrefillSpeed(row_s=1e-6, pair_s=0)
    pays = [filling_beats_reading(speed, 4096 / bytes_per_s) for bytes_per_s in (5e8, 5e10)]
    assert pays == [True, False]
