"""Each family, from a checkpoint on disk, through calibration, recipes, caches and the handoff."""

from dataclasses import replace

import pytest
import torch

from shoal.services.calibration.calibration import CalibrationRequest, Effort, calibrate
from shoal.services.calibration.judging import BUDGETS
from shoal.services.engine.hardware.device import open_device
from shoal.services.infra.errors import ShoalError
from shoal.services.recipes.profile import Profile
from shoal.services.recipes.protection import Spelling
from shoal.services.recipes.recipe import EXACT, Recipe
from support.methods import METHODS, greedy, lab_of, profile_of
from support.models import ANSWER, FAMILIES, MORE_FAMILIES, TOKENS, Oracle, silently
from support.services import LocalService

FIRST, SECOND = TOKENS[:401], TOKENS[:340] + TOKENS[-70:]
EVERYWHERE = ("published", "pop", "combined", "flashprefill")
WITH_A_LATENT_CACHE = ("published", "pop", "thin", "adept", "int8-cache")
WITHOUT_A_WINDOW = ("adept", "prune", "speed", "minference")


@pytest.mark.parametrize(
    "name", [*FAMILIES, *(pytest.param(name, marks=pytest.mark.long) for name in MORE_FAMILIES)]
)
def test_a_service_answers_as_transformers_or_as_the_recipe_does_alone(tiny_of, tokenizer, name):
    model = tiny_of(name)
    is_plain = not (model.spec.window or model.spec.layer_attention)
    methods = EVERYWHERE + (WITHOUT_A_WINDOW if is_plain else ())
    methods = WITH_A_LATENT_CACHE if model.spec.latent else methods
    profile = profile_of(model.spec, {method: METHODS[method] for method in methods})
    engine, oracle = lab_of(model, profile), Oracle(model.folder)
    with LocalService(model, profile, chunk_tokens=128, deepen_after_hits=0) as service:
        for method, recipe in profile.recipes.items():
            options = {"recipe": method, "cache_salt": method, "deterministic": True}
            for prompt, least_cached in ((FIRST, 0), (SECOND, 256)):
                reply = service.generate(token_ids=prompt, **options, **ANSWER)
                expected = oracle.greedy(prompt, 8)
                if method != "exact":
                    keep = Spelling(tokenizer, prompt).protected([], [])
                    expected = greedy(engine, recipe, prompt, keep=keep)
                assert (reply.report.recipe, list(reply.token_ids)) == (method, expected)
                assert reply.report.transport == "nixl"
                assert reply.report.cached_tokens >= least_cached
        service.wait_for_rest()


@pytest.mark.parametrize("name", ["qwen3_moe", "mistral"])
def test_calibration_fits_maps_that_are_exact_in_the_splits_own_layer(tiny_of, name, tmp_path):
    model, text = tiny_of(name), " ".join(f"Item {token} is in stock." for token in TOKENS[:300])
    effort, maps = Effort(tokens=2048, trial_tokens=512, texts=1), [("fused", 2), ("layerwise", 2)]
    order = CalibrationRequest(
        effort, {"fast": BUDGETS["fast"]}, ["pop", "mixquant-int8"], maps, text
    )
    calibrated = calibrate(
        model, open_device(dtype="float32"), order, Profile({}), tmp_path, silently
    )
    assert calibrated.quality.keys() == {"fast", "pop", "mixquant-int8"}
    assert min(calibrated.importance[:-1]) > 0

    fills = {fill: Recipe(2, tail=1, fill=fill) for fill in ("fused", "layerwise", "identity")}
    engine = lab_of(model, replace(calibrated, recipes={"exact": EXACT, **fills}))
    engine.read([FIRST], EXACT).continue_with(FIRST)
    true = engine.pages(400).clone()
    for recipe in fills.values():
        engine.pages(400).fill_(torch.nan)
        engine.read([FIRST], recipe).continue_with(FIRST)
        torch.testing.assert_close(engine.pages(400)[2], true[2], atol=1e-3, rtol=1e-4)
        assert 0.01 < (engine.pages(400)[3] - true[3]).norm() / true[3].norm() < 1.5


@pytest.mark.parametrize("preset", WITHOUT_A_WINDOW)
def test_a_preset_that_reads_past_a_window_is_refused(tiny_of, preset, tmp_path):
    order = CalibrationRequest(Effort(2048, 512), presets=[preset])
    with pytest.raises(ShoalError, match=f"preset {preset}: .* a model with a sliding window"):
        calibrate(tiny_of("mistral"), open_device(), order, Profile({}), tmp_path, silently)
