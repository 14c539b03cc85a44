"""Chooses the request that loses its blocks when a decode worker's pool runs out."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from shoal.services.infra.errors import PreemptedError, ShoalError
from shoal.services.kv_cache.allocation import Allocation


@dataclass(eq=False)
class Claim:
    """One request's hold on its blocks."""

    task: asyncio.Task[Any]
    allocation: Allocation
    priority: int
    was_preempted: bool  # in an earlier attempt
    is_decoding: bool = False  # whether any handoff has ended


class Preemptor:
    """Knows every request that holds blocks, whether it is in a step or waits for something."""

    def __init__(self) -> None:
        self._claims: dict[Claim, None] = {}  # oldest first

    @contextmanager
    def claim(self, allocation: Allocation, priority: int, was_preempted: bool) -> Iterator[Claim]:
        """Lets the current task be preempted, which raises PreemptedError out of this context."""
        task = asyncio.current_task()
        assert task is not None
        self._claims[claim := Claim(task, allocation, priority, was_preempted)] = None
        try:
            yield claim
        except (asyncio.CancelledError, ShoalError):
            if claim not in self._claims and task.uncancel() == 0:
                raise PreemptedError from None
            raise
        finally:
            self._claims.pop(claim, None)

    def preempt(self, needy: Claim) -> Allocation:
        """Ends the newest request of the lowest priority, and returns its allocation.

        If that is the `needy` one, this raises PreemptedError. No request is preempted twice for
        another's sake. Among equals, one in a handoff goes last, as a read may pin its blocks.
        """
        rivals = [c for c in reversed(self._claims) if c is needy or not c.was_preempted]
        victim = min(rivals, key=lambda c: (c.priority, c.was_preempted, not c.is_decoding))
        if victim is needy:
            raise PreemptedError
        del self._claims[victim]
        victim.task.cancel()
        return victim.allocation
