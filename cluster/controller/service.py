"""A service without its gateways, on a Ray whose nodes are each meant for one worker.

With `autoscale`, workers come and go, and Ray's autoscaler makes the nodes follow. Without it,
the workers follow the nodes.
"""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from functools import partial

from shoal.cluster.actors import on_node
from shoal.cluster.autoscaling import autoscale
from shoal.cluster.connection import ray_on_own_thread
from shoal.cluster.controller.api import ControlledService, ControllerApi
from shoal.cluster.controller.messages import Introduction
from shoal.cluster.pools import Pools
from shoal.cluster.roles import RESOURCES, launch_scheduler
from shoal.cluster.room import check_change
from shoal.cluster.supervision import locate, supervise
from shoal.services.capacity.bounds import Counts
from shoal.services.config.authentication import Authenticator
from shoal.services.config.hardware import Node
from shoal.services.config.plan import ServicePlan, plan_service, require_servable
from shoal.services.config.reloading import SettingsSource
from shoal.services.config.settings import Settings
from shoal.services.config.tenancy import plan_access
from shoal.services.engine.tokenizer import tokenizer_files
from shoal.services.engine.weights.checkpoint import Checkpoint, open_checkpoint
from shoal.services.infra.errors import InvalidRequestError, ShoalError, first_line
from shoal.services.infra.http_server import serve_http
from shoal.services.infra.network import cluster_secret
from shoal.services.infra.waiting import in_background, until_one_ends
from shoal.services.recipes.profile import Profile
from shoal.services.scheduler.core.messages import ROLES, Role
from shoal.services.scheduler.index.choice import check_redis

_POLL_S = 1
_RAY_TIMEOUT_S = 20


class _NodeWatcher:
    """Keeps a list of Ray's live nodes, by role."""

    def __init__(self) -> None:
        self.by_role: dict[Role, list[str]] = {role: [] for role in ROLES}
        self._heard_s = time.monotonic()

    def is_fresh(self) -> bool:
        return time.monotonic() - self._heard_s < _RAY_TIMEOUT_S

    async def watch(self, head_node: str) -> None:
        """Polls Ray, and raises ShoalError once Ray or the head node has gone."""
        import ray

        while True:
            try:
                async with asyncio.timeout(_RAY_TIMEOUT_S):
                    nodes = await in_background(ray.nodes)
            except (TimeoutError, ray.exceptions.RayError) as error:
                raise ShoalError(f"Ray does not answer ({first_line(error)})") from error
            alive = {node["NodeID"]: node["Resources"] for node in nodes if node["Alive"]}
            if head_node not in alive:
                raise ShoalError("Ray's head node has died")
            for role, resource in RESOURCES.items():
                self.by_role[role] = [node for node in alive if resource in alive[node]]
            self._heard_s = time.monotonic()
            await asyncio.sleep(_POLL_S)


async def run_controller(
    source: SettingsSource,
    cores: Counts,
    profile_for: Callable[[Checkpoint], Profile],
    has_job: bool,
) -> None:
    """Runs a service's controller until it is cancelled. `cores` are those of each role's nodes.

    If the release `has_job` for calibration, a profile that needs a recheck waits for that job.
    """
    settings, nodes = source.settings, _NodeWatcher()
    api = ControllerApi(cluster_secret(shared=True), settings.profile, nodes.is_fresh)
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(ray_on_own_thread(settings.ray, 0))
        await stack.enter_async_context(
            serve_http(api.application(), settings.host, settings.http_port)
        )
        import ray

        head_node = ray.get_runtime_context().get_node_id()

        async def serve() -> None:
            checkpoint, profile = await _prepare(settings, api, profile_for, has_job)
            plans = await in_background(partial(_plans, settings, checkpoint, profile, cores))
            await _run(source, plans, tokenizer_files(checkpoint.folder), api, nodes, head_node)

        await until_one_ends(nodes.watch(head_node), serve())


async def _prepare(
    settings: Settings,
    api: ControllerApi,
    profile_for: Callable[[Checkpoint], Profile],
    has_job: bool,
) -> tuple[Checkpoint, Profile]:
    if settings.redis is not None:
        await check_redis(settings.redis)
    api.set_phase(f"loading {settings.model}")
    api.checkpoint = checkpoint = await in_background(partial(open_checkpoint, settings.model))
    require_servable(settings, checkpoint)
    is_waiting = api.wants_profile if has_job else api.lacks_profile
    if is_waiting():
        api.set_phase(f"waiting for calibration to give it {settings.profile}")
    while is_waiting():
        await asyncio.sleep(_POLL_S)
    return checkpoint, await in_background(partial(profile_for, checkpoint))


def _plans(
    settings: Settings, checkpoint: Checkpoint, profile: Profile, cores: Counts
) -> dict[Role, ServicePlan]:
    """Plans the service for each role's nodes. The plans differ only in the workers' threads."""
    gpus, ranks = int(settings.device != "cpu"), settings.ranks
    max_ranks = max(ranks.values())  # a plan gives each of so many ranks a share of the node
    node_by_role = {
        role: Node(max(cores[role] // ranks[role], 1) * max_ranks, gpus * max_ranks)
        for role in ROLES
    }
    return {
        role: plan_service(settings, checkpoint, profile, [node_by_role[role]] * settings.processes)
        for role in ROLES
    }


async def _run(
    source: SettingsSource,
    plans: Mapping[Role, ServicePlan],
    tokenizer: dict[str, bytes],
    api: ControllerApi,
    nodes: _NodeWatcher,
    head_node: str,
) -> None:
    settings, plan = source.settings, plans["decode"]
    scheduler = launch_scheduler(plan, settings.redis, scheduling_strategy=on_node(head_node))
    locator = partial(locate, scheduler)
    if settings.autoscale:
        check = partial(check_change, plan, settings.bounds, None)
        pools = Pools(plans, scheduler, settings.counts, check, nodes_have_roles=True)
        sizing = autoscale(settings, plan, pools, locator)
    else:
        no_workers = dict.fromkeys(ROLES, 0)
        pools = Pools(plans, scheduler, no_workers, _refuse_resize, nodes_have_roles=True)
        sizing = _follow_nodes(pools, nodes)
    pools.supervise()
    introduction = Introduction(
        gateway_config=plan.gateway_config, tokenizer_files=tokenizer
    ).model_dump_json()
    authenticator = Authenticator(plan.access)
    api.service = ControlledService(introduction.encode(), locator, pools.scaling, authenticator)
    api.set_phase("serving")
    try:
        watching = supervise(scheduler, "the scheduler", settings.heartbeat_timeout_s)
        access_for = partial(plan_access, profile=plan.worker.profile)
        reloading = source.keep_current(authenticator, access_for)
        await until_one_ends(watching, sizing, reloading)
    finally:
        await pools.close()


async def _follow_nodes(pools: Pools, nodes: _NodeWatcher) -> None:
    while True:
        pools.follow(nodes.by_role)
        await asyncio.sleep(_POLL_S)


def _refuse_resize(before: Counts, after: Counts) -> None:
    raise InvalidRequestError(
        "there is one worker for each pod; set prefill.replicas and decode.replicas with Helm"
    )
