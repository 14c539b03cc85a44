"""The prefix cache of a worker of either kind: its pool of blocks, and the tiers below that.

    pool ──► device tier ──► host tier        each spills what it evicts to the next

Every level has a `BlockManager` for its keys, quotas and order of eviction, and all of them report
to one catalog. The two kinds of worker differ only in when a block leaves the pool. A decode worker
shares cached blocks in place, has no device tier, and spills a block when the pool evicts it. A
prefill worker stores a copy after each step, since repair rewrites the original and a shallow block
needs only some of its pages.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

from torch import Tensor

from shoal.services.infra.errors import UnavailableError
from shoal.services.kv_cache.block_manager import BlockManager, CachedBlock, Owner
from shoal.services.kv_cache.catalog import KeyCatalog
from shoal.services.kv_cache.keys import Key
from shoal.services.kv_cache.tier import CacheTier, ReadPages, Spill, WritePages

T = TypeVar("T")


class PrefixCache:
    """Looks up, loads and stores blocks across the tiers, as `CacheTier` describes for one."""

    def __init__(
        self, catalog: KeyCatalog, pool: BlockManager, tiers: Mapping[str, CacheTier]
    ) -> None:
        """The tiers come fastest first, each under the name of the memory that it is in."""
        self.catalog = catalog
        self.pool = pool
        self._named_tiers = tiers
        self._tiers = list(tiers.values())

    def used_bytes(self, memory: str) -> int:
        """Returns the size of the blocks that are cached in "device" or in "host" memory."""
        tier = self._named_tiers.get(memory)
        in_pool = self.pool.cached_bytes if memory == "device" else 0
        return in_pool + (tier.used_bytes if tier else 0)

    def look_up(self, key: Key) -> CachedBlock | None:
        """Returns the block's entry at the fastest level that has it."""
        block = self.pool.entries.get(key)
        for tier in self._tiers:
            block = block or tier.look_up(key)
        return block

    def load(self, keys: Sequence[Key], write: WritePages) -> Future[int]:
        """Copies blocks out of the tiers, up to the first that none has. The result counts them.

        Several tiers may call `write` at the same time, for different blocks.
        """
        loads: dict[Future[int], range] = {}
        for tier, group in groupby(range(len(keys)), lambda index: self._tier_with(keys[index])):
            if tier is None:
                break
            indexes = list(group)
            span = range(indexes[0], indexes[-1] + 1)
            loads[tier.load(keys[span.start : span.stop], partial(_write_at, span, write))] = span

        def count() -> int:
            ends = [(span.start + load.result(), span.stop) for load, span in loads.items()]
            return next((end for end, stop in ends if end < stop), sum(map(len, loads.values())))

        return _after_all(list(loads), count)

    def store(
        self,
        keys: Sequence[Key],
        pages: int,
        owner: Owner,
        read: ReadPages,
        keep: Sequence[Key] = (),
    ) -> Future[None]:
        """Copies blocks into the fastest tier, which must exist."""
        return self._tiers[0].store(keys, pages, owner, read, keep, self._spill_to(1))

    def mark_used(self, keys: Sequence[Key]) -> None:
        """Makes a prompt's blocks the most recently used of the fastest tier, which must exist."""
        self.store((), 1, Owner(), lambda _: Tensor(), keys).result()

    def spill(self, evicted: Sequence[CachedBlock], read: ReadPages, pages: int) -> Future[None]:
        """Saves blocks of so many pages that the pool has evicted, before they are overwritten."""
        return self._spill(0, pages, evicted if self._tiers else (), read)

    def _tier_with(self, key: Key) -> CacheTier | None:
        return next((tier for tier in self._tiers if tier.look_up(key)), None)

    def _spill_to(self, level: int) -> Spill | None:
        return partial(self._spill, level, 1) if level < len(self._tiers) else None

    def _spill(
        self, level: int, slot_pages: int, evicted: Sequence[CachedBlock], read: ReadPages
    ) -> Future[None]:
        stores, onward = [], self._spill_to(level + 1)
        alike = groupby(range(len(evicted)), lambda i: (evicted[i].owner, len(evicted[i].slots)))
        for (owner, slots), group in alike:
            indexes = list(group)[::-1]  # a prompt's end is evicted first
            keys, read_group = [evicted[i].key for i in indexes], partial(_read_at, indexes, read)
            tier = self._tiers[level]
            stores.append(tier.store(keys, slots * slot_pages, owner, read_group, spill=onward))

        def check() -> None:
            for store in stores:
                store.result()

        return _after_all(stores, check)


def load_all(cache: PrefixCache, keys: Sequence[Key], write: WritePages) -> None:
    """Loads blocks that a look-up has found, and waits for them. Raises if any has gone since."""
    if cache.load(keys, write).result() < len(keys):
        raise UnavailableError("a block has left the prefix cache since it was looked up")


def _read_at(among: Sequence[int], read: ReadPages, indexes: Sequence[int]) -> Tensor:
    return read([among[index] for index in indexes])


def _write_at(among: range, write: WritePages, indexes: Sequence[int], pages: Tensor) -> None:
    write([among[index] for index in indexes], pages)


def _after_all(futures: Sequence[Future[Any]], result: Callable[[], T]) -> Future[T]:
    """Returns a future of `result()`, which is called once all the futures have ended."""
    combined: Future[T] = Future()
    combined.set_running_or_notify_cancel()  # so that it cannot be cancelled
    pending = iter(futures)

    def advance(_: object = None) -> None:
        for future in pending:
            if not future.done():
                return future.add_done_callback(advance)
        try:
            combined.set_result(result())
        except Exception as error:
            combined.set_exception(error)

    advance()
    return combined
