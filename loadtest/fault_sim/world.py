"""Simulated time, processes and calls. One seed decides everything that happens."""

import asyncio
import random
import selectors
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from shoal.services.infra.errors import LostError, ShoalError

TIMEOUT_S = 10.0
"""The heartbeat timeout, which is also the length of a lease."""


class ViolationError(Exception):
    """An invariant does not hold."""


def require(holds: bool, invariant: str) -> None:
    if not holds:
        raise ViolationError(invariant)


class VirtualLoop(asyncio.SelectorEventLoop):
    """Jumps to the next timer in place of sleeping, and calls `after_event` between events."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self.after_event: Callable[[], None] = lambda: None
        loop = self

        class Jump(selectors.SelectSelector):
            def select(self, timeout: float | None = None) -> list[Any]:
                loop.after_event()
                require(timeout is not None, "every wait has a deadline")
                loop.now_s += timeout or 0
                return []

        super().__init__(Jump())

    def time(self) -> float:
        return self.now_s


class World:
    def __init__(self, seed: int, loop: VirtualLoop) -> None:
        self.random = random.Random(seed)
        self.loop = loop
        self.faulty = True
        self.failure: BaseException | None = None  # of any task
        self.log: list[str] = []

    def note(self, event: str) -> None:
        self.log.append(f"{self.loop.now_s:9.3f}  {event}")

    def chance(self, probability: float) -> bool:
        """Of a fault, and so never once faults have stopped."""
        return self.faulty and self.random.random() < probability

    def delay_s(self) -> float:
        return self.random.uniform(0, 3) if self.chance(0.02) else self.random.uniform(0, 0.01)


class Process:
    def __init__(self, world: World, name: str) -> None:
        self.world = world
        self.name = name
        self.alive = True
        self.calls: dict[Call, None] = {}
        self.running = asyncio.Event()  # clear while frozen
        self.running.set()
        self._tasks: dict[asyncio.Task[Any], None] = {}

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._ended)
        if not self.alive:
            task.cancel()
        return task

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        await self.running.wait()

    def kill(self) -> None:
        self.world.note(f"{self.name} dies")
        self.alive = False
        self.running.set()
        for call in list(self.calls):
            call.break_after(self.world.delay_s())
        for task in list(self._tasks):
            task.cancel()

    async def freeze(self, seconds: float) -> None:
        """Pings end its calls after the timeout. The supervisor ends it some time after that."""
        self.world.note(f"{self.name} freezes for {seconds:.1f} s")
        self.running.clear()
        await asyncio.sleep(min(seconds, TIMEOUT_S))
        if seconds > TIMEOUT_S:
            for call in list(self.calls):
                call.break_after(0)
            await asyncio.sleep(seconds - TIMEOUT_S)
            if self.alive and self.world.random.random() < 0.5:
                self.kill()
        self.running.set()

    def _ended(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        error = None if task.cancelled() else task.exception()
        if error is not None and not isinstance(error, LostError):
            self.world.failure = self.world.failure or error


class Pipe:
    """One direction of a call. Messages are delayed, and stay in order."""

    def __init__(self, sender: Process, receiver: Process) -> None:
        self._sender = sender
        self._receiver = receiver
        self._arrived: asyncio.Queue[Any] = asyncio.Queue()
        self._last_s = 0.0

    def send(self, message: Any, may_repeat: bool = False) -> None:
        world = self._sender.world
        for _ in range(2 if may_repeat and world.chance(0.1) else 1):
            self._last_s = max(self._last_s + 1e-6, world.loop.now_s + world.delay_s())
            world.loop.call_at(self._last_s, self._arrived.put_nowait, message)

    async def receive(self) -> Any:
        message = await self._arrived.get()
        await self._receiver.running.wait()
        if isinstance(message, ShoalError):
            raise message
        return message


class Call:
    """Like a gRPC stream: when it breaks, the client gets an error and the handler is cancelled."""

    def __init__(
        self,
        client: Process,
        server: Process,
        handler: Callable[["Call"], Coroutine[Any, Any, None]],
    ) -> None:
        self.up, self.down = Pipe(client, server), Pipe(server, client)
        self._ends = client, server
        self._handling = server.spawn(handler(self))
        for end in self._ends:
            end.calls[self] = None
        if not server.alive:
            self.break_after(0)

    def break_after(self, seconds: float) -> None:
        def lose() -> None:
            self._handling.cancel()
            self.down.send(LostError("the call broke"))

        self._ends[0].world.loop.call_later(seconds, lose)
        for end in self._ends:
            end.calls.pop(self, None)


@contextmanager
def calling(
    client: Process, server: Process, handler: Callable[[Call], Coroutine[Any, Any, None]]
) -> Iterator[Call]:
    """Leaving cancels the call. The notice of that may be lost, so that only pings find it out."""
    call = Call(client, server, handler)
    try:
        yield call
    finally:
        call.break_after(TIMEOUT_S if client.world.chance(0.05) else client.world.delay_s())
