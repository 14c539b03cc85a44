"""The interface of one tier of the prefix cache, such as spare device memory or host memory."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol

from torch import Tensor

from shoal.services.kv_cache.block_manager import CachedBlock, Owner
from shoal.services.kv_cache.keys import Key

ReadPages = Callable[[Sequence[int]], Tensor]
"""Given indexes into a list of blocks, returns their pages as [blocks, pages, page_words]."""

WritePages = Callable[[Sequence[int], Tensor], None]
"""Takes indexes into a list of blocks, with those blocks' pages."""

Spill = Callable[[Sequence[CachedBlock], ReadPages], Future[None]]
"""Takes evicted blocks, oldest first. They stay readable until the returned future is done."""


class CacheTier(Protocol):
    """Holds copies of blocks by key, within a fixed size.

    A look-up answers at once from the tier's directory, on any thread. Loads and stores return
    futures, which an event loop can await and a step thread can wait for. They take effect in the
    order of the calls, may call back on another thread, and cannot be cancelled. The keys of one
    call are consecutive blocks of one prompt and one form.
    """

    @property
    def used_bytes(self) -> int: ...

    def look_up(self, key: Key) -> CachedBlock | None:
        """Returns the block's entry. A store that is under way may still evict it."""

    def load(self, keys: Sequence[Key], write: WritePages) -> Future[int]:
        """Passes the blocks to `write`, up to the first that is missing, and marks them as used.

        The result is the number of blocks loaded.
        """

    def store(
        self,
        keys: Sequence[Key],
        pages: int,
        owner: Owner,
        read: ReadPages,
        keep: Sequence[Key] = (),
        spill: Spill | None = None,
    ) -> Future[None]:
        """Adds the missing blocks, of so many pages each, for as long as there is room.

        The least recently used blocks make that room and go to `spill`. Those in `keys` or `keep`
        are never evicted, and count as used afterwards, with `keep` the more recent. A store
        that fails adds nothing.
        """
