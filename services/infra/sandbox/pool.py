"""Runs work whose cost a client controls in child processes, each under a budget.

A job is a function that can be pickled. It is given the state that `prepare` made in the fork
server. Whatever it does, such as looping, growing or crashing, ends only its own process.
"""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from typing import Generic, TypeVar

from shoal.services.infra.errors import UnavailableError
from shoal.services.infra.sandbox.budget import SandboxBudget
from shoal.services.infra.sandbox.fair_semaphore import FairSemaphore, default_slots
from shoal.services.infra.sandbox.processes import Child, ForkServer

S = TypeVar("S")
T = TypeVar("T")

IDLE_S = 60
"""An unused process is ended after this long, which frees whatever its jobs left in it."""

_MOST_IDLE = 16


class Sandbox(Generic[S]):
    """A process that one request has until it is closed. Jobs may change its copy of the state."""

    def __init__(self, child: Child, threads: Executor, release: Callable[[Child], None]) -> None:
        self._child: Child | None = child
        self._threads = threads
        self._release = release
        self._busy = threading.Lock()

    def call(self, job: Callable[[S], T], budget: SandboxBudget) -> T:
        """Runs a job, and blocks until it is done. Past its budget, it raises a refusal."""
        with self._busy:
            if (child := self._child) is None:
                raise UnavailableError("the request has ended")
            result: T = child.run(job, budget)
            return result

    async def run(self, job: Callable[[S], T], budget: SandboxBudget) -> T:
        """Runs `call` on a thread. Use it only during the turn in which the sandbox was opened."""
        return await asyncio.wrap_future(self._threads.submit(self.call, job, budget))

    def close(self) -> None:
        """Gives the process back to the pool, or kills it if it is busy or has grown."""
        child, self._child = self._child, None
        if child is None:
            return
        if not self._busy.locked() and child.is_fresh:
            self._release(child)
        else:
            child.kill()


class SandboxPool(Generic[S]):
    """Starts sandboxes when needed, and reuses them. Only the event loop's thread may use it."""

    def __init__(self, prepare: Callable[[], S]) -> None:
        self._server = ForkServer(prepare)
        self._slots = FairSemaphore(default_slots())
        self._threads = ThreadPoolExecutor(self._slots.max_slots, "sandbox")
        self._idle: dict[Child, asyncio.TimerHandle] = {}  # each with the timer that ends it
        self._is_closed = False

    async def run(self, tenant: str, job: Callable[[S], T], budget: SandboxBudget) -> T:
        """Runs one job in the tenant's turn. Cancelling this ends the job."""
        async with self.opening(tenant) as sandbox:
            with closing(sandbox):
                return await sandbox.run(job, budget)

    @asynccontextmanager
    async def opening(self, tenant: str) -> AsyncIterator[Sandbox[S]]:
        """Yields a sandbox for the tenant's turn. It stays open afterwards, unless that fails."""
        async with self._slots.turn(tenant):
            sandbox: Sandbox[S] = Sandbox(await self._child(), self._threads, self._keep)
            try:
                yield sandbox
            except BaseException:
                sandbox.close()
                raise

    def close(self) -> None:
        """Ends the fork server and the idle processes. An open sandbox ends when it is closed."""
        self._is_closed = True
        self._server.close()
        for child in list(self._idle):
            self._discard(child)

    def _keep(self, child: Child) -> None:
        if self._is_closed or len(self._idle) == _MOST_IDLE:
            child.kill()
        else:
            self._idle[child] = asyncio.get_running_loop().call_later(IDLE_S, self._discard, child)

    def _discard(self, child: Child) -> None:
        self._idle.pop(child).cancel()
        child.kill()

    async def _child(self) -> Child:
        while self._idle:
            child, timer = self._idle.popitem()
            timer.cancel()
            if not child.has_died:
                return child
        return await asyncio.wrap_future(self._threads.submit(self._server.fork))
