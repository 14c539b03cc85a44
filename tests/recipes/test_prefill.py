"""Fill, repair and tail, on real weights."""

from dataclasses import replace

import pytest
import torch

from shoal.services.calibration import ridge
from shoal.services.engine.decoder import SequenceChunk
from shoal.services.evaluation.local_engine import Continuation
from shoal.services.evaluation.needles import make_needle
from shoal.services.evaluation.trials import mean_kl
from shoal.services.recipes.fill import FusedFill
from shoal.services.recipes.loading import load_prefiller
from shoal.services.recipes.prefill import Prefiller
from shoal.services.recipes.prompt import Prompt
from shoal.services.recipes.recipe import EXACT, Recipe
from support.models import BLOCKS, continue_greedily, load_engine

FOLLOWING = "The harbour master wrote the number down, and walked to the stone bridge."


@pytest.fixture(scope="module")
def engine(checkpoint):
    return load_engine(checkpoint)


@pytest.fixture(scope="module")
def decoder(engine):
    return engine[1]


@pytest.fixture(scope="module")
def prefiller(engine, profile):
    loader, decoder = engine
    unquantised = [replace(recipe, precision="full") for recipe in profile.recipes.values()]
    recipes = [*profile.recipes.values(), *unquantised]
    return load_prefiller(loader, decoder.model.cache, recipes, profile.maps)


@pytest.fixture(scope="module")
def prompt(tokenizer):
    return make_needle(tokenizer, 420, seed=2).prompt(tokenizer)


@pytest.fixture(scope="module")
def logits_after(decoder, tokenizer, prompt):
    """Prefills the prompt into a cache of NaN, and returns the logits of some text after it."""

    def run(prefiller, recipe, chunk_tokens=512):
        decoder.model.cache.layers.fill_(torch.nan)
        job = Prompt(prompt, BLOCKS, recipe)
        continuation = Continuation(decoder, job, prefiller.run(job, chunk_tokens))
        return continuation.logits(tokenizer.encode(FOLLOWING))

    return run


@pytest.fixture(scope="module")
def exact(oracle, tokenizer, prompt):
    return oracle.logits(prompt + tokenizer.encode(FOLLOWING))[len(prompt) - 1 :]


def assert_same(logits, expected):
    torch.testing.assert_close(logits.cpu(), expected.cpu(), atol=2e-3, rtol=0)


def test_exact_prefill_is_exact(prefiller, logits_after, exact):
    assert_same(logits_after(prefiller, EXACT, chunk_tokens=100), exact)


def test_a_fill_given_the_true_layer_inputs_reproduces_exact(
    decoder, oracle, prompt, logits_after, exact
):
    model, split = decoder.model, 12
    with torch.no_grad():
        inputs = oracle.model(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    true = torch.stack(
        [model.layers[i].project(inputs[i][0].to(model.device.place))[1] for i in range(split, 30)],
        1,
    )
    chunks = iter(true[:-32].split(100))
    prefiller = Prefiller({"full": model}, {("full", "fused", split): lambda seams: next(chunks)})
    assert_same(logits_after(prefiller, Recipe(split, tail=32), chunk_tokens=100), exact)


def test_a_repair_of_every_row_reproduces_exact(prefiller, profile, logits_after, exact):
    unrepaired = Recipe(profile.recipes["fast"].split)
    assert mean_kl(exact, logits_after(prefiller, unrepaired).cpu()) > 0.01
    assert_same(logits_after(prefiller, replace(unrepaired, repair_share=1.0)), exact)


def test_the_splits_own_layer_is_filled_exactly(engine, tokenizer, logits_after, exact):
    (loader, decoder), key = engine, ("fused", 29)
    moments = ridge.collect(decoder, [tokenizer.encode(FOLLOWING)], [key])[key]
    fill = FusedFill(ridge.fit(loader, key, moments, moments), decoder.model, loader, range(0))
    prefiller = Prefiller({"full": decoder.model}, {("full", "fused", 29): fill})
    assert_same(logits_after(prefiller, Recipe(29, tail=1)), exact)


def test_chunk_size_changes_nothing_unquantised(prefiller, profile, logits_after):
    recipe = replace(profile.recipes["fast"], precision="full")
    assert_same(logits_after(prefiller, recipe, 56), logits_after(prefiller, recipe, 512))


def test_chunk_size_changes_little_in_int8(prefiller, profile, logits_after):
    recipe = profile.recipes["balanced"]
    assert mean_kl(logits_after(prefiller, recipe, 56), logits_after(prefiller, recipe, 512)) < 0.02


def test_int8_differs_from_exact_but_little(prefiller, logits_after, exact):
    assert 1e-5 < mean_kl(exact, logits_after(prefiller, Recipe(precision="int8")).cpu()) < 0.02


@pytest.mark.parametrize("length", [1, 4, 5, 32, 33, 36, 129, 132, 133, 150])
def test_a_prompt_that_tail_and_repair_cover_is_exact(length, prefiller, profile, decoder, prompt):
    tokens = prompt[:length]
    expected = decoder.logits(SequenceChunk(tokens, 0, BLOCKS))[-1:]
    decoder.model.cache.layers.fill_(torch.nan)
    recipe = replace(profile.recipes["fast"], precision="full")
    assert prefiller.run(Prompt(tokens, BLOCKS, recipe), 512).shallow == 0
    assert_same(decoder.logits(SequenceChunk(tokens[-1:], length - 1, BLOCKS)), expected)


def test_the_outcome_names_every_row_that_finishing_rewrote(prefiller, profile, decoder, prompt):
    recipe = profile.recipes["fast"]
    job = Prompt(prompt, BLOCKS, recipe)
    prefiller.advance({job: job.remaining})
    slots = decoder.model.cache.layers.flatten(1, 2)[:, : job.done]
    before = slots.clone()
    outcome = prefiller.finish(job)
    changed = (slots != before).flatten(2).any(2)
    assert not changed[: recipe.split].any()
    assert changed.any(0).nonzero().flatten().tolist() == list(outcome.rewritten)
    assert outcome.shallow + outcome.repaired + recipe.tail == len(prompt)


def test_repair_finds_facts_that_fill_alone_loses(prefiller, profile, decoder, tokenizer):
    def recalled(needle, recipe):
        tokens = needle.prompt(tokenizer)
        job = Prompt(tokens, BLOCKS, recipe)
        Continuation(decoder, job, prefiller.run(job, 512))
        return needle.is_answered_by(tokenizer.decode(continue_greedily(decoder, tokens, 9)))

    needles = [make_needle(tokenizer, 1200, seed) for seed in range(500, 508, 2)]
    early = [n for n in needles if n.text.index(n.facts[0].sentence) < 0.8 * len(n.text)]
    fast = profile.recipes["fast"]
    assert len(early) >= 2
    fill_alone = replace(fast, repair_max=0, decode_repair=0)
    assert not any(recalled(needle, fill_alone) for needle in early)
    assert all(recalled(needle, fast) for needle in early)
