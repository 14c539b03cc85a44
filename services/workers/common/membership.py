"""What every worker does besides its own work: heartbeats, status, and draining."""

import asyncio
import os
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any, Protocol

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.services.infra import rpc
from shoal.services.infra.errors import DeadlineError, ShoalError, UnavailableError
from shoal.services.infra.network import Locate
from shoal.services.infra.waiting import cancel_all, wait_at_most
from shoal.services.kv_cache.catalog import KeyCatalog
from shoal.services.scheduler.core.costs import PrefillSpeed
from shoal.services.scheduler.core.messages import Role
from shoal.services.workers.common.pool import BlockPool
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.common.steps import StepLoop
from shoal.services.workers.common.timer import StepTimer

_KEYS_IN_A_BEAT = 20_000
_BETWEEN_BEATS_S = 0.02


class LoadMeter(Protocol):
    @property
    def speed(self) -> PrefillSpeed: ...


class Membership:
    """What the scheduler is to hear of this incarnation."""

    def __init__(
        self, catalog: KeyCatalog, meters: Mapping[Any, LoadMeter], timer: StepTimer
    ) -> None:
        self.name = uuid.uuid4().hex
        self.catalog = catalog
        self.links: dict[str, pb.LinkStatus] = {}
        self.shares: dict[object, pb.Share] = {}
        self.draining = False
        self.changed = asyncio.Event()  # the next heartbeat should not wait
        self.meters = meters
        self.audits: dict[str, pb.AuditCounts] = {}  # since the start, by recipe
        # Returns the tokens that speculation has drafted since the start, and those accepted.
        self.speculation: Callable[[], tuple[int, int]] = lambda: (0, 0)
        self._told_speculation = 0, 0
        self._timer = timer

    @contextmanager
    def serving(self, share: pb.Share) -> Iterator[None]:
        self.shares[token := object()] = share
        try:
            yield
        finally:
            del self.shares[token]
            self.changed.set()

    def heartbeat(self) -> pb.Heartbeat:
        stored, removed = self.catalog.news(_KEYS_IN_A_BEAT)
        drafted_before, accepted_before = self._told_speculation
        drafted, accepted = self._told_speculation = self.speculation()
        return pb.Heartbeat(
            speeds={name: pb.Speed(**asdict(meter.speed)) for name, meter in self.meters.items()},
            shares=self.shares.values(),
            links=self.links,
            draining=self.draining,
            stored=[pb.BlockKey(form=form, digest=digest) for form, digest in stored],
            removed=[pb.BlockKey(form=form, digest=digest) for form, digest in removed],
            steps={kind: pb.Tally(sums=sums) for kind, sums in self._timer.news().items()},
            audits=self.audits,
            drafted_tokens=drafted - drafted_before,
            accepted_tokens=accepted - accepted_before,
        )


@dataclass(frozen=True)
class Worker:
    """A worker that is listening, and has yet to join the scheduler."""

    role: Role
    address: str
    capacity_tokens: int
    presence: Membership
    is_healthy: Callable[[], bool]
    meet: Callable[[Sequence[pb.Peer]], None] = lambda prefills: None


class WorkerServicer(stubs.WorkerServicer):
    def __init__(
        self,
        setup: WorkerSetup,
        presence: Membership,
        pool: BlockPool,
        cached_bytes: Callable[[], tuple[int, int]],
        cache_bytes: int,
        follower_pids: Sequence[int],
    ) -> None:
        """`cached_bytes` gives those on the device, and those in the host tier, of one rank."""
        self._follower_pids = follower_pids
        self._setup = setup
        self._presence = presence
        self._pool = pool
        self._cached_bytes = cached_bytes
        self._cache_bytes = cache_bytes

    async def Status(self, request: pb.Empty, context: rpc.Context) -> pb.WorkerStatus:
        recipes, catalog = self._setup.profile.recipes.values(), self._presence.catalog
        shallow = {recipe.form for recipe in recipes if recipe.split is not None}
        cached_bytes, host_cached_bytes = self._cached_bytes()
        ranks = 1 + len(self._follower_pids)
        shallow_blocks = sum(map(catalog.count, shallow))
        states = sum(map(catalog.count, {recipe.state_form for recipe in recipes}))
        return pb.WorkerStatus(
            pid=os.getpid(),
            device=self._setup.device,
            dtype=self._setup.dtype,
            threads=self._setup.threads,
            borrowed_threads=self._setup.borrowed_threads,
            total_blocks=self._pool.manager.total,
            pinned_blocks=self._pool.pinned,
            running_requests=max(len(self._presence.shares) - self._pool.waiting, 0),
            waiting_requests=self._pool.waiting,
            draining=self._presence.draining,
            shallow_blocks=shallow_blocks,
            deep_blocks=max(len(catalog) - shallow_blocks - states, 0),
            cached_bytes=ranks * cached_bytes,
            host_cached_bytes=ranks * host_cached_bytes,
            cache_bytes=ranks * self._cache_bytes,
            follower_pids=self._follower_pids,
        )


def health_of(
    loops_run: Callable[[], bool], steps: StepLoop[Any, Any], setup: WorkerSetup
) -> Callable[[], bool]:
    return lambda: loops_run() and steps.step_age_s() < setup.step_timeout_s


@asynccontextmanager
async def joined(
    worker: Worker, setup: WorkerSetup, locate: Locate
) -> AsyncIterator[rpc.RunningServer]:
    """Enters once the scheduler has accepted the worker, which then outlasts any restart of it."""
    accepted = asyncio.Event()
    beating = asyncio.create_task(_stay_joined(worker, setup, locate, accepted))
    waiting = asyncio.create_task(accepted.wait())

    async def drain(timeout_s: float | None) -> None:
        presence = worker.presence
        presence.draining = True
        presence.changed.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(setup.drain_timeout_s if timeout_s is None else timeout_s):
                await asyncio.sleep(setup.network.heartbeat_s)  # for those just placed here
                while presence.shares:
                    await asyncio.sleep(_BETWEEN_BEATS_S)

    try:
        await asyncio.wait([beating, waiting], return_when=asyncio.FIRST_COMPLETED)
        if beating.done():
            beating.result()
        yield rpc.RunningServer(
            worker.address, lambda: worker.is_healthy() and not beating.done(), drain
        )
    finally:
        await cancel_all([beating, waiting])


async def _stay_joined(
    worker: Worker, setup: WorkerSetup, locate: Locate, accepted: asyncio.Event
) -> None:
    """Ends only if the scheduler refuses the worker."""
    while True:
        with suppress(UnavailableError, DeadlineError, TimeoutError):
            channel = setup.network.connect(await locate())
            try:
                with rpc.stream_to("the scheduler", stubs.SchedulerStub(channel).Join()) as call:
                    await _beat(call, worker, setup, accepted)
            finally:
                await channel.close()
        await asyncio.sleep(setup.network.heartbeat_s / 2)


async def _beat(call: Any, worker: Worker, setup: WorkerSetup, accepted: asyncio.Event) -> None:
    presence, network = worker.presence, setup.network
    beat = presence.heartbeat()
    beat.member.CopyFrom(
        pb.Member(
            peer=pb.Peer(name=presence.name, address=worker.address),
            role=worker.role,
            traits=setup.traits,
            recipes=setup.profile.recipes,
            capacity_tokens=worker.capacity_tokens,
        )
    )
    while worker.is_healthy():
        async with asyncio.timeout(network.heartbeat_timeout_s):
            roster = await rpc.exchange(call, beat)
        accepted.set()
        worker.meet(roster.prefills)
        if roster.resend:
            presence.catalog.start_over()
        await asyncio.sleep(_BETWEEN_BEATS_S)
        if not presence.catalog.has_news:
            await wait_at_most(presence.changed, network.heartbeat_s)
        presence.changed.clear()
        beat = presence.heartbeat()
    raise ShoalError("a step has hung, or the device has failed")
