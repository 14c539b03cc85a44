"""Keeps a request's CPU work off the event loop, on threads that tenants share fairly."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from shoal.services.infra.sandbox.fair_semaphore import FairSemaphore, default_slots

T = TypeVar("T")

_INLINE_BYTES = 2048  # work of this size is quicker than waking a thread


class Offload:
    """A thread pool for work that a limit keeps short, since a thread cannot be stopped."""

    def __init__(self) -> None:
        self._slots = FairSemaphore(default_slots())
        self._threads = ThreadPoolExecutor(self._slots.max_slots, "offload")

    async def run(self, tenant: str, work: Callable[[], T], size_bytes: int | None = None) -> T:
        """Runs the work in the tenant's turn, or at once if its size is known to be small."""
        if size_bytes is not None and size_bytes <= _INLINE_BYTES:
            return work()
        async with self._slots.turn(tenant):
            running = asyncio.wrap_future(self._threads.submit(work))
            try:
                return await asyncio.shield(running)
            finally:  # or a client could take any number of threads, by leaving each
                await asyncio.gather(running, return_exceptions=True)
