"""A worker of several processes. The first leads, and is all that the rest of the service sees.

The others follow: each repeats the leader's steps on its own part of the model and the cache, and
moves its own pages. They start and end with the leader, which gives up if it loses one.
"""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import (
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
)
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.services.engine.parallel.group import ALONE, ProcessGroup, join_group
from shoal.services.infra import rpc
from shoal.services.infra.errors import ShoalError, first_line
from shoal.services.infra.files import read_text, write_atomically
from shoal.services.infra.network import Channel
from shoal.services.infra.waiting import in_background, until_one_ends
from shoal.services.scheduler.core.messages import Role
from shoal.services.workers.common.setup import WorkerSetup

Ended = Callable[[], Awaitable[None]]
"""Returns once a process has."""

Launch = Callable[[int, rpc.Serve], AbstractContextManager[Ended]]
"""Runs the server of this rank in a process of its own, on this machine, while it is entered."""


@dataclass(frozen=True)
class Duties:
    """A follower's."""

    repeat: Callable[[bytes], None]  # a step, as the leader has described it
    loops: Sequence[Coroutine[Any, Any, None]] = ()


Prepare = Callable[[WorkerSetup, ProcessGroup, str, grpc.aio.Server], Duties]
"""Loads a follower's part, and adds its servicers to the server, which listens on this host."""


@dataclass(frozen=True)
class Follower:
    pid: int
    address: str
    channel: Channel


class Leadership:
    def __init__(self, setup: WorkerSetup, group: ProcessGroup, folder: Path | None) -> None:
        self.group = group
        self.followers: list[Follower] = []
        self._setup = setup
        self._folder = folder

    @property
    def pids(self) -> list[int]:
        return [follower.pid for follower in self.followers]

    def meet(self) -> None:
        """Once our own part is loaded. Waits until every follower listens."""
        self.group.wait_for_all()
        for rank in range(1, self.group.size):
            assert self._folder is not None
            pid, address = read_text(self._folder / f"rank {rank}").split()
            self.followers.append(Follower(int(pid), address, self._setup.network.connect(address)))

    async def watch(self) -> None:
        """Ends with an error once a follower is lost."""
        watches = [self._watch(one) for one in self.followers]
        await (until_one_ends(*watches) if watches else asyncio.Future())

    def check(self, synchronize: Callable[[], None]) -> None:
        """After a step has failed."""
        if self.followers:
            raise ShoalError("a step failed, so the worker's ranks no longer keep step")
        synchronize()

    async def _watch(self, follower: Follower) -> None:
        name = f"this worker's rank in process {follower.pid}"
        with rpc.stream_to(name, stubs.RankStub(follower.channel).Watch(pb.Empty())) as call:
            await call.read()
        raise ShoalError(f"{name} has stopped")


@asynccontextmanager
async def leading(
    setup: WorkerSetup, role: Role, prepare: Prepare, launch: Launch | None
) -> AsyncIterator[Leadership]:
    if (size := setup.ranks(role)) == 1:
        yield Leadership(setup, ALONE, None)
        return
    assert launch is not None
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shoal-ranks-")))
        losses = []
        for rank in range(1, size):
            serve = partial(_following, setup, prepare, folder, rank, size)
            losses.append(partial(_lost, rank, stack.enter_context(launch(rank, serve))))
        joining = in_background(partial(join_group, folder, 0, size, setup.device))
        group = await until_one_ends(joining, *(lost() for lost in losses))
        leadership = Leadership(setup, group, folder)
        try:
            yield leadership
        except RuntimeError as error:  # all that a lost connection says
            if cause := _failure_in(folder):
                raise ShoalError(cause) from error
            raise
        finally:
            for follower in leadership.followers:
                await follower.channel.close()


async def _lost(rank: int, ended: Ended) -> ProcessGroup:
    """Until the ranks have met, nothing else would tell us."""
    await ended()
    raise ShoalError(f"rank {rank} of a worker died as it started")


def _failure_in(folder: Path) -> str | None:
    return next(map(read_text, folder.glob("failure *")), None)


class _RankServicer(stubs.RankServicer):
    def __init__(self) -> None:
        self.stopped = asyncio.Event()

    async def Watch(self, request: pb.Empty, context: rpc.Context) -> None:
        await self.stopped.wait()


@asynccontextmanager
async def _following(
    setup: WorkerSetup, prepare: Prepare, folder: Path, rank: int, size: int, host: str
) -> AsyncIterator[rpc.RunningServer]:
    group = join_group(folder, rank, size, setup.device)
    try:
        server, address = setup.network.listen(host)
        duties = prepare(setup, group, host, server)
    except Exception as error:
        write_atomically(folder / f"failure {rank}", f"rank {rank}: {first_line(error)}".encode())
        os._exit(1)  # which is what tells the others
    watched = _RankServicer()
    stubs.add_RankServicer_to_server(watched, server)

    def follow() -> None:
        write_atomically(folder / f"rank {rank}", f"{os.getpid()} {address}".encode())
        group.wait_for_all()
        while True:
            duties.repeat(group.broadcast())

    async def work() -> None:
        try:
            await until_one_ends(in_background(follow), *duties.loops)
        finally:
            watched.stopped.set()

    async def drain(timeout_s: float | None) -> None:
        await asyncio.sleep(setup.drain_timeout_s)  # the leader may be finishing its requests

    async with rpc.running(server, work()) as is_working:
        yield rpc.RunningServer(address, is_working, drain)
