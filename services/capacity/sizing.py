"""A quick estimate of the share of requests that a pool would serve too late.

Each pool is taken alone, as one queue in front of equal servers, and the real arrivals are played
through it. That keeps their bursts, which a formula for Poisson arrivals would lose.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import starmap

from shoal.services.capacity.model import CostModel, LatencyTargets
from shoal.services.scheduler.core.chunking import TARGET_SHARE
from shoal.services.scheduler.core.messages import Role

_MOST_USE = 0.95  # beyond which a queue takes too long to clear, though a short replay may not show
_SHARING = 1.5  # how much longer a prefill takes on a busy worker
_CATCH_UP_S = 300  # in which a pool should clear the requests that wait now


@dataclass(frozen=True, slots=True)
class Visit:
    """One request, as a load."""

    at_s: float
    recipe: str | None  # None where a decode worker prefills
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    waiting: bool = False


class Sizing:
    """`speed` multiplies the rate of arrivals. Requests that no pool could serve in time do not
    count as late, since more workers would not help them.
    """

    def __init__(
        self,
        model: CostModel,
        targets: LatencyTargets,
        visits: Sequence[Visit],
        from_s: float,
        to_s: float,
    ) -> None:
        """The visits are in order of arrival. Those that wait may be from before `from_s`."""
        self._model, self._targets, self._span_s = model, targets, to_s - from_s
        costed = [(v, model.prefill_s(v.recipe, v.prompt_tokens, v.cached_tokens)) for v in visits]
        self._queued = [(visit, work_s) for visit, work_s in costed if visit.waiting]
        self._visits = [(visit, work_s) for visit, work_s in costed if visit.at_s >= from_s]
        self._handed = [(v.at_s, work_s) for v, work_s in self._visits if v.recipe is not None]
        self._local = [(v.at_s, work_s) for v, work_s in self._visits if v.recipe is None]
        self._tokens = sum(visit.output_tokens for visit, _ in self._visits)
        held = (v.output_tokens * (v.prompt_tokens + v.output_tokens / 2) for v, _ in self._visits)
        self._context = sum(held) / max(self._tokens, 1)

    @property
    def requests(self) -> int:
        return len(self._visits)

    def __str__(self) -> str:
        prefill_s = sum(work_s for _, work_s in self._visits)
        return (
            f"the last {self._span_s:.0f} s brought {self.requests} requests, with "
            f"{prefill_s:.1f} s of prefill and {self._tokens} output tokens, and "
            f"{len(self._queued)} wait"
        )

    def late_at(self, role: Role, workers: int, speed: float = 1) -> float:
        """1 if the pool could not keep up at all."""
        late = self._late_at_prefill if role == "prefill" else self._late_at_decode
        return late(workers, speed)

    def _late_at_prefill(self, workers: int, speed: float) -> float:
        busy = self._mean(lambda visit, work_s: work_s if visit.recipe else 0, speed)
        if busy > _MOST_USE * workers:
            return 1.0
        return self._late_prompts(self._handed, workers, speed, stretch=1)

    def _late_at_decode(self, workers: int, speed: float) -> float:
        """Too many streams slow each other, too few blocks make requests wait, and prompts get
        only what the streams leave of each step.
        """
        model = self._model
        fixed_s = model.step_s(0, 0)
        stream_s = max(model.step_s(1, self._context) - fixed_s, 1e-9)
        tbt_s = max(self._targets.tbt_s, 1.5 * (fixed_s + stream_s))  # or no size would ever do
        free = 1 - self._mean(lambda visit, work_s: 0 if visit.recipe else work_s, speed) / workers
        tokens_per_s = self._mean(lambda visit, _: visit.output_tokens, speed) / workers
        spare = free - tokens_per_s * stream_s
        if spare <= 1 - _MOST_USE or (gap_s := fixed_s / spare) > tbt_s:
            return 1.0
        most_streams = int(workers * (free * tbt_s - fixed_s) / stream_s)
        streams = [(v.at_s, v.output_tokens * (gap_s + tbt_s) / 2) for v, _ in self._visits]
        slow = self._share(wait_s > 0 for wait_s in _waits(streams, max(most_streams, 1), speed))
        taken = (stream_s * tokens_per_s * gap_s + min(tokens_per_s * gap_s, 1) * fixed_s) / tbt_s
        stretch = 1 / max(1 - taken / TARGET_SHARE, 0.05)
        late = self._late_prompts(self._local, workers, speed, stretch)
        return min(slow + late + self._late_for_room(workers, speed, gap_s), 1.0)

    def _late_for_room(self, workers: int, speed: float, gap_s: float) -> float:
        """A request has its blocks from before its prefill, which it may have to share."""

        def stay_s(visit: Visit, work_s: float) -> float:
            return _SHARING * work_s + visit.output_tokens * gap_s

        def token_s(visit: Visit, work_s: float) -> float:
            return stay_s(visit, work_s) * (visit.prompt_tokens + visit.output_tokens)

        if not (held := self._mean(stay_s, speed)):
            return 0.0
        # Half a request's worth is left over when the next does not fit.
        fitting = max(self._model.decode_tokens * held / self._mean(token_s, speed) - 0.5, 1)
        places = int(workers * min(fitting, self._model.max_batch))
        if held > _MOST_USE * places:
            return 1.0
        waits = _waits([(v.at_s, stay_s(v, work_s)) for v, work_s in self._visits], places, speed)
        return self._share(
            work_s <= self._targets.ttft_s < wait_s + work_s
            for wait_s, (_, work_s) in zip(waits, self._visits, strict=True)
        )

    def _mean(self, amount: Callable[[Visit, float], float], speed: float) -> float:
        """For each second, if what waits now is to be cleared as well."""
        arriving = speed * sum(starmap(amount, self._visits)) / self._span_s
        return arriving + sum(starmap(amount, self._queued)) / _CATCH_UP_S

    def _share(self, flags: Iterable[bool]) -> float:
        return sum(flags) / max(self.requests, 1)

    def _late_prompts(
        self, prompts: Sequence[tuple[float, float]], workers: int, speed: float, stretch: float
    ) -> float:
        target_s = self._targets.ttft_s
        waits = _waits([(at_s, stretch * work_s) for at_s, work_s in prompts], workers, speed)
        return self._share(
            work_s <= target_s < wait_s + stretch * work_s
            for wait_s, (_, work_s) in zip(waits, prompts, strict=True)
        )


def _waits(jobs: Sequence[tuple[float, float]], servers: int, speed: float) -> list[float]:
    """Of jobs given as arrival and length, first come first served."""
    free_at_s = [-math.inf] * min(servers, len(jobs))
    waits = []
    for at_s, length_s in jobs:
        at_s /= speed
        start_s = max(at_s, free_at_s[0])
        heapq.heapreplace(free_at_s, start_s + length_s)
        waits.append(start_s - at_s)
    return waits
