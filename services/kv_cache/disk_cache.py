"""Moves prefixes between a worker's memory and its disk, on the event loop.

    request ── load ──► prefix cache ──► steps
                 ▲           │ save, afterwards
                 └── files ◄─┘

The disk is no `CacheTier`, because steps wait for those and count on their look-ups. A request
loads its prefix into memory before it takes any blocks, and then finds it there like any other.
Saving copies from memory a batch at a time, and gives up on what has been evicted meanwhile.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from itertools import takewhile
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from shoal.services.infra.errors import ShoalError
from shoal.services.infra.waiting import cancel_all
from shoal.services.kv_cache.block_manager import Owner
from shoal.services.kv_cache.disk_folder import DiskFolder
from shoal.services.kv_cache.disk_speed import LEAST_EVIDENCE_S, DiskSpeed
from shoal.services.kv_cache.keys import Key
from shoal.services.kv_cache.store import batches

T = TypeVar("T")

_READERS = 4
_LOAD_BATCH_BYTES = 64 * 2**20
_MOST_UNSAVED = 256  # prompts; beyond that the oldest is not saved
_REFRESH_S = 5
_REFRESH_SHARE = 0.02  # of the time, at most, however large the folder is
_BETWEEN_WARNINGS_S = 600

logger = logging.getLogger(__name__)


class MemoryCache(Protocol):
    """A worker's cache in memory, as its disk cache uses it. `keys` start at a prompt's start."""

    def has(self, key: Key) -> bool: ...

    async def copy_out(self, keys: Sequence[Key], span: range) -> Sequence[Tensor]:
        """Returns copies of these blocks' pages, up to the first block that is not cached."""

    async def copy_in(self, keys: Sequence[Key], start: int, words: Tensor, owner: Owner) -> None:
        """Caches the blocks from `start` to the last key, as far as there is room.

        `words` has a row for each.
        """


class DiskCache:
    """Loads and saves prefixes. No failure of the disk reaches its callers."""

    def __init__(self, folder: DiskFolder, memory: MemoryCache, always_for_s: float | None) -> None:
        """With `always_for_s`, it loads even what is quicker to compute, for up to so long."""
        self.folder = folder
        self._memory = memory
        self._always_for_s = always_for_s
        self._speed = DiskSpeed()
        self._readers = ThreadPoolExecutor(_READERS, "disk reader")
        self._writer = ThreadPoolExecutor(1, "disk writer")
        self._loading: dict[Key, asyncio.Event] = {}  # by first block
        self._unsaved: dict[Key, Sequence[Key]] = {}  # by last block, oldest first
        self._has_unsaved = asyncio.Event()
        self._all_saved = asyncio.Event()
        self._all_saved.set()
        self._quiet_until_s = 0.0

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Lists the folder, and saves prefixes while it is open. It refuses an unsafe folder."""
        try:
            await self._on_writer(self.folder.prepare)
        except OSError as error:
            self._warn(error)
        await self._on_writer(self.folder.refresh)
        loops = [
            asyncio.create_task(self._keep_saving()),
            asyncio.create_task(self._keep_listing()),
        ]
        try:
            yield
        finally:
            await cancel_all(loops)
            self._readers.shutdown(wait=False, cancel_futures=True)
            self._writer.shutdown(wait=False, cancel_futures=True)

    def in_memory(self, keys: Sequence[Key]) -> int:
        """Counts a prompt's leading blocks that need no loading."""
        return sum(1 for _ in takewhile(self._memory.has, keys))

    def loadable(self, keys: Sequence[Key]) -> range:
        """Returns the blocks on disk that would lengthen the prompt's prefix in memory."""
        start = self.in_memory(keys)
        return range(start, start + sum(1 for _ in takewhile(self.folder.has, keys[start:])))

    async def load(
        self, keys: Sequence[Key], owner: Owner, computing_s: Callable[[range], float]
    ) -> None:
        """Brings a prompt's blocks into memory, if that should take less than `computing_s`."""
        while (span := self.loadable(keys)) and (other := self._loading.get(keys[span.start])):
            await other.wait()
        if not span:
            return
        size_bytes, rival_s = len(span) * self.folder.block_bytes[keys[0][0]], computing_s(span)
        if self._always_for_s or self._speed.beats(size_bytes, rival_s, time.monotonic()):
            self._loading[keys[span.start]] = asyncio.Event()
            try:
                patience_s = self._always_for_s or max(rival_s, 2 * LEAST_EVIDENCE_S)
                await self._load(keys, span, owner, patience_s)
            finally:
                self._loading.pop(keys[span.start]).set()

    def save(self, keys: Sequence[Key]) -> None:
        """Queues a prompt's blocks to be written, or marked as used if they have been."""
        if keys:
            self._unsaved[keys[-1]] = keys
            if len(self._unsaved) > _MOST_UNSAVED:
                del self._unsaved[next(iter(self._unsaved))]
            self._all_saved.clear()
            self._has_unsaved.set()

    async def flush(self) -> None:
        """Returns once nothing is left to save."""
        await self._all_saved.wait()

    async def _load(
        self, keys: Sequence[Key], span: range, owner: Owner, patience_s: float
    ) -> None:
        block_bytes = self.folder.block_bytes[keys[0][0]]
        step = max(_LOAD_BATCH_BYTES // block_bytes, 1)
        for start in span[::step]:
            batch, started_s = keys[start : min(start + step, span.stop)], time.monotonic()
            words = torch.empty(len(batch), block_bytes // torch.int64.itemsize, dtype=torch.int64)
            count, is_damaged = await self._read(batch, words, patience_s)
            now_s = time.monotonic()
            self._speed.note(count * block_bytes, now_s - started_s, now_s)
            patience_s -= now_s - started_s
            if is_damaged:  # if this fails, so will saving them, which warns
                self._writer.submit(self.folder.discard_damaged, keys[start + count : span.stop])
            if count:
                await self._memory.copy_in(keys[: start + count], start, words[:count], owner)
            if count < len(batch) or not self._memory.has(batch[-1]):
                return

    async def _read(self, keys: Sequence[Key], words: Tensor, limit_s: float) -> tuple[int, bool]:
        """Counts the leading blocks that were read in time, and says if a bad file ended them."""
        reads = [
            asyncio.wrap_future(self._readers.submit(self.folder.read, key, _bytes_of(row)))
            for key, row in zip(keys, words, strict=True)
        ]
        try:
            await asyncio.wait(reads, timeout=max(limit_s, 0))
            outcomes = [read.result() for read in takewhile(asyncio.Future.done, reads)]
        finally:
            for read in reads:
                read.cancel()
        return [*outcomes, False].index(False), not all(outcomes)

    async def _keep_saving(self) -> None:
        while True:
            await self._has_unsaved.wait()
            while self._unsaved:
                try:
                    await self._save(self._unsaved.pop(next(iter(self._unsaved))))
                except Exception as error:
                    self._warn(error)
            self._has_unsaved.clear()
            self._all_saved.set()

    async def _save(self, keys: Sequence[Key]) -> None:
        folder, used_ns = self.folder, time.time_ns()
        await self._on_writer(folder.mark_used, keys, used_ns)
        if not (missing := [index for index, key in enumerate(keys) if not folder.has(key)]):
            return
        for batch in batches(range(missing[0], missing[-1] + 1), folder.block_bytes[keys[0][0]]):
            blocks = await self._memory.copy_out(keys, range(batch[0], batch[-1] + 1))
            fitted = bool(blocks) and await self._on_writer(self._write, keys, batch[0], blocks)
            if not fitted or len(blocks) < len(batch):
                break
        await self._on_writer(folder.mark_used, keys, used_ns)

    def _write(self, keys: Sequence[Key], start: int, blocks: Sequence[Tensor]) -> bool:
        return self.folder.write(keys, start, [_bytes_of(pages.cpu()) for pages in blocks])

    async def _keep_listing(self) -> None:
        listing_s = 0.0
        while True:
            await asyncio.sleep(max(_REFRESH_S, listing_s / _REFRESH_SHARE))
            listing_s = await self._on_writer(self._timed_refresh)

    def _timed_refresh(self) -> float:
        started_s = time.thread_time()
        self.folder.refresh()
        return time.thread_time() - started_s

    async def _on_writer(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.wrap_future(self._writer.submit(work, *arguments))

    def _warn(self, error: Exception) -> None:
        if (now_s := time.monotonic()) >= self._quiet_until_s:
            self._quiet_until_s = now_s + _BETWEEN_WARNINGS_S
            reason = error.strerror if isinstance(error, OSError) else error
            is_a_bug = not isinstance(error, OSError | ShoalError)
            message = "prefixes are not being saved in %s: %s"
            logger.warning(message, self.folder.path, reason, exc_info=is_a_bug)


def _bytes_of(pages: Tensor) -> memoryview:
    return pages.numpy().data.cast("B")
