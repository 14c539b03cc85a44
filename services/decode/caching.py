"""A decode worker's cached blocks. They stay in its pool, where requests share them in place."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager

from torch import Tensor

from shoal.services.engine.cache import PagedCache
from shoal.services.engine.streams import CopyStream
from shoal.services.recipes.recipe import EXACT
from shoal.services.scheduler.holds import Hold, Need
from shoal.services.scheduler.intake import Intake
from shoal.services.scheduler.keys import Key
from shoal.services.scheduler.shelf import Entry, Owner
from shoal.services.worker.pool import BlockPool, pinned_until_done
from shoal.services.worker.store import Store

_WORTH_WAITING_BLOCKS = 4


class DecodeCache:
    """Only exact blocks spill to the host tier. A prefill worker keeps the others more cheaply."""

    def __init__(self, cache: PagedCache, pool: BlockPool, host_tier: Store | None) -> None:
        self._cache = cache
        self._pool = pool
        self._host_tier = host_tier
        self._copier = ThreadPoolExecutor(1, "host tier")
        self._stream = CopyStream(cache.layers.device)
        self._computing: dict[Key, Hold] = {}  # prompts' blocks that this worker is yet to publish
        self._published = asyncio.Event()

    def used_bytes(self) -> tuple[int, int]:
        on_host = self._host_tier.used_bytes if self._host_tier else 0
        return self._pool.shelf.cached_slots * self._cache.block_bytes, on_host

    @asynccontextmanager
    async def hold(self, need: Need, owner: Owner) -> AsyncIterator[Hold]:
        """If another request is computing what this one lacks, waits for that first."""
        while self._is_coming(need):
            await self._published.wait()
        async with self._pool.hold(need) as hold:
            restored = await self._swap(hold, need.prefix[hold.hits :])
            for index in range(hold.hits, hold.hits + restored):
                hold.publish(index, need.prefix[index], owner)
            hold.hits += restored
            yield hold

    async def grow(self, hold: Hold, count: int, preempt: Callable[[], Hold]) -> None:
        await self._pool.grow(hold, count, preempt)
        await self._swap(hold, ())

    def confirm(self, intake: Intake, owner: Owner) -> None:
        intake.confirmed(owner)
        self._pool.notify()

    @contextmanager
    def computing(self, hold: Hold, keys: Sequence[Key]) -> Iterator[None]:
        self._computing.update(dict.fromkeys(keys, hold))
        try:
            yield
        finally:
            self._no_longer_coming(hold, keys)

    def publish(self, hold: Hold, keys: Sequence[Key], start: int, owner: Owner) -> None:
        """`keys` are those of the table's blocks from `start` on."""
        for index, key in enumerate(keys, start):
            hold.publish(index, key, owner)
        self._no_longer_coming(hold, keys)

    def _no_longer_coming(self, hold: Hold, keys: Sequence[Key]) -> None:
        for key in keys:
            if self._computing.get(key) is hold:
                del self._computing[key]
        self._published.set()
        self._published.clear()

    def _is_coming(self, need: Need) -> bool:
        found = need.skipped + len(need.hits(self._pool.shelf))
        lacking = need.prefix[found:][:_WORTH_WAITING_BLOCKS]
        return len(lacking) == _WORTH_WAITING_BLOCKS and all(k in self._computing for k in lacking)

    async def _swap(self, hold: Hold, wanted: Sequence[Key]) -> int:
        """Saves what the hold's blocks still contain, then restores what it can after its hits."""
        evicted = [entry for entry in hold.evicted if entry.key[0] == EXACT.form]
        hold.evicted.clear()
        tier = self._host_tier
        if tier is None or not (evicted or tier.leading(wanted[:1])):
            return 0
        copying = self._copier.submit(self._copy, tier, evicted, wanted, hold.blocks[hold.hits :])
        return await pinned_until_done(hold, asyncio.wrap_future(copying))

    def _copy(
        self, tier: Store, evicted: Sequence[Entry], wanted: Sequence[Key], blocks: Sequence[int]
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
