import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

from shoal.loadtest.bench.studies.scale import EIGHT_B
from shoal.loadtest.perf_sim.costs import Layout
from shoal.loadtest.perf_sim.script import Script
from shoal.loadtest.traffic.traces import read_trace
from shoal.loadtest.tuning import capacity, search
from shoal.loadtest.tuning.capacity import CapacityGauge, gauge_for
from shoal.loadtest.tuning.datasheets import SHEETS
from shoal.loadtest.tuning.estimating import estimate_costs, usual_recipes
from shoal.loadtest.tuning.results import conclude, helm_values
from shoal.loadtest.tuning.sources import _cached_path
from shoal.loadtest.units import rate as format_rate
from shoal.services.capacity.model import LatencyTargets
from shoal.services.config.settings import Settings
from shoal.services.infra.errors import ShoalError
from shoal.services.recipes.recipe import EXACT
from shoal.services.scheduler.core.costs import Link
from support.charts import render
from support.costs import COSTS, conditions, steady
from support.models import SHALLOW

REQUESTS = 150
ONE_CHUNK_SIZE = {"chunk_tokens": 512}
FAST_ONLY = {"recipes": {"fast": COSTS.recipes["fast"]}}


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    """A search plays every rate that it tries, so its time is in proportion to this."""
    monkeypatch.setattr(capacity, "_FEWEST_REQUESTS", REQUESTS)


def serial_map(work, items):
    return list(map(work, items))


def gauge_of(lengths, settings=ONE_CHUNK_SIZE, requests=REQUESTS, **changes):
    script = Script(steady(*lengths, count=requests), 16)
    return CapacityGauge(conditions(settings, **changes), script, 0.9)


def tuned(gauge, workers):
    return conclude(gauge, search.survey(gauge, workers, serial_map), None, [])


def test_no_rate_beyond_a_pools_work_is_sustained_however_loose_the_targets():
    gauge = gauge_of((1000, 2), requests=600, targets=LatencyTargets(10**4, 10))
    assert 1.9 < gauge.highest(Layout(2, 1, "exact", 512), guess=1).rate < 2.1


@pytest.mark.parametrize(("lengths", "prefill"), [((5000, 10), 5), ((600, 300), 1)])
def test_the_search_finds_the_best_of_every_ratio(lengths, prefill):
    gauge = gauge_of(lengths, **FAST_ONLY)
    best = tuned(gauge, 6).best_split
    layouts = [Layout(count, 6 - count, "fast", 512) for count in range(1, 6)]
    most = max(gauge.highest(layout, gauge.estimate(layout)).goodput for layout in layouts)
    assert (best.prefill, best.decode) == (prefill, 6 - prefill)
    assert best.goodput > 0.95 * most


def test_hopeful_estimates_make_no_false_peak_in_the_heat_map(monkeypatch):
    fair = CapacityGauge.estimate
    monkeypatch.setattr(CapacityGauge, "estimate", lambda *given: 3 * fair(*given))
    cells = [cell for cell in tuned(gauge_of((2000, 30), **FAST_ONLY), 6).heat_map if cell.prefill]
    assert not all(cell.simulated for cell in cells)
    assert max(cells, key=lambda cell: cell.goodput).simulated


def test_a_lossy_recipe_is_chosen_only_where_it_pays_and_then_with_its_loss():
    long, short = tuned(gauge_of((5000, 10)), 4), tuned(gauge_of((300, 600)), 4)
    assert (long.split, long.best_split.recipe, long.bottleneck.limit) == (True, "fast", "prefill")
    assert "The recipe loses much" in long.advice
    assert short.best_split.recipe == "exact"


def test_a_recipes_gain_is_not_credited_to_the_split():
    tuning = tuned(gauge_of((5000, 2), targets=LatencyTargets(30, 10)), 2)
    fast, exact, colocated = tuning.best_split, tuning.exact_split, tuning.colocated
    assert (fast.recipe, exact.recipe, exact.prefill) == ("fast", "exact", 1)
    assert exact.goodput < colocated.goodput < fast.goodput
    assert tuning.advice.count("against") == 1
    assert (
        "Splitting alone does not pay: under exact, the best split gives "
        f"{format_rate(exact.goodput)}, against {format_rate(colocated.goodput)} colocated."
    ) in tuning.advice


def test_the_searches_are_counted_beforehand():
    gauge, allowed, items = gauge_of((5000, 10), settings={}), ["exact", "fast"], []

    def counting(work, given):
        items.extend(given)
        return serial_map(work, given)

    search.survey(gauge, 2, counting, allowed=allowed)
    assert search.most_searches(gauge, allowed, has_rate=False) == len(items) == 9


@pytest.mark.parametrize(
    ("lengths", "workers", "changes", "causes"),
    [
        ((100, 100), 3, {}, ["they are too short"]),
        ((3000, 10), 3, {"link": Link(1e3, 0)}, ["the link is too slow"]),
        ((3000, 10), 1, {}, []),
    ],
)
def test_it_can_say_do_not_split(lengths, workers, changes, causes):
    tuning = tuned(gauge_of(lengths, recipes={"exact": EXACT}, **changes), workers)
    assert tuning.advice.startswith("Do not split")
    assert tuning.bottleneck.advice.endswith("Add workers.")
    assert all(cause in note for cause, note in zip(causes, tuning.notes, strict=True))
    assert (tuning.values["prefill"], tuning.values["decode"]) == (
        {"replicas": 0},
        {"replicas": workers},
    )


def test_the_fewest_workers_sustain_the_rate_and_one_fewer_does_not():
    gauge = gauge_of((3000, 100), **FAST_ONLY)
    found = search.fewest_workers(gauge, 3, serial_map)
    fewer = found.workers - 1
    layouts = [Layout(n, fewer - n, "fast" if n else "exact", 512) for n in range(fewer)]
    assert gauge.read(found, 3).sustained
    assert not any(gauge.read(layout, 3).sustained for layout in layouts)


def test_targets_that_an_idle_service_misses_are_said_to_be_so():
    tuning = tuned(gauge_of((1000, 10), targets=LatencyTargets(0.01, 0.1), **FAST_ONLY), 2)
    assert tuning.advice.startswith("No layout meets the targets")


def test_a_large_layout_is_scaled_up_from_a_cell_without_flattering_it():
    gauge, layout = gauge_of((1000, 2)), Layout(950, 50, "exact", 512)
    assert 800 < gauge.highest(layout, 900).rate < 970


def test_default_targets_are_multiples_of_a_lone_long_request():
    gauge, notes = gauge_for(COSTS, Settings(model="m", tbt_target_s=0.5), steady(1024, 5), 0.9)
    assert gauge.conditions.targets == LatencyTargets(3.19, 0.5)
    assert notes == [
        "the target to first token is 3 times the 1.06 s of a lone request with 1,024 prompt "
        "tokens, the 90th percentile"
    ]


def estimate(gpu, spec=EIGHT_B, **settings):
    return estimate_costs(Settings(model="m", **settings), spec, usual_recipes(spec), {}, gpu, 200)


@pytest.mark.parametrize("gpu", SHEETS)
def test_an_estimate_never_beats_the_data_sheet(gpu):
    costs, sheet = estimate(gpu), SHEETS[gpu]
    model = replace(conditions(), costs=costs).model(4096)
    assert costs.source == "estimated"
    assert 1 < model.step_s(1, 1) / (15e9 / (sheet.memory_gb_s * 1e9)) < 3
    assert 1 < model.prefill_s("exact", 4096) / (4096 * 14e9 / (sheet.bf16_tflops * 1e12)) < 3


def test_a_model_too_large_for_the_gpu_is_refused():
    with pytest.raises(ShoalError, match="one L40S cannot hold"):
        estimate("L40S", replace(EIGHT_B, layers=96))


def test_each_role_gains_from_its_own_ranks_less_than_in_proportion():
    def times_s(**ranks):
        model = replace(conditions(), costs=estimate("H100", **ranks)).model(4096)
        return model.prefill_s("balanced", 4096), model.step_s(1, 1)

    alone, prefilling, decoding = times_s(), times_s(prefill_tp=4), times_s(decode_tp=4)
    assert 1 < alone[0] / prefilling[0] < 4
    assert 1 < alone[1] / decoding[1] < 4
    assert prefilling[1] == alone[1]


def test_a_budget_of_gpus_leaves_no_room_for_another_worker():
    splits = search.Budget(16, prefill_size=2, decode_size=4).splits("exact", 512)
    assert [(layout.prefill, layout.decode) for layout in splits] == [(2, 3), (4, 2), (6, 1)]


def test_the_values_keep_the_ranks_and_a_custom_recipe():
    mine = {"mine": {"base": "fast", "tail": 64}}
    given = conditions({"prefill_tp": 4, "custom_recipes": mine})
    values = helm_values(given, Layout(3, 2, "mine", 512))
    assert values["prefill"] == {"replicas": 3, "tensorParallel": 4}
    assert values["decode"] == {"replicas": 2}
    assert values["settings"]["custom_recipes"] == mine


def test_the_values_spell_out_a_recipe_that_only_this_profile_has():
    recipe = COSTS.recipes["fast"]
    values = helm_values(conditions(recipes={"support": recipe}), Layout(1, 1, "support", 512))
    assert EXACT.changed(values["settings"]["custom_recipes"]["support"]) == recipe
    assert json.loads(render(values=values).settings_text())["recipe"] == "support"


def test_costs_are_cached_apart_for_each_kind_of_worker(tiny, tiny_of):
    def path(**changes):
        return _cached_path(Settings(model=tiny.name, **changes), tiny, SHALLOW)

    assert path() == path(prefill=3, ttft_target_s=2)
    others = path(prefill_tp=2), path(decode_tp=2), path(decode_model=tiny_of("qwen2").name)
    assert len({path(), *others}) == 4


@pytest.mark.parametrize("repaired_rows", [{}, {"fast": 8}])
def test_a_checked_recipes_tuning_says_if_its_repairs_are_left_out(repaired_rows):
    recipe = replace(COSTS.recipes["fast"], decode_repair=256)
    steps = COSTS.steps | {f"chunk {recipe.form}": COSTS.steps["chunk full/4"]}
    gauge = gauge_of((600, 8), recipes={"fast": recipe}, steps=steps, repaired_rows=repaired_rows)
    notes = tuned(gauge, 2).notes
    assert any("how often fast repairs" in note for note in notes) == (not repaired_rows)


def test_a_hybrids_tuning_says_what_the_simulator_leaves_out():
    notes = tuned(gauge_of((600, 8), is_recurrent=True), 2).notes
    assert any("leaves out recurrent state" in note for note in notes)


@pytest.mark.skipif("SHOAL_TEST_DATA" not in os.environ, reason="SHOAL_TEST_DATA is not set")
def test_the_azure_samples_get_clearly_different_ratios():
    def prefill_of_eight(kind):
        name = f"AzureLLMInferenceTrace_2023_{kind}.head2000.csv"
        load = read_trace(Path(os.environ["SHOAL_TEST_DATA"], "traces", name), REQUESTS)
        gauge, _ = gauge_for(
            replace(COSTS, **FAST_ONLY), Settings(model="m", **ONE_CHUNK_SIZE), load, 0.9
        )
        return tuned(gauge, 8).best_split.prefill

    assert prefill_of_eight("code") >= prefill_of_eight("conv") + 3
