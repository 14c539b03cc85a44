"""The workers of each role, as Ray actors whose number can change.

An actor that no node has room for stays pending, which is what makes Ray's autoscaler add a node.
A node whose actors have gone is idle, which is what makes it remove one.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from shoal.cluster.actors import launch, on_node, store
from shoal.cluster.ranks import bundle_options, create_placement_group, remove_placement_group
from shoal.cluster.roles import RESOURCES, serve_worker
from shoal.cluster.supervision import locate, supervise
from shoal.services.capacity.bounds import Counts
from shoal.services.config.hardware import round_down
from shoal.services.config.plan import ServicePlan
from shoal.services.gateway.admin.api import Scaling
from shoal.services.infra import rpc
from shoal.services.infra.waiting import cancel_all
from shoal.services.scheduler.core.messages import ROLES, Role
from shoal.services.workers.common.setup import WorkerSetup

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Worker:
    actor: Any
    node: str | None = None  # set if it is pinned to a node
    placement: Any = None  # the placement group of its ranks, if it has several
    supervisor: asyncio.Task[None] | None = None


class Pools:
    """Starts, supervises and drains the prefill and decode workers."""

    def __init__(
        self,
        plans: Mapping[Role, ServicePlan],
        scheduler: Any,
        counts: Counts,
        check: Callable[[Counts, Counts], None],
        nodes_have_roles: bool = False,
    ) -> None:
        """Starts the first workers. `check` may refuse a change, given old and new counts."""
        self.scaling = Scaling(counts, self._resize_by_hand)
        self._plans = plans
        self._check = check
        self._nodes_have_roles = nodes_have_roles
        self._heartbeat_timeout_s = plans["decode"].policy.heartbeat_timeout_s
        self._stored = {role: _store_server(role, plans[role], scheduler) for role in ROLES}
        self._workers = {role: [self._launch(role) for _ in range(counts[role])] for role in ROLES}
        self._leaving = 0
        self._tasks: set[asyncio.Task[None]] = set()

    def actors(self) -> list[tuple[Any, str]]:
        """Returns each worker's actor, and its name for messages."""
        return [(each.actor, f"a {role} worker") for role in ROLES for each in self._workers[role]]

    def supervise(self) -> None:
        """Starts supervising the workers that are not supervised yet."""
        for role in ROLES:
            for worker in self._workers[role]:
                if worker.supervisor is None:
                    name, timeout_s = f"a {role} worker", self._heartbeat_timeout_s
                    worker.supervisor = self._spawn(supervise(worker.actor, name, timeout_s))

    def resize(self, counts: Counts, reason: str) -> None:
        """Begins a change of size. The newest workers leave first, as their caches are coldest."""
        before = self.scaling.counts
        if counts == before:
            return
        self._check(before, counts)
        self._set_counts(counts, reason)
        for role in ROLES:
            while len(self._workers[role]) > counts[role]:
                self._remove(role, self._workers[role][-1])
        self._launch_missing()

    def follow(self, nodes: Mapping[Role, Collection[str]]) -> None:
        """Keeps one worker on each of these nodes and no others. Use this or `resize`."""
        for role in ROLES:
            for worker in [each for each in self._workers[role] if each.node not in nodes[role]]:
                self._remove(role, worker)
            for node in set(nodes[role]) - {each.node for each in self._workers[role]}:
                self._workers[role].append(self._launch(role, node))
        counts = {role: len(nodes[role]) for role in ROLES}
        if counts != self.scaling.counts:
            self._set_counts(counts, f"there are pods for {counts['prefill']}:{counts['decode']}")
        self.supervise()

    async def drain(self, timeout_s: float) -> None:
        """Lets every worker finish its work, which includes writing to its disk cache."""
        await self.close()  # so that none is restarted
        actors = [actor for actor, _ in self.actors()]
        await asyncio.gather(*(self._drain(actor, timeout_s) for actor in actors))

    async def close(self) -> None:
        await cancel_all(list(self._tasks))

    async def _resize_by_hand(self, counts: Counts) -> None:
        self.resize(counts, f"set by hand to {counts['prefill']}:{counts['decode']}")

    def _set_counts(self, counts: Counts, reason: str) -> None:
        self.scaling.counts, self.scaling.reason = counts, reason
        logger.warning("scaling: %s", reason)

    def _remove(self, role: Role, worker: _Worker) -> None:
        self._workers[role].remove(worker)
        self._leaving += 1
        self._spawn(self._drain_and_kill(worker))

    def _launch_missing(self) -> None:
        """Starts missing workers. One that changes role waits for the old one's resources."""
        counts = self.scaling.counts
        for role in reversed(ROLES):
            while len(self._workers[role]) < counts[role] and (
                len(self.actors()) + self._leaving < sum(counts.values())
            ):
                self._workers[role].append(self._launch(role))
        self.supervise()

    async def _drain_and_kill(self, worker: _Worker) -> None:
        """Removes a worker, after giving its requests as long as a request may take."""
        import ray

        if worker.supervisor is not None:
            worker.supervisor.cancel()
        await self._drain(worker.actor, self._plans["decode"].offer.timeout_s)
        await asyncio.to_thread(ray.kill, worker.actor)
        if worker.placement is not None:
            await asyncio.to_thread(remove_placement_group, worker.placement)
        self._leaving -= 1
        self._launch_missing()

    async def _drain(self, actor: Any, timeout_s: float) -> None:
        import ray

        with suppress(TimeoutError, ray.exceptions.RayError):
            while not await _is_drained(actor, timeout_s, self._heartbeat_timeout_s):
                await asyncio.sleep(0.2)

    def _launch(self, role: Role, node: str | None = None) -> _Worker:
        plan, stored = self._plans[role], self._stored[role]
        ranks, gpus = plan.worker.ranks(role), plan.worker.gpu_share
        cores = 0 if self._nodes_have_roles else plan.worker_cores
        resources = {RESOURCES[role]: round_down(1 / ranks)} if self._nodes_have_roles else {}
        if ranks > 1:
            needs = {"CPU": cores, "GPU": gpus, **resources}
            placement = create_placement_group(ranks, needs, node)
            return _Worker(launch(stored, **bundle_options(placement, 0)), node, placement)
        strategy = on_node(node) if node else "SPREAD"
        actor = launch(
            stored, scheduling_strategy=strategy, num_cpus=cores, num_gpus=gpus, resources=resources
        )
        return _Worker(actor, node)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(rpc.logged(work))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


async def _is_drained(actor: Any, timeout_s: float, reply_timeout_s: float) -> bool:
    """Asks a worker to drain. One that is pending, loading or frozen times out."""
    async with asyncio.timeout(reply_timeout_s):
        return bool(await actor.drain.remote(timeout_s))


def setup_for(role: Role, setup: WorkerSetup) -> WorkerSetup:
    """Leaves out the fill maps that a role does not use. Decode fills only for checked recipes."""
    if role == "prefill":
        return setup
    profile = setup.profile
    checked = [name for name, recipe in profile.recipes.items() if recipe.decode_repair]
    return replace(setup, profile=replace(profile, maps=profile.only(checked).maps))


def _store_server(role: Role, plan: ServicePlan, scheduler: Any) -> bytes:
    serve = partial(
        serve_worker,
        role=role,
        setup=setup_for(role, plan.worker),
        locate=partial(locate, scheduler),
        json_logs=plan.json_logs,
    )
    return store(serve, plan.json_logs)
