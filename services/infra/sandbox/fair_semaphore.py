"""Shares a few slots among tenants, so that one tenant's backlog does not hold up another."""

import asyncio
import os
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_MAX_SLOTS_FACTOR = 4


def default_slots() -> int:
    """Returns a number of slots that leaves at least half of a large machine to the model."""
    return min(max((os.cpu_count() or 1) // 2, 2), 8)


class FairSemaphore:
    """A semaphore whose `usual` slots any tenant may fill, with more for tenants that hold none.

    A free slot goes to the tenant that holds the fewest, and among those to each in turn.
    """

    def __init__(self, usual: int) -> None:
        self.max_slots = _MAX_SLOTS_FACTOR * usual
        self._slots = usual
        self._held: Counter[str] = Counter()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}  # the last served comes last

    @asynccontextmanager
    async def turn(self, tenant: str) -> AsyncIterator[None]:
        """Waits for a slot, and holds it until the context is left."""
        granted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, deque()).append(granted)
        self._grant()
        try:
            await granted
            yield
        finally:
            if not granted.cancelled():
                self._held -= Counter([tenant])
                self._grant()

    def _grant(self) -> None:
        while self._waiting:
            tenant = min(self._waiting, key=self._held.__getitem__)
            if self._held.total() >= (self._slots if self._held[tenant] else self.max_slots):
                return
            queue = self._waiting.pop(tenant)
            if not (granted := queue.popleft()).cancelled():
                self._held[tenant] += 1
                granted.set_result(None)
            if queue:
                self._waiting[tenant] = queue
