"""Measures how well the tuner and the autoscaler choose, in simulation on measured costs."""

from functools import partial
from statistics import fmean

from shoal.loadtest.bench.figures import BenchContext, Figures
from shoal.loadtest.bench.studies import day
from shoal.loadtest.perf_sim.costs import Costs, Layout
from shoal.loadtest.perf_sim.script import Script
from shoal.loadtest.traffic.lengths import fitted
from shoal.loadtest.traffic.planned import Load
from shoal.loadtest.tuning import search
from shoal.loadtest.tuning.capacity import CapacityGauge, gauge_for
from shoal.loadtest.tuning.sources import measured

_WORKERS = 8
_DAY_WORKERS = 32
_DAY_BLOCK_TOKENS = 128


def measured_costs(bench: BenchContext, remeasure: bool = False) -> Costs:
    return measured(
        bench.settings, bench.checkpoint, bench.profile, bench.stage, remeasure=remeasure
    )


def ratios(bench: BenchContext) -> Figures:
    """Compares the tuner's split with the best of every ratio, recipe and chunk size."""
    costs, rows = measured_costs(bench), {}
    with bench.stage("Searching", None) as advance, search.on_every_core(advance) as parallel_map:
        for trace in bench.traces:
            load = fitted(trace, costs.context, skip=False)
            gauge, _ = gauge_for(costs, bench.settings, load, day.ATTAINMENT)
            found = search.survey(gauge, _WORKERS, parallel_map)
            layouts = [
                Layout(prefill, _WORKERS - prefill, recipe, chunk_tokens)
                for prefill in range(1, _WORKERS)
                for recipe in costs.recipes
                for chunk_tokens in search.chunk_sizes(gauge)
            ]
            best_goodput, best = max(
                zip(parallel_map(partial(_goodput, gauge), layouts), layouts, strict=True)
            )
            chosen = found.best_split or best
            rows[trace.name] = {
                "tuned": _short_name(chosen),
                "goodput": found.readings[chosen].goodput,
                "exhaustive": _short_name(best),
                "its goodput": best_goodput,
                "share": found.readings[chosen].goodput / best_goodput if best_goodput else 1.0,
                "colocated": found.readings[found.colocated].goodput,
                "layouts tried": f"{len(found.readings)} and {len(layouts)}",
            }
    return Figures(f"The best split of {_WORKERS} workers, simulated", rows)


def autoscaling(bench: BenchContext) -> Figures:
    """Compares the autoscaler with fixed layouts, over a day made of the traces.

    The targets are those of all the requests together. The mean rate follows from the costs, so
    that the pools are of a like size on any hardware.
    """
    costs = measured_costs(bench)
    loads = [fitted(trace, costs.context, skip=False) for trace in bench.traces]
    all_requests = Load("", [request for load in loads for request in load.requests])
    conditions = gauge_for(costs, bench.settings, all_requests, day.ATTAINMENT)[0].conditions
    scripts = [Script(load, _DAY_BLOCK_TOKENS, coarsen=False) for load in loads]
    recipe = (
        bench.settings.recipe
        if bench.settings.recipe in costs.recipes
        else next(iter(costs.recipes))
    )
    splits = [
        Layout(n, _DAY_WORKERS - n, recipe, costs.chunk_tokens) for n in range(1, _DAY_WORKERS)
    ]
    gauges = [CapacityGauge(conditions, script, day.ATTAINMENT) for script in scripts]
    whole_day = day.SimulatedDay(
        conditions, scripts, fmean(max(map(g.estimate, splits)) for g in gauges)
    )
    with (
        bench.stage("Simulating days", 6) as advance,
        search.on_every_core(advance) as parallel_map,
    ):
        return day.autoscaling(whole_day, recipe, parallel_map)


def _goodput(gauge: CapacityGauge, layout: Layout) -> float:
    return gauge.highest(layout, gauge.estimate(layout)).goodput


def _short_name(layout: Layout) -> str:
    return f"{layout.prefill}:{layout.decode} {layout.recipe} {layout.chunk_tokens}"
