"""Finds what hardware Ray has, and whether so many workers fit on it."""

import os
from dataclasses import replace

import torch

from shoal.cluster.connection import connected_ray
from shoal.services.capacity.bounds import Counts, PoolBounds
from shoal.services.config.hardware import Node
from shoal.services.config.plan import ServicePlan
from shoal.services.engine.hardware.memory import require_memory
from shoal.services.infra.errors import InvalidRequestError, ShoalError
from shoal.services.scheduler.core.messages import ROLES
from shoal.services.workers.common.setup import LESS_MEMORY

_PROCESS_BYTES = 300 * 2**20  # Python and torch, in each worker


def ray_nodes(local: bool) -> list[Node]:
    """Returns the cores and GPUs of each live node."""
    import ray

    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    nodes = [Node(int(each.get("CPU", 0)), int(each.get("GPU", 0))) for each in resources]
    if local and hasattr(os, "sched_getaffinity"):  # Ray counts cores that we may not use
        return [
            replace(node, cores=min(node.cores, len(os.sched_getaffinity(0)))) for node in nodes
        ]
    return nodes


def hardware_at_hand(address: str | None) -> list[Node]:
    """Returns the nodes of the Ray at this address, or else this machine."""
    if address is None:
        return [Node(len(os.sched_getaffinity(0)), torch.cuda.device_count())]
    with connected_ray(address, 0):
        return ray_nodes(local=False)


def require_host_memory(plan: ServicePlan, before: Counts, after: Counts) -> None:
    """Raises ShoalError if the added workers would not fit in this machine's memory."""
    setup, needed = plan.worker, 0
    for role in ROLES:
        weights_and_cache = setup.memory_bytes(role) if setup.device == "cpu" else 0
        each = setup.host_tier_bytes(role) + _PROCESS_BYTES + weights_and_cache
        needed += (after[role] - before[role]) * setup.ranks(role) * each
    remedy = LESS_MEMORY + (", or a lower --host-cache-gib" if setup.host_cache_bytes else "")
    require_memory("the workers", needed, "cpu", remedy)


def check_change(
    plan: ServicePlan, bounds: PoolBounds, local: Node | None, before: Counts, after: Counts
) -> None:
    """Raises InvalidRequestError for worker counts that are out of bounds or would not fit.

    `local` is this machine, if Ray has no other. The user's own Ray may grow, so only the bounds
    apply to it.
    """
    if not bounds.allow(after):
        raise InvalidRequestError(
            f"prefill {after['prefill']} and decode {after['decode']}: {bounds}"
        )
    if local is None:
        return
    share = plan.worker.gpu_share
    processes = sum(after[role] * plan.worker.ranks(role) for role in ROLES)
    if share and processes > (most := int(1 / share) * local.gpus):
        if processes > sum(after.values()):
            raise InvalidRequestError(f"{processes} ranks need a GPU each, and there are {most}")
        raise InvalidRequestError(
            f"the GPUs were shared out among {most} workers; start the service with --max-workers"
        )
    try:
        require_host_memory(plan, before, after)
    except ShoalError as error:
        raise InvalidRequestError(str(error)) from error
