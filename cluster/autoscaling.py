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
    """Resizes the pools for ever, by the step costs that the workers measure as they serve."""
    channels = Channels(plan.worker.network)
    try:
        await _scaling_loop(settings, plan.policy, pools, SchedulerClient(locate, channels, 0))
    finally:
        await channels.close()


async def _scaling_loop(
    settings: Settings, policy: SchedulerPolicy, pools: Pools, scheduler: SchedulerClient
) -> None:
    targets = LatencyTargets(settings.ttft_target_s or math.inf, settings.tbt_target_s or math.inf)
    autoscaler = Autoscaler(settings.bounds, targets, settings.scale_window_s)
    pools.scaling.autoscale = True
    last_refusal = ""
    while True:
        await asyncio.sleep(autoscaler.interval_s)
        try:
            report = await scheduler.traffic(autoscaler.window_s)
        except ShoalError:
            continue  # the scheduler is restarting, which is logged elsewhere
        if not report.decode_tokens:
            continue
        steps = {kind: StepCost(**rpc.as_dict(cost)) for kind, cost in report.step_costs.items()}
        model = CostModel(
            steps, policy.recipes, policy.chunk_tokens, policy.max_batch, report.decode_tokens
        )
        counts = pools.scaling.counts
        decision = await asyncio.to_thread(
            autoscaler.decide, time.monotonic(), counts, read_traffic(report), model
        )
        try:
            if decision is not None and pools.scaling.counts == counts:
                pools.resize(decision.counts, decision.reason)
        except InvalidRequestError as error:
            if str(error) != last_refusal:
                logger.warning("cannot scale: %s", error)
            last_refusal = str(error)
