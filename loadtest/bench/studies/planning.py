"""How well the tuner and the autoscaler choose, in simulation on measured costs."""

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


def costs_of(rig: BenchContext, afresh: bool = False) -> Costs:
    return measured(rig.settings, rig.checkpoint, rig.profile, rig.stage, afresh=afresh)


def ratios(rig: BenchContext) -> Figures:
    """The tuner's split, against the best of every ratio, recipe and chunk size."""
    costs, rows = costs_of(rig), {}
    with rig.stage("Searching", None) as advance, search.on_every_core(advance) as each:
        for trace in rig.traces:
            load = fitted(trace, costs.context, skip=False)
            gauge, _ = gauge_for(costs, rig.settings, load, day.ATTAINMENT)
            survey = search.survey(gauge, _WORKERS, each)
            layouts = [
                Layout(prefill, _WORKERS - prefill, recipe, chunk_tokens)
                for prefill in range(1, _WORKERS)
                for recipe in costs.recipes
                for chunk_tokens in search.chunk_sizes(gauge)
            ]
            most, best = max(zip(each(partial(_goodput, gauge), layouts), layouts, strict=True))
            chosen = survey.best_split or best
            rows[trace.name] = {
                "tuned": _brief(chosen),
                "goodput": survey.readings[chosen].goodput,
                "exhaustive": _brief(best),
                "its goodput": most,
                "share": survey.readings[chosen].goodput / most if most else 1.0,
                "colocated": survey.readings[survey.colocated].goodput,
                "layouts tried": f"{len(survey.readings)} and {len(layouts)}",
            }
    return Figures(f"The best split of {_WORKERS} workers, simulated", rows)


def autoscaling(rig: BenchContext) -> Figures:
    """The targets are those of all the requests together. The mean rate follows from the costs,
    so that the pools are of a like size on any hardware.
    """
    costs = costs_of(rig)
    loads = [fitted(trace, costs.context, skip=False) for trace in rig.traces]
    together = Load("", [request for load in loads for request in load.requests])
    conditions = gauge_for(costs, rig.settings, together, day.ATTAINMENT)[0].conditions
    scripts = [Script(load, _DAY_BLOCK_TOKENS, coarsen=False) for load in loads]
    recipe = (
        rig.settings.recipe if rig.settings.recipe in costs.recipes else next(iter(costs.recipes))
    )
    splits = [
        Layout(n, _DAY_WORKERS - n, recipe, costs.chunk_tokens) for n in range(1, _DAY_WORKERS)
    ]
    gauges = [CapacityGauge(conditions, script, day.ATTAINMENT) for script in scripts]
    whole_day = day.Day(conditions, scripts, fmean(max(map(g.estimate, splits)) for g in gauges))
    with rig.stage("Simulating days", 6) as advance, search.on_every_core(advance) as each:
        return day.autoscaling(whole_day, recipe, each)


def _goodput(gauge: CapacityGauge, layout: Layout) -> float:
    return gauge.highest(layout, gauge.estimate(layout)).goodput


def _brief(layout: Layout) -> str:
    return f"{layout.prefill}:{layout.decode} {layout.recipe} {layout.chunk_tokens}"
