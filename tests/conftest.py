import os
import shlex
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

from shoal.services.calibration.calibration import CalibrationRequest, Effort, calibrate
from shoal.services.calibration.judging import BUDGETS, Budget
from shoal.services.engine.hardware.device import open_device
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.engine.weights.checkpoint import open_checkpoint
from shoal.services.recipes.loading import load_prefiller
from shoal.services.recipes.profile import Profile, cached_folder, save_profile
from shoal.services.recipes.prompt import Prompt
from support.models import (
    BLOCKS,
    FAMILIES,
    HYBRIDS,
    MODEL,
    SHALLOW,
    Oracle,
    continue_greedily,
    load_engine,
    save_tiny_model,
    silently,
)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150
)
settings.register_profile("long", database=None, deadline=None, max_examples=10_000)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """When tests run side by side, only one process has to calibrate."""
    for item in items:
        if "profile" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("calibrated"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor replace the user's own profiles."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHOAL_CACHE", str(tmp_path_factory.mktemp("cache")))
        compiler = Path(__file__).parent / "support" / "bin" / "compile-once"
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
def tiny_of(tmp_path_factory, checkpoint):
    """Likewise for each of the other families, by name."""

    @cache
    def made(name):
        shape = (FAMILIES | HYBRIDS)[name]
        folder = save_tiny_model(tmp_path_factory.mktemp(name), checkpoint, **shape)
        return open_checkpoint(str(folder))

    return made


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


@pytest.fixture(scope="session")
def profile(checkpoint, private_cache):
    """A real calibration, on less text than usual. Services that tests start find it cached.

    `fast` is held only to a KL, so that tests have a recipe that splits below the model's cliff.
    """
    effort = Effort(tokens=4096, trial_tokens=1024, texts=2, answer_tokens=24)
    order = CalibrationRequest(effort, {"balanced": BUDGETS["balanced"], "fast": Budget(kl=0.15)})
    device, folder = open_device(dtype="float32"), cached_folder(checkpoint)
    made = calibrate(checkpoint, device, order, Profile({}), folder, silently)
    save_profile(made, folder, checkpoint)
    return made
