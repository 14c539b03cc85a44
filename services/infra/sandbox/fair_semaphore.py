"""Shares a few places to work among tenants, so that one's backlog does not hold up another."""

import asyncio
import os
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_FOR_NEWCOMERS = 4  # times the usual places


def usual_places() -> int:
    """Leaves at least half of a large machine to the model."""
    return min(max((os.cpu_count() or 1) // 2, 2), 8)


class FairSemaphore:
    """Any tenant may fill the usual places. The others are for tenants that have none.

    A place goes to the tenant that has the fewest, and among those to each in turn.
    """

    def __init__(self, usual: int) -> None:
        self.most = _FOR_NEWCOMERS * usual
        self._usual = usual
        self._held: Counter[str] = Counter()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}  # the last served comes last

    @asynccontextmanager
    async def turn(self, tenant: str) -> AsyncIterator[None]:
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
            if self._held.total() >= (self._usual if self._held[tenant] else self.most):
                return
            queue = self._waiting.pop(tenant)
            if not (granted := queue.popleft()).cancelled():
                self._held[tenant] += 1
                granted.set_result(None)
            if queue:
                self._waiting[tenant] = queue
