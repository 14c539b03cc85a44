"""A decode worker's use of the prefix cache. Requests share its pool's cached blocks in place."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

from torch import Tensor

from shoal.services.engine.cache import PagedCache
from shoal.services.infra.waiting import cancel_all
from shoal.services.kv_cache.allocation import Allocation, AllocationRequest
from shoal.services.kv_cache.block_manager import Owner
from shoal.services.kv_cache.handoff_state import HandoffState
from shoal.services.kv_cache.keys import Key
from shoal.services.kv_cache.prefix_cache import PrefixCache
from shoal.services.recipes.recipe import EXACT
from shoal.services.workers.common.pool import BlockPool, pinned_until_done

T = TypeVar("T")

_WORTH_WAITING_BLOCKS = 4


class DecodeCache:
    """Allocates blocks on the event loop, saving what they held and loading what the tiers have.

    Only exact blocks spill to the tiers, since a prefill worker keeps the others more cheaply.
    """

    def __init__(self, cache: PagedCache, pool: BlockPool, prefix_cache: PrefixCache) -> None:
        self.manager = pool.manager
        self._cache = cache
        self._layers = range(len(cache.layers))
        self._pool = pool
        self._prefix_cache = prefix_cache
        self._computing: dict[Key, Allocation] = {}  # prompt blocks that are yet to be published
        self._published = asyncio.Event()
        self._idle_work: asyncio.Task[Any] | None = None

    @asynccontextmanager
    async def allocate(self, request: AllocationRequest, owner: Owner) -> AsyncIterator[Allocation]:
        """Holds blocks for a request. It first waits for any that is computing the same prefix."""
        while self._is_being_computed(request):
            await self._published.wait()
        await self._reclaim(request.blocks)
        async with self._pool.allocate(request) as allocation:
            await self._spill(allocation)
            await self._load(allocation, request.prefix[allocation.hits :], owner)
            yield allocation

    @asynccontextmanager
    async def allocate_idly(self, blocks: int) -> AsyncIterator[Allocation]:
        """Lends private blocks to the calling task, and cancels it once a request lacks any."""
        self._idle_work = asyncio.current_task()
        try:
            async with self._pool.allocate(AllocationRequest(blocks)) as allocation:
                await self._spill(allocation)
                yield allocation
        finally:
            self._idle_work = None

    async def grow(
        self, allocation: Allocation, count: int, preempt: Callable[[], Allocation]
    ) -> None:
        """Adds blocks to a running request's table, preempting other requests if it must."""
        await self._reclaim(count)
        await self._pool.grow(allocation, count, preempt)
        await self._spill(allocation)

    async def unshare(
        self, allocation: Allocation, indexes: Sequence[int], preempt: Callable[[], Allocation]
    ) -> list[tuple[int, int]]:
        """Makes these blocks of the table writable. Returns the copies to make, from and to."""
        await self._reclaim(len(indexes))
        allocation.settle()
        borrowed = allocation.borrowed()
        in_use = [index for index in indexes if not allocation.take_over(borrowed[index])]
        await self._pool.make_room(len(in_use), preempt)
        copies = [allocation.replace(index) for index in in_use]
        allocation.evicted.clear()  # too few to be worth spilling
        return copies

    def confirm(self, handoff: HandoffState, owner: Owner) -> None:
        """Shares the blocks of a handoff whose lease has held."""
        handoff.confirmed(owner)
        self._pool.notify()

    @contextmanager
    def computing(self, allocation: Allocation, keys: Sequence[Key]) -> Iterator[None]:
        """Makes requests that need these blocks wait until they are published."""
        self._computing.update(dict.fromkeys(keys, allocation))
        try:
            yield
        finally:
            self._stop_computing(allocation, keys)

    def publish(
        self, allocation: Allocation, keys: Sequence[Key], start: int, owner: Owner
    ) -> None:
        """Shares the table's blocks from `start` on, under these keys."""
        for index, key in enumerate(keys, start):
            allocation.publish(index, key, owner)
        self._stop_computing(allocation, keys)

    async def _reclaim(self, blocks: int) -> None:
        if self._idle_work and (self._pool.waiting or self.manager.available < blocks):
            await cancel_all([self._idle_work])

    def _stop_computing(self, allocation: Allocation, keys: Sequence[Key]) -> None:
        for key in keys:
            if self._computing.get(key) is allocation:
                del self._computing[key]
        self._published.set()
        self._published.clear()

    def _is_being_computed(self, request: AllocationRequest) -> bool:
        found = request.skipped + len(request.hits(self.manager))
        lacking = request.prefix[found : found + _WORTH_WAITING_BLOCKS]
        return len(lacking) == _WORTH_WAITING_BLOCKS and all(k in self._computing for k in lacking)

    async def _spill(self, allocation: Allocation) -> None:
        """Saves the cached blocks that were evicted to make the allocation."""
        evicted = [block for block in allocation.evicted if block.key[0] == EXACT.form]
        allocation.evicted.clear()

        def read(indexes: Sequence[int]) -> Tensor:
            return self._cache.read([evicted[index].slots[0] for index in indexes], self._layers)

        await _copied(allocation, self._prefix_cache.spill(evicted, read, len(self._layers)))

    async def _load(self, allocation: Allocation, keys: Sequence[Key], owner: Owner) -> None:
        """Extends the allocation's hits by as many of these blocks as the tiers have."""
        blocks = allocation.blocks[allocation.hits :]

        def write(indexes: Sequence[int], pages: Tensor) -> None:
            self._cache.write([blocks[index] for index in indexes], self._layers, pages)

        for key in keys[: await _copied(allocation, self._prefix_cache.load(keys, write))]:
            allocation.publish(allocation.hits, key, owner)
            allocation.hits += 1


async def _copied(allocation: Allocation, copy: Future[T]) -> T:
    """Awaits a copy to or from the allocation's blocks, which stay pinned until it has ended."""
    if copy.done():
        return copy.result()
    return await pinned_until_done(allocation, asyncio.wrap_future(copy))
