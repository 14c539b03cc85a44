"""Simulated pools, resized by the production autoscaler in the way that `cluster/pools.py` does."""

from dataclasses import dataclass
from functools import partial

from shoal.loadtest.perf_sim.service import Simulation
from shoal.services.capacity.autoscaler import Autoscaler, ScalingDecision
from shoal.services.capacity.bounds import Counts
from shoal.services.capacity.usage import traffic_of
from shoal.services.scheduler.core.messages import ROLES, Role

_TELLINGS = 5  # between looks, of the tokens made so far, which a real gateway tells as they come


@dataclass(eq=False)
class _Member:
    name: str | None = None  # once it has started


class AutoscaledPools:
    """A worker is paid for while it starts and while it drains."""

    def __init__(self, simulation: Simulation, controller: Autoscaler, start_s: float) -> None:
        self.counts: Counts = simulation.layout.counts
        self.changes: list[tuple[float, ScalingDecision]] = []
        self.worker_s = 0.0
        self._simulation = simulation
        self._controller = controller
        self._start_s = start_s
        fleet = simulation.core.fleet
        self._members = {role: [_Member(w.name) for w in fleet.ready(role)] for role in ROLES}
        self._leaving: list[str] = []
        self._look()

    def _look(self) -> None:
        simulation, controller = self._simulation, self._controller
        now_s = simulation.clock.now_s
        traffic = traffic_of(simulation.core, now_s, controller.window_s)
        if change := controller.decide(now_s, self.counts, traffic, simulation.model):
            self.changes.append((now_s, change))
            self.counts = change.counts
        self._retire()
        for role in reversed(ROLES):
            while len(self._members[role]) < self.counts[role] and (
                self._paid() < sum(self.counts.values())
            ):
                self._members[role].append(member := _Member())
                simulation.clock.at(now_s + self._start_s, partial(self._started, role, member))
        self.worker_s += self._paid() * controller.interval_s
        for tick in range(1, _TELLINGS + 1):
            simulation.clock.at(
                now_s + controller.interval_s * tick / _TELLINGS, simulation.catch_up
            )
        simulation.clock.at(now_s + controller.interval_s, self._look)

    def _retire(self) -> None:
        simulation = self._simulation
        for role in ROLES:
            while len(self._members[role]) > self.counts[role]:
                if name := self._members[role].pop().name:
                    simulation.tell_of(name, draining=True)
                    self._leaving.append(name)
        for name in [n for n in self._leaving if not simulation.core.fleet.workers[n].shares]:
            simulation.remove_worker(name)
            self._leaving.remove(name)

    def _paid(self) -> int:
        return sum(map(len, self._members.values())) + len(self._leaving)

    def _started(self, role: Role, member: _Member) -> None:
        if member in self._members[role]:
            member.name = self._simulation.add_worker(role)
