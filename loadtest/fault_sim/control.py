"""The real scheduler core, in a simulated process."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from shoal.loadtest.fault_sim.model import BLOCK_SIZE, RECIPES, SPEED
from shoal.loadtest.fault_sim.workers import Worker
from shoal.loadtest.fault_sim.world import TIMEOUT_S, Call, Process, World, calling, require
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

_BEAT_S = TIMEOUT_S / 3
_ALL_KEYS = 10**6


class Control(Process):
    def __init__(self, world: World, name: str, policy: SchedulerPolicy) -> None:
        super().__init__(world, name)
        self.core = Scheduler(policy, f"{name}:", world.loop.now_s)
        self.index = Holders()
        self._joins: dict[str, Call] = {}
        self._undecided: dict[str, Call] = {}
        self.spawn(self._keep_time())

    async def join(self, call: Call) -> None:
        member: WorkerInfo = await call.up.receive()
        self._remove(member.name)
        self.core.join(member, self._now_s)
        self._joins[member.name] = call
        try:
            while True:
                beat, stored, removed = await call.up.receive()
                if self._joins.get(member.name) is not call:
                    break
                self.core.fleet.hear(member.name, beat, self._now_s)
                self.index.update(member.name, stored, removed)
                self._decide()
        finally:
            call.break_after(0)
            if self._joins.get(member.name) is call:
                self._remove(member.name)

    async def place(self, call: Call) -> None:
        demand: PlacementRequest = await call.up.receive()
        found = overlaps(demand.landmarks, self.index.find(demand.landmarks.values()))
        try:
            name = self.core.submit(demand, {} if self.world.chance(0.1) else found, self._now_s)
        except ShoalError as error:
            call.down.send(error)
            return
        try:
            self._undecided[name] = call
            while True:
                self._decide()
                self.core.answered(name, await call.up.receive(), self._now_s)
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
                require(workers <= self._joins.keys(), "work goes only to members")
            self._undecided.pop(name).down.send(decision)

    def _remove(self, name: str) -> None:
        if call := self._joins.pop(name, None):
            call.break_after(0)
            self.core.fleet.leave(name, self._now_s)
            self.index.forget(name)

    async def _keep_time(self) -> None:
        while True:
            await self.sleep(_BEAT_S)
            for name in self.core.check(self._now_s):
                self._remove(name)
            self._decide()


async def stay_joined(
    worker: Worker, locate: Callable[[], Control], links: Callable[[], dict[str, int | None]]
) -> None:
    capacity = worker.pool.manager.total * BLOCK_SIZE
    member = WorkerInfo(worker.name, worker.role, {}, frozenset(RECIPES), capacity)

    async def beat(call: Call) -> None:
        call.up.send(member)
        worker.catalog.start_over()
        while True:
            paired = links() if worker.role == "decode" else {}
            heartbeat = Heartbeat({"full": SPEED}, list(worker.shares), paired)
            call.up.send((heartbeat, *worker.catalog.news(_ALL_KEYS)), may_repeat=True)
            worker.changed.clear()
            await wait_at_most(worker.changed, _BEAT_S)
            await worker.running.wait()

    while True:
        control = locate()
        with suppress(LostError), calling(worker, control, control.join) as call:
            beating = worker.spawn(beat(call))
            try:
                await call.down.receive()
            finally:
                beating.cancel()
        await asyncio.sleep(1)
