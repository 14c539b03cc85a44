"""Keeps the prefix index in the scheduler's own memory."""

from collections import defaultdict
from collections.abc import Collection, Sequence, Set

from shoal.services.kv_cache.keys import Holder, Key


class Holders:
    """Maps block digests to the workers that hold them. It needs no event loop."""

    def __init__(self) -> None:
        self._of_digest: defaultdict[bytes, set[Holder]] = defaultdict(set)
        self._of_worker: defaultdict[str, set[Key]] = defaultdict(set)

    def update(self, worker: str, stored: Collection[Key], removed: Collection[Key]) -> None:
        self._of_worker[worker].update(stored)
        self._of_worker[worker].difference_update(removed)
        for form, digest in stored:
            self._of_digest[digest].add((worker, form))
        for form, digest in removed:
            self._of_digest[digest].discard((worker, form))
            if not self._of_digest[digest]:
                del self._of_digest[digest]

    def forget(self, worker: str) -> None:
        self.update(worker, (), list(self._of_worker[worker]))
        del self._of_worker[worker]

    def find(self, digests: Collection[bytes]) -> list[Set[Holder]]:
        return [self._of_digest.get(digest, frozenset()) for digest in digests]


class InProcessIndex:
    """A `PrefixIndex` in memory, which cannot fail."""

    name = "in process"

    def __init__(self) -> None:
        self._holders = Holders()

    async def update(self, worker: str, stored: Collection[Key], removed: Collection[Key]) -> None:
        self._holders.update(worker, stored, removed)

    async def forget(self, worker: str) -> None:
        self._holders.forget(worker)

    async def find(self, digests: Sequence[bytes]) -> Sequence[Set[Holder]]:
        return self._holders.find(digests)

    async def is_intact(self) -> bool:
        return True

    async def close(self) -> None:
        pass
