"""One seeded run: requests under faults, then a calm in which everything must settle."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from itertools import count

from shoal.loadtest.fault_sim import audit, model
from shoal.loadtest.fault_sim.clients import Gateway
from shoal.loadtest.fault_sim.control import Control, stay_joined
from shoal.loadtest.fault_sim.workers import Decode, Prefill, Worker
from shoal.loadtest.fault_sim.world import TIMEOUT_S, Process, VirtualLoop, World, require
from shoal.services.infra.errors import first_line
from shoal.services.infra.waiting import cancel_all
from shoal.services.scheduler.core.messages import Role, SchedulerPolicy

_REQUESTS = 12
_CALM_S = 3 * TIMEOUT_S


@dataclass(frozen=True)
class Run:
    seed: int
    violation: str | None
    log: list[str]
    events: int
    outcomes: Counter[str]


class _Service:
    def __init__(self, world: World) -> None:
        rng = world.random
        counts: dict[Role, int] = {"prefill": rng.randint(0, 2), "decode": rng.randint(1, 2)}
        self.events = 0
        self._world = world
        self._policy = SchedulerPolicy(
            traits={},
            recipes=model.RECIPES,
            tenants=model.TENANTS,
            layers=model.LAYERS,
            chunk_tokens=model.CHUNK_TOKENS,
            short_prompt_tokens=rng.choice([0, 128]),
            max_batch=rng.choice([2, 8]),
            max_requests=rng.choice([4, 64]),
            has_prefill_pool=counts["prefill"] > 0,
            heartbeat_timeout_s=TIMEOUT_S,
            recovery_s=30,
        )
        self._numbers = count(1)
        self._every_worker: dict[str, Worker] = {}
        self._audited: dict[Worker, tuple[int, ...]] = {}
        self._control = self._start_control()
        self._workers = [self._start(role) for role in counts for _ in range(counts[role])]
        self.gateway = Gateway(world, lambda: self._control, self._every_worker)

    async def run(self) -> None:
        world, gateway = self._world, self.gateway
        gateway.spawn(self._supervise())
        fault_rate, gap_s = world.random.choice([0, 0.15, 0.5]), world.random.choice([0.2, 2])
        asked = []
        for _ in range(_REQUESTS):
            await asyncio.sleep(world.random.expovariate(1 / gap_s))
            asked.append(gateway.spawn(gateway.ask(gateway.new_prompt())))
            if world.chance(fault_rate):
                gateway.spawn(self._strike())
        await asyncio.wait(asked)
        world.faulty = False
        await asyncio.sleep(_CALM_S + TIMEOUT_S)
        last = gateway.new_prompt()
        await gateway.ask(last)
        require(gateway.outcomes[last.number] in ("answered", "OverloadedError"), "it recovers")
        await asyncio.sleep(TIMEOUT_S / 2)
        audit.audit_at_rest(self._control, self._workers)

    def after_event(self) -> None:
        self.events += 1
        if self._world.failure is not None:
            raise self._world.failure
        audit.audit_scheduler(self._control, self._policy)
        for worker in self._workers:
            manager = worker.pool.manager
            state = (
                manager.available,
                manager.idle_slots,
                len(worker.catalog),
                len(worker.allocations),
            )
            if worker.alive and self._audited.get(worker) != state:
                self._audited[worker] = state
                audit.audit_blocks(worker)

    async def _strike(self) -> None:
        rng = self._world.random
        await asyncio.sleep(rng.uniform(0, 6))
        victims: list[Process] = [self._control, *self._workers]
        victim = rng.choice(victims)
        if not (victim.alive and victim.running.is_set() and self._world.faulty):
            return
        if rng.random() < 0.5:
            victim.kill()
        else:
            await victim.freeze(rng.uniform(0, 2 * TIMEOUT_S))

    async def _supervise(self) -> None:
        while True:
            await asyncio.sleep(self._world.random.uniform(2, 10))
            if not self._control.alive:
                self._control = self._start_control()
            self._workers = [w if w.alive else self._start(w.role) for w in self._workers]

    def _start_control(self) -> Control:
        return Control(self._world, f"scheduler {next(self._numbers)}", self._policy)

    def _start(self, role: Role) -> Worker:
        world, name = self._world, f"{role} {next(self._numbers)}"
        worker = (
            Prefill(world, name) if role == "prefill" else Decode(world, name, self._every_worker)
        )
        self._every_worker[name] = worker
        worker.spawn(stay_joined(worker, lambda: self._control, self._links))
        return worker

    def _links(self) -> dict[str, int | None]:
        prefills = [worker for worker in self._workers if worker.role == "prefill" and worker.alive]
        return {worker.name: self._policy.short_prompt_tokens + 1 for worker in prefills}


def simulate(seed: int) -> Run:
    loop = VirtualLoop()
    world, services, violation = World(seed, loop), [], None

    async def run() -> None:
        services.append(service := _Service(world))
        loop.after_event = service.after_event
        await service.run()

    try:
        loop.run_until_complete(run())
    except Exception as error:  # a crash in the code under test is a finding too
        violation = f"{type(error).__name__}: {first_line(error)}"
    loop.after_event = lambda: None
    loop.set_exception_handler(lambda *_: None)
    log = list(world.log)
    while tasks := asyncio.all_tasks(loop):
        loop.run_until_complete(cancel_all(tasks))
    loop.close()
    [service] = services
    return Run(seed, violation, log, service.events, Counter(service.gateway.outcomes.values()))
