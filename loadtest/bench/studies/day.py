"""A simulated day: the autoscaler against the best layout that never changes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from statistics import fmean
from typing import Any

from shoal.loadtest.bench.figures import Figures
from shoal.loadtest.perf_sim.costs import Conditions, Layout
from shoal.loadtest.perf_sim.pools import AutoscaledPools
from shoal.loadtest.perf_sim.script import Arrival, Script
from shoal.loadtest.perf_sim.simulation import Simulation
from shoal.loadtest.reports.tables import describe_targets
from shoal.loadtest.tuning.search import Each
from shoal.services.capacity.autoscaler import Autoscaler
from shoal.services.infra.errors import ShoalError

HOUR_S = 3600
START_S = 180
ATTAINMENT = 0.9
_SWING = 3
_SHORT_DAY_HOURS = 4
_MOST_WORKERS = 128


@dataclass(frozen=True)
class Day:
    """The scripts take turns, an hour each. The rate is lowest at the start and at the end."""

    conditions: Conditions
    scripts: Sequence[Script]  # of one block size
    mean_rate: float
    hours: int = 24

    def arrivals(self) -> Iterator[Arrival]:
        """Each script keeps its own bursts, stretched to the rate of the moment."""
        gaps = [pairwise(script.repeated(1)) for script in self.scripts]
        now_s, length_s = 0.0, self.hours * HOUR_S
        while now_s < length_s:
            (at_s, request, digests), (next_s, _, _) = next(gaps[int(now_s / HOUR_S) % len(gaps)])
            yield now_s, request, digests
            swing = (_SWING - 1) / (_SWING + 1) * math.cos(2 * math.pi * now_s / length_s)
            now_s += (next_s - at_s) / (self.mean_rate * (1 - swing))

    def simulation(self, layout: Layout) -> Simulation:
        return Simulation(self.conditions, layout, self.scripts[0].block_size)

    def attainment(self, simulation: Simulation) -> float:
        simulation.play(self.arrivals())
        simulation.finish()
        return fmean(outcome.is_good(self.conditions.targets) for outcome in simulation.outcomes)

    def fixed(self, layout: Layout) -> float:
        return self.attainment(self.simulation(layout))

    def autoscaled(self, first: Layout) -> tuple[float, float, int]:
        """The attainment, the worker-hours, and the number of changes."""
        limits = {"autoscale": True, "max_workers": 2 * _MOST_WORKERS, "prefill": first.prefill}
        settings, simulation = (
            self.conditions.settings.model_copy(update=limits),
            self.simulation(first),
        )
        controller = Autoscaler(settings.bounds, self.conditions.targets, settings.scale_window_s)
        pools = AutoscaledPools(simulation, controller, START_S)
        return self.attainment(simulation), pools.worker_s / HOUR_S, len(pools.changes)


def autoscaling(day: Day, recipe: str, each: Each[Any]) -> Figures:
    """The fixed layouts are found on a short day, and settled on the whole one."""
    chunk_tokens, short = day.conditions.costs.chunk_tokens, replace(day, hours=_SHORT_DAY_HOURS)
    ample = _MOST_WORKERS // 2
    starts = Layout(ample, ample, recipe, chunk_tokens), Layout(0, 2 * ample, "exact", chunk_tokens)
    guesses = each(partial(_cheapest, short, strides=(16, 8, 4, 2, 1)), starts)
    fixed = dict(each(partial(_cheapest, day, strides=(1,)), [layout for layout, _ in guesses]))
    split, colocated = fixed
    rows: dict[str, tuple[float, float, int]] = {}
    for first, (attainment, hours, changes) in zip(
        fixed, each(day.autoscaled, list(fixed)), strict=True
    ):
        rows[str(first)] = fixed[first], first.workers * day.hours, 0
        rows[f"autoscaled from {first.prefill}:{first.decode}"] = attainment, hours, changes
    return Figures(
        f"A simulated day of {' and '.join(one.load.name for one in day.scripts)}, at "
        f"{day.mean_rate:.3g} requests a second on average; "
        f"{describe_targets(day.conditions.targets)}",
        {
            name: {
                "met both": attainment,
                "worker-hours": float(hours),
                "of the fixed split's": hours / (split.workers * day.hours),
                "of the fixed colocated's": hours / (colocated.workers * day.hours),
                "changes": changes,
            }
            for name, (attainment, hours, changes) in rows.items()
        },
    )


def _cheapest(day: Day, layout: Layout, strides: Sequence[int]) -> tuple[Layout, float]:
    """Adds workers where they help most, then takes them from where they are missed least."""
    attainment = cache(day.fixed)

    def best_step(workers: int) -> Layout | None:
        options = [replace(layout, decode=layout.decode + workers)] * (layout.decode + workers > 0)
        if layout.prefill and layout.prefill + workers > 0:
            options.append(replace(layout, prefill=layout.prefill + workers))
        return max(options, key=attainment, default=None)

    while attainment(layout) < ATTAINMENT:
        if layout.workers > 4 * _MOST_WORKERS:
            raise ShoalError(f"not even {layout} meet the targets")
        layout = best_step(strides[0]) or layout
    for stride in strides:
        while (smaller := best_step(-stride)) and attainment(smaller) >= ATTAINMENT:
            layout = smaller
    return layout, attainment(layout)
