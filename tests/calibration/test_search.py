from dataclasses import replace

import pytest

from shoal.services.calibration import notebook
from shoal.services.calibration.calibration import CalibrationRequest, Effort, calibrate
from shoal.services.calibration.judging import Budget
from shoal.services.calibration.pricing import prefill_cost, shortest_worth_filling
from shoal.services.calibration.search import RecipeSearch
from shoal.services.engine.hardware.device import open_device
from shoal.services.evaluation.questions import Question
from shoal.services.evaluation.sources import library_prose
from shoal.services.recipes.profile import Profile
from shoal.services.recipes.recipe import EXACT, Recipe
from support.models import TOKENS


def cheapest(spec, passes, tries=100):
    tried = []
    found = RecipeSearch(spec, 8192, lambda recipe: tried.append(recipe) or passes(recipe))
    return found.cheapest(tries), tried


def test_where_nothing_meets_the_budget_the_recipe_is_exact(checkpoint):
    assert cheapest(checkpoint.spec, lambda recipe: recipe == EXACT)[0] == EXACT


def test_the_search_stops_at_each_limit_and_tries_nothing_twice(checkpoint):
    def passes(recipe):
        is_gentle = recipe.sparsity == "none" or recipe.threshold <= 0.1
        return is_gentle and (not recipe.split or (recipe.split >= 18 and recipe.tail >= 128))

    found, tried = cheapest(checkpoint.spec, passes)
    assert (found.split, found.tail, found.precision) == (18, 128, "int8")
    assert (found.sparsity, found.threshold) == ("flashprefill", 0.1)
    assert len(set(tried)) == len(tried) < 40


@pytest.mark.parametrize(
    ("has_fp8", "harmful", "expected"),
    [(True, "", "fp8"), (True, "fp8", "int8"), (False, "", "int8"), (True, "int8 fp8", "full")],
)
def test_fp8_is_taken_where_the_device_has_it_and_it_passes(checkpoint, has_fp8, harmful, expected):
    search = RecipeSearch(checkpoint.spec, 8192, lambda recipe: recipe.precision not in harmful)
    assert search.cheapest(3, has_fp8).precision == expected


def test_a_model_that_8_bits_would_harm_is_still_split(checkpoint):
    found, _ = cheapest(checkpoint.spec, lambda r: r.precision == "full" and (r.split or 30) >= 20)
    assert (found.split, found.precision) == (20, "full")
    assert prefill_cost(found, checkpoint.spec, 8192) < prefill_cost(EXACT, checkpoint.spec, 8192)


def test_checks_pay_only_on_long_prompts_and_later_on_a_gpu(checkpoint):
    checked = Recipe(20, "int8", tail=128, repair_share=0.1, decode_repair=256)

    def shortest(device="cpu", **changes):
        return shortest_worth_filling(replace(checked, **changes), checkpoint.spec, device)

    assert 2048 < shortest(sparsity="flashprefill") < shortest() < shortest("cuda")
    assert shortest() < shortest(precision="full")
    assert shortest(decode_repair=0) == shortest_worth_filling(EXACT, checkpoint.spec, "cpu") == 0
    assert shortest("cuda", split=29, precision="full") == checkpoint.spec.context


def test_an_interrupted_calibration_goes_on_where_it_stopped(tiny, tmp_path):
    questions = [Question("own", TOKENS[at : at + 1200], answer_tokens=8) for at in (0, 300)]
    effort = Effort(2048, 512, texts=1, tries=2)
    request = CalibrationRequest(
        effort, {"mine": Budget(0.5)}, text=library_prose(), prompts={"mine": questions}
    )
    device = open_device(dtype="float32")

    def run(folder, request=request, interrupt_after=None):
        steps = []

        class Stage:
            def __init__(self, title, total):
                self.title = title

            def __enter__(self):
                return self.advance

            def __exit__(self, *failure):
                pass

            def advance(self, amount):
                steps.append(self.title)
                if steps.count("Trying recipes on your prompts") == interrupt_after:
                    raise KeyboardInterrupt

        return calibrate(tiny, device, request, Profile({}), folder, Stage), steps

    whole, all_steps = run(tmp_path / "a")
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "b", interrupt_after=7)
    resumed, steps = run(tmp_path / "b")
    assert (resumed.recipes, resumed.quality) == (whole.recipes, whole.quality)
    assert whole.quality["mine"].own_kl <= 0.5
    assert whole.quality["mine"].kl != whole.quality["mine"].own_kl
    assert set(steps) == {"Trying recipes on your prompts", "Trying recipes"}
    assert steps.count(steps[0]) <= all_steps.count(steps[0]) - 4

    for path in (tmp_path / "b" / notebook.FOLDER).rglob("*.json"):
        path.write_text("{")
    assert run(tmp_path / "b")[1] == all_steps
    other = replace(request, effort=replace(effort, tokens=3072))
    assert "Fitting fill maps" in run(tmp_path / "b", other)[1]
