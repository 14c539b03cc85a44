"""Finds the highest rate that a server keeps up within the targets, by one load test at each."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from statistics import fmean, median

from shoal.loadtest.generator.outcomes import Outcome
from shoal.loadtest.generator.runs import LoadRun, Sweep, SweepStep
from shoal.loadtest.units import rate as format_rate
from shoal.services.capacity.model import LatencyTargets
from shoal.services.infra.errors import ShoalError

_PRECISION = 1.1  # of the lowest rate that failed over the highest that passed
_MOST_DOUBLINGS, _MOST_HALVINGS = 10, 4  # from the first rate
_GROWTH = 0.1  # seconds that waits may lengthen by in each second, as under 10% too much load

RunAt = Callable[[float, LatencyTargets | None], Awaitable[LoadRun | None]]
"""Runs a load test at a rate, with the first test's targets if there has been one."""


async def sweep(
    run_at: RunAt, first_rate: float, attainment: float, stop: asyncio.Event
) -> LoadRun | None:
    """Returns the run at the highest rate that passed, or else the slowest, with every step.

    `stop` ends the sweep early, with what it has. That is None if no request was sent.
    """
    runs: dict[float, LoadRun] = {}
    steps: list[SweepStep] = []
    warnings, targets = [], None
    while not stop.is_set() and (rate := _next_rate(steps, first_rate)):
        try:
            run = await run_at(rate, targets)
        except ShoalError as error:
            if not steps:
                raise
            warnings.append(
                f"the sweep ended early, at {format_rate(rate)} requests a second: {error}"
            )
            break
        if run is None or run.interrupted:
            if not steps:
                return run
            break
        runs[rate], targets = run, run.targets
        is_growing = has_growing_queue(run.requests)
        passed = run.summary.attainment >= attainment and not is_growing
        steps.append(SweepStep(rate, passed, is_growing, run.summary))
        warnings += [
            f"at {format_rate(rate)} requests a second, {warning}" for warning in run.warnings
        ]
    if not steps:
        return None
    found = Sweep(
        attainment, max((step.rate for step in steps if step.passed), default=None), steps
    )
    chosen, first = runs[found.highest_rate or min(runs)], runs[first_rate]
    notes = list(dict.fromkeys([*first.notes, *chosen.notes]))
    return replace(chosen, sweep=found, interrupted=stop.is_set(), notes=notes, warnings=warnings)


def has_growing_queue(outcomes: Sequence[Outcome]) -> bool:
    """Compares the waits of the last third of the requests with those of the first third.

    A short run can meet loose targets at a rate that the server could not keep up.
    """
    served = [outcome for outcome in outcomes if outcome.ttft_s is not None]
    if not (third := len(served) // 3):
        return False
    thirds = served[:third], served[-third:]
    early_s, late_s = (median(outcome.ttft_s or 0 for outcome in part) for part in thirds)
    from_s, to_s = (fmean(outcome.at_s for outcome in part) for part in thirds)
    return late_s - early_s > _GROWTH * (to_s - from_s)


def _next_rate(steps: Sequence[SweepStep], first_rate: float) -> float | None:
    """Doubles or halves until one rate has passed and one has failed, then narrows the gap."""
    if not steps:
        return first_rate
    low = max((step.rate for step in steps if step.passed), default=None)
    high = min((step.rate for step in steps if not step.passed), default=None)
    if low and high:
        return math.sqrt(low * high) if high / low > _PRECISION else None
    if low:
        return 2 * low if len(steps) <= _MOST_DOUBLINGS else None
    return steps[-1].rate / 2 if len(steps) <= _MOST_HALVINGS else None
