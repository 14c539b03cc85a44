"""Which worker holds which blocks. It is only a hint: the worker has the last word."""

from collections.abc import Collection, Sequence, Set
from typing import Protocol

from shoal.services.kv_cache.keys import Holder, Key


class PrefixIndex(Protocol):
    """Any call may raise UnavailableError."""

    name: str

    async def update(self, worker: str, stored: Collection[Key], removed: Collection[Key]) -> None:
        """No key is in both."""

    async def forget(self, worker: str) -> None: ...

    async def find(self, digests: Sequence[bytes]) -> Sequence[Set[Holder]]:
        """The holders of each digest. Use them before the next call."""

    async def is_intact(self) -> bool:
        """False, once, if what it was told may have been lost since the last time of asking."""

    async def close(self) -> None: ...
