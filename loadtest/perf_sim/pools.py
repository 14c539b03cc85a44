"""Simulated pools, resized by the real autoscaler as `cluster/pools.py` would resize real ones."""

from dataclasses import dataclass
from functools import partial

from shoal.loadtest.perf_sim.simulation import Simulation
from shoal.services.capacity.autoscaler import Autoscaler, ScalingDecision
from shoal.services.capacity.bounds import Counts
from shoal.services.capacity.usage import traffic_of
from shoal.services.scheduler.core.messages import ROLES, Role

_PROGRESS_REPORTS = 5  # to the scheduler between two decisions; a real gateway streams them


@dataclass(eq=False)
class _PaidWorker:
    name: str | None = None  # None until it has started


class AutoscaledPools:
    """Resizes a simulation's pools, and counts the worker-seconds that are paid for.

    A worker is paid for while it starts and while it drains.
    """

    def __init__(self, simulation: Simulation, autoscaler: Autoscaler, startup_s: float) -> None:
        self.counts: Counts = simulation.layout.counts
        self.changes: list[tuple[float, ScalingDecision]] = []
        self.worker_s = 0.0
        self._simulation = simulation
        self._autoscaler = autoscaler
        self._startup_s = startup_s
        fleet = simulation.scheduler.fleet
        self._workers = {role: [_PaidWorker(w.name) for w in fleet.ready(role)] for role in ROLES}
        self._draining: list[str] = []
        self._autoscale()

    def _autoscale(self) -> None:
        simulation, autoscaler = self._simulation, self._autoscaler
        now_s = simulation.clock.now_s
        traffic = traffic_of(simulation.scheduler, now_s, autoscaler.window_s)
        if decision := autoscaler.decide(now_s, self.counts, traffic, simulation.model):
            self.changes.append((now_s, decision))
            self.counts = decision.counts
        self._retire()
        for role in reversed(ROLES):
            while len(self._workers[role]) < self.counts[role] and (
                self._paid_workers() < sum(self.counts.values())
            ):
                self._workers[role].append(worker := _PaidWorker())
                simulation.clock.call_at(
                    now_s + self._startup_s, partial(self._on_started, role, worker)
                )
        self.worker_s += self._paid_workers() * autoscaler.interval_s
        for tick in range(1, _PROGRESS_REPORTS + 1):
            simulation.clock.call_at(
                now_s + autoscaler.interval_s * tick / _PROGRESS_REPORTS, simulation.catch_up
            )
        simulation.clock.call_at(now_s + autoscaler.interval_s, self._autoscale)

    def _retire(self) -> None:
        simulation = self._simulation
        for role in ROLES:
            while len(self._workers[role]) > self.counts[role]:
                if name := self._workers[role].pop().name:
                    simulation.send_heartbeat(name, draining=True)
                    self._draining.append(name)
        for name in [n for n in self._draining if not simulation.scheduler.fleet.workers[n].shares]:
            simulation.remove_worker(name)
            self._draining.remove(name)

    def _paid_workers(self) -> int:
        return sum(map(len, self._workers.values())) + len(self._draining)

    def _on_started(self, role: Role, worker: _PaidWorker) -> None:
        if worker in self._workers[role]:
            worker.name = self._simulation.add_worker(role)
