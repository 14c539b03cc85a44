"""Finds the highest rate that a layout sustains, by a quick estimate and by simulation."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import dropwhile, takewhile
from statistics import fmean

from shoal.loadtest.generator.outcomes import spread
from shoal.loadtest.generator.targets import default_targets
from shoal.loadtest.perf_sim.costs import Conditions, Costs, Layout
from shoal.loadtest.perf_sim.script import Script
from shoal.loadtest.perf_sim.simulation import Simulation
from shoal.loadtest.traffic.planned import Load
from shoal.services.capacity.model import LatencyTargets
from shoal.services.capacity.sizing import Sizing
from shoal.services.capacity.usage import PoolUse
from shoal.services.capacity.verdict import Verdict, diagnose
from shoal.services.config.settings import Settings

PRECISION = 1.02
"""Rates are found to within this factor."""

LARGEST_CELL = 96
"""A larger layout is simulated at about this size, and the result is scaled up."""

_FIRST_STRIDE = 1.08
_SEARCH_RANGE = 1000  # the factor from the first guess at which a search gives up
_BACKLOG_SHARE = 0.02  # of the requests, by which the queue may grow over whole laps
_FEWEST_REQUESTS = 500


@dataclass(frozen=True)
class CapacityReading:
    """The results of one simulated run at a steady rate."""

    rate: float
    attainment: float
    sustained: bool
    ttft_p90_s: float | None
    tbt_p90_s: float | None
    pools: PoolUse
    verdict: Verdict

    @property
    def goodput(self) -> float:
        return self.rate * self.attainment if self.sustained else 0.0


class CapacityGauge:
    """Measures layouts under one load.

    A rate is sustained if `attainment` of its requests meet both targets, and no queue grows.
    """

    def __init__(self, conditions: Conditions, script: Script, attainment: float) -> None:
        self.simulation_class = Simulation
        self.conditions = conditions
        self.script = script
        self.attainment = attainment
        self._sizings: dict[tuple[str, int, bool], Sizing] = {}

    def estimate(self, layout: Layout) -> float:
        """Returns the highest rate by the quick estimate, which simulates nothing."""
        sizing, natural_rate = self._sizing(layout), self.script.load.rate or 1

        def passes(rate: float) -> bool:
            late = (
                sizing.late_at(role, n, rate / natural_rate) for role, n in layout.counts.items()
            )
            return sum(late) <= 1 - self.attainment

        return _highest_passing(passes, layout.workers / self._work_s(layout), stride=2)

    def highest(self, layout: Layout, guess: float) -> CapacityReading:
        """Returns the reading at the highest sustained rate, or if there is none the lowest."""
        readings = {}

        def passes(rate: float) -> bool:
            readings[rate] = self.read(layout, rate)
            return readings[rate].sustained

        rate = _highest_passing(
            passes, guess or layout.workers / self._work_s(layout), _FIRST_STRIDE
        )
        return readings[rate or min(readings)]

    def read(
        self, layout: Layout, rate: float, largest_cell: int = LARGEST_CELL
    ) -> CapacityReading:
        """Simulates whole laps of the load at this rate, after a warm-up."""
        cell, cells = _scaled_down(layout, largest_cell)
        script, targets, cell_rate = self.script, self.conditions.targets, rate / cells
        lap_s, residence_s = len(script.requests) / cell_rate, self._residence_s(layout)
        laps = math.ceil(max(2 * residence_s / lap_s, _FEWEST_REQUESTS / len(script.requests)))
        end_s, after_s = laps * lap_s, min(targets.ttft_s, residence_s)
        simulation = self.simulation_class(self.conditions, cell, script.block_size, -residence_s)

        def play(from_s: float, to_s: float) -> None:
            arrivals = script.repeated(cell_rate, math.floor(from_s / lap_s) - 1)
            within = dropwhile(lambda arrival: arrival[0] < from_s, arrivals)
            simulation.play(takewhile(lambda arrival: arrival[0] < to_s, within))
            simulation.run_until(to_s)

        play(-residence_s, 0)
        first, backlog = len(simulation.outcomes), simulation.awaiting_first_token
        usage_before = simulation.usage.copy()
        play(0, end_s)
        scored, usage = simulation.outcomes[first:], simulation.usage.since(usage_before)
        is_steady = simulation.awaiting_first_token - backlog <= _BACKLOG_SHARE * len(scored)
        play(end_s, end_s + after_s)

        attainment = fmean(not outcome.has_missed(targets) for outcome in scored)
        ttft = spread(outcome.ttft_s for outcome in scored)
        tbt = spread(outcome.tbt_s for outcome in scored)
        no_link = bool(layout.prefill) and self.conditions.shortest_handoff() is None
        return CapacityReading(
            rate,
            attainment,
            is_steady and attainment >= self.attainment,
            ttft.p90 if ttft else None,
            tbt.p90 if tbt else None,
            usage.pools(),
            diagnose(usage, [outcome.symptoms(targets) for outcome in scored], no_link),
        )

    def _sizing(self, layout: Layout) -> Sizing:
        key = layout.recipe, layout.chunk_tokens, layout.prefill > 0
        if key not in self._sizings:
            shortest = (layout.prefill and self.conditions.shortest_handoff()) or math.inf
            visits = self.script.visits(layout.recipe, shortest)
            span_s = len(visits) / (self.script.load.rate or 1)
            model = self.conditions.model(layout.chunk_tokens)
            self._sizings[key] = Sizing(model, self.conditions.targets, visits, 0, span_s)
        return self._sizings[key]

    def _mean_lengths(self) -> tuple[int, float]:
        requests = self.script.requests
        prompt = round(fmean(request.prompt_tokens for request in requests))
        return prompt, fmean(request.output_tokens for request in requests)

    def _work_s(self, layout: Layout) -> float:
        """Returns roughly the worker's time that a request of mean length takes."""
        model, (prompt, output) = self.conditions.model(layout.chunk_tokens), self._mean_lengths()
        return model.prefill_s(None, prompt) + output * model.step_s(8, prompt) / 8

    def _residence_s(self, layout: Layout) -> float:
        """Returns roughly how long a request of mean length stays in a busy service."""
        model, (prompt, output) = self.conditions.model(layout.chunk_tokens), self._mean_lengths()
        targets, batch = self.conditions.targets, min(model.max_batch, model.decode_tokens / prompt)
        first_s = min(targets.ttft_s, 5 * model.prefill_s(None, prompt))
        return first_s + output * min(targets.tbt_s, 2 * model.step_s(batch, prompt))


def gauge_for(
    costs: Costs, settings: Settings, load: Load, attainment: float
) -> tuple[CapacityGauge, list[str]]:
    """Returns a gauge, with notes on the load and on any target that had to be chosen."""
    long_request = load.long_request()
    model = Conditions(costs, settings, LatencyTargets(math.inf, math.inf)).model(
        costs.chunk_tokens
    )
    unloaded = LatencyTargets(
        model.prefill_s(None, long_request.prompt_tokens) + costs.overhead_s,
        model.step_s(1, long_request.prompt_tokens),
    )
    targets, notes = default_targets(
        settings.ttft_target_s, settings.tbt_target_s, unloaded, long_request
    )
    gauge = CapacityGauge(
        Conditions(costs, settings, targets), Script(load, settings.block_size), attainment
    )
    return gauge, [*load.notes, *notes]


def _scaled_down(layout: Layout, largest: int) -> tuple[Layout, float]:
    """Returns a smaller layout of about the same ratio, and how many of it the given one holds."""
    if layout.workers <= largest:
        return layout, 1
    shrink = largest / layout.workers
    prefill, decode = (math.ceil(count * shrink) for count in (layout.prefill, layout.decode))
    cells = min(layout.decode / decode, layout.prefill / prefill if prefill else math.inf)
    return replace(layout, prefill=prefill, decode=decode), cells


def _highest_passing(passes: Callable[[float], bool], guess: float, stride: float) -> float:
    """Brackets the highest rate by ever longer strides, then bisects. Returns 0 if none passes."""
    rate, rising = guess, passes(guess)
    while True:
        last, rate = rate, rate * stride if rising else rate / stride
        if not guess / _SEARCH_RANGE < rate < guess * _SEARCH_RANGE:
            return last if rising else 0.0
        if passes(rate) != rising:
            break
        stride *= stride
    low, high = sorted((last, rate))
    while high / low > PRECISION:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if passes(middle) else (low, middle)
    return low
