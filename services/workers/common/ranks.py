"""A tensor-parallel worker. Its first rank leads, and is all that the rest of the service sees.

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
from shoal.services.engine.hardware.gpu import explaining_lack_of_memory
from shoal.services.engine.parallel.group import ALONE, ProcessGroup, join_group
from shoal.services.infra import rpc
from shoal.services.infra.errors import ShoalError, first_line
from shoal.services.infra.files import read_text, write_atomically
from shoal.services.infra.network import Channel
from shoal.services.infra.waiting import in_background, until_one_ends
from shoal.services.scheduler.core.messages import Role
from shoal.services.workers.common.setup import LESS_GPU_MEMORY, WorkerSetup

Ended = Callable[[], Awaitable[None]]
"""Returns once a rank's process has ended."""

Launch = Callable[[int, rpc.Serve], AbstractContextManager[Ended]]
"""Runs the server of this rank in a process of its own, on this machine, while it is entered."""


@dataclass(frozen=True)
class FollowerWork:
    """What a follower runs once it has loaded."""

    run_step: Callable[[bytes], None]  # takes a step as the leader has broadcast it
    loops: Sequence[Coroutine[Any, Any, None]] = ()


Prepare = Callable[[WorkerSetup, ProcessGroup, str, grpc.aio.Server], FollowerWork]
"""Loads a follower's part, and adds its servicers to the server, which listens on this host."""


@dataclass(frozen=True)
class Follower:
    """The leader's connection to another rank."""

    pid: int
    address: str
    channel: Channel


class Leader:
    """The first rank's view of its worker. A worker of one rank is a leader with no followers."""

    def __init__(self, setup: WorkerSetup, group: ProcessGroup, folder: Path | None) -> None:
        self.group = group
        self.followers: list[Follower] = []
        self._setup = setup
        self._folder = folder

    @property
    def pids(self) -> list[int]:
        return [follower.pid for follower in self.followers]

    def connect_followers(self) -> None:
        """Waits until every follower listens. The leader must have loaded its own part."""
        self.group.wait_for_all()
        for rank in range(1, self.group.size):
            assert self._folder is not None
            pid, address = read_text(self._folder / f"rank {rank}").split()
            self.followers.append(Follower(int(pid), address, self._setup.network.connect(address)))

    async def watch(self) -> None:
        """Ends with an error once a follower is lost."""
        watches = [self._watch(follower) for follower in self.followers]
        await (until_one_ends(*watches) if watches else asyncio.Future())

    def check(self, synchronize: Callable[[], None]) -> None:
        """Checks after a failed step that the worker can go on, and raises if it cannot."""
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
) -> AsyncIterator[Leader]:
    """Launches the worker's other ranks, and forms a process group with them while it is open."""
    if (size := setup.ranks(role)) == 1:
        with explaining_lack_of_memory(LESS_GPU_MEMORY):
            yield Leader(setup, ALONE, None)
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
        leader = Leader(setup, group, folder)
        try:
            with explaining_lack_of_memory(LESS_GPU_MEMORY):
                yield leader
        except RuntimeError as error:  # all that a lost connection says
            if cause := _failure_in(folder):
                raise ShoalError(cause) from error
            raise
        finally:
            for follower in leader.followers:
                await follower.channel.close()


async def _lost(rank: int, ended: Ended) -> ProcessGroup:
    """Raises once the rank has died, which nothing else would notice before the ranks have met."""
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
        with explaining_lack_of_memory(LESS_GPU_MEMORY):
            follower_work = prepare(setup, group, host, server)
    except Exception as error:
        write_atomically(folder / f"failure {rank}", f"rank {rank}: {first_line(error)}".encode())
        os._exit(1)  # which is what tells the others
    servicer = _RankServicer()
    stubs.add_RankServicer_to_server(servicer, server)

    def follow() -> None:
        write_atomically(folder / f"rank {rank}", f"{os.getpid()} {address}".encode())
        group.wait_for_all()
        while True:
            follower_work.run_step(group.broadcast())

    async def work() -> None:
        try:
            await until_one_ends(in_background(follow), *follower_work.loops)
        finally:
            servicer.stopped.set()

    async def drain(timeout_s: float | None) -> None:
        await asyncio.sleep(setup.drain_timeout_s)  # the leader may be finishing its requests

    async with rpc.running(server, work()) as is_working:
        yield rpc.RunningServer(address, is_working, drain)
