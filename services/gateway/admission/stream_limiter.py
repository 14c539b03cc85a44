"""Counts a gateway's open streams, to bound them and to wait for them when it stops."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shoal.services.infra.errors import OverloadedError, UnavailableError
from shoal.services.infra.waiting import wait_at_most


class StreamLimiter:
    """Bounds the streams that each tenant has open. Every answer is a stream."""

    def __init__(self, tenant_limit: Callable[[], int]) -> None:
        self.closed_reason = ""  # set once no new request is taken
        self._tenant_limit = tenant_limit
        self._open: Counter[str] = Counter()
        self._idle = asyncio.Event()
        self._idle.set()

    def close(self) -> None:
        self.closed_reason = "the service is stopping"

    async def wait_until_idle(self, timeout_s: float) -> None:
        await wait_at_most(self._idle, timeout_s)

    @contextmanager
    def hold(self, tenant: str, count: int) -> Iterator[None]:
        """Counts so many more of the tenant's streams as open, or refuses them."""
        if self.closed_reason and count:
            raise UnavailableError(self.closed_reason)
        if count and self._open[tenant] + count > (limit := self._tenant_limit()):
            raise OverloadedError(f"too many open requests: the limit is {limit}")
        self._open[tenant] += count
        self._idle.clear()
        try:
            yield
        finally:
            self._open[tenant] -= count
            if not any(self._open.values()):
                self._idle.set()
