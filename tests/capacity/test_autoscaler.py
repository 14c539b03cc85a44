from dataclasses import replace

import pytest

from shoal.loadtest.perf_sim.costs import Layout
from shoal.loadtest.perf_sim.pools import AutoscaledPools
from shoal.loadtest.perf_sim.script import Script
from shoal.loadtest.perf_sim.simulation import Simulation
from shoal.loadtest.traffic.planned import Load
from shoal.services.capacity.autoscaler import Autoscaler, ObservedTraffic
from shoal.services.capacity.bounds import PoolBounds
from shoal.services.capacity.sizing import Visit
from support.costs import TARGETS, conditions, steady

PROMPTS, ANSWERS, QUIET = (4000, 5, 1.5), (400, 400, 2), (400, 20, 0.1)
PHASE_S = 1500


def bounds(total=64, **most):
    return PoolBounds(
        {"prefill": 1, "decode": 1}, {"prefill": total, "decode": total} | most, total
    )


def run(limits, *phases, first=(1, 1)):
    """Each phase's share of good requests in its second half, and the pools."""
    requests = [
        replace(request, at_s=request.at_s + index * PHASE_S)
        for index, (prompt, output, rate) in enumerate(phases)
        for request in steady(prompt, output, rate, int(rate * PHASE_S)).requests
    ]
    script = Script(Load("", requests), 16)
    simulation = Simulation(conditions(), Layout(*first, "exact", 512), script.block_size)
    pools = AutoscaledPools(simulation, Autoscaler(limits, TARGETS, 300), startup_s=60)
    simulation.play(script.once())
    simulation.finish()
    halves = [
        [o.is_good(TARGETS) for o in simulation.outcomes if 0.5 < o.at_s / PHASE_S - index < 1]
        for index in range(len(phases))
    ]
    return [sum(half) / len(half) for half in halves], pools


def counts_at(pools, time_s):
    return [change.counts for at_s, change in pools.changes if at_s < time_s][-1]


def test_each_pool_follows_its_own_load_and_shrinks_when_that_has_gone():
    attainments, pools = run(bounds(), PROMPTS, ANSWERS, QUIET)
    assert min(attainments) > 0.9
    prompts, answers = counts_at(pools, PHASE_S), counts_at(pools, 2 * PHASE_S)
    # The work alone is that of 6 prefill workers, and then of 5 decode workers.
    assert 7 <= prompts["prefill"] <= 12
    assert 5 <= answers["decode"] <= 9
    assert (prompts["decode"], answers["prefill"]) <= (2, 2)
    assert pools.counts == {"prefill": 1, "decode": 1}


def test_steady_traffic_does_not_make_it_flap():
    _, pools = run(bounds(), ANSWERS, ANSWERS, first=(2, 7))
    assert len([at_s for at_s, _ in pools.changes if at_s > 600]) <= 4


def test_at_the_limit_workers_change_role_and_the_log_says_so():
    attainments, pools = run(bounds(total=11), PROMPTS, ANSWERS)
    assert attainments[1] > 0.9
    assert max(sum(change.counts.values()) for _, change in pools.changes) == 11
    assert any("from prefill to decode: the last" in change.reason for _, change in pools.changes)


def test_no_pool_outgrows_its_bound():
    _, pools = run(bounds(prefill=3), PROMPTS)
    assert max(change.counts["prefill"] for _, change in pools.changes) == 3


@pytest.mark.parametrize("cause", ["a scheduler that has restarted", "a change by hand"])
def test_an_idle_pool_is_kept_for_a_while_after(cause):
    autoscaler, model = Autoscaler(bounds(), TARGETS, 400), conditions().model(512)
    counts, idle = {"prefill": 8, "decode": 8}, ObservedTraffic([], 1000, None)
    if cause == "a change by hand":
        assert autoscaler.decide(0, {"prefill": 1, "decode": 1}, idle, model) is None
        assert autoscaler.decide(1000, counts, idle, model) is None
    else:
        assert autoscaler.decide(0, counts, idle, model) is None
        assert autoscaler.decide(1000, counts, ObservedTraffic([], 1, None), model) is None
    assert autoscaler.decide(1090, counts, idle, model) is None
    assert autoscaler.decide(1110, counts, idle, model).counts == {"prefill": 1, "decode": 1}


@pytest.mark.parametrize(("prompts", "grows"), [(2, False), (4, True)])
def test_one_late_request_does_not_make_it_grow(prompts, grows):
    visits = [Visit(-200, "exact", 4000, 0, 5)] * prompts
    autoscaler, counts = Autoscaler(bounds(), TARGETS, 300), {"prefill": 1, "decode": 1}
    change = autoscaler.decide(0, counts, ObservedTraffic(visits, 300, 5), conditions().model(512))
    assert (change is not None) == grows


def test_prompts_that_no_pool_could_serve_in_time_do_not_make_it_grow():
    visits = [Visit(-at_s, "exact", 8000, 0, 5) for at_s in range(300, 0, -30)]
    autoscaler, counts = Autoscaler(bounds(), TARGETS, 300), {"prefill": 1, "decode": 1}
    assert (
        autoscaler.decide(0, counts, ObservedTraffic(visits, 300, 5), conditions().model(512))
        is None
    )
