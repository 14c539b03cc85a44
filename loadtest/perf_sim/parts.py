"""What the simulated workers share: a clock, a request's state, and their place in the service."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from shoal.loadtest.generator.outcomes import Outcome
from shoal.loadtest.perf_sim.costs import Conditions, Layout
from shoal.services.capacity.model import CostModel
from shoal.services.capacity.usage import Usage
from shoal.services.kv_cache.allocation import Allocation
from shoal.services.kv_cache.handoff_state import HandoffState
from shoal.services.kv_cache.keys import Key
from shoal.services.scheduler.core.messages import PlacementRequest


class Clock:
    def __init__(self, now_s: float) -> None:
        self.now_s = now_s
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()

    def at(self, time_s: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time_s, next(self._order), event))

    def run_next(self) -> None:
        self.now_s, _, event = heapq.heappop(self._events)
        event()

    def run_until(self, end_s: float) -> None:
        while self._events and self._events[0][0] <= end_s:
            self.run_next()
        self.now_s = end_s


@dataclass(eq=False, slots=True)
class Call:
    outcome: Outcome
    wanted_tokens: int
    digests: Sequence[bytes]  # of the blocks that could be hits; none if no prompts share any
    demand: PlacementRequest
    ticket: str = ""
    told_tokens: int = 0  # of the answer, that the scheduler has heard of
    # Of the attempt that is running:
    allocation: Allocation | None = None
    handoff: HandoffState | None = None
    computed: int = 0  # tokens
    started_s: float | None = None
    first_step: int = 0  # of its decode worker, had it made every token so far

    @property
    def known_tokens(self) -> int:
        return self.outcome.prompt_tokens + self.outcome.output_tokens


class Service(Protocol):
    """The simulation, as its workers see it."""

    conditions: Conditions
    layout: Layout
    model: CostModel
    block_size: int
    clock: Clock
    usage: Usage

    def notice(self, worker: str, key: Key, change: int) -> None: ...

    def began(self, call: Call) -> None: ...

    def ended(self, call: Call) -> None: ...

    def preempted(self, call: Call) -> None: ...
