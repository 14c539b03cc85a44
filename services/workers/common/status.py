"""Reports a worker's state for `shoal status`, and tells whether it is healthy."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.services.infra import rpc
from shoal.services.kv_cache.disk_cache import DiskCache
from shoal.services.kv_cache.prefix_cache import PrefixCache
from shoal.services.workers.common.membership import Membership
from shoal.services.workers.common.pool import BlockPool
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.common.steps import StepLoop


@dataclass(frozen=True, eq=False)
class WorkerServicer(stubs.WorkerServicer):
    """Answers the scheduler's status calls. The leader's cache stands for that of every rank."""

    setup: WorkerSetup
    membership: Membership
    pool: BlockPool
    prefix_cache: PrefixCache
    cache_bytes: int  # on one rank's device
    follower_pids: Sequence[int]
    disk: DiskCache | None = None

    async def Status(self, request: pb.Empty, context: rpc.Context) -> pb.WorkerStatus:
        setup, pool, catalog = self.setup, self.pool, self.prefix_cache.catalog
        recipes, ranks = setup.profile.recipes.values(), 1 + len(self.follower_pids)
        shallow_forms = {recipe.form for recipe in recipes if recipe.split is not None}
        shallow_blocks = sum(map(catalog.count, shallow_forms))
        states = sum(map(catalog.count, {recipe.state_form for recipe in recipes}))
        on_disk = self.disk.folder.blocks if self.disk else 0
        return pb.WorkerStatus(
            pid=os.getpid(),
            device=setup.device,
            dtype=setup.dtype,
            threads=setup.threads,
            borrowed_threads=setup.borrowed_threads,
            total_blocks=pool.manager.total,
            pinned_blocks=pool.pinned,
            running_requests=max(len(self.membership.shares) - pool.waiting, 0),
            waiting_requests=pool.waiting,
            draining=self.membership.draining,
            shallow_blocks=shallow_blocks,
            deep_blocks=max(len(catalog) - shallow_blocks - states - on_disk, 0),
            cached_bytes=ranks * self.prefix_cache.used_bytes("device"),
            host_cached_bytes=ranks * self.prefix_cache.used_bytes("host"),
            disk_cached_bytes=self.disk.folder.used_bytes if self.disk else 0,
            cache_bytes=ranks * self.cache_bytes,
            follower_pids=self.follower_pids,
        )


def health_check(
    loops_run: Callable[[], bool], steps: StepLoop[Any, Any], setup: WorkerSetup
) -> Callable[[], bool]:
    """Returns a check that the worker's loops are running and that no step has hung."""
    return lambda: loops_run() and steps.step_age_s() < setup.step_timeout_s
