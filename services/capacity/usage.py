"""Accounts for the pools' time and their traffic, as the scheduler sees them."""

import math
from dataclasses import astuple, dataclass, replace
from itertools import takewhile

from shoal.services.capacity.autoscaler import ObservedTraffic
from shoal.services.capacity.sizing import Visit
from shoal.services.scheduler.core.placement import Ticket, Wait
from shoal.services.scheduler.core.scheduler import HISTORY, Scheduler

RECENT_S = 60
"""The span that a live service's verdict covers."""

_FEWEST_ANSWERS = 60


@dataclass
class Usage:
    """Running totals of the pools' time. The difference of two covers the time between them."""

    elapsed_s: float = 0.0
    prefill_worker_s: float = 0.0
    prefill_busy_s: float = 0.0  # leaves out deepening, which gives way to any request
    decode_worker_s: float = 0.0
    decode_busy_s: float = 0.0
    decode_prompt_s: float = 0.0  # in steps that computed prompts
    stream_s: float = 0.0  # in steps, summed over their streams
    memory_s: float = 0.0  # decode workers' time, weighted by their reserved share of memory
    wait_prefill_s: float = 0.0  # these three sum over queued requests, by what they waited for
    wait_decode_s: float = 0.0
    wait_memory_s: float = 0.0
    prefill_queue_s: float = 0.0  # in which any request waited for a prefill worker
    drafted_tokens: float = 0.0  # by speculation
    accepted_tokens: float = 0.0

    def since(self, earlier: "Usage") -> "Usage":
        pairs = zip(astuple(self), astuple(earlier), strict=True)
        return Usage(*(now - before for now, before in pairs))

    def advance(self, scheduler: Scheduler, seconds: float) -> None:
        """Counts the fleet as it is now for the time since the last call."""
        self.elapsed_s += seconds
        for worker in scheduler.fleet.workers.values():
            if worker.member.role == "prefill":
                self.prefill_worker_s += seconds
            else:
                self.decode_worker_s += seconds
                self.memory_s += seconds * min(worker.tokens / worker.member.capacity_tokens, 1)
        self.wait_prefill_s = scheduler.waited_s[Wait.FOR_PREFILL]
        self.wait_decode_s = scheduler.waited_s[Wait.FOR_DECODE]
        self.wait_memory_s = scheduler.waited_s[Wait.FOR_MEMORY]
        self.prefill_queue_s = scheduler.prefill_queue_s

    @property
    def acceptance(self) -> float | None:
        """The share of drafted tokens that were accepted, if any were drafted."""
        return self.accepted_tokens / self.drafted_tokens if self.drafted_tokens else None

    def copy(self) -> "Usage":
        return replace(self)

    def pools(self) -> "PoolUse":
        """Returns the totals as shares of the pools' time."""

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
    """The utilisation of both pools. All but the batch size are shares from 0 to 1."""

    prefill_busy: float | None  # None where there is no such pool
    decode_busy: float  # a single stream keeps a worker fully busy
    decode_prompts: float
    decode_batch: float
    decode_memory: float

    def __str__(self) -> str:
        prefill = "" if self.prefill_busy is None else f"prefill {self.prefill_busy:.0%} busy; "
        return (
            f"{prefill}decode {self.decode_busy:.0%} busy ({self.decode_prompts:.0%} with "
            f"prompts), {self.decode_batch:.1f} streams a step, {self.decode_memory:.0%} of memory"
        )


def traffic_of(scheduler: Scheduler, now_s: float, span_s: float) -> ObservedTraffic:
    """Returns the requests of the last `span_s`, and any older ones that still wait.

    An open answer is taken to be half done.
    """
    history, from_s = scheduler.history, now_s - span_s
    oldest_s = history[0].arrived_s if len(history) == HISTORY else scheduler.started_s
    tickets = list(takewhile(lambda ticket: ticket.arrived_s >= from_s, reversed(history)))
    older = (t for t in scheduler.tickets.values() if t.arrived_s < from_s and t.placement is None)
    tickets += sorted(older, key=lambda ticket: -ticket.arrived_s)
    mean_answer = _mean_answer_tokens(scheduler)

    def visit(ticket: Ticket) -> Visit:
        request, placement = ticket.request, ticket.placement
        is_open, output = ticket.name in scheduler.tickets, ticket.answered_tokens
        if is_open:
            output = 2 * output or mean_answer or request.answer_tokens
        local = ticket.local if placement is None else placement.prefill is None
        return Visit(
            ticket.arrived_s - now_s,
            None if local else placement.recipe if placement else request.recipes[0],
            request.prompt_tokens,
            placement.indexed_tokens if placement else 0,
            output,
            waiting=is_open and placement is None,
        )

    return ObservedTraffic(
        [visit(ticket) for ticket in reversed(tickets)], now_s - oldest_s, mean_answer
    )


def _mean_answer_tokens(scheduler: Scheduler) -> int | None:
    """Returns the tokens that were made while the latest answers ended, for each of those.

    Unlike the mean of those that ended, this rises as soon as longer answers begin to stream.
    """
    totals, count = scheduler.tokens_at_ends, max(len(scheduler.tickets), _FEWEST_ANSWERS)
    if count < len(totals):
        return math.ceil((scheduler.answered_tokens - totals[-1 - count]) / count)
    # So soon after the start, most tokens are of answers that are on average half done.
    begun = sum(ticket.prefilled_s is not None for ticket in scheduler.tickets.values())
    ended = len(totals) - 1
    return (
        math.ceil((scheduler.answered_tokens - totals[0]) / (ended + begun / 2)) if ended else None
    )
