"""Calibration across tensor-parallel ranks."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from shoal.services.calibration.calibration import CalibrationRequest, Effort
from shoal.services.calibration.judging import BUDGETS
from shoal.services.calibration.ranks import CalibrationJob, calibrate_across
from shoal.services.engine.hardware.device import open_device
from shoal.services.engine.parallel.group import join_group
from shoal.services.infra.errors import ShoalError
from shoal.services.recipes.fill import maps_of_rank, whole_maps
from shoal.services.recipes.profile import Profile
from support.models import SHALLOW, TOKENS, silently

TEXT = " ".join(f"Item {token} is in stock." for token in TOKENS[:300])
REQUEST = CalibrationRequest(
    Effort(tokens=2048, trial_tokens=512, texts=1),
    {"fast": BUDGETS["fast"]},
    ["ridgefill", "ridgefill-published"],
    text=TEXT,
)


@pytest.mark.parametrize("ranks", [2, 4])  # the model has two key heads
def test_the_ranks_shards_of_a_map_join_into_it_again(tiny, tmp_path, ranks):
    def rejoined(rank):
        group = join_group(tmp_path, rank, ranks, "cpu")
        return whole_maps(maps_of_rank(SHALLOW.maps, tiny.spec, group), tiny.spec, group)

    with ThreadPoolExecutor(ranks) as pool:
        for maps in pool.map(rejoined, range(ranks)):
            assert torch.equal(maps["fused", 1].weight, SHALLOW.maps["fused", 1].weight)


@pytest.mark.long
def test_two_ranks_make_the_profile_that_one_does(tiny, tmp_path):
    device = open_device(dtype="float32")
    one, two = (
        calibrate_across(
            n, CalibrationJob(tiny, REQUEST, Profile({}), tmp_path / str(n), silently), device
        )
        for n in (1, 2)
    )
    assert one.recipes == two.recipes
    assert one.maps.keys() == two.maps.keys()
    for key, fill_map in one.maps.items():
        torch.testing.assert_close(two.maps[key].weight, fill_map.weight, atol=1e-3, rtol=1e-3)
    assert two.quality["ridgefill"].kl == pytest.approx(one.quality["ridgefill"].kl, rel=0.05)


@pytest.mark.long
def test_a_rank_that_fails_gives_its_reason(tiny, tmp_path):
    job = CalibrationJob(tiny, replace(REQUEST, presets=["pop"]), Profile({}), tmp_path, silently)
    with pytest.raises(ShoalError, match=r"^preset pop: its survey cannot be spread"):
        calibrate_across(2, job, open_device(dtype="float32"))
