"""A decode worker's cached blocks. They stay in its pool, where requests share them in place."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from torch import Tensor

from shoal.services.engine.cache import PagedCache
from shoal.services.engine.hardware.streams import CopyStream
from shoal.services.infra.waiting import cancel_all
from shoal.services.kv_cache.allocation import Allocation, AllocationRequest
from shoal.services.kv_cache.block_manager import CachedBlock, Owner
from shoal.services.kv_cache.handoff_state import HandoffState
from shoal.services.kv_cache.keys import Key
from shoal.services.kv_cache.store import PageStore
from shoal.services.recipes.recipe import EXACT
from shoal.services.workers.common.pool import BlockPool, pinned_until_done

_WORTH_WAITING_BLOCKS = 4


class DecodeCache:
    """Only exact blocks spill to the host tier. A prefill worker keeps the others more cheaply."""

    def __init__(self, cache: PagedCache, pool: BlockPool, host_tier: PageStore | None) -> None:
        self._cache = cache
        self._pool = pool
        self.manager = pool.manager
        self._host_tier = host_tier
        self._copier = ThreadPoolExecutor(1, "host tier")
        self._stream = CopyStream(cache.layers.device)
        # The prompts' blocks that this worker has yet to publish.
        self._computing: dict[Key, Allocation] = {}
        self._published = asyncio.Event()
        self._idle_work: asyncio.Task[Any] | None = None

    def used_bytes(self) -> tuple[int, int]:
        on_host = self._host_tier.used_bytes if self._host_tier else 0
        return self._pool.manager.cached_slots * self._cache.block_bytes, on_host

    @asynccontextmanager
    async def allocate(self, need: AllocationRequest, owner: Owner) -> AsyncIterator[Allocation]:
        """If another request is computing what this one lacks, waits for that first."""
        while self._is_coming(need):
            await self._published.wait()
        await self._reclaim(need.blocks)
        async with self._pool.allocate(need) as allocation:
            restored = await self._swap(allocation, need.prefix[allocation.hits :])
            for index in range(allocation.hits, allocation.hits + restored):
                allocation.publish(index, need.prefix[index], owner)
            allocation.hits += restored
            yield allocation

    @asynccontextmanager
    async def allocate_idly(self, blocks: int) -> AsyncIterator[Allocation]:
        """Lends private blocks to the calling task, and cancels it once a request lacks any."""
        self._idle_work = asyncio.current_task()
        try:
            async with self._pool.allocate(AllocationRequest(blocks)) as allocation:
                await self._swap(allocation, ())
                yield allocation
        finally:
            self._idle_work = None

    async def grow(
        self, allocation: Allocation, count: int, preempt: Callable[[], Allocation]
    ) -> None:
        await self._reclaim(count)
        await self._pool.grow(allocation, count, preempt)
        await self._swap(allocation, ())

    async def unshare(
        self, allocation: Allocation, places: Sequence[int], preempt: Callable[[], Allocation]
    ) -> list[tuple[int, int]]:
        """Makes these places of the table writable. Returns the blocks to copy, from and to."""
        await self._reclaim(len(places))
        allocation.settle()
        borrowed = allocation.borrowed()
        in_use = [index for index in places if not allocation.take_over(borrowed[index])]
        await self._pool.make_room(len(in_use), preempt)
        copies = [allocation.replace(index) for index in in_use]
        allocation.evicted.clear()  # too few to be worth a trip to the host tier
        return copies

    def confirm(self, handoff: HandoffState, owner: Owner) -> None:
        handoff.confirmed(owner)
        self._pool.notify()

    @contextmanager
    def computing(self, allocation: Allocation, keys: Sequence[Key]) -> Iterator[None]:
        self._computing.update(dict.fromkeys(keys, allocation))
        try:
            yield
        finally:
            self._no_longer_coming(allocation, keys)

    def publish(
        self, allocation: Allocation, keys: Sequence[Key], start: int, owner: Owner
    ) -> None:
        """`keys` are those of the table's blocks from `start` on."""
        for index, key in enumerate(keys, start):
            allocation.publish(index, key, owner)
        self._no_longer_coming(allocation, keys)

    async def _reclaim(self, blocks: int) -> None:
        if self._idle_work and (self._pool.waiting or self._pool.manager.available < blocks):
            await cancel_all([self._idle_work])

    def _no_longer_coming(self, allocation: Allocation, keys: Sequence[Key]) -> None:
        for key in keys:
            if self._computing.get(key) is allocation:
                del self._computing[key]
        self._published.set()
        self._published.clear()

    def _is_coming(self, need: AllocationRequest) -> bool:
        found = need.skipped + len(need.hits(self._pool.manager))
        lacking = need.prefix[found:][:_WORTH_WAITING_BLOCKS]
        return len(lacking) == _WORTH_WAITING_BLOCKS and all(k in self._computing for k in lacking)

    async def _swap(self, allocation: Allocation, wanted: Sequence[Key]) -> int:
        """Saves what the new blocks still contain, then restores what it can after the hits."""
        evicted = [entry for entry in allocation.evicted if entry.key[0] == EXACT.form]
        allocation.evicted.clear()
        tier = self._host_tier
        if tier is None or not (evicted or tier.leading(wanted[:1])):
            return 0
        copying = self._copier.submit(
            self._copy, tier, evicted, wanted, allocation.blocks[allocation.hits :]
        )
        return await pinned_until_done(allocation, asyncio.wrap_future(copying))

    def _copy(
        self,
        tier: PageStore,
        evicted: Sequence[CachedBlock],
        wanted: Sequence[Key],
        blocks: Sequence[int],
    ) -> int:
        layers = range(len(self._cache.layers))

        def fetch(places: Sequence[int]) -> Tensor:
            return self._cache.read([evicted[place].slots[0] for place in places], layers)

        with self._stream.copying():
            tier.receive(evicted, fetch, slot_pages=len(layers))
            found = wanted[: tier.leading(wanted)]
            for places, pages in tier.load(found):
                self._cache.write([blocks[place] for place in places], layers, pages)
        return len(found)
