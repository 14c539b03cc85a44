"""Estimates quickly the share of requests that a pool would serve too late.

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

_MAX_UTILISATION = 0.95  # beyond this a queue clears too slowly, which a short replay may miss
_BUSY_SLOWDOWN = 1.5  # how much longer a prefill takes on a busy worker
_CATCH_UP_S = 300  # in which a pool should clear the requests that wait now


@dataclass(frozen=True, slots=True)
class Visit:
    """The time and the sizes of one request, which are all that the estimate needs."""

    at_s: float
    recipe: str | None  # None where a decode worker prefills
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    waiting: bool = False  # it has not been placed yet


class Sizing:
    """Replays one span of requests through pools of different sizes.

    `speed` multiplies the rate of arrivals. Requests that no pool could serve in time do not count
    as late, since more workers would not help them.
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
        self._handed_off = [(v.at_s, work_s) for v, work_s in self._visits if v.recipe is not None]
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
        """Returns the share of requests that are late, which is 1 if the pool cannot keep up."""
        late = self._late_at_prefill if role == "prefill" else self._late_at_decode
        return late(workers, speed)

    def _late_at_prefill(self, workers: int, speed: float) -> float:
        busy = self._per_second(lambda visit, work_s: work_s if visit.recipe else 0, speed)
        if busy > _MAX_UTILISATION * workers:
            return 1.0
        return self._late_prompts(self._handed_off, workers, speed, slowdown=1)

    def _late_at_decode(self, workers: int, speed: float) -> float:
        """Adds up three causes: too many streams slow each other, too few blocks make requests
        wait, and prompts get only what the streams leave of each step.
        """
        model = self._model
        fixed_s = model.step_s(0, 0)
        stream_s = max(model.step_s(1, self._context) - fixed_s, 1e-9)
        tbt_s = max(self._targets.tbt_s, 1.5 * (fixed_s + stream_s))  # or no size would ever do
        free = (
            1
            - self._per_second(lambda visit, work_s: 0 if visit.recipe else work_s, speed) / workers
        )
        tokens_per_s = self._per_second(lambda visit, _: visit.output_tokens, speed) / workers
        spare = free - tokens_per_s * stream_s
        if spare <= 1 - _MAX_UTILISATION or (mean_tbt_s := fixed_s / spare) > tbt_s:
            return 1.0
        max_streams = int(workers * (free * tbt_s - fixed_s) / stream_s)
        streams = [(v.at_s, v.output_tokens * (mean_tbt_s + tbt_s) / 2) for v, _ in self._visits]
        slow = self._share(
            wait_s > 0 for wait_s in _queue_waits(streams, max(max_streams, 1), speed)
        )
        streams_share = (
            stream_s * tokens_per_s * mean_tbt_s + min(tokens_per_s * mean_tbt_s, 1) * fixed_s
        ) / tbt_s
        slowdown = 1 / max(1 - streams_share / TARGET_SHARE, 0.05)
        late = self._late_prompts(self._local, workers, speed, slowdown)
        return min(slow + late + self._late_for_memory(workers, speed, mean_tbt_s), 1.0)

    def _late_for_memory(self, workers: int, speed: float, mean_tbt_s: float) -> float:
        """Returns the share that wait too long for blocks, which are held from before prefill."""

        def stay_s(visit: Visit, work_s: float) -> float:
            return _BUSY_SLOWDOWN * work_s + visit.output_tokens * mean_tbt_s

        def token_s(visit: Visit, work_s: float) -> float:
            return stay_s(visit, work_s) * (visit.prompt_tokens + visit.output_tokens)

        if not (held := self._per_second(stay_s, speed)):
            return 0.0
        # Half a request's worth is left over when the next does not fit.
        requests_that_fit = max(
            self._model.decode_tokens * held / self._per_second(token_s, speed) - 0.5, 1
        )
        slots = int(workers * min(requests_that_fit, self._model.max_batch))
        if held > _MAX_UTILISATION * slots:
            return 1.0
        waits = _queue_waits(
            [(v.at_s, stay_s(v, work_s)) for v, work_s in self._visits], slots, speed
        )
        return self._share(
            work_s <= self._targets.ttft_s < wait_s + work_s
            for wait_s, (_, work_s) in zip(waits, self._visits, strict=True)
        )

    def _per_second(self, amount: Callable[[Visit, float], float], speed: float) -> float:
        """Returns the rate at which an amount must be served, to clear the queue as well."""
        arriving = speed * sum(starmap(amount, self._visits)) / self._span_s
        return arriving + sum(starmap(amount, self._queued)) / _CATCH_UP_S

    def _share(self, flags: Iterable[bool]) -> float:
        return sum(flags) / max(self.requests, 1)

    def _late_prompts(
        self, prompts: Sequence[tuple[float, float]], workers: int, speed: float, slowdown: float
    ) -> float:
        target_s = self._targets.ttft_s
        waits = _queue_waits(
            [(at_s, slowdown * work_s) for at_s, work_s in prompts], workers, speed
        )
        return self._share(
            work_s <= target_s < wait_s + slowdown * work_s
            for wait_s, (_, work_s) in zip(waits, prompts, strict=True)
        )


def _queue_waits(jobs: Sequence[tuple[float, float]], servers: int, speed: float) -> list[float]:
    """Returns each job's wait, first come first served. A job is its arrival and its length."""
    free_at_s = [-math.inf] * min(servers, len(jobs))
    waits = []
    for at_s, length_s in jobs:
        at_s /= speed
        start_s = max(at_s, free_at_s[0])
        heapq.heapreplace(free_at_s, start_s + length_s)
        waits.append(start_s - at_s)
    return waits
