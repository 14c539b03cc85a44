"""Cached blocks kept as loose pages, so that a shallow one takes only the room that it needs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, takewhile

import torch
from torch import Tensor

from shoal.kernels.upload import sent, upload
from shoal.services.engine.cache import empty_pool
from shoal.services.kv_cache.block_manager import BlockManager, CachedBlock, Owner
from shoal.services.kv_cache.catalog import KeyCatalog
from shoal.services.kv_cache.keys import Key

Fetch = Callable[[Sequence[int]], Tensor]
"""Places in a list of keys -> the pages of those blocks, [blocks, pages, page_words]."""

_BATCH_BYTES = 16 * 2**20  # copies go through a temporary tensor of about this size


def batches(items: Sequence[int], item_bytes: int) -> Iterator[Sequence[int]]:
    step = max(_BATCH_BYTES // item_bytes, 1)
    return (items[start : start + step] for start in range(0, len(items), step))


class PageStore:
    """One tier, which spills what it evicts to the tier below. Used from one thread.

    Blocks are copied in and out, so a request can never change a cached one.
    """

    def __init__(
        self,
        size_bytes: int,
        page_bytes: int,
        place: torch.device,
        catalog: KeyCatalog,
        below: "PageStore | None" = None,
    ) -> None:
        self.below = below
        self.size_bytes = size_bytes
        self._page_bytes = page_bytes
        self._manager = BlockManager(size_bytes // page_bytes, page_bytes, catalog.notice)
        shape = self._manager.total, page_bytes // torch.int64.itemsize
        self._pages = empty_pool(shape, torch.int64, place)

    @property
    def used_bytes(self) -> int:
        return self._manager.cached_slots * self._page_bytes

    def entry(self, key: Key) -> CachedBlock | None:
        return self._manager.entries.get(key) or (self.below.entry(key) if self.below else None)

    def leading(self, keys: Sequence[Key]) -> int:
        """How many of the first keys are cached, here or below."""
        return sum(1 for _ in takewhile(self.entry, keys))

    def load(self, keys: Sequence[Key]) -> Iterator[tuple[Sequence[int], Tensor]]:
        """Places in `keys`, which must be cached and of one form, with those blocks' pages."""
        entries = self._manager.entries
        for here, run in groupby(range(len(keys)), lambda place: keys[place] in entries):
            places = list(run)
            if here:
                yield from self._read(places, [entries[keys[place]] for place in places])
            elif self.below is not None:
                for inner, pages in self.below.load([keys[place] for place in places]):
                    yield [places[at] for at in inner], pages

    @contextmanager
    def using(self, keys: Sequence[Key]) -> Iterator[None]:
        """Those of a prompt's keys that are in this tier stay, whatever is kept meanwhile."""
        pinned = [self._manager.pin(key).key for key in keys if key in self._manager.entries]
        try:
            yield
        finally:
            self._manager.unpin(pinned)

    def keep(self, keys: Sequence[Key], pages: int, owner: Owner, fetch: Fetch) -> None:
        """Marks a prompt's leading blocks as used, and adds those missing while there is room."""
        if not keys:
            return
        manager = self._manager
        pinned = {key for key in keys if key in manager.entries and manager.pin(key)}
        added, evicted = [], []
        for place, key in enumerate(keys):
            if key in pinned:
                continue
            if not manager.make_allowance(owner, pages) or manager.available < pages:
                break
            slots, gone = manager.take(pages)
            manager.put(key, slots, owner)
            pinned.add(key)
            added.append(place)
            evicted += gone
        try:
            if self.below is not None:
                self.below.receive(evicted, lambda some: self._gather([evicted[at] for at in some]))
            for places in batches(added, pages * self._page_bytes):
                ids = self._ids([manager.entries[keys[place]] for place in places])
                self._pages.index_copy_(0, ids, sent(fetch(places).flatten(0, 1), ids.device))
        except Exception:
            manager.unpin(key for key in keys if key in pinned)
            manager.discard(keys[place] for place in added)  # they may never have been written
            raise
        manager.unpin(key for key in keys if key in pinned)

    def receive(self, evicted: Sequence[CachedBlock], fetch: Fetch, slot_pages: int = 1) -> None:
        """Takes what the tier above evicted, oldest first, before that is overwritten."""
        kinds = groupby(range(len(evicted)), lambda at: (evicted[at].owner, len(evicted[at].slots)))
        for (owner, slots), run in kinds:
            places = list(run)[::-1]  # in a prompt's order

            def fetch_run(some: Sequence[int], places: list[int] = places) -> Tensor:
                return fetch([places[at] for at in some])

            self.keep([evicted[at].key for at in places], slots * slot_pages, owner, fetch_run)

    def _read(
        self, places: Sequence[int], entries: Sequence[CachedBlock]
    ) -> Iterator[tuple[Sequence[int], Tensor]]:
        for some in batches(range(len(places)), len(entries[0].slots) * self._page_bytes):
            yield [places[at] for at in some], self._gather([entries[at] for at in some])

    def _gather(self, entries: Sequence[CachedBlock]) -> Tensor:
        pages = self._pages.index_select(0, self._ids(entries))
        return pages.view(len(entries), -1, pages.shape[1])

    def _ids(self, entries: Sequence[CachedBlock]) -> Tensor:
        slots = [slot for entry in entries for slot in entry.slots]
        return upload(slots, self._pages.device)
