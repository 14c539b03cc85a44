"""Simulated time, processes and RPCs. One seed decides everything that happens."""

import asyncio
import random
import selectors
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from shoal.services.infra.errors import LostError, ShoalError

TIMEOUT_S = 10.0
"""The heartbeat timeout, which is also the length of a lease."""


class ViolationError(Exception):
    """Says which invariant does not hold."""


def require(holds: bool, invariant: str) -> None:
    if not holds:
        raise ViolationError(invariant)


class VirtualLoop(asyncio.SelectorEventLoop):
    """Jumps to the next timer in place of sleeping, and calls `after_event` between events."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self.after_event: Callable[[], None] = lambda: None
        loop = self

        class JumpingSelector(selectors.SelectSelector):
            def select(self, timeout: float | None = None) -> list[Any]:
                loop.after_event()
                require(timeout is not None, "every wait has a deadline")
                loop.now_s += timeout or 0
                return []

        super().__init__(JumpingSelector())

    def time(self) -> float:
        return self.now_s


class World:
    """The randomness, the clock and the log that all the processes of one run share."""

    def __init__(self, seed: int, loop: VirtualLoop) -> None:
        self.random = random.Random(seed)
        self.loop = loop
        self.injects_faults = True
        self.failure: BaseException | None = None  # the first that any task raised
        self.log: list[str] = []
        self.counts = Counter[str]()  # of faults and of the workers' rarer steps, by name

    def note(self, event: str) -> None:
        self.log.append(f"{self.loop.now_s:9.3f}  {event}")

    def record(self, kind: str, event: str) -> None:
        """Logs an event, and counts it under its kind."""
        self.counts[kind] += 1
        self.note(event)

    def chance(self, probability: float) -> bool:
        """Decides whether to inject a fault, which it never does once faults have stopped."""
        return self.injects_faults and self.random.random() < probability

    def delay_s(self) -> float:
        """Returns a message's time on the network, which is now and then very long."""
        return self.random.uniform(0, 3) if self.chance(0.02) else self.random.uniform(0, 0.01)


class SimulatedProcess:
    """A group of tasks that can be killed or frozen together."""

    def __init__(self, world: World, name: str) -> None:
        self.world = world
        self.name = name
        self.alive = True
        self.rpcs: dict[SimulatedRpc, None] = {}
        self.running = asyncio.Event()  # clear while frozen
        self.running.set()
        self._tasks: dict[asyncio.Task[Any], None] = {}

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._on_task_done)
        if not self.alive:
            task.cancel()
        return task

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        await self.running.wait()

    def kill(self) -> None:
        self.world.record("deaths", f"{self.name} dies")
        self.alive = False
        self.running.set()
        for rpc in list(self.rpcs):
            rpc.break_after(self.world.delay_s())
        for task in list(self._tasks):
            task.cancel()

    async def freeze(self, seconds: float) -> None:
        """Stops the process for a while. Past the timeout its RPCs break, and it may be killed."""
        self.world.record("freezes", f"{self.name} freezes for {seconds:.1f} s")
        self.running.clear()
        await asyncio.sleep(min(seconds, TIMEOUT_S))
        if seconds > TIMEOUT_S:
            for rpc in list(self.rpcs):
                rpc.break_after(0)
            await asyncio.sleep(seconds - TIMEOUT_S)
            if self.alive and self.world.random.random() < 0.5:
                self.kill()
        self.running.set()

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        error = None if task.cancelled() else task.exception()
        if error is not None and not isinstance(error, LostError):
            self.world.failure = self.world.failure or error


class MessagePipe:
    """One direction of an RPC. Messages are delayed, and stay in order."""

    def __init__(self, sender: SimulatedProcess, receiver: SimulatedProcess) -> None:
        self._sender = sender
        self._receiver = receiver
        self._inbox: asyncio.Queue[Any] = asyncio.Queue()
        self._last_arrival_s = 0.0

    def send(self, message: Any, may_repeat: bool = False) -> None:
        world = self._sender.world
        for _ in range(2 if may_repeat and world.chance(0.1) else 1):
            self._last_arrival_s = max(
                self._last_arrival_s + 1e-6, world.loop.now_s + world.delay_s()
            )
            world.loop.call_at(self._last_arrival_s, self._inbox.put_nowait, message)

    async def receive(self) -> Any:
        message = await self._inbox.get()
        await self._receiver.running.wait()
        if isinstance(message, ShoalError):
            raise message
        return message


class SimulatedRpc:
    """A gRPC stream. When it breaks, the client gets an error and the handler is cancelled."""

    def __init__(
        self,
        client: SimulatedProcess,
        server: SimulatedProcess,
        handler: Callable[["SimulatedRpc"], Coroutine[Any, Any, None]],
    ) -> None:
        self.up, self.down = MessagePipe(client, server), MessagePipe(server, client)
        self._ends = client, server
        self._handler = server.spawn(handler(self))
        for end in self._ends:
            end.rpcs[self] = None
        if not server.alive:
            self.break_after(0)

    def break_after(self, seconds: float) -> None:
        def lose() -> None:
            self._handler.cancel()
            self.down.send(LostError("the call broke"))

        self._ends[0].world.loop.call_later(seconds, lose)
        for end in self._ends:
            end.rpcs.pop(self, None)


@contextmanager
def calling(
    client: SimulatedProcess,
    server: SimulatedProcess,
    handler: Callable[[SimulatedRpc], Coroutine[Any, Any, None]],
) -> Iterator[SimulatedRpc]:
    """Opens an RPC, and cancels it on leaving. The server may learn that only by its pings."""
    rpc = SimulatedRpc(client, server, handler)
    try:
        yield rpc
    finally:
        rpc.break_after(TIMEOUT_S if client.world.chance(0.05) else client.world.delay_s())
