"""How the pools' time was spent, and what traffic they had, as the scheduler sees it."""

import math
from dataclasses import astuple, dataclass, replace
from itertools import takewhile

from shoal.services.capacity.autoscaler import ObservedTraffic
from shoal.services.capacity.sizing import Visit
from shoal.services.scheduler.core.placement import Ticket, Wait
from shoal.services.scheduler.core.scheduler import HISTORY, Scheduler

RECENT_S = 60
"""What a live service's verdict covers."""

_FEWEST_ANSWERS = 60


@dataclass
class Usage:
    """Running totals. The difference of two covers the time between them."""

    elapsed_s: float = 0.0
    prefill_worker_s: float = 0.0
    prefill_busy_s: float = 0.0  # leaves out deepening, which gives way to any request
    decode_worker_s: float = 0.0
    decode_busy_s: float = 0.0
    decode_prompt_s: float = 0.0  # in steps that computed prompts
    stream_s: float = 0.0  # over every stream, in steps
    memory_s: float = 0.0  # over every decode worker, times the share of its memory reserved
    wait_prefill_s: float = 0.0  # over every queued request, by what it was waiting for
    wait_decode_s: float = 0.0
    wait_memory_s: float = 0.0
    prefill_queue_s: float = 0.0  # in which any request waited for a prefill worker
    drafted_tokens: float = 0.0  # by speculation
    accepted_tokens: float = 0.0

    def since(self, earlier: "Usage") -> "Usage":
        pairs = zip(astuple(self), astuple(earlier), strict=True)
        return Usage(*(now - before for now, before in pairs))

    def advance(self, core: Scheduler, seconds: float) -> None:
        """Counts the fleet as it is now for the time since the last call."""
        self.elapsed_s += seconds
        for worker in core.fleet.workers.values():
            if worker.member.role == "prefill":
                self.prefill_worker_s += seconds
            else:
                self.decode_worker_s += seconds
                self.memory_s += seconds * min(worker.tokens / worker.member.capacity_tokens, 1)
        self.wait_prefill_s = core.waited_s[Wait.FOR_PREFILL]
        self.wait_decode_s = core.waited_s[Wait.FOR_DECODE]
        self.wait_memory_s = core.waited_s[Wait.FOR_MEMORY]
        self.prefill_queue_s = core.prefill_queue_s

    @property
    def acceptance(self) -> float | None:
        """The share of drafted tokens that were accepted, if any were drafted."""
        return self.accepted_tokens / self.drafted_tokens if self.drafted_tokens else None

    def copy(self) -> "Usage":
        return replace(self)

    def pools(self) -> "PoolUse":
        def share(part_s: float, whole_s: float) -> float:
            return min(part_s / whole_s, 1.0) if whole_s > 0 else 0.0

        return PoolUse(
            share(self.prefill_busy_s, self.prefill_worker_s) if self.prefill_worker_s else None,
            share(self.decode_busy_s, self.decode_worker_s),
            share(self.decode_prompt_s, self.decode_worker_s),
            self.stream_s / self.decode_busy_s if self.decode_busy_s else 0.0,
            share(self.memory_s, self.decode_worker_s),
        )


@dataclass(frozen=True)
class PoolUse:
    prefill_busy: float | None  # None where there is no such pool
    decode_busy: float  # which one stream is enough to make whole
    decode_prompts: float
    decode_batch: float
    decode_memory: float

    def __str__(self) -> str:
        prefill = "" if self.prefill_busy is None else f"prefill {self.prefill_busy:.0%} busy; "
        return (
            f"{prefill}decode {self.decode_busy:.0%} busy ({self.decode_prompts:.0%} with "
            f"prompts), {self.decode_batch:.1f} streams a step, {self.decode_memory:.0%} of memory"
        )


def traffic_of(core: Scheduler, now_s: float, span_s: float) -> ObservedTraffic:
    """The last `span_s`, and whatever still waits. An open answer is on average half done."""
    history, from_s = core.history, now_s - span_s
    oldest_s = history[0].arrived_s if len(history) == HISTORY else core.started_s
    tickets = list(takewhile(lambda ticket: ticket.arrived_s >= from_s, reversed(history)))
    older = (t for t in core.tickets.values() if t.arrived_s < from_s and t.placement is None)
    tickets += sorted(older, key=lambda ticket: -ticket.arrived_s)
    usual = _usual_answer(core)

    def visit(ticket: Ticket) -> Visit:
        demand, placement = ticket.demand, ticket.placement
        is_open, output = ticket.name in core.tickets, ticket.answered_tokens
        if is_open:
            output = 2 * output or usual or demand.answer_tokens
        local = ticket.local if placement is None else placement.prefill is None
        return Visit(
            ticket.arrived_s - now_s,
            None if local else placement.recipe if placement else demand.recipes[0],
            demand.prompt_tokens,
            placement.indexed_tokens if placement else 0,
            output,
            waiting=is_open and placement is None,
        )

    return ObservedTraffic([visit(ticket) for ticket in reversed(tickets)], now_s - oldest_s, usual)


def _usual_answer(core: Scheduler) -> int | None:
    """The tokens made while the latest answers ended, for each of them.

    Unlike the mean of those that ended, this rises as soon as longer answers begin to stream.
    """
    marks, count = core.tokens_at_ends, max(len(core.tickets), _FEWEST_ANSWERS)
    if count < len(marks):
        return math.ceil((core.answered_tokens - marks[-1 - count]) / count)
    # So soon after the start, most tokens are of answers that are on average half done.
    begun = sum(ticket.prefilled_s is not None for ticket in core.tickets.values())
    ended = len(marks) - 1
    return math.ceil((core.answered_tokens - marks[0]) / (ended + begun / 2)) if ended else None
