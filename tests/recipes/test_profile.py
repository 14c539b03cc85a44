import hashlib
import json
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch

from shoal.services.infra.errors import ShoalError
from shoal.services.recipes.fill import FillMap
from shoal.services.recipes.profile import (
    Profile,
    Quality,
    TrialFidelity,
    load_profile,
    needs_recheck,
    save_profile,
)
from shoal.services.recipes.recipe import EXACT, Recipe
from support.profiles import save_version_1

FAST = Recipe(2, "int8", tail=128, repair_share=0.1, repair_min=64, repair_max=512)
QUALITY = Quality(kl=0.25, asked=8, asked_recalled=7, unasked=20, unasked_recalled=9)


def make_profile(value=1.0):
    fill_map = FillMap(torch.full((128, 64), value), torch.zeros(128))
    return Profile({"exact": EXACT, "fast": FAST}, {("fused", 2): fill_map}, {"fast": QUALITY})


@pytest.fixture
def folder(tiny, tmp_path):
    save_profile(make_profile(), tmp_path, tiny)
    return tmp_path


def test_format_version_1_opens(tiny, tmp_path):
    """Written out by hand, so that this holds whatever `save_profile` comes to write."""
    tensors = {"fill.2.weight": torch.ones(128, 64), "fill.2.bias": torch.zeros(128)}
    data = safetensors.torch.save(tensors)
    digest = hashlib.sha256(data).hexdigest()
    (tmp_path / f"maps-{digest[:16]}.safetensors").write_bytes(data)
    (tmp_path / "profile.json").write_text(
        f"""{{"format_version": 1, "model": "tiny", "fingerprint": "{tiny.fingerprint}",
        "maps_sha256": "{digest}",
        "recipes": {{"fast": {{"split": 2, "precision": "int8", "tail": 128, "repair_share": 0.1,
                               "repair_min": 64, "repair_max": 512}}}},
        "quality": {{"fast": {{"kl": 0.25, "asked": 8, "asked_recalled": 7, "unasked": 20,
                               "unasked_recalled": 9}}}}}}"""
    )
    profile = load_profile(tmp_path, tiny)
    assert (profile.recipes, profile.quality) == (make_profile().recipes, make_profile().quality)
    assert torch.equal(profile.maps["fused", 2].weight, tensors["fill.2.weight"])


def test_only_a_balanced_of_version_1_that_takes_a_shortcut_needs_a_recheck(tiny, tmp_path):
    for balanced, is_needed in ((FAST, True), (EXACT, False)):
        old = replace(
            make_profile(),
            recipes=make_profile().recipes | {"balanced": balanced},
            covered_tokens=500,
        )
        save_version_1(old, tmp_path, tiny)
        for _ in range(2):  # saving it as version 2 does not make it trusted
            profile = load_profile(tmp_path, tiny)
            assert profile.needs_recheck == needs_recheck(tmp_path) == is_needed
            assert profile.trusted_tokens("balanced") == (0 if is_needed else None)
            assert (profile.recipes, profile.trusted_tokens("fast")) == (old.recipes, 2000)
            save_profile(profile, tmp_path, tiny)


def test_saving_over_version_1_keeps_a_whole_copy_of_it(tiny, tmp_path):
    save_version_1(make_profile(), tmp_path, tiny)
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    for value in (2.0, 3.0):
        save_profile(make_profile(value), tmp_path, tiny)
    assert {path.name: path.read_bytes() for path in (tmp_path / "version-1").iterdir()} == files


def test_balanced_is_trusted_to_the_length_at_which_its_flips_were_counted(tiny, tmp_path):
    quality = {"balanced": Quality(0.01, flips=TrialFidelity(3000, 70, 0, 1, 2000, 0))}
    recipes = make_profile().recipes | {"balanced": FAST}
    save_profile(Profile(recipes, make_profile().maps, quality, covered_tokens=500), tmp_path, tiny)
    profile = load_profile(tmp_path, tiny)
    assert profile.quality == quality
    assert [*map(profile.trusted_tokens, recipes)] == [None, 2000, 3000]


def test_saving_again_replaces_the_profile_and_nothing_else(folder, tiny):
    (folder / "notes.txt").write_text("mine")
    save_profile(make_profile(2.0), folder, tiny)
    assert load_profile(folder, tiny).maps["fused", 2].weight[0, 0] == 2
    assert sorted(path.suffix for path in folder.iterdir()) == [".json", ".safetensors", ".txt"]


def test_a_save_that_fails_leaves_the_old_profile_whole(folder, tiny, monkeypatch):
    real = Path.replace

    def full_disk(path, target):
        if target.name == "profile.json":
            raise OSError(28, "No space left on device")
        return real(path, target)

    monkeypatch.setattr(Path, "replace", full_disk)
    with pytest.raises(ShoalError, match="No space left"):
        save_profile(make_profile(2.0), folder, tiny)
    assert load_profile(folder, tiny).maps["fused", 2].weight[0, 0] == 1


def test_a_profile_for_other_weights_is_refused(folder, tiny):
    with pytest.raises(ShoalError, match="made for other weights"):
        load_profile(folder, replace(tiny, fingerprint="0" * 64))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format_version": 3}, "has format version 3; this Shoal reads 1 and 2"),
        ({"quality": {"fast": {"kl": 0, "flips": {"answers": 1}}}}, "is damaged"),
        ({"maps_sha256": "../../elsewhere"}, "is damaged"),
        ({"recipes": {"fast": {"split": 3}}}, "fast needs a fused map for layer 3"),
        ({"recipes": {"fast": {"split": 2, "tail": 0}}}, "tail must be"),
        ({"recipes": {"fast": {"precision": "int4"}}}, "unknown precision 'int4'"),
        ({"recipes": {"exact": {"split": 2}}}, "redefines the recipe exact"),
    ],
)
def test_a_bad_index_is_refused_with_the_cause(folder, tiny, changes, cause):
    index = folder / "profile.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | changes))
    with pytest.raises(ShoalError, match=cause):
        load_profile(folder, tiny)


def test_altered_maps_are_refused(folder, tiny):
    maps = next(folder.glob("*.safetensors"))
    maps.write_bytes(maps.read_bytes()[:-1] + b"x")
    with pytest.raises(ShoalError, match="does not match its checksum"):
        load_profile(folder, tiny)
