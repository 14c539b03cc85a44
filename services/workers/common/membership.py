"""Keeps a worker a member of the service: it joins the scheduler, sends heartbeats, and drains."""

import asyncio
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
from shoal.services.kv_cache.disk_cache import DiskCache
from shoal.services.scheduler.core.costs import PrefillSpeed
from shoal.services.scheduler.core.messages import Role
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.common.timer import StepTimer

_KEYS_PER_HEARTBEAT = 20_000
_BETWEEN_BEATS_S = 0.02


class LoadMeter(Protocol):
    """Tells how fast a worker computes prompts at present."""

    @property
    def speed(self) -> PrefillSpeed: ...


class Membership:
    """The state that one incarnation of a worker reports in its heartbeats."""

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
        self._reported_speculation = 0, 0
        self._timer = timer

    @contextmanager
    def serving(self, share: pb.Share) -> Iterator[None]:
        """Counts a request's load as this worker's while the context is open."""
        self.shares[token := object()] = share
        try:
            yield
        finally:
            del self.shares[token]
            self.changed.set()

    def heartbeat(self) -> pb.Heartbeat:
        """Returns the next heartbeat. Each change to the cache or a counter is in only one."""
        stored, removed = self.catalog.news(_KEYS_PER_HEARTBEAT)
        drafted_before, accepted_before = self._reported_speculation
        drafted, accepted = self._reported_speculation = self.speculation()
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
    membership: Membership
    is_healthy: Callable[[], bool]
    on_roster: Callable[[Sequence[pb.Peer]], None] = lambda prefills: None
    max_batch: int = 0  # of a decode worker
    disk: DiskCache | None = None


@asynccontextmanager
async def joined(
    worker: Worker, setup: WorkerSetup, locate: Locate
) -> AsyncIterator[rpc.RunningServer]:
    """Enters once the scheduler has accepted the worker, which then outlasts any restart of it."""
    accepted = asyncio.Event()
    beating = asyncio.create_task(_stay_joined(worker, setup, locate, accepted))
    waiting = asyncio.create_task(accepted.wait())

    async def drain(timeout_s: float | None) -> None:
        membership = worker.membership
        membership.draining = True
        membership.changed.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(setup.drain_timeout_s if timeout_s is None else timeout_s):
                await asyncio.sleep(setup.network.heartbeat_s)  # for those just placed here
                while membership.shares:
                    await asyncio.sleep(_BETWEEN_BEATS_S)
                if worker.disk is not None:
                    await worker.disk.flush()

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
    """Joins the scheduler again after any loss. It ends only if the worker is refused or fails."""
    while True:
        with suppress(UnavailableError, DeadlineError, TimeoutError):
            channel = setup.network.connect(await locate())
            try:
                with rpc.stream_to("the scheduler", stubs.SchedulerStub(channel).Join()) as call:
                    await _send_heartbeats(call, worker, setup, accepted)
            finally:
                await channel.close()
        await asyncio.sleep(setup.network.heartbeat_s / 2)


async def _send_heartbeats(
    call: Any, worker: Worker, setup: WorkerSetup, accepted: asyncio.Event
) -> None:
    membership, network = worker.membership, setup.network
    beat = membership.heartbeat()
    beat.member.CopyFrom(
        pb.Member(
            peer=pb.Peer(name=membership.name, address=worker.address),
            role=worker.role,
            traits=setup.traits,
            recipes=setup.profile.recipes,
            capacity_tokens=worker.capacity_tokens,
            max_batch=worker.max_batch,
        )
    )
    while worker.is_healthy():
        async with asyncio.timeout(network.heartbeat_timeout_s):
            roster = await rpc.exchange(call, beat)
        accepted.set()
        worker.on_roster(roster.prefills)
        if roster.resend:
            membership.catalog.start_over()
        await asyncio.sleep(_BETWEEN_BEATS_S)
        if not membership.catalog.has_news:
            await wait_at_most(membership.changed, network.heartbeat_s)
        membership.changed.clear()
        beat = membership.heartbeat()
    raise ShoalError("a step has hung, or the device has failed")
