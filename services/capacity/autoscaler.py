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

_LATE_SHARE = 0.03  # that each pool is sized to allow
_SPARE = 0.1  # of a pool: added to its need, and the least by which it shrinks
_SURGE = 1.3  # times what a pool can keep up with
# As shares of the window:
_LOOK = 1 / 20
_LATELY = 1 / 6
_HOLD = 1 / 4


@dataclass(frozen=True)
class ObservedTraffic:
    visits: Sequence[Visit]  # in order; `at_s` is negative, and counts from now
    watched_s: float  # how far back they are complete
    usual_tokens: int | None  # of an answer now


@dataclass(frozen=True)
class ScalingDecision:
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
        self.interval_s = _LOOK * window_s
        self._bounds = bounds
        self._targets = targets
        self._hold_s = _HOLD * window_s
        self._needs: deque[tuple[float, Counts]] = deque()
        self._expected: Counts | None = None
        self._moved_s = -math.inf

    def decide(
        self, now_s: float, counts: Counts, traffic: ObservedTraffic, model: CostModel
    ) -> ScalingDecision | None:
        """`counts` includes workers that are starting, and leaves out those that are draining."""
        if counts != self._expected or traffic.watched_s < self.interval_s:
            self._needs.append((now_s, dict(counts)))  # set by hand, or we know too little
        whole = self._sizing(model, traffic.visits, min(self.window_s, traffic.watched_s))
        # Of the latest answers only the short ones have ended, so their own lengths would mislead.
        span_s, usual = min(_LATELY * self.window_s, traffic.watched_s), traffic.usual_tokens
        latest = [visit for visit in traffic.visits if visit.at_s >= -span_s or visit.waiting]
        latest = [replace(visit, output_tokens=usual or visit.output_tokens) for visit in latest]
        lately = self._sizing(model, latest, span_s)
        need = {role: self._fewest(role, whole) for role in ROLES}
        swamped = [role for role in ROLES if lately.late_at(role, counts[role], 1 / _SURGE) == 1]
        need |= {role: max(need[role], self._fewest(role, lately)) for role in swamped}
        self._needs.append((now_s, need))
        while self._needs[0][0] < now_s - self._hold_s:
            self._needs.popleft()
        wanted = {role: self._wanted(role, counts[role], need[role]) for role in ROLES}
        if sum(wanted.values()) > self._bounds.total:
            wanted = self._share_out(now_s, counts, need, wanted)
        self._expected = wanted
        if wanted == counts:
            return None
        return ScalingDecision(wanted, _reason(counts, wanted, need, lately if swamped else whole))

    def _sizing(self, model: CostModel, visits: Sequence[Visit], span_s: float) -> Sizing:
        """The least span keeps a first request from being taken for a flood."""
        return Sizing(model, self._targets, visits, -max(span_s, 2 * self.interval_s), 0)

    def _fewest(self, role: Role, sizing: Sizing) -> int:
        sizes = range(self._bounds.least[role], self._bounds.most[role])
        allowed = max(_LATE_SHARE, 1 / max(sizing.requests, 2))  # one late request shows nothing
        enough = bisect_left(sizes, True, key=lambda n: sizing.late_at(role, n) <= allowed)
        return sizes.start + enough

    def _wanted(self, role: Role, count: int, need: int) -> int:
        def padded(workers: int) -> int:
            return min(round(workers * (1 + _SPARE)), self._bounds.most[role])

        if need > count:
            return padded(need)
        held = padded(max(past[role] for _, past in self._needs))
        return held if held <= (1 - _SPARE) * count else count

    def _share_out(
        self, now_s: float, counts: Counts, need: Counts, wanted: Counts
    ) -> dict[Role, int]:
        """Takes back growth, or after a pause the other pool's workers, until the total fits."""
        floor = self._bounds.least if now_s - self._moved_s >= self._hold_s else counts
        shares = dict(wanted)
        while sum(shares.values()) > self._bounds.total:
            givers = [role for role in ROLES if shares[role] > floor[role]]
            shares[max(givers, key=lambda role: (shares[role] - 1) / max(need[role], 1))] -= 1
        if any(shares[role] < min(counts[role], wanted[role]) for role in ROLES):
            self._moved_s = now_s
        return shares


def _reason(before: Counts, after: Counts, need: Counts, sizing: Sizing) -> str:
    changes = {role: after[role] - before[role] for role in ROLES}
    gaining, losing = max(ROLES, key=changes.__getitem__), min(ROLES, key=changes.__getitem__)
    moved = min(changes[gaining], -changes[losing])
    action = ", ".join(f"{r} {before[r]} to {after[r]}" for r in ROLES if changes[r])
    return (
        f"{action}{f', moving {moved} from {losing} to {gaining}' if moved > 0 else ''}: "
        f"{sizing}, which needs {need['prefill']} prefill and {need['decode']} decode workers"
    )
