"""Counts a gateway's open streams, to bound them and to wait for them when it stops."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shoal.services.infra.errors import OverloadedError, UnavailableError
from shoal.services.infra.waiting import wait_at_most


class StreamLimiter:
    def __init__(self, most_for_a_tenant: Callable[[], int]) -> None:
        self.closed = ""  # why no request is taken
        self._most = most_for_a_tenant
        self._taken: Counter[str] = Counter()
        self._idle = asyncio.Event()
        self._idle.set()

    def close(self) -> None:
        self.closed = "the service is stopping"

    async def wait_until_idle(self, timeout_s: float) -> None:
        await wait_at_most(self._idle, timeout_s)

    @contextmanager
    def taken(self, tenant: str, count: int) -> Iterator[None]:
        if self.closed and count:
            raise UnavailableError(self.closed)
        if count and self._taken[tenant] + count > (most := self._most()):
            raise OverloadedError(f"too many open requests: the limit is {most}")
        self._taken[tenant] += count
        self._idle.clear()
        try:
            yield
        finally:
            self._taken[tenant] -= count
            if not any(self._taken.values()):
                self._idle.set()
