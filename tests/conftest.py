import os
import shlex
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

from shoal.services.calibration.calibration import CalibrationRequest, Effort, calibrate
from shoal.services.calibration.search import candidate_splits
from shoal.services.engine.decoder import Decoder
from shoal.services.engine.hardware.device import open_device
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.engine.weights.checkpoint import open_checkpoint
from shoal.services.recipes.fill import maps_needed
from shoal.services.recipes.loading import load_prefiller
from shoal.services.recipes.profile import Profile, cached_folder, save_profile
from shoal.services.recipes.prompt import Prompt
from shoal.services.recipes.recipe import EXACT, Recipe
from support.models import (
    BLOCKS,
    FAMILIES,
    HYBRIDS,
    MODEL,
    MORE_FAMILIES,
    SHALLOW,
    Oracle,
    continue_greedily,
    load_engine,
    save_tiny_model,
    silently,
)

pytest_plugins = ["support.selection"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150
)
settings.register_profile("long", database=None, deadline=None, max_examples=10_000)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor replace the user's own profiles."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHOAL_CACHE", str(tmp_path_factory.mktemp("cache")))
        compiler = Path(__file__).parent / "support" / "bin" / "compile-once"
        patch.setenv("RAY_worker_niceness", "0")  # or other tests would starve Ray's workers
        patch.setenv("CXX", os.environ.get("CXX") or shlex.quote(str(compiler)))
        yield


@pytest.fixture(scope="session")
def checkpoint():
    return open_checkpoint(MODEL)


@pytest.fixture(scope="session")
def tokenizer(checkpoint):
    return Tokenizer(checkpoint.folder)


@pytest.fixture(scope="session")
def oracle(checkpoint):
    return Oracle(checkpoint.folder)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, checkpoint):
    """A small model of random weights, for tests to which the words do not matter."""
    return open_checkpoint(str(save_tiny_model(tmp_path_factory.mktemp("tiny"), checkpoint)))


@pytest.fixture(scope="session")
def tiny_tokenizer(tiny):
    """The tokenizer of every tiny model."""
    return Tokenizer(tiny.folder)


@pytest.fixture(scope="session")
def tiny_of(tmp_path_factory, checkpoint):
    """Returns a function that gives the tiny model of a named family."""

    @cache
    def model_of(name):
        shape = (FAMILIES | MORE_FAMILIES | HYBRIDS)[name]
        folder = save_tiny_model(tmp_path_factory.mktemp(name), checkpoint, **shape)
        return open_checkpoint(str(folder))

    return model_of


@pytest.fixture(scope="session")
def expected(tiny):
    """The tiny model's greedy answer, from an undisturbed run in this process."""
    oracle = Oracle(tiny.folder)
    loader, decoder = load_engine(tiny)
    prefiller = load_prefiller(loader, decoder.model.cache, SHALLOW.recipes.values(), SHALLOW.maps)

    def answer(tokens, count=8, recipe="exact", deep=0):
        if recipe == "exact":
            return oracle.greedy(tokens, count)
        prompt = Prompt(tokens, BLOCKS, SHALLOW.recipes[recipe])
        prefiller.advance({prompt: prompt.remaining})
        if deep:
            prefiller.deepen(prompt, deep)
        prefiller.finish(prompt)
        return continue_greedily(decoder, tokens, count)

    return answer


@pytest.fixture
def slow_steps(monkeypatch):
    """Slows decode steps in this process, so that an answer is still running when a test acts."""
    forward = Decoder.forward

    def slow(*arguments):
        time.sleep(0.005)
        return forward(*arguments)

    monkeypatch.setattr(Decoder, "forward", slow)


@pytest.fixture(scope="session")
def fitted(checkpoint, tmp_path_factory):
    """A profile of the real model with no recipes, and a fill map for each split worth trying.

    Calibration fits them on text that the model writes itself, though on less than usual.
    """
    maps = [("fused", split) for split in candidate_splits(checkpoint.spec)]
    request = CalibrationRequest(Effort(tokens=4096, trial_tokens=1024, texts=2), maps=maps)
    folder = tmp_path_factory.mktemp("fitted")
    return calibrate(checkpoint, open_device(), request, Profile({}), folder, silently)


@pytest.fixture(scope="session")
def profile(checkpoint, fitted, private_cache):
    """The real model's profile, which services that tests start find in the cache.

    Its recipes are given, not searched for. `fast` splits so low that fill alone loses facts.
    """
    checked = {"tail": 128, "repair_share": 0.1, "repair_min": 128, "decode_repair": 256}
    balanced = Recipe(15, "int8", **checked, sparsity="flashprefill", threshold=0.1)
    recipes = {"exact": EXACT, "balanced": balanced, "fast": replace(balanced, split=12)}
    maps = {key: fitted.maps[key] for key in maps_needed(recipes.values())}
    profile = replace(fitted, recipes=recipes, maps=maps)
    save_profile(profile, cached_folder(checkpoint), checkpoint)
    return profile
