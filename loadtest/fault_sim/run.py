"""Runs one seed: requests under faults, then a calm in which everything must settle."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from itertools import count

from shoal.loadtest.fault_sim import invariants, model
from shoal.loadtest.fault_sim.decode import DecodeProcess
from shoal.loadtest.fault_sim.gateway import GatewayProcess
from shoal.loadtest.fault_sim.prefill import PrefillProcess
from shoal.loadtest.fault_sim.scheduler import SchedulerProcess, stay_joined
from shoal.loadtest.fault_sim.worker import WorkerProcess
from shoal.loadtest.fault_sim.world import TIMEOUT_S, SimulatedProcess, VirtualLoop, World, require
from shoal.services.infra.errors import first_line
from shoal.services.infra.waiting import cancel_all
from shoal.services.scheduler.core.messages import Role, SchedulerPolicy

_REQUESTS = 12
_CALM_S = 3 * TIMEOUT_S


@dataclass(frozen=True)
class SeedResult:
    """What happened in one run, up to the first invariant that it broke."""

    seed: int
    violation: str | None
    log: list[str]
    events: int
    outcomes: Counter[str]  # how the requests ended
    counts: Counter[str]  # of faults and of the workers' rarer steps


class _Cluster:
    """A gateway, a scheduler and a few workers, with a supervisor that restarts the dead."""

    def __init__(self, world: World) -> None:
        rng = world.random
        pool_sizes: dict[Role, int] = {
            "prefill": rng.choice([0, 1, 1, 2]),
            "decode": rng.randint(1, 2),
        }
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
            has_prefill_pool=pool_sizes["prefill"] > 0,
            heartbeat_timeout_s=TIMEOUT_S,
            recovery_s=30,
        )
        self._numbers = count(1)
        self._workers_by_name: dict[str, WorkerProcess] = {}
        self._checked_states: dict[WorkerProcess, tuple[int, ...]] = {}
        self._scheduler = self._start_scheduler()
        self._workers = [
            self._start_worker(role) for role in pool_sizes for _ in range(pool_sizes[role])
        ]
        self.gateway = GatewayProcess(world, lambda: self._scheduler, self._workers_by_name)

    async def run(self) -> None:
        world, gateway = self._world, self.gateway
        gateway.spawn(self._supervise())
        fault_rate, gap_s = world.random.choice([0, 0.15, 0.5]), world.random.choice([0.2, 2])
        requests = []
        for _ in range(_REQUESTS):
            await asyncio.sleep(world.random.expovariate(1 / gap_s))
            requests.append(gateway.spawn(gateway.serve_new_request()))
            if world.chance(fault_rate):
                gateway.spawn(self._kill_or_freeze())
        await asyncio.wait(requests)
        world.injects_faults = False
        await asyncio.sleep(_CALM_S + TIMEOUT_S)
        require(await gateway.serve_new_request() in ("answered", "OverloadedError"), "it recovers")
        await asyncio.sleep(TIMEOUT_S / 2)
        invariants.check_at_rest(self._scheduler, self._workers)

    def after_event(self) -> None:
        self.events += 1
        if self._world.failure is not None:
            raise self._world.failure
        invariants.check_scheduler(self._scheduler, self._policy)
        for worker in self._workers:
            manager = worker.pool.manager
            state = (
                manager.available,
                manager.idle_slots,
                len(worker.catalog),
                len(worker.allocations),
            )
            if worker.alive and self._checked_states.get(worker) != state:
                self._checked_states[worker] = state
                invariants.check_blocks(worker)

    async def _kill_or_freeze(self) -> None:
        rng = self._world.random
        await asyncio.sleep(rng.uniform(0, 6))
        victims: list[SimulatedProcess] = [self._scheduler, *self._workers]
        victim = rng.choice(victims)
        if not (victim.alive and victim.running.is_set() and self._world.injects_faults):
            return
        if rng.random() < 0.5:
            victim.kill()
        else:
            await victim.freeze(rng.uniform(0, 2 * TIMEOUT_S))

    async def _supervise(self) -> None:
        while True:
            await asyncio.sleep(self._world.random.uniform(2, 10))
            if not self._scheduler.alive:
                self._scheduler = self._start_scheduler()
            self._workers = [w if w.alive else self._start_worker(w.role) for w in self._workers]

    def _start_scheduler(self) -> SchedulerProcess:
        return SchedulerProcess(self._world, f"scheduler {next(self._numbers)}", self._policy)

    def _start_worker(self, role: Role) -> WorkerProcess:
        world, name = self._world, f"{role} {next(self._numbers)}"
        worker = (
            PrefillProcess(world, name)
            if role == "prefill"
            else DecodeProcess(world, name, self._workers_by_name)
        )
        self._workers_by_name[name] = worker
        worker.spawn(stay_joined(worker, lambda: self._scheduler, self._links))
        return worker

    def _links(self) -> dict[str, int | None]:
        prefills = [worker for worker in self._workers if worker.role == "prefill" and worker.alive]
        return {worker.name: self._policy.short_prompt_tokens + 1 for worker in prefills}


def simulate(seed: int) -> SeedResult:
    """Runs the small service that this seed picks. The same seed always gives the same run."""
    loop = VirtualLoop()
    world, clusters, violation = World(seed, loop), [], None

    async def run() -> None:
        clusters.append(cluster := _Cluster(world))
        loop.after_event = cluster.after_event
        await cluster.run()

    try:
        loop.run_until_complete(run())
    except Exception as error:  # a crash in the code under test is a finding too
        violation = f"{type(error).__name__}: {first_line(error)}"
    loop.after_event = lambda: None
    loop.set_exception_handler(lambda *_: None)
    log, counts = list(world.log), world.counts.copy()
    while tasks := asyncio.all_tasks(loop):
        loop.run_until_complete(cancel_all(tasks))
    loop.close()
    [cluster] = clusters
    return SeedResult(seed, violation, log, cluster.events, cluster.gateway.outcomes, counts)
