"""Compares the simulator with real runs, on workloads that its costs were not measured with."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from shoal import admin
from shoal.loadtest.bench.figures import BenchContext, Figures
from shoal.loadtest.bench.studies.planning import measured_costs
from shoal.loadtest.bench.studies.stand_ins import stand_in_service, tiny_model
from shoal.loadtest.generator.outcomes import Summary
from shoal.loadtest.perf_sim.costs import Conditions, Costs, Layout
from shoal.loadtest.service import running_service
from shoal.loadtest.traffic.arrivals import arriving
from shoal.loadtest.traffic.lengths import fitted, scaled
from shoal.loadtest.traffic.planned import Load
from shoal.loadtest.traffic.workloads import workload
from shoal.loadtest.tuning.capacity import gauge_for
from shoal.loadtest.tuning.comparison import confirm, settings_for, simulate
from shoal.services.capacity.steps import StepCost

# Workload, recipe, and the scales of prompts and answers that give many requests in a short run.
_CASES = (
    ("chat", "exact", 1, 0.15),
    ("retrieval", "balanced", 0.3, 0.15),
    ("agents", "fast", 0.3, 0.2),
)
_RATIOS = (2, 6), (5, 3), (0, 4)
_LOAD_SHARE = 0.8  # of the highest rate that the simulator finds
_SIZING_REQUESTS = 500
_SEED = 1  # the simulator was corrected on runs of seed 0


def against_real_workers(bench: BenchContext, span_s: float) -> Figures:
    """Compares it with one real worker of each kind.

    Each run is also simulated with the step costs of that very run, which takes out any change in
    the machine's speed since they were measured.
    """
    costs, rows = measured_costs(bench, remeasure=True), {}
    for case in _CASES:
        conditions, layout, load = _prepare(bench, costs, case, (1, 1), span_s)
        settings = settings_for(conditions, layout).model_copy(update={"threads": costs.threads})
        with (
            running_service(settings) as real,
            bench.stage(load.name, len(load.requests)) as advance,
        ):
            confirmation = confirm(conditions, layout, load, real.grpc, advance)
            steps = admin.status(real.http)["step_costs"]
        costs_in_run = replace(
            costs, steps=costs.steps | {k: StepCost(**cost) for k, cost in steps.items()}
        )
        name = f"{load.name}, {layout.recipe}"
        rows[name] = _compare(confirmation.simulated, confirmation.real)
        rows[f"{name}, its own costs"] = _compare(
            simulate(replace(conditions, costs=costs_in_run), layout, load), confirmation.real
        )
    return Figures("The simulator against one real worker of each kind: simulated / real", rows)


def against_stand_ins(bench: BenchContext, span_s: float) -> Figures:
    """Compares it with larger real services, whose workers run a timed stand-in model."""
    costs, rows = measured_costs(bench), {}
    with tempfile.TemporaryDirectory() as folder:
        tiny = tiny_model(Path(folder), bench.checkpoint)
        for case, ratio in zip(_CASES, _RATIOS, strict=True):
            conditions, layout, load = _prepare(bench, costs, case, ratio, span_s)
            with (
                stand_in_service(conditions, layout, tiny) as address,
                bench.stage(load.name, len(load.requests)) as advance,
            ):
                confirmation = confirm(conditions, layout, load, address, advance)
            rows[f"{load.name}, {layout}"] = _compare(confirmation.simulated, confirmation.real)
    return Figures("The simulator against the service with timed stand-ins: simulated / real", rows)


def _prepare(
    bench: BenchContext,
    costs: Costs,
    case: tuple[str, str, float, float],
    ratio: tuple[int, int],
    span_s: float,
) -> tuple[Conditions, Layout, Load]:
    """Returns a case's targets, its layout, and a load that lasts about `span_s`."""
    name, recipe, prompt_scale, output_scale = case
    recipe = recipe if recipe in costs.recipes and ratio[0] else "exact"
    layout = Layout(*ratio, recipe, costs.chunk_tokens)

    def load(count: int, rate: float) -> Load:
        requests = fitted(
            scaled(workload(name, count, _SEED), prompt_scale, output_scale),
            costs.context - 2,
            False,
        )
        return arriving(requests, "poisson", rate, _SEED)

    gauge, _ = gauge_for(costs, bench.settings, load(_SIZING_REQUESTS, 1), 0.9)
    rate = _LOAD_SHARE * gauge.highest(layout, gauge.estimate(layout)).rate
    return gauge.conditions, layout, load(max(round(rate * span_s), 2), rate)


def _compare(simulated: Summary, real: Summary) -> dict[str, Any]:
    def cell(metric: Callable[[Summary], float]) -> str:
        predicted, observed = metric(simulated), metric(real)
        return f"{predicted:.3g} / {observed:.3g}" + (
            f" ({predicted / observed - 1:+.0%})" if observed else ""
        )

    return {
        "requests": real.requests,
        "goodput": cell(lambda summary: summary.goodput),
        "first token p50": cell(lambda summary: summary.ttft_s.p50 if summary.ttft_s else 0),
        "p90": cell(lambda summary: summary.ttft_s.p90 if summary.ttft_s else 0),
        "between p50": cell(lambda summary: summary.tbt_s.p50 if summary.tbt_s else 0),
        "hit rate": cell(lambda summary: summary.hit_rate or 0),
    }
