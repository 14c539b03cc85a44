"""Puts a prefill worker together, and runs its gRPC server."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from functools import partial

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.services.infra import rpc
from shoal.services.infra.tracing import open_tracer
from shoal.services.workers.common.membership import Membership, Worker
from shoal.services.workers.common.pool import BlockPool
from shoal.services.workers.common.ranks import Launch, Leader, leading
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.common.status import WorkerServicer, health_check
from shoal.services.workers.common.steps import StepLoop
from shoal.services.workers.common.timer import StepTimer
from shoal.services.workers.prefill.assembly import load_runner, open_endpoint
from shoal.services.workers.prefill.core import PrefillCore
from shoal.services.workers.prefill.deepening import Deepener
from shoal.services.workers.prefill.disk import open_prefill_disk
from shoal.services.workers.prefill.job import PrefillJob
from shoal.services.workers.prefill.ranks import SharedRunner, being_read, prepare_follower
from shoal.services.workers.prefill.runner import PrefillRunner
from shoal.services.workers.prefill.servicer import PrefillServicer
from shoal.services.workers.prefill.steps import PrefillStep


@asynccontextmanager
async def serve_prefill(
    setup: WorkerSetup, host: str, port: int = 0, launch: Launch | None = None
) -> AsyncIterator[Worker]:
    """Loads the model and listens. A worker of several ranks needs `launch`."""
    async with (
        leading(setup, "prefill", prepare_follower, launch) as ranks,
        open_tracer("prefill", setup.network.otlp_endpoint) as tracer,
    ):
        setup, timer = setup.agreed_by(ranks.group, "prefill"), StepTimer(setup.stand_in)
        runner = load_runner(setup, ranks.group, timer)
        cache, prefix_cache = runner.prompt_cache.cache, runner.prompt_cache.prefix_cache
        endpoint = open_endpoint(setup, cache, host)
        ranks.connect_followers()
        endpoint.followers = [follower.address for follower in ranks.followers]
        steps, pool = _step_loop(setup, runner, ranks), BlockPool(prefix_cache.pool)
        deepener = Deepener(setup.block_size, pool, steps)
        membership = Membership(prefix_cache.catalog, runner.meters, timer)
        disk = open_prefill_disk(setup, runner, steps)
        disk_cache = disk.cache if disk else None

        server, address = setup.network.listen(host, port)
        stubs.add_TransferServicer_to_server(endpoint, server)
        cache_bytes = setup.cache_blocks("prefill") * cache.block_bytes
        status = WorkerServicer(
            setup, membership, pool, prefix_cache, cache_bytes, ranks.pids, disk_cache
        )
        stubs.add_WorkerServicer_to_server(status, server)
        reads = partial(being_read, endpoint, ranks.followers)
        servicer = PrefillServicer(setup, membership, pool, steps, deepener, reads, tracer, disk)
        stubs.add_PrefillServicer_to_server(servicer, server)
        async with (
            disk_cache.running() if disk_cache else nullcontext(),
            rpc.running(
                server, steps.run(), deepener.run(), endpoint.answer_reads(), ranks.watch()
            ) as loops_run,
        ):
            is_healthy = health_check(loops_run, steps, setup)
            capacity = cache.blocks * setup.block_size
            yield Worker("prefill", address, capacity, membership, is_healthy, disk=disk_cache)


def _step_loop(
    setup: WorkerSetup, runner: PrefillRunner, ranks: Leader
) -> StepLoop[PrefillJob, pb.Announcement]:
    core = PrefillCore(
        runner.prompt_cache.prefix_cache.look_up,
        setup.block_size,
        setup.chunk_tokens,
        setup.deepen_after_hits,
        is_recurrent=setup.spec.recurrence is not None,
    )
    shared = SharedRunner(runner, ranks.group, list(setup.profile.recipes.values()))
    execute, device = shared.lead if ranks.followers else runner.execute, runner.device
    step = PrefillStep(core, execute, runs_ahead=device.records_graphs)
    return StepLoop(step, partial(ranks.check, device.synchronize), runner.timer, step.running)
