"""A service whose cache is fp8, against the same engine in one process."""

from dataclasses import replace

import pytest
import torch

from shoal.kernels.reference.fp8 import FP8
from shoal.services.config.hardware import Node
from shoal.services.config.plan import plan_service
from shoal.services.config.settings import Settings
from shoal.services.engine.hardware.device import open_device
from shoal.services.infra.errors import ShoalError
from support.methods import CHECKED, METHODS, greedy, lab_of, profile_of
from support.models import ANSWER, TOKENS
from support.services import LocalService

RECIPES = {"checked": CHECKED} | {name: METHODS[name] for name in ("flashprefill", "speed")}


def test_handoffs_cache_hits_and_repairs_work_in_an_fp8_cache(tiny):
    profile = profile_of(tiny.spec, RECIPES)
    engine = lab_of(tiny, profile, open_device(dtype="float32").with_fp8_cache())
    assert engine.decoder.model.cache.layers.dtype == FP8
    with LocalService(tiny, profile, cache_dtype="fp8", chunk_tokens=128) as service:
        for name, recipe in profile.recipes.items():
            expected = greedy(engine, recipe, TOKENS[:300])
            for least_cached in (0, 128):
                fields = {"recipe": name, "cache_salt": name, "deterministic": True}
                reply = service.generate(token_ids=TOKENS[:300], **fields, **ANSWER)
                assert list(reply.token_ids) == expected, name
                assert reply.report.cached_tokens >= least_cached
                assert bool(reply.report.mended_tokens) == bool(recipe.decode_repair)


def setup_of(tiny, recipes, **changes):
    settings = Settings(model=tiny.name, recipe="exact", dtype="bfloat16", cache_gib=1, **changes)
    return plan_service(settings, tiny, profile_of(tiny.spec, recipes), [Node(2, 0)]).worker


def test_the_same_memory_holds_twice_the_tokens_and_pairs_only_with_its_like(tiny):
    plain, small = setup_of(tiny, {}), setup_of(tiny, {}, cache_dtype="fp8")
    assert small.cache_blocks("decode") == 2 * plain.cache_blocks("decode")
    assert small.traits != plain.traits


def test_what_cannot_have_one_is_refused(tiny):
    with pytest.raises(ShoalError, match="cache_dtype: fp8 cannot hold recipe small"):
        setup_of(tiny, {"small": METHODS["int8-cache"]}, cache_dtype="fp8")
    before_ada = replace(open_device(), place=torch.device("cuda"))
    with pytest.raises(ShoalError, match="cache_dtype: fp8 needs a GPU from Ada"):
        before_ada.with_fp8_cache()
