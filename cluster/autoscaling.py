"""Runs the autoscaler on what the scheduler has seen, and resizes the pools as it says."""

import asyncio
import logging
import math
import time

from shoal.cluster.pools import Pools
from shoal.services.capacity.autoscaler import Autoscaler
from shoal.services.capacity.model import CostModel, LatencyTargets
from shoal.services.capacity.steps import StepCost
from shoal.services.config.plan import ServicePlan
from shoal.services.config.settings import Settings
from shoal.services.gateway.scheduler_client import SchedulerClient
from shoal.services.infra import rpc
from shoal.services.infra.errors import InvalidRequestError, ShoalError
from shoal.services.infra.network import Channels, Locate
from shoal.services.scheduler.core.messages import SchedulerPolicy
from shoal.services.scheduler.server.wire import read_traffic

logger = logging.getLogger(__name__)


async def autoscale(settings: Settings, plan: ServicePlan, pools: Pools, locate: Locate) -> None:
    """Runs for ever. The costs are those that the workers have measured on their real steps."""
    channels = Channels(plan.worker.network)
    try:
        await _steer(settings, plan.policy, pools, SchedulerClient(locate, channels, 0))
    finally:
        await channels.close()


async def _steer(
    settings: Settings, policy: SchedulerPolicy, pools: Pools, scheduler: SchedulerClient
) -> None:
    targets = LatencyTargets(settings.ttft_target_s or math.inf, settings.tbt_target_s or math.inf)
    controller = Autoscaler(settings.bounds, targets, settings.scale_window_s)
    pools.scaling.autoscale = True
    refusal = ""
    while True:
        await asyncio.sleep(controller.interval_s)
        try:
            report = await scheduler.traffic(controller.window_s)
        except ShoalError:
            continue  # the scheduler is restarting, which is logged elsewhere
        if not report.decode_tokens:
            continue
        steps = {kind: StepCost(**rpc.as_dict(cost)) for kind, cost in report.step_costs.items()}
        model = CostModel(
            steps, policy.recipes, policy.chunk_tokens, policy.max_batch, report.decode_tokens
        )
        counts = pools.scaling.counts
        change = await asyncio.to_thread(
            controller.decide, time.monotonic(), counts, read_traffic(report), model
        )
        try:
            if change is not None and pools.scaling.counts == counts:
                pools.resize(change.counts, change.reason)
        except InvalidRequestError as error:
            if str(error) != refusal:
                logger.warning("cannot scale: %s", error)
            refusal = str(error)
