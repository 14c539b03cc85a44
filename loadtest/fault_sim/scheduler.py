"""The real scheduler core and prefix index in a simulated process, and workers' membership."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from shoal.loadtest.fault_sim.model import BLOCK_SIZE, RECIPES, SPEED
from shoal.loadtest.fault_sim.worker import WorkerProcess
from shoal.loadtest.fault_sim.world import (
    TIMEOUT_S,
    SimulatedProcess,
    SimulatedRpc,
    World,
    calling,
    require,
)
from shoal.services.infra.errors import LostError, ShoalError
from shoal.services.infra.waiting import wait_at_most
from shoal.services.kv_cache.keys import overlaps
from shoal.services.scheduler.core.messages import (
    Heartbeat,
    Placement,
    PlacementRequest,
    SchedulerPolicy,
    WorkerInfo,
)
from shoal.services.scheduler.core.scheduler import Scheduler
from shoal.services.scheduler.index.in_process import Holders

_HEARTBEAT_S = TIMEOUT_S / 3
_ALL_KEYS = 10**6


class SchedulerProcess(SimulatedProcess):
    """Serves the scheduler's two RPCs. It may lose index look-ups, and end a request twice."""

    def __init__(self, world: World, name: str, policy: SchedulerPolicy) -> None:
        super().__init__(world, name)
        self.core = Scheduler(policy, f"{name}:", world.loop.now_s)
        self.index = Holders()
        self._member_rpcs: dict[str, SimulatedRpc] = {}
        self._undecided: dict[str, SimulatedRpc] = {}
        self.spawn(self._check_heartbeats())

    async def join(self, rpc: SimulatedRpc) -> None:
        member: WorkerInfo = await rpc.up.receive()
        self._remove(member.name)
        self.core.join(member, self._now_s)
        self._member_rpcs[member.name] = rpc
        try:
            while True:
                heartbeat, stored, removed = await rpc.up.receive()
                if self._member_rpcs.get(member.name) is not rpc:
                    break
                self.core.fleet.hear(member.name, heartbeat, self._now_s)
                self.index.update(member.name, stored, removed)
                self._decide()
        finally:
            rpc.break_after(0)
            if self._member_rpcs.get(member.name) is rpc:
                self._remove(member.name)

    async def place(self, rpc: SimulatedRpc) -> None:
        request: PlacementRequest = await rpc.up.receive()
        cached = overlaps(request.landmarks, self.index.find(request.landmarks.values()))
        try:
            name = self.core.submit(request, {} if self.world.chance(0.1) else cached, self._now_s)
        except ShoalError as error:
            rpc.down.send(error)
            return
        try:
            self._undecided[name] = rpc
            while True:
                self._decide()
                self.core.answered(name, await rpc.up.receive(), self._now_s)
        finally:
            self._undecided.pop(name, None)
            for _ in range(2 if self.world.chance(0.1) else 1):
                self.core.ended(name, self._now_s)
            self._decide()

    @property
    def _now_s(self) -> float:
        return self.world.loop.now_s

    def _decide(self) -> None:
        for name, decision in self.core.decide(self._now_s).items() if self.alive else ():
            require(name in self._undecided, "an attempt is decided once, and only while it waits")
            if isinstance(decision, Placement):
                workers = {decision.decode, decision.prefill or decision.decode}
                require(workers <= self._member_rpcs.keys(), "work goes only to members")
            self._undecided.pop(name).down.send(decision)

    def _remove(self, name: str) -> None:
        if rpc := self._member_rpcs.pop(name, None):
            rpc.break_after(0)
            self.core.fleet.leave(name, self._now_s)
            self.index.forget(name)

    async def _check_heartbeats(self) -> None:
        while True:
            await self.sleep(_HEARTBEAT_S)
            for name in self.core.check(self._now_s):
                self._remove(name)
            self._decide()


async def stay_joined(
    worker: WorkerProcess,
    find_scheduler: Callable[[], SchedulerProcess],
    links: Callable[[], dict[str, int | None]],
) -> None:
    """Keeps a worker joined and sending heartbeats, across restarts of the scheduler."""
    capacity = worker.pool.manager.total * BLOCK_SIZE
    member = WorkerInfo(worker.name, worker.role, {}, frozenset(RECIPES), capacity)

    async def send_heartbeats(rpc: SimulatedRpc) -> None:
        rpc.up.send(member)
        worker.catalog.start_over()
        while True:
            paired = links() if worker.role == "decode" else {}
            heartbeat = Heartbeat({"full": SPEED}, list(worker.loads), paired)
            rpc.up.send((heartbeat, *worker.catalog.news(_ALL_KEYS)), may_repeat=True)
            worker.has_news.clear()
            await wait_at_most(worker.has_news, _HEARTBEAT_S)
            await worker.running.wait()

    while True:
        scheduler = find_scheduler()
        with suppress(LostError), calling(worker, scheduler, scheduler.join) as rpc:
            heartbeats = worker.spawn(send_heartbeats(rpc))
            try:
                await rpc.down.receive()
            finally:
                heartbeats.cancel()
        await asyncio.sleep(1)
