"""Decides how many workers each pool should have."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from shoal.services.capacity.bounds import Counts, PoolBounds
from shoal.services.capacity.model import CostModel, LatencyTargets
from shoal.services.capacity.sizing import Sizing, Visit
from shoal.services.scheduler.core.messages import ROLES, Role

_ALLOWED_LATE_SHARE = 0.03  # of the requests, in each pool
_HEADROOM = 0.1  # the share that is added to a pool's need, and the least by which it shrinks
_SURGE = 1.3  # a pool is overloaded at so many times the traffic that it can keep up with
# These are shares of the window: between decisions, of recent traffic, and before shrinking.
_INTERVAL = 1 / 20
_RECENT = 1 / 6
_HOLD = 1 / 4


@dataclass(frozen=True)
class ObservedTraffic:
    """The requests that the scheduler has seen lately."""

    visits: Sequence[Visit]  # in order; `at_s` is negative, and counts from now
    watched_s: float  # how far back they are complete
    usual_tokens: int | None  # the mean length of answers now, if that is known


@dataclass(frozen=True)
class ScalingDecision:
    """New sizes for the pools, and the reason to log."""

    counts: Counts
    reason: str


class Autoscaler:
    """Sizes each pool for the traffic of the last `window_s`, bursts and all.

    A burst would be over before a worker could start, so the latest traffic counts alone only
    where it is far more than a pool can keep up with. A pool shrinks only to the most that it has
    needed for a while, and only by a margin. The exception is a move: when the total allows no
    more, a short pool takes workers from the other.
    """

    def __init__(self, bounds: PoolBounds, targets: LatencyTargets, window_s: float) -> None:
        self.window_s = window_s
        self.interval_s = _INTERVAL * window_s
        self._bounds = bounds
        self._targets = targets
        self._hold_s = _HOLD * window_s
        self._past_needs: deque[tuple[float, Counts]] = deque()
        self._expected: Counts | None = None
        self._moved_s = -math.inf

    def decide(
        self, now_s: float, counts: Counts, traffic: ObservedTraffic, model: CostModel
    ) -> ScalingDecision | None:
        """Returns new sizes for the pools, or None to keep them.

        `counts` includes workers that are starting, and leaves out those that are draining.
        """
        if counts != self._expected or traffic.watched_s < self.interval_s:
            self._past_needs.append((now_s, dict(counts)))  # set by hand, or we know too little
        of_window = self._sizing(model, traffic.visits, min(self.window_s, traffic.watched_s))
        # Of the latest answers only the short ones have ended, so their own lengths would mislead.
        span_s, answer_tokens = (
            min(_RECENT * self.window_s, traffic.watched_s),
            traffic.usual_tokens,
        )
        recent = [visit for visit in traffic.visits if visit.at_s >= -span_s or visit.waiting]
        recent = [
            replace(visit, output_tokens=answer_tokens or visit.output_tokens) for visit in recent
        ]
        of_recent = self._sizing(model, recent, span_s)
        need = {role: self._fewest_workers(role, of_window) for role in ROLES}
        overloaded = [
            role for role in ROLES if of_recent.late_at(role, counts[role], 1 / _SURGE) == 1
        ]
        need |= {
            role: max(need[role], self._fewest_workers(role, of_recent)) for role in overloaded
        }
        self._past_needs.append((now_s, need))
        while self._past_needs[0][0] < now_s - self._hold_s:
            self._past_needs.popleft()
        wanted = {role: self._target_size(role, counts[role], need[role]) for role in ROLES}
        if sum(wanted.values()) > self._bounds.total:
            wanted = self._fit_total(now_s, counts, need, wanted)
        self._expected = wanted
        if wanted == counts:
            return None
        return ScalingDecision(
            wanted, _explain(counts, wanted, need, of_recent if overloaded else of_window)
        )

    def _sizing(self, model: CostModel, visits: Sequence[Visit], span_s: float) -> Sizing:
        """The span has a lower bound, so that a first request is not taken for a flood."""
        return Sizing(model, self._targets, visits, -max(span_s, 2 * self.interval_s), 0)

    def _fewest_workers(self, role: Role, sizing: Sizing) -> int:
        sizes = range(self._bounds.least[role], self._bounds.most[role])
        allowed = max(
            _ALLOWED_LATE_SHARE, 1 / max(sizing.requests, 2)
        )  # one late request shows nothing
        enough = bisect_left(sizes, True, key=lambda n: sizing.late_at(role, n) <= allowed)
        return sizes.start + enough

    def _target_size(self, role: Role, count: int, need: int) -> int:
        def padded(workers: int) -> int:
            return min(round(workers * (1 + _HEADROOM)), self._bounds.most[role])

        if need > count:
            return padded(need)
        recent_peak = padded(max(past[role] for _, past in self._past_needs))
        return recent_peak if recent_peak <= (1 - _HEADROOM) * count else count

    def _fit_total(
        self, now_s: float, counts: Counts, need: Counts, wanted: Counts
    ) -> dict[Role, int]:
        """Takes back growth, or after a pause the other pool's workers, until the total fits."""
        floor = self._bounds.least if now_s - self._moved_s >= self._hold_s else counts
        sizes = dict(wanted)
        while sum(sizes.values()) > self._bounds.total:
            donors = [role for role in ROLES if sizes[role] > floor[role]]
            sizes[max(donors, key=lambda role: (sizes[role] - 1) / max(need[role], 1))] -= 1
        if any(sizes[role] < min(counts[role], wanted[role]) for role in ROLES):
            self._moved_s = now_s
        return sizes


def _explain(before: Counts, after: Counts, need: Counts, sizing: Sizing) -> str:
    changes = {role: after[role] - before[role] for role in ROLES}
    gaining, losing = max(ROLES, key=changes.__getitem__), min(ROLES, key=changes.__getitem__)
    moved = min(changes[gaining], -changes[losing])
    action = ", ".join(f"{r} {before[r]} to {after[r]}" for r in ROLES if changes[r])
    return (
        f"{action}{f', moving {moved} from {losing} to {gaining}' if moved > 0 else ''}: "
        f"{sizing}, which needs {need['prefill']} prefill and {need['decode']} decode workers"
    )
