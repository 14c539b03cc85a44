"""Places a worker of several ranks: a placement group on one node, with a bundle for each.

The leader is an actor like any worker. It launches the others, so Ray ends them when it dies,
and it launches new ones when it has been restarted.
"""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from shoal.cluster.actors import launch, store
from shoal.services.infra.rpc import Serve
from shoal.services.workers.common.ranks import Ended

_POLL_S = 0.5
_MIN_CORES = 0.001  # a bundle cannot be empty


def create_placement_group(ranks: int, needs: Mapping[str, float], node: str | None) -> Any:
    """Reserves a bundle with these `needs` for each rank, all on one node."""
    from ray.util import placement_group

    bundle = {name: amount for name, amount in needs.items() if amount} or {"CPU": _MIN_CORES}
    selector = [{"ray.io/node-id": node}] * ranks if node else None
    return placement_group([bundle] * ranks, "STRICT_PACK", bundle_label_selector=selector)


def remove_placement_group(group: Any) -> None:
    import ray

    ray.util.remove_placement_group(group)


def bundle_options(group: Any, rank: int) -> dict[str, Any]:
    """Returns the options that place an actor in a rank's bundle."""
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    needs = dict(group.bundle_specs[rank])
    return {
        "scheduling_strategy": PlacementGroupSchedulingStrategy(group, rank),
        "num_cpus": needs.pop("CPU", 0),
        "num_gpus": needs.pop("GPU", 0),
        "resources": needs,
    }


@contextmanager
def launch_follower(rank: int, serve: Serve, json_logs: bool) -> Iterator[Ended]:
    """Runs another rank for the length of the block. The leader's actor calls this."""
    import ray

    options = bundle_options(ray.util.get_current_placement_group(), rank)
    actor = launch(store(serve, json_logs), max_restarts=0, **options)

    async def ended() -> None:
        with suppress(ray.exceptions.RayError):
            while True:
                await actor.is_healthy.remote()
                await asyncio.sleep(_POLL_S)

    try:
        yield ended
    finally:
        ray.kill(actor)
