"""Runs work whose cost a client controls in child processes, each under a budget.

A job is a function that can be pickled. It is given the state that `prepare` made in the fork
server. Whatever it does, such as looping, growing or crashing, ends only its own process.
"""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from typing import Generic, TypeVar

from shoal.services.infra.errors import UnavailableError
from shoal.services.infra.sandbox.budget import SandboxBudget
from shoal.services.infra.sandbox.fair_semaphore import FairSemaphore, usual_places
from shoal.services.infra.sandbox.processes import Child, ForkServer

S = TypeVar("S")
T = TypeVar("T")

_MOST_IDLE = 16


class Sandbox(Generic[S]):
    """One request's process, until it is closed. Jobs may change its copy of the state."""

    def __init__(self, child: Child, threads: Executor, give_back: Callable[[Child], None]) -> None:
        self._child: Child | None = child
        self._threads = threads
        self._give_back = give_back
        self._busy = threading.Lock()

    def call(self, job: Callable[[S], T], budget: SandboxBudget) -> T:
        """Blocks until the job is done. Past its budget, this raises the budget's refusal."""
        with self._busy:
            if (child := self._child) is None:
                raise UnavailableError("the request has ended")
            result: T = child.run(job, budget)
            return result

    async def run(self, job: Callable[[S], T], budget: SandboxBudget) -> T:
        """Does `call` on a thread. It is for use during the turn in which this was opened."""
        return await asyncio.wrap_future(self._threads.submit(self.call, job, budget))

    def close(self) -> None:
        """Ends at once any job that is running."""
        child, self._child = self._child, None
        if child is None:
            return
        if not self._busy.locked() and child.is_fresh:
            self._give_back(child)
        else:
            child.kill()


class SandboxPool(Generic[S]):
    """It starts no process until one is needed. Only the event loop's thread may use it."""

    def __init__(self, prepare: Callable[[], S]) -> None:
        self._server = ForkServer(prepare)
        self._turns = FairSemaphore(usual_places())
        self._threads = ThreadPoolExecutor(self._turns.most, "sandbox")
        self._idle: deque[Child] = deque(maxlen=_MOST_IDLE)

    async def run(self, tenant: str, job: Callable[[S], T], budget: SandboxBudget) -> T:
        """Does one job, in the tenant's turn. Cancelling this ends it."""
        async with self.opening(tenant) as sandbox:
            with closing(sandbox):
                return await sandbox.run(job, budget)

    @asynccontextmanager
    async def opening(self, tenant: str) -> AsyncIterator[Sandbox[S]]:
        """The body is the tenant's turn. Unless that fails, the sandbox stays open after it."""
        async with self._turns.turn(tenant):
            sandbox: Sandbox[S] = Sandbox(await self._child(), self._threads, self._keep)
            try:
                yield sandbox
            except BaseException:
                sandbox.close()
                raise

    def close(self) -> None:
        """A sandbox that is still open ends when it is closed."""
        self._server.close()
        self._idle.clear()
        self._idle = deque(maxlen=0)

    def _keep(self, child: Child) -> None:
        """One that is pushed out is forgotten, and so ends."""
        self._idle.append(child)

    async def _child(self) -> Child:
        while self._idle:
            if not (child := self._idle.pop()).has_died:
                return child
        return await asyncio.wrap_future(self._threads.submit(self._server.fork))
