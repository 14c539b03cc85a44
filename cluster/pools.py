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
from shoal.cluster.ranks import in_bundle, release, reserve
from shoal.cluster.roles import RESOURCES, serve_worker
from shoal.cluster.supervision import locate, supervise
from shoal.services.capacity.bounds import Counts
from shoal.services.config.hardware import round_down
from shoal.services.config.plan import ServicePlan
from shoal.services.gateway.admin.api import Scaling
from shoal.services.infra import rpc
from shoal.services.infra.waiting import cancel_all
from shoal.services.recipes.profile import Profile
from shoal.services.scheduler.core.messages import ROLES, Role

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Member:
    actor: Any
    node: str | None = None  # the one that it lives and dies with
    placement: Any = None  # the group that its ranks are in, if it has several
    watch: asyncio.Task[None] | None = None


class Pools:
    def __init__(
        self,
        plans: Mapping[Role, ServicePlan],
        scheduler: Any,
        counts: Counts,
        check: Callable[[Counts, Counts], None],
        nodes_have_roles: bool = False,
    ) -> None:
        """Starts the first workers. `check` may refuse a change, given the counts on each side."""
        self.scaling = Scaling(counts, self._resize_by_hand)
        self._plans = plans
        self._check = check
        self._nodes_have_roles = nodes_have_roles
        self._patience_s = plans["decode"].policy.heartbeat_timeout_s
        self._stored = {role: _describe(role, plans[role], scheduler) for role in ROLES}
        self._members = {role: [self._launch(role) for _ in range(counts[role])] for role in ROLES}
        self._leaving = 0
        self._tasks: set[asyncio.Task[None]] = set()

    def actors(self) -> list[tuple[Any, str]]:
        return [(one.actor, f"a {role} worker") for role in ROLES for one in self._members[role]]

    def supervise(self) -> None:
        """Those not supervised yet."""
        for role in ROLES:
            for member in self._members[role]:
                if member.watch is None:
                    watching = supervise(member.actor, f"a {role} worker", self._patience_s)
                    member.watch = self._spawn(watching)

    def resize(self, counts: Counts, reason: str) -> None:
        """Returns at once. The newest workers leave first, as their caches are the coldest."""
        before = self.scaling.counts
        if counts == before:
            return
        self._check(before, counts)
        self._announce(counts, reason)
        for role in ROLES:
            while len(self._members[role]) > counts[role]:
                self._dismiss(role, self._members[role][-1])
        self._fill()

    def follow(self, nodes: Mapping[Role, Collection[str]]) -> None:
        """In place of `resize`: keeps one worker on each of these nodes, and no others."""
        for role in ROLES:
            for member in [one for one in self._members[role] if one.node not in nodes[role]]:
                self._dismiss(role, member)
            for node in set(nodes[role]) - {one.node for one in self._members[role]}:
                self._members[role].append(self._launch(role, node))
        counts = {role: len(nodes[role]) for role in ROLES}
        if counts != self.scaling.counts:
            self._announce(counts, f"there are pods for {counts['prefill']}:{counts['decode']}")
        self.supervise()

    async def close(self) -> None:
        await cancel_all(list(self._tasks))

    async def _resize_by_hand(self, counts: Counts) -> None:
        self.resize(counts, f"set by hand to {counts['prefill']}:{counts['decode']}")

    def _announce(self, counts: Counts, reason: str) -> None:
        self.scaling.counts, self.scaling.reason = counts, reason
        logger.warning("scaling: %s", reason)

    def _dismiss(self, role: Role, member: _Member) -> None:
        self._members[role].remove(member)
        self._leaving += 1
        self._spawn(self._retire(member))

    def _fill(self) -> None:
        """A worker that changes role starts once the old one has left, and so takes its place."""
        counts = self.scaling.counts
        for role in reversed(ROLES):
            while len(self._members[role]) < counts[role] and (
                len(self.actors()) + self._leaving < sum(counts.values())
            ):
                self._members[role].append(self._launch(role))
        self.supervise()

    async def _retire(self, member: _Member) -> None:
        """No request outlasts its timeout, so the worker is given that long to finish them."""
        import ray

        if member.watch is not None:
            member.watch.cancel()
        actor, timeout_s = member.actor, self._plans["decode"].offer.timeout_s
        with suppress(TimeoutError, ray.exceptions.RayError):
            while not await _is_drained(actor, timeout_s, self._patience_s):
                await asyncio.sleep(0.2)
        await asyncio.to_thread(ray.kill, actor)
        if member.placement is not None:
            await asyncio.to_thread(release, member.placement)
        self._leaving -= 1
        self._fill()

    def _launch(self, role: Role, node: str | None = None) -> _Member:
        plan, stored = self._plans[role], self._stored[role]
        ranks, gpus = plan.worker.ranks(role), plan.worker.gpu_share
        cores = 0 if self._nodes_have_roles else plan.worker_cores
        own = {RESOURCES[role]: round_down(1 / ranks)} if self._nodes_have_roles else {}
        if ranks > 1:
            placement = reserve(ranks, {"CPU": cores, "GPU": gpus, **own}, node)
            return _Member(launch(stored, **in_bundle(placement, 0)), node, placement)
        where = on_node(node) if node else "SPREAD"
        actor = launch(
            stored, scheduling_strategy=where, num_cpus=cores, num_gpus=gpus, resources=own
        )
        return _Member(actor, node)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(rpc.logged(work))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


async def _is_drained(actor: Any, timeout_s: float, patience_s: float) -> bool:
    """One that is pending, loading or frozen gives no answer, and has nothing to finish."""
    async with asyncio.timeout(patience_s):
        return bool(await actor.drain.remote(timeout_s))


def _describe(role: Role, plan: ServicePlan, scheduler: Any) -> bytes:
    setup = plan.worker
    if role == "decode":
        setup = replace(setup, profile=Profile(setup.profile.recipes))
    serve = partial(
        serve_worker,
        role=role,
        setup=setup,
        locate=partial(locate, scheduler),
        json_logs=plan.json_logs,
    )
    return store(serve, plan.json_logs)
