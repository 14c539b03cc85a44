"""Starts the scheduler, and runs a worker from loading its model to leaving the service."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from shoal.cluster.actors import launch, store
from shoal.cluster.ranks import launch_follower
from shoal.services.config.plan import ServicePlan
from shoal.services.infra.files import write_atomically
from shoal.services.infra.network import Locate
from shoal.services.infra.rpc import RunningServer
from shoal.services.scheduler.core.messages import ROLES, Role
from shoal.services.scheduler.index.choice import index_opener
from shoal.services.scheduler.server.servicer import serve_scheduler
from shoal.services.workers.common.membership import joined
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.decode.server import serve_decode
from shoal.services.workers.prefill.server import serve_prefill

RESOURCES = {role: f"shoal_{role}" for role in ROLES}
"""The Ray resource by which a node says that it is meant for one worker of a role."""


def launch_scheduler(plan: ServicePlan, redis: str | None, **options: Any) -> Any:
    """Starts the scheduler's actor, with these options for Ray."""
    scheduling = partial(
        serve_scheduler,
        policy=plan.policy,
        network=plan.worker.network,
        open_index=index_opener(redis),
    )
    return launch(store(scheduling, plan.json_logs), num_cpus=0, **options)


@asynccontextmanager
async def serve_worker(
    host: str, role: Role, setup: WorkerSetup, locate: Locate, json_logs: bool
) -> AsyncIterator[RunningServer]:
    """Runs a prefill or decode worker, and yields once the scheduler has accepted it."""
    serve = serve_prefill if role == "prefill" else serve_decode
    launching = partial(launch_follower, json_logs=json_logs)
    async with serve(setup, host, 0, launching) as worker, joined(worker, setup, locate) as running:
        # A pod is ready while the process named there lives, and is drained by signalling it.
        if path := os.environ.get("SHOAL_WORKER_PID_FILE"):
            write_atomically(Path(path), str(os.getpid()).encode())
        yield running
