"""The device and host tiers. They keep loose pages, so a shallow block takes only its own room."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import TypeVar

import torch
from torch import Tensor

from shoal.kernels.upload import sent, upload
from shoal.services.engine.cache import empty_pool
from shoal.services.kv_cache.block_manager import BlockManager, CachedBlock, Owner
from shoal.services.kv_cache.catalog import KeyCatalog
from shoal.services.kv_cache.keys import Key
from shoal.services.kv_cache.threads import CopyThread
from shoal.services.kv_cache.tier import ReadPages, Spill, WritePages

T = TypeVar("T")

_BATCH_BYTES = 16 * 2**20  # copies go through a temporary tensor of about this size


def batches(items: Sequence[int], item_bytes: int) -> Iterator[Sequence[int]]:
    """Splits blocks into batches that are small enough to copy through a temporary tensor."""
    step = max(_BATCH_BYTES // item_bytes, 1)
    return (items[start : start + step] for start in range(0, len(items), step))


class PageStore:
    """A `CacheTier` in one tensor. Blocks are copied in and out, so no request can change one."""

    def __init__(
        self,
        size_bytes: int,
        page_bytes: int,
        device: torch.device,
        catalog: KeyCatalog,
        thread: CopyThread | None = None,
    ) -> None:
        """Without a `thread`, the caller's thread makes the copies, which a GPU only queues."""
        self._page_bytes = page_bytes
        self._thread = thread
        self._manager = BlockManager(size_bytes // page_bytes, page_bytes, catalog.notice)
        shape = self._manager.total, page_bytes // torch.int64.itemsize
        self._pages = empty_pool(shape, torch.int64, device)

    @property
    def used_bytes(self) -> int:
        return self._manager.cached_bytes

    def look_up(self, key: Key) -> CachedBlock | None:
        return self._manager.entries.get(key)

    def load(self, keys: Sequence[Key], write: WritePages) -> Future[int]:
        return self._submit(partial(self._load, keys, write))

    def store(
        self,
        keys: Sequence[Key],
        pages: int,
        owner: Owner,
        read: ReadPages,
        keep: Sequence[Key] = (),
        spill: Spill | None = None,
    ) -> Future[None]:
        def store_pinned() -> None:
            with self._pinned(keep):
                self._store(keys, pages, owner, read, spill)

        return self._submit(store_pinned)

    def _submit(self, copy: Callable[[], T]) -> Future[T]:
        if self._thread is not None:
            return self._thread.submit(copy)
        future: Future[T] = Future()
        try:
            future.set_result(copy())
        except Exception as error:
            future.set_exception(error)
        return future

    @contextmanager
    def _pinned(self, keys: Sequence[Key]) -> Iterator[None]:
        pinned = [self._manager.pin(key).key for key in keys if key in self._manager.entries]
        try:
            yield
        finally:
            self._manager.unpin(pinned)

    def _load(self, keys: Sequence[Key], write: WritePages) -> int:
        entries = self._manager.entries
        blocks = [entries[key] for key in takewhile(entries.__contains__, keys)]
        if blocks:
            with self._pinned(keys[: len(blocks)]):
                for indexes in batches(range(len(blocks)), len(blocks[0].slots) * self._page_bytes):
                    write(indexes, self._read(blocks, indexes))
        return len(blocks)

    def _store(
        self, keys: Sequence[Key], pages: int, owner: Owner, read: ReadPages, spill: Spill | None
    ) -> None:
        manager = self._manager
        pinned = {key for key in keys if key in manager.entries and manager.pin(key)}
        added, evicted = [], []
        for index, key in enumerate(keys):
            if key in pinned:
                continue
            if not manager.make_allowance(owner, pages) or manager.available < pages:
                break
            slots, victims = manager.take(pages)
            manager.put(key, slots, owner)
            pinned.add(key)
            added.append(index)
            evicted += victims
        try:
            if evicted and spill is not None:
                spill(evicted, partial(self._read, evicted)).result()
            for indexes in batches(added, pages * self._page_bytes) if added else ():
                ids = self._page_ids([manager.entries[keys[index]] for index in indexes])
                self._pages.index_copy_(0, ids, sent(read(indexes).flatten(0, 1), ids.device))
        except Exception:
            manager.unpin(key for key in keys if key in pinned)
            manager.discard(keys[index] for index in added)  # they may never have been written
            raise
        manager.unpin(key for key in keys if key in pinned)

    def _read(self, blocks: Sequence[CachedBlock], indexes: Sequence[int]) -> Tensor:
        pages = self._pages.index_select(0, self._page_ids([blocks[index] for index in indexes]))
        return pages.view(len(indexes), -1, pages.shape[1])

    def _page_ids(self, blocks: Sequence[CachedBlock]) -> Tensor:
        return upload([slot for block in blocks for slot in block.slots], self._pages.device)
