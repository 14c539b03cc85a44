"""Lends a worker's blocks to requests, which wait in line when there are too few."""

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
    # Blocks that later requests may yet borrow first: those that it can do without for ever.
    patience: int


class BlockPool:
    """Used from the event loop only."""

    def __init__(self, manager: BlockManager) -> None:
        self.manager = manager
        self._line: list[_Waiter] = []
        self._changed = asyncio.Event()

    @property
    def pinned(self) -> int:
        return self.manager.total - self.manager.available

    @property
    def waiting(self) -> int:
        return len(self._line)

    @asynccontextmanager
    async def allocate(self, need: AllocationRequest) -> AsyncIterator[Allocation]:
        """A small request may pass a large one, but never so as to keep it out."""
        manager = self.manager
        if need.blocks > manager.total:
            raise InvalidRequestError(
                f"prompt: needs {need.blocks} blocks; a worker has {manager.total}"
            )
        with self._in_line(len(self._line), manager.total - need.blocks) as waiter:
            while True:
                ahead = self._line[: self._line.index(waiter)]
                may_pass = all(other.patience >= need.blocks for other in ahead)
                if may_pass and need.cost(manager) <= manager.available:
                    break
                await self._changed.wait()
            for other in ahead:
                other.patience -= need.blocks
            allocation = Allocation(manager, need, self.notify)
        try:
            yield allocation
        finally:
            for other in ahead:
                other.patience += need.blocks
            self.notify()
            allocation.unpin()

    async def grow(
        self, allocation: Allocation, count: int, preempt: Callable[[], Allocation]
    ) -> None:
        await self.make_room(count, preempt)
        allocation.grow(count)

    async def make_room(self, count: int, preempt: Callable[[], Allocation]) -> None:
        """Returns once so many blocks are available, which the caller must take at once.

        It goes before all who wait. `preempt` ends a request and returns its blocks, or raises.
        """
        with self._in_line(0, patience=0):
            while self.manager.available < count:
                victim = preempt()
                while victim.users and self.manager.available < count:
                    await self._changed.wait()

    def notify(self) -> None:
        """Blocks may have become available."""
        self._changed.set()
        self._changed.clear()

    @contextmanager
    def _in_line(self, place: int, patience: int) -> Iterator[_Waiter]:
        waiter = _Waiter(patience)
        self._line.insert(place, waiter)
        try:
            yield waiter
        finally:
            self._line.remove(waiter)
            self.notify()


def pinned_until_done(allocation: Allocation, work: asyncio.Future[T]) -> asyncio.Future[T]:
    """For work on the blocks that cannot be stopped. Cancelling the result lets it run on."""

    def ended(_: asyncio.Future[T]) -> None:
        allocation.unpin()
        if not work.cancelled():
            work.exception()  # if nobody waits for it any more, it is of no interest

    allocation.pin()
    work.add_done_callback(ended)
    return asyncio.shield(work)
