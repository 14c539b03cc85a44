"""Compares the autoscaler with the best fixed layouts, over a simulated day."""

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
from shoal.loadtest.tuning.search import ParallelMap
from shoal.services.capacity.autoscaler import Autoscaler
from shoal.services.infra.errors import ShoalError

HOUR_S = 3600
_STARTUP_S = 180
ATTAINMENT = 0.9
_PEAK_TO_TROUGH = 3
_SHORT_DAY_HOURS = 4
_MOST_WORKERS = 128


@dataclass(frozen=True)
class SimulatedDay:
    """A day of traffic, in which the scripts take hourly turns and the rate peaks at noon."""

    conditions: Conditions
    scripts: Sequence[Script]  # of one block size
    mean_rate: float
    hours: int = 24

    def arrivals(self) -> Iterator[Arrival]:
        """Yields the day's requests. Each script keeps its bursts, scaled to the current rate."""
        gaps = [pairwise(script.repeated(1)) for script in self.scripts]
        now_s, length_s = 0.0, self.hours * HOUR_S
        while now_s < length_s:
            (at_s, request, digests), (next_s, _, _) = next(gaps[int(now_s / HOUR_S) % len(gaps)])
            yield now_s, request, digests
            swing = (
                (_PEAK_TO_TROUGH - 1)
                / (_PEAK_TO_TROUGH + 1)
                * math.cos(2 * math.pi * now_s / length_s)
            )
            now_s += (next_s - at_s) / (self.mean_rate * (1 - swing))

    def simulation(self, layout: Layout) -> Simulation:
        return Simulation(self.conditions, layout, self.scripts[0].block_size)

    def attainment(self, simulation: Simulation) -> float:
        """Plays the day, and returns the share of requests that met both targets."""
        simulation.play(self.arrivals())
        simulation.finish()
        return fmean(outcome.is_good(self.conditions.targets) for outcome in simulation.outcomes)

    def fixed(self, layout: Layout) -> float:
        return self.attainment(self.simulation(layout))

    def autoscaled(self, first: Layout) -> tuple[float, float, int]:
        """Returns the attainment, the worker-hours and the number of changes."""
        limits = {"autoscale": True, "max_workers": 2 * _MOST_WORKERS, "prefill": first.prefill}
        settings = self.conditions.settings.model_copy(update=limits)
        simulation = self.simulation(first)
        autoscaler = Autoscaler(settings.bounds, self.conditions.targets, settings.scale_window_s)
        pools = AutoscaledPools(simulation, autoscaler, _STARTUP_S)
        return self.attainment(simulation), pools.worker_s / HOUR_S, len(pools.changes)


def autoscaling(day: SimulatedDay, recipe: str, parallel_map: ParallelMap[Any]) -> Figures:
    """Returns the comparison. Fixed layouts are found on a short day, and refined on the whole."""
    chunk_tokens, short_day = (
        day.conditions.costs.chunk_tokens,
        replace(day, hours=_SHORT_DAY_HOURS),
    )
    ample = _MOST_WORKERS // 2
    starts = Layout(ample, ample, recipe, chunk_tokens), Layout(0, 2 * ample, "exact", chunk_tokens)
    guesses = parallel_map(partial(_cheapest, short_day, strides=(16, 8, 4, 2, 1)), starts)
    fixed = dict(
        parallel_map(partial(_cheapest, day, strides=(1,)), [layout for layout, _ in guesses])
    )
    split, colocated = fixed
    rows: dict[str, tuple[float, float, int]] = {}
    for first, (attainment, hours, changes) in zip(
        fixed, parallel_map(day.autoscaled, list(fixed)), strict=True
    ):
        rows[str(first)] = fixed[first], first.workers * day.hours, 0
        rows[f"autoscaled from {first.prefill}:{first.decode}"] = attainment, hours, changes
    return Figures(
        f"A simulated day of {' and '.join(script.load.name for script in day.scripts)}, at "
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


def _cheapest(day: SimulatedDay, layout: Layout, strides: Sequence[int]) -> tuple[Layout, float]:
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
