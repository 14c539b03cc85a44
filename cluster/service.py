"""A whole service: the scheduler and workers as Ray actors, and the gateway in this process."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial

import torch

from shoal.cluster.autoscaling import autoscale
from shoal.cluster.connection import ray_on_own_thread
from shoal.cluster.pools import Pools
from shoal.cluster.roles import launch_scheduler
from shoal.cluster.room import check_change, ray_nodes, require_host_memory
from shoal.cluster.supervision import locate, supervise, wait_for_start
from shoal.services.config.authentication import Authenticator
from shoal.services.config.plan import plan_service
from shoal.services.config.reloading import SettingsSource
from shoal.services.config.tenancy import plan_access
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.engine.weights.checkpoint import Checkpoint
from shoal.services.gateway.server import Gateway, Listeners, serve_gateway
from shoal.services.infra import rpc
from shoal.services.infra.waiting import cancel_all
from shoal.services.recipes.profile import Profile
from shoal.services.scheduler.core.messages import ROLES

_PAIRING_TIMEOUT_S = 120
logger = logging.getLogger(__name__)


async def run_service(
    source: SettingsSource,
    checkpoint: Checkpoint,
    profile: Profile,
    until: Callable[[Gateway], Awaitable[None]],
) -> None:
    """Serves until `until` returns or we are cancelled, and then stops all that it started."""
    settings, tokenizer = source.settings, Tokenizer(checkpoint.folder)
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(ray_on_own_thread(settings.ray, torch.cuda.device_count()))
        local = settings.ray is None
        nodes = ray_nodes(local)
        plan = plan_service(settings, checkpoint, profile, nodes)
        if local:
            plan = replace(plan, worker_cores=0)  # or a worker added later would wait for ever
            require_host_memory(plan, dict.fromkeys(ROLES, 0), settings.counts)

        scheduler = launch_scheduler(plan, settings.redis)
        check = partial(check_change, plan, settings.bounds, nodes[0] if local else None)
        pools = Pools(dict.fromkeys(ROLES, plan), scheduler, settings.counts, check)
        stack.push_async_callback(pools.close)
        actors = [(scheduler, "the scheduler"), *pools.actors()]
        await _gather_or_cancel([wait_for_start(actor, name) for actor, name in actors])
        pools.supervise()
        if settings.disk_cache is not None:
            stack.push_async_callback(pools.drain, settings.drain_timeout_s)
        watching = supervise(scheduler, "the scheduler", settings.heartbeat_timeout_s)
        authenticator = Authenticator(plan.access)
        reloading = source.keep_current(authenticator, partial(plan_access, profile=profile))
        loops = [asyncio.create_task(watching), asyncio.create_task(rpc.logged(reloading))]
        stack.push_async_callback(cancel_all, loops)

        locator, listeners = partial(locate, scheduler), Listeners.of(settings)
        gateway = await stack.enter_async_context(
            serve_gateway(
                plan.gateway_config, tokenizer, locator, pools.scaling, authenticator, listeners
            )
        )
        await _wait_for_links(gateway, settings.prefill * settings.decode)
        if settings.autoscale:
            scaling = autoscale(settings, plan, pools, locator)
            loops.append(asyncio.create_task(rpc.logged(scaling)))
        await until(gateway)


async def _wait_for_links(gateway: Gateway, links: int) -> None:
    try:
        async with asyncio.timeout(_PAIRING_TIMEOUT_S):
            while len((await gateway.status())["links"]) < links:
                await asyncio.sleep(0.05)
    except TimeoutError:
        logger.warning("some workers are still pairing")


async def _gather_or_cancel(waits: list[Awaitable[str]]) -> None:
    """Waits for all, or raises the first failure and cancels the rest."""
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
