"""Allocates a worker's blocks to requests, which queue when there are too few."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import TypeVar

from shoal.services.infra.errors import InvalidRequestError
from shoal.services.kv_cache.allocation import Allocation, AllocationRequest
from shoal.services.kv_cache.block_manager import BlockManager

T = TypeVar("T")


@dataclass(eq=False)
class _Waiter:
    # Blocks that later requests may still take first, because this one can do without them.
    slack: int


class BlockPool:
    """Lets requests wait for a block manager's blocks. It is used from the event loop only."""

    def __init__(self, manager: BlockManager) -> None:
        self.manager = manager
        self._waiters: list[_Waiter] = []
        self._changed = asyncio.Event()

    @property
    def pinned(self) -> int:
        return self.manager.total - self.manager.available

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    @asynccontextmanager
    async def allocate(self, request: AllocationRequest) -> AsyncIterator[Allocation]:
        """Holds the blocks. A small request may pass a large one, but never keeps it out."""
        manager = self.manager
        if request.blocks > manager.total:
            raise InvalidRequestError(
                f"prompt: needs {request.blocks} blocks; a worker has {manager.total}"
            )
        with self._waiting(len(self._waiters), manager.total - request.blocks) as waiter:
            while True:
                ahead = self._waiters[: self._waiters.index(waiter)]
                may_pass = all(other.slack >= request.blocks for other in ahead)
                if may_pass and request.cost(manager) <= manager.available:
                    break
                await self._changed.wait()
            for other in ahead:
                other.slack -= request.blocks
            allocation = Allocation(manager, request, self.notify)
        try:
            yield allocation
        finally:
            for other in ahead:
                other.slack += request.blocks
            self.notify()
            allocation.unpin()

    async def grow(
        self, allocation: Allocation, count: int, preempt: Callable[[], Allocation]
    ) -> None:
        """Adds blocks to a running request's table, preempting other requests if it must."""
        await self.make_room(count, preempt)
        allocation.grow(count)

    async def make_room(self, count: int, preempt: Callable[[], Allocation]) -> None:
        """Returns once so many blocks are available, which the caller must take at once.

        It goes before all who wait. `preempt` ends a request and returns its allocation, or raises.
        """
        with self._waiting(0, slack=0):
            while self.manager.available < count:
                victim = preempt()
                while victim.users and self.manager.available < count:
                    await self._changed.wait()

    def notify(self) -> None:
        """Wakes the waiting requests, since blocks may have become available."""
        self._changed.set()
        self._changed.clear()

    @contextmanager
    def _waiting(self, index: int, slack: int) -> Iterator[_Waiter]:
        waiter = _Waiter(slack)
        self._waiters.insert(index, waiter)
        try:
            yield waiter
        finally:
            self._waiters.remove(waiter)
            self.notify()


def pinned_until_done(allocation: Allocation, work: asyncio.Future[T]) -> asyncio.Future[T]:
    """Pins the blocks until work on them has ended. Cancelling the result lets the work run on."""

    def ended(_: asyncio.Future[T]) -> None:
        allocation.unpin()
        if not work.cancelled():
            work.exception()  # if nobody waits for it any more, it is of no interest

    allocation.pin()
    work.add_done_callback(ended)
    return asyncio.shield(work)
