"""The clock, the requests and the callbacks that the simulated workers share."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from shoal.loadtest.generator.outcomes import Outcome
from shoal.loadtest.perf_sim.costs import Conditions, Layout
from shoal.services.capacity.model import CostModel
from shoal.services.capacity.usage import Usage
from shoal.services.kv_cache.keys import Key
from shoal.services.scheduler.core.messages import PlacementRequest


class EventClock:
    """Runs callbacks in order of simulated time, and those of one time in order of arrival."""

    def __init__(self, now_s: float) -> None:
        self.now_s = now_s
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()

    def call_at(self, time_s: float, callback: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time_s, next(self._order), callback))

    def run_next(self) -> None:
        self.now_s, _, callback = heapq.heappop(self._events)
        callback()

    def run_until(self, end_s: float) -> None:
        while self._events and self._events[0][0] <= end_s:
            self.run_next()
        self.now_s = end_s


@dataclass(eq=False, slots=True)
class TimedRequest:
    """A request in the performance simulator, across all its attempts."""

    outcome: Outcome
    max_tokens: int
    digests: Sequence[bytes]  # of the blocks that could be hits; empty if no prompts share any
    placement_request: PlacementRequest
    ticket: str = ""  # the scheduler's name for the current attempt
    reported_tokens: int = 0  # tokens of the answer that the scheduler has been told of


class WorkerContext(Protocol):
    """The part of the simulation that its workers use."""

    conditions: Conditions
    layout: Layout
    model: CostModel
    block_size: int
    clock: EventClock
    usage: Usage

    def on_cache_change(self, worker: str, key: Key, change: int) -> None: ...

    def on_first_token(self, request: TimedRequest) -> None: ...

    def on_finish(self, request: TimedRequest) -> None: ...

    def on_preemption(self, request: TimedRequest) -> None: ...
