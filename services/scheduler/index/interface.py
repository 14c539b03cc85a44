"""Defines the prefix index. What it says is only a hint, which the worker confirms."""

from collections.abc import Collection, Sequence, Set
from typing import Protocol

from shoal.services.kv_cache.keys import Holder, Key


class PrefixIndex(Protocol):
    """Records which workers hold which blocks. Any call may raise UnavailableError."""

    name: str

    async def update(self, worker: str, stored: Collection[Key], removed: Collection[Key]) -> None:
        """Adds and removes keys of one worker. No key is in both collections."""

    async def forget(self, worker: str) -> None: ...

    async def find(self, digests: Sequence[bytes]) -> Sequence[Set[Holder]]:
        """Returns the holders of each digest. The sets are valid until the next call."""

    async def is_intact(self) -> bool:
        """Returns False, once, if data may have been lost since this was last called."""

    async def close(self) -> None: ...
