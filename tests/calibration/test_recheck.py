"""The `balanced` of a profile of format version 1 is tried again before it serves."""

from dataclasses import replace

import pytest
import torch

from shoal.cli.profiles import profile_for
from shoal.services.calibration.calibration import CalibrationRequest, Effort, calibrate
from shoal.services.config.settings import Settings
from shoal.services.engine.hardware.device import open_device
from shoal.services.evaluation.sources import library_prose
from shoal.services.recipes.profile import Quality, cached_folder, load_profile
from shoal.services.recipes.recipe import EXACT, Recipe
from support.models import SHALLOW, silently
from support.profiles import save_version_1

FAST = SHALLOW.recipes["fast"]
OLD = replace(
    SHALLOW,
    recipes={"exact": EXACT, "balanced": FAST, "fast": FAST, "mine": replace(FAST, tail=8)},
    quality={name: Quality(0.5, 8, 7, 20, 9) for name in ("balanced", "fast", "mine")},
    covered_tokens=512,
)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*")}


def test_a_named_folder_is_rechecked_once_and_never_written_to(tiny, tmp_path, capfd):
    save_version_1(OLD, tmp_path, tiny)
    before, settings = files_in(tmp_path), Settings(model=tiny.name, profile=tmp_path)
    served = profile_for(settings, tiny)
    assert "balanced failed, and was replaced" in capfd.readouterr().err
    assert served.recipes == OLD.recipes | {"balanced": EXACT}
    assert served.quality == OLD.quality | {"balanced": Quality(0.0)}
    assert torch.equal(served.maps["fused", 1].weight, OLD.maps["fused", 1].weight)
    assert (served.needs_recheck, served.trusted_tokens("fast")) == (False, 2048)

    assert profile_for(settings, tiny).digest() == served.digest()
    assert capfd.readouterr().err == ""
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("may_recheck", [True, False])
def test_balanced_is_exact_where_it_cannot_be_tried(
    may_recheck, tiny, tmp_path, monkeypatch, capfd
):
    save_version_1(OLD, tmp_path, tiny)
    if may_recheck:  # but the cache cannot be made, since a file is in its way
        monkeypatch.setenv("SHOAL_CACHE", str(tmp_path / "profile.json"))
    else:
        monkeypatch.setenv("SHOAL_CACHE", str(tmp_path / "cache"))
    served = profile_for(Settings(model=tiny.name, profile=tmp_path), tiny, may_recheck)
    assert served.recipes == OLD.recipes | {"balanced": EXACT}
    assert "Run `shoal calibrate --recheck`" in capfd.readouterr().err


def test_a_service_that_does_not_offer_balanced_does_not_wait_for_it(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_CACHE", str(tmp_path))
    save_version_1(OLD, cached_folder(tiny), tiny)
    settings = Settings(model=tiny.name, recipe="fast", recipes=["fast"])
    assert profile_for(settings, tiny).recipes == {"fast": FAST}
    assert load_profile(cached_folder(tiny), tiny).needs_recheck


def test_a_balanced_that_passes_is_kept_though_a_cheaper_one_would_pass(
    checkpoint, profile, tmp_path
):
    cautious = Recipe(precision="int8")
    old = replace(profile, recipes=profile.recipes | {"balanced": cautious}, needs_recheck=True)
    effort = Effort(2048, 512, texts=1, answer_tokens=8)
    order = CalibrationRequest(effort, text=library_prose(), recheck=True)
    made = calibrate(checkpoint, open_device(), order, old, tmp_path, silently)
    assert (made.recipes, made.maps.keys()) == (old.recipes, old.maps.keys())
    assert (made.needs_recheck, made.trusted_tokens("balanced")) == (False, 512)
