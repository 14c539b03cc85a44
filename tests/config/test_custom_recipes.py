from dataclasses import replace

import pytest

from shoal.cli.profiles import profile_for
from shoal.services.config.loading import load_settings
from shoal.services.infra.errors import ShoalError
from shoal.services.recipes.profile import save_profile
from shoal.services.recipes.recipe import EXACT, Recipe
from support.models import SHALLOW


def settings(**given):
    return load_settings(None, {"model": "m", **given})


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"tail": 64}, "tail needs a split"),
        ({"base": "fast", "tial": 64}, "did you mean tail"),
        ({"base": "fast", "repair_share": 10}, "repair_share must be from 0 to 1"),
        ({"base": "fast", "split": "half"}, "split must be a whole number"),
        ({"base": "speed", "decode_repair": 4}, "a dropped token has no upper cache"),
        ({"base": "prune", "choose": "probe"}, "probe reads filled keys"),
        ({"base": "pop", "exits": [25]}, "exits are for repaired rows"),
        ({"base": "adept", "split": 10, "exits": [8]}, "exits must rise"),
        ({"sparsity": "minference"}, "needs each head's pattern"),
        ({"precision": "int4"}, "choose from full, int8, fp8, fp4"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_as_the_settings_are_read(fields, reason):
    with pytest.raises(ShoalError, match=f"custom_recipes.mine: .*{reason}"):
        settings(custom_recipes={"mine": fields})


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(ShoalError, match="pop is the name of one of Shoal's own"):
        settings(custom_recipes={"pop": {}})


def test_custom_recipes_build_on_the_profile_and_take_the_8_bit_cache(tiny, tmp_path):
    save_profile(SHALLOW, tmp_path, tiny)

    def offered(fields, **more):
        own = settings(profile=tmp_path, recipe="mine", custom_recipes={"mine": fields}, **more)
        return profile_for(own, tiny).recipes

    recipes = offered({"base": "fast", "tail": 8}, cache_dtype="int8")
    assert recipes["mine"] == Recipe(1, tail=8, repair_share=0.1, cache="int8")
    assert (recipes["exact"], recipes["fast"].cache) == (EXACT, "int8")
    with pytest.raises(ShoalError, match="mine: there is no layer 4; the model's last is 3"):
        offered({"split": 4})
    with pytest.raises(ShoalError, match="run `shoal calibrate --split=2`"):
        offered({"base": "fast", "split": 2})
    with pytest.raises(ShoalError, match="run `shoal calibrate --add=pop`"):
        offered({"base": "pop"})


def test_a_name_in_the_profile_can_only_be_given_its_own_recipe_again(tiny, tmp_path):
    recipes = SHALLOW.recipes | {"mine": SHALLOW.recipes["fast"]}
    save_profile(replace(SHALLOW, recipes=recipes), tmp_path, tiny)

    def offered(**fields):
        mine = {"mine": {"base": "fast", **fields}}
        own = settings(profile=tmp_path, recipe="mine", custom_recipes=mine)
        return profile_for(own, tiny).recipes

    assert offered() == recipes
    with pytest.raises(ShoalError, match="mine: the profile already has another recipe"):
        offered(tail=8)
