from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest

from shoal.loadtest.perf_sim.costs import Layout
from shoal.loadtest.perf_sim.script import Script
from shoal.loadtest.perf_sim.simulation import Simulation
from shoal.loadtest.records import read_record
from shoal.loadtest.traffic.arrivals import arriving
from shoal.loadtest.traffic.lengths import fitted
from shoal.loadtest.traffic.planned import Load, PlannedCall
from shoal.loadtest.traffic.workloads import WORKLOADS, workload
from shoal.loadtest.tuning.capacity import CapacityGauge
from shoal.loadtest.tuning.results import Tuning
from shoal.services.recipes.recipe import Recipe
from shoal.services.scheduler.core.costs import Link
from shoal.services.workers.decode import core as decode_core
from shoal.services.workers.prefill import core as prefill_core
from support.costs import COSTS, conditions, steady

SPLIT, FAST, COLOCATED = (
    Layout(1, 1, "exact", 512),
    Layout(1, 1, "fast", 512),
    Layout(0, 1, "exact", 512),
)

CHECKED = Recipe(4, tail=32, repair_min=32, decode_repair=256)
NEVER_RIGHT = 1e-9  # no draft is made, but the core plans every token since one might be


def checked(recipe=CHECKED, **changes):
    """Returns conditions in which the recipe `fast` has checked decoding."""
    steps = {
        f"{action} {CHECKED.form}": COSTS.steps[f"{action} full/4"]
        for action in ("chunk", "finish")
    }
    deepen = {f"deepen {CHECKED.form}": COSTS.steps["finish full/4"]}
    return conditions(recipes={"fast": recipe}, steps=COSTS.steps | steps | deepen, **changes)


def play(layout, requests, given=None):
    script = Script(Load("", requests), 16)
    simulation = Simulation(given or conditions(), layout, script.block_size)
    simulation.play(script.once())
    simulation.finish()
    return simulation


@pytest.mark.parametrize(
    ("layout", "ttft_s"),
    [
        (SPLIT, 1024 * 0.001 + 0.025),
        # The recipe repairs nothing at prefill, so the decode worker runs its tail.
        (FAST, (1024 - 32) * 0.0004 + 96 * 0.0006 + 0.02 + 32 * 0.001),
        (COLOCATED, 1024 * 0.001 + 2 * 0.02),
    ],
)
def test_a_lone_request_takes_what_its_steps_cost(layout, ttft_s):
    [outcome] = play(layout, [PlannedCall(0, 1024, 700)]).outcomes
    assert (outcome.status, outcome.output_tokens) == ("ok", 700)
    assert (outcome.ttft_s, outcome.tbt_s) == pytest.approx((ttft_s, 0.025), rel=1e-4)


def test_a_request_joins_a_running_stream_at_the_end_of_its_step():
    first, second = play(SPLIT, [PlannedCall(0, 1000, 201), PlannedCall(1.01, 1000, 10)]).outcomes
    # The second is ready at 2.01 s, and the first's steps end at 1.025 + 0.025 n.
    assert (second.ttft_s, second.tbt_s) == pytest.approx((2.025 + 0.03 - 1.01, 0.03))
    assert first.total_s == pytest.approx(1.025 + 190 * 0.025 + 10 * 0.03)


def test_a_colocated_prompt_is_paced_to_keep_a_stream_within_its_target():
    stream, prompt = play(COLOCATED, [PlannedCall(0, 10, 40), PlannedCall(0.05, 8000, 2)]).outcomes
    assert 0.07 < stream.tbt_s < 0.1
    assert prompt.ttft_s > 8 + 40 * 0.02


def test_only_the_last_chunk_of_a_handoff_is_not_hidden():
    given = conditions(link=Link(4e6, 0.01))
    [outcome] = play(SPLIT, [PlannedCall(0, 2048, 2)], given).outcomes
    assert outcome.phases["handoff_s"] == pytest.approx(512 * 1000 / 4e6 + 0.01)


def test_a_busy_link_does_not_hold_up_the_handoffs_of_a_whole_fleet():
    given = conditions({"handoff": "always", "max_requests": 1000}, link=Link(5e5, 0))
    mixed = Load("", [PlannedCall(0, 500, 2), PlannedCall(0, 7000, 2)] * 480)

    def handoff_s(rate):
        requests = arriving(mixed, "poisson", rate, 0).requests
        outcomes = play(Layout(48, 48, "fast", 512), requests, given).outcomes
        return fmean(outcome.phases["handoff_s"] for outcome in outcomes)

    assert handoff_s(5.3) < 1.5 * handoff_s(1)  # at 5.3, the links are four fifths busy


@pytest.mark.parametrize("layout", [SPLIT, FAST, COLOCATED, Layout(4, 4, "fast", 512)])
def test_a_shared_prefix_is_computed_once_even_by_requests_that_overlap(layout):
    request = PlannedCall(0, 2148, 2, "", (7, 8), 1024)
    others = [
        replace(request, at_s=0.1),
        replace(request, at_s=9),
        replace(request, at_s=20, pieces=(7, 9)),
    ]
    outcomes = play(layout, [request, *others]).outcomes
    assert [outcome.cached_tokens for outcome in outcomes] == [0, 2048, 2048, 1024]


def test_an_evicted_prefix_is_computed_again():
    requests = [PlannedCall(20 * n, 2100, 2, "", (n % 3,), 2048) for n in range(6)]
    for store_bytes, cached in ((3.2e6, 2048), (1.2e6, 0)):
        simulation = play(FAST, requests, conditions(store_bytes=store_bytes))
        assert [outcome.cached_tokens for outcome in simulation.outcomes[3:]] == [cached] * 3


@pytest.mark.parametrize("layout", [Layout(2, 2, "fast", 512), Layout(0, 3, "exact", 128)])
@pytest.mark.parametrize("name", WORKLOADS)
def test_under_overload_every_request_ends_with_all_its_tokens_and_nothing_is_held(name, layout):
    load = arriving(fitted(workload(name, 200, 0), 8192, skip=False), "bursty", 20, 0)
    given = conditions({"request_timeout_s": 86400}, decode_tokens=8192, store_bytes=10**7)
    simulation = play(layout, load.requests, given)
    assert [o.output_tokens for o in simulation.outcomes] == [
        r.output_tokens for r in load.requests
    ]
    assert not simulation.scheduler.tickets
    assert not any(worker.shares for worker in simulation.scheduler.fleet.workers.values())


def test_answers_that_outgrow_memory_preempt_the_newest():
    requests = [PlannedCall(0, 3000, 2000), PlannedCall(4, 3000, 2000)]
    outcomes = play(SPLIT, requests, conditions(decode_tokens=8192)).outcomes
    assert [(one.retries, one.output_tokens) for one in outcomes] == [(0, 2000), (1, 2000)]


def test_the_workers_follow_their_real_cores(monkeypatch):
    def ttft_s(layout):
        requests = [PlannedCall(0, 4000, 2), PlannedCall(0, 300, 2)]
        return play(layout, requests, conditions({"short_prompt_tokens": 0})).outcomes[1].ttft_s

    def oldest_only(remaining, budget):
        return [min(tokens, budget) * (index == 0) for index, tokens in enumerate(remaining)]

    assert max(ttft_s(SPLIT), ttft_s(COLOCATED)) < 2
    monkeypatch.setattr(prefill_core, "plan_chunks", oldest_only)
    monkeypatch.setattr(decode_core, "plan_chunks", oldest_only)
    assert min(ttft_s(SPLIT), ttft_s(COLOCATED)) > 4


@pytest.mark.parametrize("layout", [SPLIT, COLOCATED])
def test_skipping_steps_gives_what_planning_each_one_does(layout):
    requests = steady(2000, 900, rate=0.3, count=6).requests
    skipped, planned = (
        play(layout, requests, conditions(decode_tokens=8192, draft_acceptance=acceptance)).outcomes
        for acceptance in (0, NEVER_RIGHT)
    )
    assert any(outcome.retries for outcome in planned)
    for field in ("ttft_s", "total_s", "retries"):
        assert [getattr(outcome, field) for outcome in skipped] == pytest.approx(
            [getattr(outcome, field) for outcome in planned]
        )


@pytest.mark.parametrize("acceptance", [0, NEVER_RIGHT])
@pytest.mark.parametrize(("prompt_tokens", "repairs"), [(4000, 25), (800, 10)])
def test_a_repair_costs_a_step_and_a_pass_until_no_row_is_filled(
    prompt_tokens, repairs, acceptance
):
    def total_s(**changes):
        given = checked(draft_acceptance=acceptance, **changes)
        return play(FAST, [PlannedCall(0, prompt_tokens, 100)], given).outcomes[0].total_s

    pass_s = 0.6 * (0.02 + 64 * 0.001)
    added_s = total_s(repaired_rows={"fast": 16}) - total_s()
    assert added_s == pytest.approx(repairs * (0.025 + pass_s), rel=0.005)


def test_drafts_speed_up_a_lone_stream_as_far_as_they_are_right():
    def tbt_s(acceptance, speculative_tokens=3):
        given = conditions({"speculative_tokens": speculative_tokens}, draft_acceptance=acceptance)
        return play(SPLIT, [PlannedCall(0, 1000, 200)], given).outcomes[0].tbt_s

    assert tbt_s(1) == pytest.approx((0.02 + 4 * 0.005) / 4, rel=0.03)
    assert tbt_s(1) < tbt_s(0.6) < tbt_s(0) == pytest.approx(0.025)
    assert tbt_s(1, speculative_tokens=0) == pytest.approx(0.025)


def test_a_hot_prefix_is_deepened_while_the_worker_is_idle():
    requests = [PlannedCall(20 * n, 4200, 2, "", (1,), 4096) for n in range(5)]
    outcomes = play(FAST, requests, checked(settings={"deepen_after_hits": 2})).outcomes
    prefill_s = [outcome.phases["prefill_s"] - 72 * 0.0004 for outcome in outcomes[1:]]
    assert prefill_s == pytest.approx([128 * 0.0006] * 2 + [104 * 0.0006] * 2)


def test_a_prompt_too_short_to_be_filled_runs_every_layer_and_is_never_repaired():
    given = checked(replace(CHECKED, fill_from=2000), repaired_rows={"fast": 16})
    [outcome] = play(FAST, [PlannedCall(0, 1024, 100)], given).outcomes
    assert outcome.phases["prefill_s"] == pytest.approx(992 * 0.0004 + 1024 * 0.0006)
    assert outcome.tbt_s == pytest.approx(0.025)
    assert given.model(512).prefill_s("fast", 1024) == pytest.approx(1024 * 0.001, rel=0.1)


def test_costs_without_the_rates_have_no_repairs_and_no_drafts():
    costs = read_record(Path(__file__).parents[1] / "stored" / "tune-1.json", Tuning).costs
    assert (costs.repaired_rows, costs.draft_acceptance) == ({}, 0)


@pytest.mark.parametrize("changes", [{"repaired_rows": {"exact": 1}}, {"draft_acceptance": 2}])
def test_impossible_rates_are_refused(changes):
    with pytest.raises(ValueError, match=r"cannot repair|from 0 to 1"):
        conditions(**changes)


def test_a_full_queue_refuses():
    outcomes = play(SPLIT, [PlannedCall(0, 1000, 2)] * 5, conditions({"max_requests": 3})).outcomes
    assert [outcome.status for outcome in outcomes] == ["ok"] * 3 + ["refused"] * 2


@pytest.mark.parametrize(
    ("limit", "layout", "lengths", "rate", "changes"),
    [
        ("none", SPLIT, (1000, 20), 0.1, {}),
        ("prefill", SPLIT, (2000, 5), 0.6, {}),
        ("prefill", COLOCATED, (2000, 5), 0.6, {}),
        ("decode", SPLIT, (300, 300), 0.6, {}),
        ("decode", SPLIT, (300, 300), 0.4, {"settings": {"max_batch": 2}}),
        ("memory", Layout(4, 1, "exact", 512), (3000, 200), 0.3, {"decode_tokens": 8192}),
        (
            "transfer",
            SPLIT,
            (1000, 5),
            0.1,
            {"link": Link(5e5, 0), "settings": {"handoff": "always"}},
        ),
        ("transfer", SPLIT, (1000, 5), 0.1, {"link": Link(1e3, 0)}),
    ],
)
def test_the_verdict_names_what_is_short(limit, layout, lengths, rate, changes):
    gauge = CapacityGauge(conditions(**changes), Script(steady(*lengths), 16), 0.9)
    assert gauge.read(layout, rate).verdict.limit == limit
